"""Count a model's tokens, without importing torch."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from rlvr.errors import RunError, first_line
from rlvr.utils.files import read_json

CountTokens = Callable[[str], int]


def token_counter(key: str, model: str) -> CountTokens:
    """Return a function that counts the tokens of a text, and caches the count.

    The generators take a prompt's length as the sum of its pieces', so that no long text is ever tokenized.

    Args:
        key: The generator's config key, for messages.
        model: A hub name, or the folder of a model, a run or a checkpoint.
    """
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        model = _model_with_tokenizer(model)
        folder = Path(model).expanduser()
        file = folder / "tokenizer.json" if folder.is_dir() else hf_hub_download(model, "tokenizer.json")
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:
        raise RunError(
            f"{key}.tokenizer: cannot read the tokenizer.json of {model} ({first_line(error)}). "
            "Give a model's folder or its hub name."
        ) from error

    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # In a message, the spelling of a special token is plain text.

    @cache
    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    return count_tokens


def _model_with_tokenizer(model: str) -> str:
    """Return the model that a run or its checkpoint started from, and any other model as it is."""
    given = Path(model).expanduser()
    for run in (given, given.parent.parent):  # A checkpoint is two levels below its run.
        folder = Path(model).expanduser()
        lacks_tokenizer = folder.is_dir() and not (folder / "tokenizer.json").exists()
        if lacks_tokenizer and (run / "run.json").is_file():
            model = read_json(run / "run.json")["model"]
    return model

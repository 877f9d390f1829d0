"""Count a model's tokens, without importing torch."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from rlvr.errors import RunError, first_line
from rlvr.utils.files import read_json

Count = Callable[[str], int]


def token_counter(key: str, model: str) -> Count:
    """Return a counter that remembers its texts.

    A prompt's length is taken as the sum of its pieces', so that no long text is ever tokenized.
    """
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    folder = Path(model).expanduser()
    try:
        for run in (folder, folder.parent.parent):  # A run and its checkpoints have their model's tokenizer.
            if not (folder / "tokenizer.json").exists() and folder.is_dir() and (run / "run.json").is_file():
                folder = Path(model := read_json(run / "run.json")["model"])
        file = folder / "tokenizer.json" if folder.is_dir() else hf_hub_download(model, "tokenizer.json")
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:
        raise RunError(
            f"{key}.tokenizer: cannot read the tokenizer.json of {model} ({first_line(error)}). "
            "Give a model's folder or its hub name."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # As in a message, they are text.
    return cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False)))

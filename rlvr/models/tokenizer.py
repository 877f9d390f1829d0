"""Load a model's tokenizer, and find the tokens with which its turns begin and end."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rlvr.models.chat_template import ChatTemplate
from rlvr.models.fetch import ModelFiles


def load_tokenizer(folder: Path | str) -> Any:
    """Load a model's tokenizer."""
    # With vLLM installed, a Mistral model would get mistral-common's tokenizer, which has no chat template.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


def load_chat_tokenizer(model: ModelFiles) -> Any:
    """Load a model's tokenizer, with the chat template that `model.chat_template` asks for."""
    tokenizer = load_tokenizer(model.folder)
    if model.vision and not (model.folder / "chat_template.jinja").exists():
        # Older models have the template that knows images in a file that only their processor reads.
        of_processor = model.settings("chat_template.json").get("chat_template")
        tokenizer.chat_template = of_processor or tokenizer.chat_template
    if model.chat_template == "tools":
        # Our template rewrites tools as ordinary messages, and the model's own then renders those.
        own_template = tokenizer.get_chat_template()
        tokenizer.chat_template = Path(__file__).with_name("tools.jinja").read_text() + own_template
    elif model.chat_template:
        tokenizer.chat_template = model.chat_template
    return tokenizer


def role_tokens(tokenizer: Any, template: ChatTemplate) -> dict[str, int]:
    """Return the ids of the template's tokens such as `<|user|>`. DeepSeek does not declare them special."""
    source = str(tokenizer.chat_template)
    call_markup = template.calls.tokens if template.calls else ()
    return {
        token.content: id_
        for id_, token in tokenizer.added_tokens_decoder.items()
        if re.fullmatch(r"<[|\N{FULLWIDTH VERTICAL LINE}].+>", token.content)
        and token.content in source
        and token.content not in call_markup
    }


def eos_ids(model: ModelFiles, tokenizer: Any) -> frozenset[int]:
    """Collect the EOS ids of a model's config, its generation config and its tokenizer, which may differ."""
    ids = []
    for file in ("config.json", "generation_config.json"):
        eos = model.settings(file).get("eos_token_id")
        ids += eos if isinstance(eos, list) else [eos]
    ids.append(tokenizer.eos_token_id)
    return frozenset(id_ for id_ in ids if id_ is not None)

"""Between messages and token ids, by the model's own chat template."""

import re
import secrets
from typing import Any, Protocol

from transformers import AutoTokenizer

from rlvr.errors import RunError, first_line
from rlvr.training.fetch import ModelFiles
from rlvr.types import Message, Task

UNLIMITED_CONTEXT = 2**20


class Limits(Protocol):
    """The section of the config that limits a model's prompts and replies."""

    @property
    def max_prompt_tokens(self) -> int | None:
        """The longest prompt."""

    @property
    def max_new_tokens(self) -> int:
        """The longest reply."""
        ...


class ChatFormat:
    """A model's template, stop tokens and length limits."""

    def __init__(self, model: ModelFiles, config: Limits) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
            added = self._tokenizer.added_tokens_decoder.values()
            special = sorted((token.content for token in added if token.special), key=len, reverse=True)
            self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
            self._overhead = len(self.render(Task("").messages))
        except Exception as error:
            raise RunError(
                f"model.name: the tokenizer or chat template of {model.name} does not work "
                f"({first_line(error)}). Check its files, or choose another model."
            ) from error
        stops = [
            model.settings(file).get("eos_token_id") for file in ("config.json", "generation_config.json")
        ]
        ids = [i for stop in stops for i in (stop if isinstance(stop, list) else [stop])]
        self.stop_ids = frozenset(i for i in [*ids, self._tokenizer.eos_token_id] if i is not None)

        context = self.context = model.context or UNLIMITED_CONTEXT
        self.max_new_tokens = config.max_new_tokens
        self.max_prompt_tokens = min(config.max_prompt_tokens or context, context - config.max_new_tokens)

    def render(self, messages: list[Message], **options: Any) -> list[int]:
        """Return a prompt's ids. Only the template can make special tokens: in a message they are text."""
        mark, spelled = secrets.token_hex(8), []

        def hide(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return f"{mark}{len(spelled) - 1}{mark}"

        hidden = [message | {"content": self._special.sub(hide, message["content"])} for message in messages]
        text = self._tokenizer.apply_chat_template(
            hidden, tokenize=False, add_generation_prompt=True, **options
        )
        ids = []
        for place, piece in enumerate(re.split(rf"{mark}(\d+){mark}", text)):
            literal = place % 2 == 1
            ids += self.encode(spelled[int(piece)] if literal else piece, literal=literal)
        return ids

    def encode(self, text: str, *, literal: bool = True) -> list[int]:
        """Return a text's ids, without a BOS: the template has one if the model wants it."""
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=literal, verbose=False
        )

    def fits(self, task: Task) -> bool:
        """Tell whether a task's own messages are within the limit. Short ones need no tokenizing."""
        most = sum(len(m["content"].encode(errors="replace")) + self._overhead for m in task.messages)
        return most <= self.max_prompt_tokens or len(self.render(task.messages)) <= self.max_prompt_tokens

    def decode(self, ids: list[int]) -> str:
        """Return a reply's text, without its stop token."""
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

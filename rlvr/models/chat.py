"""Between messages and token ids, by the model's own chat template.

Only the template can make special tokens. In the text that it gives, those that a message spelled are
marks, which `ids` turns back into plain text.
"""

import re
import secrets
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from rlvr.errors import RunError, first_line
from rlvr.models.fetch import ModelFiles
from rlvr.types import Call, Message, Task, Tool, tool_call

UNLIMITED_CONTEXT = 2**20
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""Kept in a reply's text, even where they are special tokens."""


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
        self.name, self._options, self.mark = model.name, model.template_args, secrets.token_hex(8)
        self._encoding = threading.Lock()  # `split_special_tokens` changes the tokenizer's state.
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
            if model.chat_template == "tools":
                own = self.tokenizer.get_chat_template()
                self.tokenizer.chat_template = Path(__file__).with_name("tools.jinja").read_text() + own
            elif model.chat_template:
                self.tokenizer.chat_template = model.chat_template
            added = self.tokenizer.added_tokens_decoder.items()
            self._special = {token.content: i for i, token in added if token.special}
            self._spelled = _any_of(list(self._special))
            self._unseen = {i for text, i in self._special.items() if text not in MARKUP}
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
        self.stop_ids = frozenset(i for i in [*ids, self.tokenizer.eos_token_id] if i is not None)
        self.stop = _any_of([self.tokenizer.decode([i]) for i in self.stop_ids])
        """Finds the end of a turn in a text."""
        self.special_stops = {i: text for text, i in self._special.items() if i in self.stop_ids}
        """The text of each stop token that is a special one."""
        self.allows_windows = True
        """Until `rollout.renderer` finds that a part of a conversation does not tell what a new turn adds."""
        self.reasons = "</think>" in str(self.tokenizer.chat_template)

        context = self.context = model.context or UNLIMITED_CONTEXT
        self.max_new_tokens = config.max_new_tokens
        self.max_prompt_tokens = min(config.max_prompt_tokens or context, context - config.max_new_tokens)

    def render(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> list[int]:
        """Return a prompt's ids."""
        return self.ids(self.text(messages, tools, **options))

    def text(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """Apply the template."""
        return self.marked_text(self.marked(messages), self.marked(list(tools)), **options)

    def marked_text(self, messages: list[Message], tools: list[Tool], **options: Any) -> str:
        """Apply the template to messages and tools that have been `marked`."""
        options = {"add_generation_prompt": True} | self._options | options
        return self.tokenizer.apply_chat_template(messages, tools or None, tokenize=False, **options)

    def ids(self, text: str) -> list[int]:
        """Encode the template's text, or a part of it."""
        ids = []
        for place, piece in enumerate(re.split(rf"{self.mark}(\d+){self.mark}", text)):
            literal = place % 2 == 1
            ids += self.encode(self.tokenizer.decode([int(piece)]) if literal else piece, literal=literal)
        return ids

    def encode(self, text: str, *, literal: bool = True) -> list[int]:
        """Return a text's ids, without a BOS: the template has one if the model wants it."""
        if not text:
            return []
        with self._encoding:
            return self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=literal, verbose=False
            )

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        """Return a reply's text, without its stop token."""
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        if not special and not self._unseen.isdisjoint(ids):
            ids = [token for token in ids if token not in self._unseen]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def spans(self, call: Call) -> list[tuple[int, int]]:
        """Return where each sampled token is in a call's text. The tokens of one character share it."""
        stream, spans, pending = DecodeStream(skip_special_tokens=False), list[tuple[int, int]](), 0
        place = len(call.text) - len(self.decode(call.sampled_ids))
        for token in call.sampled_ids:
            unseen = token in self._unseen or token in self.stop_ids
            piece, pending = (
                "" if unseen else stream.step(self.tokenizer.backend_tokenizer, token),
                pending + 1,
            )
            if piece is not None:
                spans += [(place, place + len(piece))] * pending
                place, pending = place + len(piece), 0
        return spans + [(place, len(call.text))] * pending

    def fits(self, task: Task) -> bool:
        """Tell whether a task's own messages are within the limit. Short ones need no tokenizing."""
        most = sum(len(m["content"].encode(errors="replace")) + self._overhead for m in task.messages)
        return most <= self.max_prompt_tokens or len(self.render(task.messages)) <= self.max_prompt_tokens

    def opened(self, prompt: Sequence[int]) -> str:
        """Return `<think>` if a prompt ends by opening it, and otherwise nothing."""
        return "<think>" * (self.reasons and self.decode(list(prompt[-12:])).rstrip().endswith("<think>"))

    def spelled(self, messages: list[Message], tools: Sequence[Tool]) -> str:
        """Return how the template writes the last message's tool calls, up to the stop token."""
        *before, last = messages
        label = {"role": "assistant", "content": f"{self.mark}-", "tool_calls": last["tool_calls"]}
        whole = self.text([*before, label], tools, add_generation_prompt=False)
        if label["content"] in whole:
            rest = whole.partition(label["content"])[2]
        else:  # It drops any text beside calls.
            rest = whole[len(prompt) :] if whole.startswith(prompt := self.text(before, tools)) else ""
        return self.stop.split(rest)[0].strip("\n")

    @cached_property
    def call_opening(self) -> str:
        """What the template writes from the start of a reply to the name of a tool. It must keep tools."""
        listed, called, result = (f"{word}{self.mark}" for word in ("listed", "called", "result"))
        schema = {"name": listed, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools, messages = [{"type": "function", "function": schema}], Task("?").messages
        turn = [
            {"role": "assistant", "content": "", "tool_calls": [tool_call("123456789", called, {})]},
            {"role": "tool", "content": result, "tool_call_id": "123456789", "name": called},
        ]
        try:
            whole, call = self.text(messages + turn, tools), self.spelled([*messages, turn[0]], tools)
        except Exception:
            whole = call = ""
        if listed not in whole or called not in call or result not in whole:
            raise RunError(
                f"The chat template of {self.name} drops tools, their calls or their results, so the model "
                "would not see them. Set model.chat_template=tools, which adds them to it."
            )
        return "</think>\n\n" * bool(self.opened(self.render(messages, tools))) + call.partition(called)[0]

    def marked(self, value: Any) -> Any:
        """Copy messages or tools, with marks for the special tokens that they spell."""
        if isinstance(value, str):
            return self._spelled.sub(lambda m: f"{self.mark}{self._special[m[0]]}{self.mark}", value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        return [self.marked(item) for item in value] if isinstance(value, list) else value


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Match the longest of these texts."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")

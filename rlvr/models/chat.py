"""Convert between messages and token ids, with the model's own chat template.

Only the template may produce special tokens. A message that spells one, such as `<|im_end|>`, must stay plain
text, or a tool's output could end its own turn. So `marked` replaces each such spelling with a marker before
the template runs, and `ids` encodes the markers as the plain text that they stand for.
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
"""The context length of a model whose config gives none."""
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""These stay in a reply's text even where they are special tokens, because the reply is parsed by them."""
PROMPT_TAIL_TOKENS = 12
"""How many of a prompt's last tokens are decoded to see whether it ends in `<think>`."""


class Limits(Protocol):
    """A section of the config that limits the lengths of a model's prompts and replies."""

    @property
    def max_prompt_tokens(self) -> int | None:
        """The longest prompt."""

    @property
    def max_new_tokens(self) -> int:
        """The longest reply."""
        ...


class ChatFormat:
    """A model's tokenizer and chat template, with its stop tokens and its length limits."""

    def __init__(self, model: ModelFiles, config: Limits) -> None:
        self.name = model.name
        self.mark = secrets.token_hex(8)
        """A random text that no message contains. A marker is a special token's id between two of these."""
        self._template_args = model.template_args
        self._encode_lock = threading.Lock()  # `split_special_tokens` changes the tokenizer's state.

        try:
            self.tokenizer: Any = _load_tokenizer(model)
            added_tokens = self.tokenizer.added_tokens_decoder.items()
            self._special_ids = {token.content: id_ for id_, token in added_tokens if token.special}
            self._special_pattern = _any_of(list(self._special_ids))
            self._hidden_ids = {id_ for text, id_ in self._special_ids.items() if text not in MARKUP}
            self._empty_prompt_tokens = len(self.render(Task("").messages))
        except Exception as error:
            raise RunError(
                f"model.name: the tokenizer or chat template of {model.name} does not work "
                f"({first_line(error)}). Check its files, or choose another model."
            ) from error

        self.stop_ids = _stop_ids(model, self.tokenizer)
        self.stop = _any_of([self.tokenizer.decode([id_]) for id_ in self.stop_ids])
        """A pattern that finds the end of a turn in a text."""
        self.special_stops = {id_: text for text, id_ in self._special_ids.items() if id_ in self.stop_ids}
        """The text of each stop token that is a special token."""

        self.allows_windows = True
        """Whether a new turn may be rendered from a part of its conversation.

        `rollout.renderer` clears this once it finds that the template gives another text that way.
        """
        self.reasons = "</think>" in str(self.tokenizer.chat_template)
        """Whether the template knows reasoning in `<think>` tags."""

        self.context = model.context or UNLIMITED_CONTEXT
        self.max_new_tokens = config.max_new_tokens
        room_for_prompt = self.context - config.max_new_tokens
        self.max_prompt_tokens = min(config.max_prompt_tokens or self.context, room_for_prompt)

    def render(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> list[int]:
        """Return the token ids of a prompt. `options` go to the template, over `model.template_args`."""
        return self.ids(self.text(messages, tools, **options))

    def text(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """Apply the chat template. The text may hold markers, so encode it with `ids`."""
        return self.marked_text(self.marked(messages), self.marked(list(tools)), **options)

    def marked_text(self, messages: list[Message], tools: list[Tool], **options: Any) -> str:
        """Apply the chat template to messages and tools that have already been `marked`."""
        options = {"add_generation_prompt": True} | self._template_args | options
        return self.tokenizer.apply_chat_template(messages, tools or None, tokenize=False, **options)

    def marked(self, value: Any) -> Any:
        """Copy messages or tools, with a marker in place of each special token that their text spells."""
        if isinstance(value, str):
            return self._special_pattern.sub(self._marker, value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.marked(item) for item in value]
        return value

    def _marker(self, spelling: re.Match[str]) -> str:
        """Return the marker that stands for the spelling of a special token."""
        return f"{self.mark}{self._special_ids[spelling[0]]}{self.mark}"

    def ids(self, text: str) -> list[int]:
        """Encode the template's text, or a part of it. Markers become plain text again."""
        ids = []
        # The split gives the template's text and the ids inside markers by turns.
        for index, piece in enumerate(re.split(rf"{self.mark}(\d+){self.mark}", text)):
            if index % 2 == 0:
                ids += self.encode(piece, literal=False)
            else:
                ids += self.encode(self.tokenizer.decode([int(piece)]), literal=True)
        return ids

    def encode(self, text: str, *, literal: bool = True) -> list[int]:
        """Return a text's token ids, without a BOS: the template writes one if the model wants it.

        Args:
            text: Any text.
            literal: Whether the spelling of a special token is encoded as plain text, and not as that token.
        """
        if not text:
            return []
        with self._encode_lock:
            return self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=literal, verbose=False
            )

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        """Return a reply's text, without its stop token.

        Args:
            ids: The sampled ids.
            special: Whether to keep every special token. Otherwise only those of `MARKUP` are kept.
        """
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        if not special and not self._hidden_ids.isdisjoint(ids):
            ids = [token for token in ids if token not in self._hidden_ids]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def spans(self, call: Call) -> list[tuple[int, int]]:
        """Return the start and the end, in `call.text`, of each sampled token.

        Tokens that make one character together all get its span. A token without text gets an empty one.
        """
        sampled_ids = call.sampled_ids
        stream = DecodeStream(skip_special_tokens=False)
        # The text may begin with something that was not sampled, such as the prompt's `<think>`.
        start = len(call.text) - len(self.decode(sampled_ids))

        spans: list[tuple[int, int]] = []
        pending = 0  # The tokens since the last whole character.
        for token in sampled_ids:
            pending += 1
            if token in self._hidden_ids or token in self.stop_ids:
                piece = ""
            else:
                piece = stream.step(self.tokenizer.backend_tokenizer, token)
            if piece is None:  # The character is not complete yet.
                continue

            end = start + len(piece)
            spans += [(start, end)] * pending
            start = end
            pending = 0
        return spans + [(start, len(call.text))] * pending

    def fits(self, task: Task) -> bool:
        """Tell whether a task's own messages are within `max_prompt_tokens`."""
        # A token has at least one byte, so a short prompt needs no tokenizing.
        upper_bound = 0
        for message in task.messages:
            upper_bound += len(message["content"].encode(errors="replace")) + self._empty_prompt_tokens
        if upper_bound <= self.max_prompt_tokens:
            return True
        return len(self.render(task.messages)) <= self.max_prompt_tokens

    def opened(self, prompt: Sequence[int]) -> str:
        """Return "<think>" if a prompt ends with that tag, so that the reply starts inside it, or else ""."""
        if not self.reasons:
            return ""
        tail = self.decode(list(prompt[-PROMPT_TAIL_TOKENS:]))
        return "<think>" if tail.rstrip().endswith("<think>") else ""

    def spelled(self, messages: list[Message], tools: Sequence[Tool]) -> str:
        """Return what the template writes for the last message's tool calls, up to the stop token."""
        *earlier, last = messages
        # In place of the message's content, this shows where the calls start.
        sentinel = f"{self.mark}-"
        stand_in = {"role": "assistant", "content": sentinel, "tool_calls": last["tool_calls"]}
        whole = self.text([*earlier, stand_in], tools, add_generation_prompt=False)

        if sentinel in whole:
            calls = whole.partition(sentinel)[2]
        else:  # This template drops the content of a message with calls, so they follow the prompt directly.
            prompt = self.text(earlier, tools)
            calls = whole[len(prompt) :] if whole.startswith(prompt) else ""
        return self.stop.split(calls)[0].strip("\n")

    @cached_property
    def call_opening(self) -> str:
        """The text with which a reply that calls a tool starts, up to the tool's name.

        It is found by rendering a made-up call. A template that drops tools, calls or results is refused.
        """
        listed_name = f"listed{self.mark}"
        called_name = f"called{self.mark}"
        result_text = f"result{self.mark}"
        call_id = "123456789"

        schema = {"name": listed_name, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": schema}]
        prompt = Task("?").messages
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call(call_id, called_name, {})]}
        result = {"role": "tool", "content": result_text, "tool_call_id": call_id, "name": called_name}

        try:
            whole_text = self.text([*prompt, call, result], tools)
            call_text = self.spelled([*prompt, call], tools)
        except Exception:  # A template may raise on a role that it does not know.
            whole_text = ""
            call_text = ""
        if listed_name not in whole_text or called_name not in call_text or result_text not in whole_text:
            raise RunError(
                f"The chat template of {self.name} drops tools, their calls or their results, so the model "
                "would not see them. Set model.chat_template=tools, which adds them to it."
            )

        opening = call_text.partition(called_name)[0]
        if self.opened(self.render(prompt, tools)):
            return f"</think>\n\n{opening}"
        return opening


def _load_tokenizer(model: ModelFiles) -> Any:
    """Load a model's tokenizer, with the chat template that `model.chat_template` asks for."""
    tokenizer: Any = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    if model.chat_template == "tools":
        # Our template rewrites tools as ordinary messages, and the model's own then renders those.
        own_template = tokenizer.get_chat_template()
        tokenizer.chat_template = Path(__file__).with_name("tools.jinja").read_text() + own_template
    elif model.chat_template:
        tokenizer.chat_template = model.chat_template
    return tokenizer


def _stop_ids(model: ModelFiles, tokenizer: Any) -> frozenset[int]:
    """Collect the EOS ids of a model's config, its generation config and its tokenizer, which may differ."""
    ids = []
    for file in ("config.json", "generation_config.json"):
        eos = model.settings(file).get("eos_token_id")
        ids += eos if isinstance(eos, list) else [eos]
    ids.append(tokenizer.eos_token_id)
    return frozenset(id_ for id_ in ids if id_ is not None)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these texts, and prefers the longest."""
    longest_first = sorted((text for text in texts if text), key=len, reverse=True)
    if not longest_first:
        return re.compile("(?!)")  # This never matches, where an empty pattern would match everywhere.
    return re.compile("|".join(re.escape(text) for text in longest_first))

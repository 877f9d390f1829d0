"""Convert between messages and token ids, with the model's own chat template.

Only the template may produce special tokens. A message that spells one, such as `<|im_end|>`, must stay plain
text, or a tool's output could end its own turn. So `marked` replaces each such spelling with a marker before
the template runs, and `ids` encodes the markers as the plain text that they stand for. An image is
a label in the text too, until `ids` puts its tokens there.
"""

import re
import secrets
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from tokenizers.decoders import DecodeStream

from rlvr.content import Content, images_in, pieces_of, text_of
from rlvr.errors import RunError, first_line
from rlvr.image_files import ImageError
from rlvr.images import PlacedImage
from rlvr.models.chat_template import ChatTemplate
from rlvr.models.fetch import ModelFiles
from rlvr.models.image_processor import load_image_processor
from rlvr.models.image_template import ImageTemplate
from rlvr.models.image_tokens import ImageTokens
from rlvr.models.markup import NEVER, TAGS, response_template
from rlvr.models.tokenizer import eos_ids, load_chat_tokenizer, role_tokens
from rlvr.models.vision_families import why_no_images
from rlvr.types import Call, Message, Task, Tool, arrays_of

UNLIMITED_CONTEXT = 2**20
"""The context length of a model whose config gives none."""
PROMPT_TAIL_TOKENS = 12
"""How many of a prompt's last tokens are decoded to see whether it opens the thinking."""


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
        self._encode_lock = threading.Lock()  # `split_special_tokens` changes the tokenizer's state.
        self._family = model.family
        processor = load_image_processor(model)
        self.images = ImageTokens(processor, self.mark) if processor else None
        """None if the model sees no images."""

        try:
            self.tokenizer: Any = load_chat_tokenizer(model)
            added_tokens = self.tokenizer.added_tokens_decoder.items()
            special_ids = {token.content: id_ for id_, token in added_tokens if token.special}
            images = None
            if self.images:
                placeholder = self.tokenizer.decode([self.images.placeholder_id])
                special_ids[placeholder] = self.images.placeholder_id
                images = ImageTemplate(placeholder, self.images.labels)
            self.template = ChatTemplate(self.tokenizer, model.template_args, self.mark, special_ids, images)
            self._reserved_ids = special_ids | role_tokens(self.tokenizer, self.template)
            """The tokens that only the template may produce, by their spelling."""
            self._reserved_pattern = _any_of(list(self._reserved_ids))
            self._empty_prompt_tokens = len(self.render(Task("").messages))
        except Exception as error:
            raise RunError(
                f"model.name: the tokenizer or chat template of {model.name} does not work "
                f"({first_line(error)}). Check its files, or choose another model."
            ) from error

        thinking = self.template.thinking
        calls = self.template.calls
        self.markup = {*(thinking.tokens if thinking else ()), *(calls.tokens if calls else ())}
        """The tokens by which this family's replies are read, besides `TAGS`."""
        self.markup_pattern = _any_of(list(self.markup))
        self.special_markup = {
            text: special_ids[text] for text in self.markup - {*TAGS} if text in special_ids
        }
        """The ids of those that are special tokens."""
        self._hidden_ids = {id_ for text, id_ in special_ids.items() if text not in {*self.markup, *TAGS}}
        self.reads_calls = response_template(thinking, calls, self.special_markup)
        """The response template for a reply that may call tools."""
        self.leaves_calls = response_template(thinking, None, self.special_markup)
        """The response template that sets only the thinking apart."""

        self.stop_ids = eos_ids(model, self.tokenizer)
        if calls and calls.stop in special_ids:
            self.stop_ids |= {special_ids[calls.stop]}
        self.stop = _any_of([self.tokenizer.decode([id_]) for id_ in self.stop_ids])
        """A pattern that finds the end of a turn in a text."""
        self.special_stops = {id_: text for text, id_ in special_ids.items() if id_ in self.stop_ids}
        """The text of each stop token that is a special token."""

        self.allows_windows = True
        """Whether a new turn may be rendered from a part of its conversation.

        `rollout.renderer` clears this once it finds that the template gives another text that way.
        """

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
        return self.template.text(messages, tools, **options)

    def marked(self, value: Any) -> Any:
        """Copy messages or tools, with a marker in place of each special token that their text spells."""
        if isinstance(value, str):
            return self._reserved_pattern.sub(self._marker, value)
        if isinstance(value, dict) and "role" in value and images_in([value]):
            return self.marked(value | {"content": ""}) | {"content": self._labelled(value["content"])}
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.marked(item) for item in value]
        return value

    def _labelled(self, content: Content) -> str:
        """Return a content as one marked text, with a label for each image."""
        if not self.images:
            raise ImageError(f"The messages have an image, but {why_no_images(self._family)}")
        label = self.images.label
        return "".join(
            self.marked(piece) if isinstance(piece, str) else label(piece) for piece in pieces_of(content)
        )

    def _marker(self, spelling: re.Match[str]) -> str:
        """Return the marker that stands for the spelling of a special token."""
        return f"{self.mark}{self._reserved_ids[spelling[0]]}{self.mark}"

    def ids(self, text: str) -> list[int]:
        """Encode the template's text, or a part of it, with the tokens of its images."""
        if not self.images:
            return self._text_ids(text)
        ids = []
        for index, piece in enumerate(self.images.labels.split(text)):
            ids += self.images.ids(piece) if index % 2 else self._text_ids(piece)
        return ids

    def placed_images(self, text: str, ids: Sequence[int]) -> tuple[PlacedImage, ...]:
        """Return the images of the template's text, and where they lie in its ids."""
        return self.images.placed(text, ids) if self.images else ()

    def has_images(self, text: str) -> bool:
        """Tell whether the template's text, or a part of it, has an image."""
        return bool(self.images and self.images.labels.search(text))

    def has_placeholder(self, ids: Sequence[int]) -> bool:
        """Tell whether some ids have the token that stands for an image. A policy may sample it like any."""
        return self.images is not None and self.images.placeholder_id in np.asarray(ids)

    def image_tokens(self, messages: list[Message]) -> int:
        """Return how many tokens the images of some messages take."""
        return sum(map(self.images.count, images_in(messages))) if self.images else 0

    def _text_ids(self, text: str) -> list[int]:
        """Encode a text without images. Markers become plain text again."""
        ids = []
        # The split gives the template's text and the ids inside markers by turns.
        for index, piece in enumerate(re.split(rf"{self.mark}(\d+){self.mark}", text)):
            if index % 2 == 0:
                ids += self.encode(piece, literal=False)
                continue
            spelling = self.tokenizer.decode([int(piece)])
            plain = self.encode(spelling)
            # The tokenizer finds a token that it does not count as special, unless it is given in parts.
            if int(piece) in plain:
                plain = self.encode(spelling[0]) + self.encode(spelling[1:])
            ids += plain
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
            special: Whether to keep every special token. Otherwise only the reply's markup is kept.
        """
        return self.tokenizer.decode(self.shown(ids, special=special), clean_up_tokenization_spaces=False)

    def shown(self, ids: list[int], *, special: bool = False) -> list[int]:
        """Return the ids that `decode` makes its text of."""
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        if not special and not self._hidden_ids.isdisjoint(ids):
            ids = [token for token in ids if token not in self._hidden_ids]
        return ids

    def tagged(self, text: str) -> str:
        """Return a reply's text with its thinking in `<think>` tags, which rewards and environments know."""
        pieces = []
        offset = 0
        for start, end, replacement in self._edits(text):
            pieces += [text[offset:start], replacement]
            offset = end
        return "".join(pieces) + text[offset:]

    def _edits(self, text: str) -> list[tuple[int, int, str]]:
        """Return the spans that `tagged` replaces, and with what."""
        return self.template.thinking.edits(text) if self.template.thinking else []

    def spans(self, call: Call) -> list[tuple[int, int]]:
        """Return the start and the end, in `call.text`, of each sampled token.

        Tokens that make one character together all get its span. A token without text gets an empty one.
        """
        sampled_ids = call.sampled_ids
        stream = DecodeStream(skip_special_tokens=False)
        opened = self.opened(arrays_of(call).prompt_ids)
        text = opened + self.decode(sampled_ids)
        # The call's text may also begin with a prefill, such as the opening of a required tool call.
        unsampled = len(call.text) - len(self.tagged(text))
        start = unsampled + len(opened)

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
        spans += [(start, unsampled + len(text))] * pending
        return _moved(spans, self._edits(text), unsampled)

    def fits(self, task: Task) -> bool:
        """Tell whether a task's own messages are within `max_prompt_tokens`."""
        # A token has at least one byte, so a short prompt needs no tokenizing.
        upper_bound = self.image_tokens(task.messages)
        for message in task.messages:
            text = text_of(message["content"])
            upper_bound += len(text.encode(errors="replace")) + self._empty_prompt_tokens
        if upper_bound <= self.max_prompt_tokens:
            return True
        return len(self.render(task.messages)) <= self.max_prompt_tokens

    def opened(self, prompt: Sequence[int]) -> str:
        """Return the markup with which a prompt opens its reply's thinking, or "" if it does not."""
        return self._opened_by(self.decode(list(prompt[-PROMPT_TAIL_TOKENS:]), special=True))

    def _opened_by(self, prompt_text: str) -> str:
        """Return what `opened` does, for a prompt's text."""
        opening = self.template.thinking.opening.strip() if self.template.thinking else ""
        return opening if prompt_text.rstrip().endswith(opening) else ""

    def turn_end(self, reply: Message) -> int:
        """Return the stop token with which the template ends a reply of this kind."""
        after_text, after_calls = self._turn_ends
        return after_calls if reply.get("tool_calls") else after_text

    def may_follow(self, last_id: int, stop_text: str) -> bool:
        """Tell whether a reply that ends with this token can stand in for one that ends with `stop_text`.

        It cannot where the stop token also says who speaks next, as GLM's `<|user|>` does.
        """
        if last_id not in self.stop_ids or len(set(self._turn_ends)) == 1:
            return True
        return self.tokenizer.decode([last_id]) == stop_text

    @cached_property
    def _turn_ends(self) -> tuple[int, int]:
        """The stop token after a reply without tool calls, and after one with them."""
        template = self.template
        with_call, tools = template.made_up_calls("called")
        with_text = [with_call[0], template.made_up("assistant", "answer"), template.made_up("user", "next")]
        by_text = {self.tokenizer.decode([id_]): id_ for id_ in self.stop_ids}

        def stop_after(name: str, messages: list[Message], tools: list[Tool], default: int) -> int:
            # GLM's template writes it only with the next message, and gpt-oss's only without one.
            for conversation in (messages[:-1], messages):
                rest = template.probe(conversation, tools).partition(template.label(name))[2]
                stop = self.stop.search(rest.partition(messages[-1]["content"])[0])
                if stop:
                    return by_text[stop[0]]
            return default

        after_text = stop_after("answer", with_text, [], self.tokenizer.eos_token_id)
        return after_text, stop_after("called", with_call, tools, after_text)

    def spelled(self, messages: list[Message], tools: Sequence[Tool]) -> str:
        """Return what the template writes from the last message's text to its stop token: its tool calls."""
        *earlier, last = messages
        stand_in = self.template.made_up("assistant", "text") | {"tool_calls": last["tool_calls"]}
        whole = self.text([*earlier, stand_in], tools, add_generation_prompt=False)

        _, has_text, calls = whole.partition(stand_in["content"])
        if not has_text:  # This template drops the text of a reply with calls, so they follow the prompt.
            prompt = self.text(earlier, tools)
            calls = "\n" + whole[len(prompt) :] if whole.startswith(prompt) else ""
        return self.stop.split(calls)[0].rstrip("\n")

    def without_text(self, spelled: str) -> str:
        """Return what `spelled` gave, for a reply that has no text before its calls."""
        calls = self.template.calls
        return spelled.removeprefix(calls.text_frame[1] if calls else "").lstrip("\n")

    @cached_property
    def call_opening(self) -> str:
        """The text with which a tool call starts, up to the tool's name.

        It is found by rendering a made-up call. A template that drops tools, calls or results is refused.
        """
        label = self.template.label
        messages, tools = self.template.made_up_calls("called")
        whole_text = self.template.probe(messages, tools)
        try:
            call_text = self.without_text(self.spelled(messages[:-1], tools))
        except Exception:  # A template may raise on what it does not know.
            call_text = ""

        opening, has_call, _ = call_text.partition(label("called"))
        if not has_call or label("listed") not in whole_text or messages[-1]["content"] not in whole_text:
            raise RunError(
                f"The chat template of {self.name} drops tools, their calls or their results, so the model "
                "would not see them. Set model.chat_template=tools, which adds them to it."
            )
        return opening

    def thinking_closed(self, prompt_text: str) -> str:
        """Return the text that ends the thinking which a prompt opens, so that the reply has none."""
        thinking = self.template.thinking
        return thinking.closing.lstrip("\n") if thinking and self._opened_by(prompt_text) else ""


def _moved(
    spans: list[tuple[int, int]], edits: list[tuple[int, int, str]], offset: int
) -> list[tuple[int, int]]:
    """Return where spans lie once a text is edited. The edits' own spans count from `offset`."""
    if not edits:
        return spans
    places = [offset]
    shifts = [0]
    for start, end, replacement in edits:
        places += [offset + start, offset + end]
        shifts += [shifts[-1], shifts[-1] + len(replacement) - (end - start)]
    moved = np.add(spans, np.interp(spans, places, shifts).round().astype(int))
    return [(start, end) for start, end in moved.tolist()]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these texts, and prefers the longest."""
    longest_first = sorted((text for text in texts if text), key=len, reverse=True)
    if not longest_first:
        return re.compile(NEVER)
    return re.compile("|".join(re.escape(text) for text in longest_first))

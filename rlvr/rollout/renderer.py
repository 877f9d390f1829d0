"""Render a conversation that grows, without running the chat template over all of it at every call.

A template is a program over the whole conversation: a new message may change how it writes an old one, as
when it strips old thinking. So it is run on a window: the opening, and enough of the newest turns to hold a
message of every kind that is left out. If the new messages only add text to the window, they add that text
to the whole.

A template that counts turns would break this rule. So each episode checks it against the whole conversation
the first time, and again whenever that has doubled in length. After one mismatch, the run uses no windows.
"""

import logging
import operator
from collections.abc import Hashable

from rlvr.models.chat import ChatFormat
from rlvr.types import Message, Tool

log = logging.getLogger(__name__)

LEAST_LEFT_OUT = 8
"""With fewer messages outside it, a window saves nothing."""


class Renderer:
    """Renders one episode's requests. It knows a message or a list of tools again by its identity."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._kinds: list[Hashable] = []
        self._tools: list[Tool] = []
        self._text = ""
        self._next_check = 0
        """The number of messages at which a window is next checked."""

    def text(self, chat: ChatFormat, messages: list[Message], tools: list[Tool]) -> str:
        """Return what `chat.marked_text` would."""
        known = len(self._messages)
        only_adds = (
            tools is self._tools
            and len(messages) > known
            and all(map(operator.is_, self._messages, messages))
        )
        text = self._by_window(chat, messages) if only_adds and chat.allows_windows else None

        if text is None:
            text = chat.marked_text(messages, tools)
        elif len(messages) >= self._next_check:
            self._next_check = 2 * len(messages)
            by_window = text
            text = chat.marked_text(messages, tools)
            if by_window != text:
                chat.allows_windows = False
                log.info(f"The chat template of {chat.name} needs the whole conversation, which is slower.")

        if only_adds:
            self._kinds += map(_kind, messages[known:])
        else:
            self._kinds = list(map(_kind, messages))
        self._messages = messages
        self._tools = tools
        self._text = text
        return text

    def _by_window(self, chat: ChatFormat, messages: list[Message]) -> str | None:
        """Return the last text with what the new messages add, or None if a window cannot tell."""
        left_out = self._left_out()
        if len(left_out) < LEAST_LEFT_OUT:
            return None
        opening = messages[: left_out.start]
        try:
            before = chat.marked_text(opening + self._messages[left_out.stop :], self._tools)
            after = chat.marked_text(opening + messages[left_out.stop :], self._tools)
        except Exception:  # The template may accept the whole, or else its error for that is the one to show.
            return None
        return self._text + after[len(before) :] if after.startswith(before) else None

    def _left_out(self) -> range:
        """Return the places of the last request that a window can do without: from one reply to another."""
        replies = (place for place, message in enumerate(self._messages) if message["role"] == "assistant")
        first_reply = next(replies, len(self._messages))
        missing = set(self._kinds[first_reply:])
        for place in reversed(range(first_reply, len(self._messages))):
            missing.discard(self._kinds[place])
            if not missing and self._messages[place]["role"] == "assistant":
                return range(first_reply, place)
        return range(0)


def _kind(message: Message) -> Hashable:
    """Return what templates tell messages apart by. Some look for thinking or a tool's result in the text."""
    content = message["content"]
    filled = tuple(key for key, value in message.items() if value)
    return message["role"], filled, "</think>" in content, content.startswith("<tool_response>")

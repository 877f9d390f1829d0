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

MIN_LEFT_OUT = 8
"""With fewer messages outside it, a window saves nothing."""


class Renderer:
    """Renders one episode's requests. It knows a message or a list of tools again by its identity."""

    def __init__(self) -> None:
        # The last request, and its text.
        self._messages: list[Message] = []
        self._kinds: list[Hashable] = []
        self._tools: list[Tool] = []
        self._text = ""

        self._next_check = 0
        """The number of messages at which a window is next checked against the whole conversation."""

    def text(self, chat: ChatFormat, messages: list[Message], tools: list[Tool]) -> str:
        """Return what `chat.marked_text` would. The arguments are kept, so they must not change later."""
        only_adds = self._only_adds(messages, tools)
        text = None
        if only_adds and chat.allows_windows:
            text = self._render_by_window(chat, messages)

        if text is None:
            text = chat.marked_text(messages, tools)
        elif len(messages) >= self._next_check:
            self._next_check = 2 * len(messages)
            text_by_window = text
            text = chat.marked_text(messages, tools)
            if text_by_window != text:
                chat.allows_windows = False
                log.info(f"The chat template of {chat.name} needs the whole conversation, which is slower.")

        if only_adds:
            self._kinds += map(_kind, messages[len(self._messages) :])
        else:
            self._kinds = list(map(_kind, messages))
        self._messages = messages
        self._tools = tools
        self._text = text
        return text

    def _only_adds(self, messages: list[Message], tools: list[Tool]) -> bool:
        """Tell whether a request is the last one with more messages at its end."""
        if tools is not self._tools or len(messages) <= len(self._messages):
            return False
        return all(map(operator.is_, self._messages, messages))  # No Python runs for each message.

    def _render_by_window(self, chat: ChatFormat, messages: list[Message]) -> str | None:
        """Return the last text with what the new messages add, or None if a window cannot tell."""
        left_out = self._left_out()
        if len(left_out) < MIN_LEFT_OUT:
            return None

        opening = messages[: left_out.start]
        try:
            before = chat.marked_text(opening + self._messages[left_out.stop :], self._tools)
            after = chat.marked_text(opening + messages[left_out.stop :], self._tools)
        except Exception:  # The template may accept the whole, or else its error for that is the one to show.
            return None

        if not after.startswith(before):  # The new messages change how old ones are written.
            return None
        return self._text + after[len(before) :]

    def _left_out(self) -> range:
        """Return the indices of the last request's messages that a window can do without.

        They reach from the first reply up to a later one, so that the roles in the window still alternate.
        """
        messages = self._messages
        replies = (index for index, message in enumerate(messages) if message["role"] == "assistant")
        first_reply = next(replies, len(messages))

        missing_kinds = set(self._kinds[first_reply:])
        for index in reversed(range(first_reply, len(messages))):
            missing_kinds.discard(self._kinds[index])
            if not missing_kinds and messages[index]["role"] == "assistant":
                return range(first_reply, index)
        return range(0)


def _kind(message: Message) -> Hashable:
    """Return what templates tell messages apart by. Some look for thinking or a tool's result in the text."""
    content = message["content"]
    filled_keys = tuple(key for key, value in message.items() if value)
    return message["role"], filled_keys, "</think>" in content, content.startswith("<tool_response>")

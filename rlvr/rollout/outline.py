"""Find out whether a chat template keeps an earlier reply whole, or drops a part such as its thinking.

The template is run on an outline of the conversation, in which a unique label stands for each text. Looking
for the texts themselves would not do: a template may trim them, and they may appear in other messages too.
"""

from collections.abc import Sequence

from rlvr.models.chat import ChatFormat
from rlvr.types import Message, Tool

TEXT_KEYS = ("content", "reasoning_content")


class Outline:
    """A conversation as the template renders it, with a label in place of each text."""

    def __init__(self, chat: ChatFormat, messages: list[Message], tools: Sequence[Tool]) -> None:
        self._chat = chat
        self._messages = messages
        self._text = chat.text([self._labelled(index) for index in range(len(messages))], tools)

    def keeps(self, index: int) -> bool:
        """Tell whether the template writes all of the reply at `index`, and ends it with a stop token."""
        previous_offset = self._text.find(self._label("content", index - 1))
        next_offset = self._text.find(self._label("content", index + 1))
        if not 0 <= previous_offset < next_offset:
            return False
        if not self._chat.stop.search(self._text, previous_offset, next_offset):
            return False

        reply = self._messages[index]
        return all(self._label(key, index) in self._text for key in TEXT_KEYS if reply.get(key))

    def _labelled(self, index: int) -> Message:
        """Copy a message, with labels for its texts."""
        message = dict(self._messages[index])
        for key in TEXT_KEYS:
            if message.get(key):
                message[key] = self._label(key, index)
        if message["role"] != "assistant":  # Even if it is empty, it must show where a reply starts or ends.
            message["content"] = self._label("content", index)
        return message

    def _label(self, key: str, index: int) -> str:
        """Return the label for one text of one message. The mark is random, so no message can spell it."""
        return f"{self._chat.mark}-{key}-{index}-"

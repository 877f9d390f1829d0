"""Run a chat template on messages that have images.

Everything before this step sees a message as one text, with a label for each image. The template gets the
typed parts that it knows, and the placeholders that it writes for them become those labels again.
"""

import re
from collections.abc import Callable

from rlvr.image_files import ImageError
from rlvr.types import Message

Apply = Callable[[list[Message]], str]
"""Runs the template, with its tools and options."""


class ImageTemplate:
    """What a vision model's template does with typed parts. `ChatTemplate` finds that out.

    Args:
        placeholder: The text of the token that the template writes for an image.
        labels: Finds the labels of images.
    """

    def __init__(self, placeholder: str, labels: re.Pattern[str]) -> None:
        self.placeholder = placeholder
        self._labels = labels
        self.needs_parts = False
        """Whether it takes even a plain text only as a list of parts, as SmolVLM2's does."""
        self.roles_with_parts: set[str] = set()
        """The roles whose parts it writes. In any other's text, an image is given as its `spelling`."""
        self.spelling = ""
        """What it writes for an image: the placeholder, and any tokens around that."""

    def text(self, apply: Apply, messages: list[Message]) -> str:
        """Return the template's text, with each image's label in the place of its placeholder."""
        labels = [label for message in messages for label in self._labels.findall(message["content"])]
        text = apply([message | {"content": self._content(message)} for message in messages])
        if not labels:
            return text

        first, *others = text.split(self.placeholder)
        if len(others) != len(labels):
            raise ImageError(
                f"The chat template writes {len(others)} of {len(labels)} images. "
                "Set model.chat_template to one that takes parts of the type `image`."
            )
        return first + "".join(label + after for label, after in zip(labels, others, strict=True))

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        """Return a message's content as the template takes it."""
        pieces = self._labels.split(message["content"])
        if len(pieces) == 1:
            return [{"type": "text", "text": pieces[0]}] if self.needs_parts else pieces[0]
        if not self.needs_parts and message["role"] not in self.roles_with_parts:
            return self.spelling.join(pieces[::2])
        return [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]

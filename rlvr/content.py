"""The content of a message: a text or, only if it has an image, a list of OpenAI's content parts.

An image's part is `{"type": "image_url", "image_url": {"url": image.url}}`. So a task's messages can be sent
to the policy as they are, and are small as JSON.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rlvr.images import Image, ImageUrl

Content = str | list[dict[str, Any]]

IMAGE_MARKER = "<image>"
"""Where an image stands in a text: in verl's data, and in ours where only text can be shown."""


def content_of(pieces: Iterable[str | Image]) -> Content:
    """Join texts and images into a message's content."""
    parts: list[dict[str, Any]] = []
    for piece in pieces:
        if isinstance(piece, Image):
            parts.append({"type": "image_url", "image_url": {"url": piece.url}})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += piece
        elif piece:
            parts.append({"type": "text", "text": piece})

    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def pieces_of(content: Content) -> list[str | Image]:
    """Undo `content_of`."""
    if isinstance(content, str):
        return [content]
    return [part["text"] if part["type"] == "text" else Image.of(_url(part)) for part in content]


def text_of(content: Content, image: str = IMAGE_MARKER) -> str:
    """Return a content as text, with a marker for each image. It may be one that was read from a run."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] if part["type"] == "text" else image for part in content)


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """Return the images of some messages, in order."""
    images = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            images += [url.image for url in map(_url, content) if isinstance(url, ImageUrl)]
    return images


def _url(part: Any) -> Any:
    """Return the URL of an image's part, or None for any other value."""
    image_url = part.get("image_url") if isinstance(part, dict) else None
    return image_url.get("url") if isinstance(image_url, dict) else None

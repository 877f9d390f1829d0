"""The content of a message: a text or, only if it has an image, a list of OpenAI's content parts.

An image's part is `{"type": "image_url", "image_url": {"url": image.url}}`. So a task's messages can be sent
to the policy as they are, and are small as JSON.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from rlvr.images import Image, ImageUrl

Content = str | list[dict[str, Any]]

IMAGE_MARKER = "<image>"
"""Where an image stands in a text: in verl's data, and in ours where only text can be shown."""
IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
"""The types of an image's part, in transformers', OpenAI's, Anthropic's and vLLM's messages."""


def content_of(pieces: Iterable[str | Image]) -> Content:
    """Join texts and images into a message's content."""
    parts: list[dict[str, Any]] = []
    for piece in pieces:
        if isinstance(piece, Image):
            parts.append(image_part(piece))
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += piece
        elif piece:
            parts.append({"type": "text", "text": piece})

    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def image_part(image: Image) -> dict[str, Any]:
    """Return the part that stands for an image."""
    return {"type": "image_url", "image_url": {"url": image.url}}


def pieces_of(content: Content) -> list[str | Image]:
    """Undo `content_of`."""
    if isinstance(content, str):
        return [content]
    return [part["text"] if part["type"] == "text" else Image.of(url_of(part)) for part in content]


def joined(contents: Iterable[Content], separator: str = "") -> Content:
    """Join contents, as `str.join` does texts."""
    pieces = []
    for content in contents:
        pieces += [separator, *pieces_of(content)]
    return content_of(pieces[1:])


def text_of(content: Content) -> str:
    """Return a content as text, with a marker for each image. It may be one that was read from a run."""
    if not isinstance(content, list):
        return str(content)
    return "".join(
        part.get("text", IMAGE_MARKER) if isinstance(part, dict) else str(part) for part in content
    )


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """Return the images of some messages, in order."""
    images = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            images += [url.image for url in map(url_of, content) if isinstance(url, ImageUrl)]
    return images


def with_urls(messages: Iterable[dict[str, Any]], url: Callable[[Image], str]) -> list[dict[str, Any]]:
    """Copy messages with another URL for each image, for a reader outside the run."""

    def rewritten(part: Any) -> Any:
        own_url = url_of(part)
        return part | {"image_url": {"url": url(own_url.image)}} if isinstance(own_url, ImageUrl) else part

    return [
        message | {"content": list(map(rewritten, message["content"]))} if images_in([message]) else message
        for message in messages
    ]


def url_of(part: Any) -> Any:
    """Return the URL of an image's part, or None for any other value."""
    image_url = part.get("image_url") if isinstance(part, dict) else None
    return image_url.get("url") if isinstance(image_url, dict) else None


def is_image_part(part: Any) -> bool:
    """Tell whether a part of a message is an image, in any library's notation. Qwen's may have no type."""
    if not isinstance(part, dict):
        return False
    return part["type"] in IMAGE_PARTS if part.get("type") else "image" in part or "image_url" in part


def source_of(value: Any) -> Any:
    """Return what a part, or a data set's cell, gives as its image. One that only marks a place has None."""
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":  # Anthropic's `source`.
        return f"data:image;base64,{value.get('data')}"
    if isinstance(value.get("bytes") or value.get("base64"), str):  # JSON has no bytes.
        return f"data:image;base64,{(value.get('bytes') or value['base64']).rpartition(',')[2]}"
    for key in ("bytes", "image", "image_pil", "image_url", "source", "url", "path", "src"):
        if value.get(key) is not None:
            return source_of(value[key])
    return None


def is_pixels(value: Any) -> bool:
    """Tell whether a value is an image that Python code has in hand, and not a text that names one."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject  # pandas gives a list of messages as an array.
    return is_image_object(value) or isinstance(value, ImageUrl | bytes | PurePath)


def is_image_object(value: Any) -> bool:
    """Tell whether a value is an `Image` or one of PIL's, and so cannot be meant as anything else."""
    pillow = sys.modules.get("PIL.Image")  # If nobody has imported it, nobody has one of its images.
    return isinstance(value, Image) or (pillow is not None and isinstance(value, pillow.Image))


def has_pixels(value: Any) -> bool:
    """Tell whether users' code has put an image into a content."""
    pieces = value if isinstance(value, list | tuple) else [value]
    return any(is_pixels(source_of(piece) if is_image_part(piece) else piece) for piece in pieces)


def given_content(value: Any) -> Content:
    """Read a content that users' code has made: an image, or a list of texts, images and typed parts."""
    pieces = []
    for piece in value if isinstance(value, list | tuple) else [value]:
        if is_image_part(piece) or is_pixels(piece):
            pieces.append(Image.of(source_of(piece)))
        elif isinstance(piece, dict) and isinstance(piece.get("text"), str):
            pieces.append(piece["text"])
        elif isinstance(piece, str):
            pieces.append(piece)
        else:
            raise ValueError(f"a message has {str(piece)[:60]}, which is neither text nor an image")
    return content_of(pieces)


def given_prompt(prompt: Any) -> Any:
    """Return a prompt with its images as parts. One that has none is returned as it is."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(map(_is_text_message, prompt)):
        return prompt
    if has_pixels(prompt):
        return [{"role": "user", "content": given_content(prompt)}]
    if not isinstance(prompt, list) or not any(map(_shows_pixels, prompt)):
        return prompt
    return [
        message | {"content": given_content(message["content"])} if _shows_pixels(message) else message
        for message in prompt
    ]


def _is_text_message(message: Any) -> bool:
    """Tell whether a value is a message of plain text, as nearly all are."""
    return isinstance(message, dict) and isinstance(message.get("content"), str)


def _shows_pixels(message: Any) -> bool:
    """Tell whether a message has an image, and so may need rewriting."""
    content = message.get("content") if isinstance(message, dict) else None
    return not isinstance(content, str) and has_pixels(content)

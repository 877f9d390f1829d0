"""Send a prompt with images to vLLM, which takes those only on its route for token ids in and out.

The server is given one placeholder for each image, and expands it with a processor of its own. It returns
the result, and that must be the very ids that the trainer will read.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np
import orjson

from rlvr.errors import RunError
from rlvr.images import PlacedImage, collapsed
from rlvr.tokens import TokenArray

IMAGES_AT_ONCE = 16
"""How many images are being read and sent to one server at a time."""


async def streamed_body(
    fields: dict[str, Any], ids: TokenArray, images: Sequence[PlacedImage], slots: asyncio.Semaphore
) -> AsyncIterator[bytes]:
    """Yield a request's JSON an image at a time, so that it holds no pixels while it waits for its reply.

    Args:
        fields: All but the prompt.
        ids: The expanded prompt.
        images: Its images.
        slots: One is held for as long as an image is in memory.
    """
    prompt = {"token_ids": np.ascontiguousarray(collapsed(ids, images)), "return_token_ids": True}
    start = orjson.dumps(fields | prompt, option=orjson.OPT_SERIALIZE_NUMPY)
    yield start.removesuffix(b"}") + b',"content_parts":['
    for index, placed in enumerate(images):
        async with slots:
            yield await asyncio.to_thread(_part, placed)
        # The reader keeps the last piece that it was given, so that is never an image.
        yield b"," if index + 1 < len(images) else b"]}"


def check_expansion(reply: dict[str, Any], ids: TokenArray, section: str) -> None:
    """Refuse a reply for which the server has given the images other tokens than we have."""
    theirs = reply.get("prompt_token_ids") or []
    if ids != theirs:
        raise RunError(
            f"vLLM expanded a prompt with images to other tokens ({len(theirs)}) than transformers "
            f"({len(ids)}). Check model.processor_args and {section}.vllm.args, and that the server's model "
            "has the policy's processor."
        )


def _part(placed: PlacedImage) -> bytes:
    """Return an image as JSON. By its `uuid` the server knows it again, without hashing its pixels."""
    return orjson.dumps({"type": "image_url", "url": placed.image.data_url(), "uuid": placed.image.hash})

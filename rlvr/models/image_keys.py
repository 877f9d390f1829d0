"""Make the tokens of different images differ, so that whatever shares prefixes can tell them apart.

Two images of one size have the same token ids. So the token tree and the embedded engine's caches work on
*keys*. A text token's key is its id. The key of an image's token is negative, and says which image it is of
and which of its tokens it is. `Tower.inputs` turns any stretch of keys back into what the model takes.
"""

import functools
from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from rlvr.errors import RunError
from rlvr.images import Image, PlacedImage
from rlvr.tokens import TokenArray

HASH_DIGITS = 11
"""So many hex digits of an image's hash are its number. With the offset, that is 62 bits."""
OFFSETS = 2**18
"""The most tokens of one image."""
REMEMBERED_IMAGES = 1024

_by_number: "WeakValueDictionary[int, Image]" = WeakValueDictionary()
"""The images that have been given keys, for as long as a sample or a request holds them."""


def keyed(ids: Sequence[int], images: Sequence[PlacedImage]) -> TokenArray:
    """Return a prompt's keys. Without images, those are its ids."""
    ids = TokenArray.of(ids)
    if not images:
        return ids

    keys = TokenArray()
    done = 0
    for placed in images:
        keys += ids[done : placed.start]
        keys += _keys_of(_number_of(placed.image), placed.length)
        done = placed.stop
    return keys + ids[done:]


def split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each key of an image's token, return the image's number and the token's offset in the image."""
    return np.divmod(-1 - keys, OFFSETS)


def image_numbered(number: int) -> Image:
    """Return the image that a number from `split_keys` stands for."""
    return _by_number[int(number)]


def _number_of(image: Image) -> int:
    """Return an image's number, which is the same in every process."""
    number = int(image.hash[:HASH_DIGITS], base=16)
    other = _by_number.setdefault(number, image)
    if other.hash != image.hash:
        raise RunError(f"The hashes of {image} and {other} start alike. Save one of the two anew.")
    return number


@functools.lru_cache(REMEMBERED_IMAGES)  # The calls of a group then share one array.
def _keys_of(number: int, length: int) -> TokenArray:
    """Return the keys of an image's tokens."""
    return TokenArray((-1 - (number * OFFSETS + np.arange(length)),))

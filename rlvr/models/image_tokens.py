"""The tokens of a prompt's images.

While a prompt is text, each image is a label in it, with the image's hash and size. So two prompts are the
same text only if they have the same images, and whatever compares or caches texts tells images apart.
"""

import re
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from rlvr.errors import first_line
from rlvr.image_files import ImageError
from rlvr.images import URL_SCHEME, Image, PlacedImage
from rlvr.models.image_processor import REMEMBERED_SIZES, ImageProcessor

T = TypeVar("T")


class ImageTokens:
    """Turns images into labels, and labels into the ids that the model's processor gives.

    Args:
        processor: The model's.
        mark: A random text that no message contains.
    """

    def __init__(self, processor: ImageProcessor, mark: str) -> None:
        self._processor = processor
        self._lock = threading.Lock()  # The processor has a tokenizer, which takes one text at a time.
        # The event loop finds a known size here, without waiting for a thread that is at work on a new one.
        self._ids_of_size = lru_cache(REMEMBERED_SIZES)(partial(self._ask, processor.expansion))
        self._mark = mark
        self.placeholder_id = processor.placeholder_id
        self.labels = re.compile(rf"({mark}<\w+ \d+ \d+>)")
        """A pattern that finds the labels. `split` gives the texts and the labels by turns."""

    def label(self, image: Image) -> str:
        """Return the text that stands for an image."""
        return f"{self._mark}<{image.hash} {image.width} {image.height}>"

    def ids(self, label: str) -> tuple[int, ...]:
        """Return the tokens of the image that a label stands for."""
        _, width, height = self._fields(label)
        return self._ids_of_size(int(width), int(height))

    def count(self, image: Image) -> int:
        """Return the number of an image's tokens, quickly enough for all of a data set's."""
        return self._ask(self._processor.most_tokens, image.width, image.height)

    def _ask(self, method: Callable[[int, int], T], width: int, height: int) -> T:
        """Ask the processor about an image of some size."""
        try:
            with self._lock:
                return method(width, height)
        except ValueError as error:
            raise ImageError(
                f"The image of {width}x{height} is refused by the model's processor ({first_line(error)}). "
                "Crop or pad it."
            ) from error

    def placed(self, text: str, ids: Sequence[int]) -> tuple[PlacedImage, ...]:
        """Find the images of a prompt's text in its ids. Until the last, only they have the placeholder."""
        labels = self.labels.findall(text)
        if not labels:
            return ()

        placeholders = np.flatnonzero(np.asarray(ids) == self.placeholder_id)
        images = []
        seen = 0
        for label in labels:
            expansion = self.ids(label)
            start = int(placeholders[seen]) - expansion.index(self.placeholder_id)
            image = Image.of(URL_SCHEME + self._fields(label)[0])  # Its message keeps it in use.
            images.append(PlacedImage(image, start, len(expansion), self.placeholder_id))
            seen += expansion.count(self.placeholder_id)
        return tuple(images)

    def _fields(self, label: str) -> list[str]:
        """Return the hash, the width and the height in a label."""
        return label.removeprefix(self._mark).strip("<>").split()

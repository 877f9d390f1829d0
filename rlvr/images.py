"""Images, and where their tokens lie in a prompt.

An `Image` is known by the hash of its file, which stays on a disk until the pixels are needed. Equal files
give the same object, so a group's episodes, their calls and the samples made of those all share one.
"""

import copyreg
import hashlib
import io
import os
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import pybase64

from rlvr import image_files
from rlvr.image_files import ImageError, Source
from rlvr.tokens import TokenArray

if TYPE_CHECKING:
    import PIL.Image

HASH_CHARACTERS = 32
URL_SCHEME = "rlvr-image:"
RECENT_CONVERSIONS = 16

_in_use: "WeakValueDictionary[str, Image]" = WeakValueDictionary()
"""The images that anything in this process still refers to, by their hashes."""
_in_use_lock = threading.Lock()


class Image:
    """A picture in a task, in a tool's result or in an environment's observation. Make one with `of`.

    Example:
        `rlvr.Task([rlvr.Image.of("cat.png"), "What is this?"], reference="a cat")`
    """

    __slots__ = ("__dict__", "__weakref__", "_source")  # So `vars` shows only what JSON can hold.

    def __init__(self, hash_: str, width: int, height: int, source: Source) -> None:
        self.hash = hash_
        """A hash of the file's bytes. A run stores the image under it."""
        self.width = width
        """In pixels, once the image is turned upright."""
        self.height = height
        """In pixels, once the image is turned upright."""
        self._source = source

    @classmethod
    def of(cls, value: Any) -> "Image":
        """Make an image of a path, a file's bytes, a data URL, a PIL image or an array of pixels."""
        if isinstance(value, Image):
            return value
        if isinstance(value, ImageUrl):
            return value.image
        if isinstance(value, str) and value.startswith(URL_SCHEME):
            return _known(value)

        if isinstance(value, str) and value[:5].lower() == "data:":
            data = image_files.from_data_url(value)
        elif isinstance(value, str) and value.startswith(("http://", "https://")):
            raise ImageError(f"The image {value[:100]} is a URL, which is not fetched. Download it first.")
        elif isinstance(value, str | os.PathLike):
            path = Path(os.path.expanduser(value))  # noqa: PTH111 - Path's own raises at a name like ~a.png
            data = image_files.read(path)  # It is copied: a tool may write it again.
        elif isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
        else:
            data = image_files.from_pixels(value)
        return _image_of(data)

    @property
    def url(self) -> "ImageUrl":
        """A short URL for the `image_url` of a request to the policy. Only this run's gateway knows it."""
        return ImageUrl(self)

    def data_url(self) -> str:
        """Return a URL that holds the whole image as the policy sees it, for any other API."""
        media_type, data = _conversion_of(self.hash).plain(self)
        return f"data:{media_type};base64,{pybase64.b64encode_as_string(data)}"

    def pil(self) -> "PIL.Image.Image":
        """Decode the image as the policy sees it: upright, in RGB, and on white where it is transparent."""
        return image_files.decode(self.read_bytes())

    def read_bytes(self) -> bytes:
        """Return the file as it was given."""
        if not isinstance(self._source, Path):
            return self._source.read_bytes()
        data = image_files.read(self._source)
        if _hash(data) != self.hash:
            raise ImageError(f"The image {self._source} has changed since it was first read. Put it back.")
        return data

    def __repr__(self) -> str:
        return f"Image({self.width}x{self.height}, {self.hash})"

    def __deepcopy__(self, _: object) -> "Image":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The reader may be on another node. A pickle holds an object once, however many samples refer to it.
        return _unpickled, (self.hash, self.width, self.height, self.read_bytes())


class ImageUrl(str):
    """The URL by which a message refers to an image. It keeps the image alive, and JSON sees a short text."""

    image: Image

    def __new__(cls, image: Image) -> "ImageUrl":
        """Make the URL of an image."""
        url = super().__new__(cls, URL_SCHEME + image.hash)
        url.image = image
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageUrl, (self.image,)


@dataclass
class _Conversion:
    """The PNG that is sent in the place of an image's own file. The requests of a group make it once."""

    png: bytes = b""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def plain(self, image: Image) -> tuple[str, bytes]:
        """Return what `image_files.plain` does."""
        with self.lock:
            if self.png:
                return "image/png", self.png
            given = image.read_bytes()
            media_type, data = image_files.plain(given)
            if data is not given:
                self.png = data
            return media_type, data


@lru_cache(RECENT_CONVERSIONS)
def _conversion_of(_hash: str) -> _Conversion:
    """Return the conversion of the image with this hash."""
    return _Conversion()


@dataclass(frozen=True)
class PlacedImage:
    """An image at its place in a prompt.

    A chat template writes one placeholder for an image, which the model's processor expands to many tokens.
    Calls, requests and samples all hold the expanded ids. Those are the same for any image of the same size.
    """

    image: Image
    start: int
    """The index of the expansion's first token."""
    length: int
    """The number of its tokens, with any that the processor puts around and between the patches."""
    placeholder: int
    """The id of the one token that was expanded."""

    @property
    def stop(self) -> int:
        """The index of the first token after the expansion."""
        return self.start + self.length

    def moved(self, tokens: int) -> "PlacedImage":
        """Return the image as it lies once so many tokens are put before its prompt."""
        return replace(self, start=self.start + tokens)


def collapsed(ids: TokenArray, images: Sequence[PlacedImage]) -> TokenArray:
    """Return a prompt with one placeholder for each image, as a server takes it that expands them itself."""
    short = TokenArray()
    done = 0
    for placed in images:
        short += ids[done : placed.start]
        short += [placed.placeholder]
        done = placed.stop
    return short + ids[done:]


def check_pixels(image: Image, limit: int) -> None:
    """Refuse an image that has more pixels than `data.max_image_pixels`."""
    if image.width * image.height > limit:
        raise ImageError(
            f"The image of {image.width}x{image.height} has more pixels than data.max_image_pixels={limit}. "
            "Scale it down, or raise that."
        )


def pickle_by_reference(value: Any) -> tuple[bytes, tuple[Image, ...]]:
    """Pickle a value without its images' bytes. This process can unpickle it while it keeps the images."""
    if not _in_use:  # This is quicker, which counts for a million tasks of text.
        return pickle.dumps(value), ()
    images = []

    def reference(image: Image) -> tuple[Any, ...]:
        images.append(image)
        return _known, (str(image.url),)

    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {**copyreg.dispatch_table, Image: reference}
    pickler.dump(value)
    return file.getvalue(), tuple(images)


def image_at(path: Path) -> Image:
    """Make an image of a data set's file. It is not copied, so it has to stay as it is during the run."""
    return _image_of(image_files.read(path), path.absolute())


def _image_of(data: bytes, path: Path | None = None) -> Image:
    """Check a file and return its image. Without the `path` that it was read from, its bytes are spooled."""
    hash_ = _hash(data)
    known = _in_use.get(hash_)
    if known:
        return known
    width, height = image_files.checked_size(data, path)
    return _shared(Image(hash_, width, height, path or image_files.spool(data)))


def _hash(data: bytes) -> str:
    """Return the hash by which a file is known."""
    return hashlib.sha256(data).hexdigest()[:HASH_CHARACTERS]


def _shared(image: Image) -> Image:
    """Return the one object that stands for an image in this process."""
    with _in_use_lock:
        return _in_use.setdefault(image.hash, image)


def _known(url: str) -> Image:
    """Return the image whose `url` has come back as plain text."""
    image = _in_use.get(url.removeprefix(URL_SCHEME))
    if image is None:
        raise ImageError(f"No image in use has the URL {url[:80]}. Send the image itself, as a data URL.")
    return image


def _unpickled(hash_: str, width: int, height: int, data: bytes) -> Image:
    """Make an image that another process has already checked."""
    return _in_use.get(hash_) or _shared(Image(hash_, width, height, image_files.spool(data)))

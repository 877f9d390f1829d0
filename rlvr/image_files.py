"""Read, check and decode the files of images, and keep those that came as bytes out of memory.

Every part of a run decodes with `decode`, or is sent what `plain` gives. So the engine, the trainer and the
reader of a report all see the same pixels. Pillow is imported on use, since most runs have no image.
"""

import binascii
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pybase64

from rlvr.errors import RunError, first_line, writing_to

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow reads more, but some of those by running another program."""
EXIF_ORIENTATION = 0x0112
SIDEWAYS = (5, 6, 7, 8)
"""The orientations of a photo whose width and height are swapped in its file."""
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What turns a photo of each orientation upright."""
PNG_ORIENTATION_CHUNKS = (b"eXIf", b"XML:com.adobe.xmp", b"Raw profile type exif")
"""Where Pillow finds a PNG's orientation. Asking for that decodes the file, so these are looked for first."""
MAX_FILE_BYTES = 2**28
SPOOL_FILE_BYTES = 2**30
"""Each such file stays open while any of its images is in use, and a process may open only about 1,000."""


class ImageError(RunError):
    """An image cannot be used. Whoever knows where it came from adds that to the message."""


@contextmanager
def at_place(place: str) -> Iterator[None]:
    """Put a place, such as a file's row, before any complaint about an image in the block."""
    try:
        yield
    except ImageError as error:
        message = str(error)
        raise RunError(f"{place}: {message[0].lower()}{message[1:]}") from None


def read(path: Path) -> bytes:
    """Read an image's file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise ImageError(
                f"The image {path} is no file of up to {MAX_FILE_BYTES >> 20} MiB. Mend its path."
            )
        return path.read_bytes()
    except FileNotFoundError:
        raise ImageError(f"The image {str(path)[:300]} does not exist. Mend its path.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"The image {str(path)[:300]} cannot be read ({reason}). Mend its path.") from None


def from_data_url(url: str) -> bytes:
    """Return the file in a URL such as `data:image/png;base64,iVBOR...`."""
    header, _, encoded = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return pybase64.b64decode(encoded + "==")  # Some encoders leave the padding out.
    except (binascii.Error, ValueError):
        pass
    raise ImageError("The image's data URL is broken. Write it as data:image/png;base64,... and whole.")


def from_pixels(pixels: Any) -> bytes:
    """Return a PIL image, or an array of height x width x colours such as a game's frame, as a PNG file."""
    import PIL.Image

    try:
        if isinstance(pixels, np.ndarray):
            pixels = PIL.Image.fromarray(pixels)
        if isinstance(pixels, PIL.Image.Image):
            return _as_png(_as_seen(pixels))
    except (OSError, TypeError, ValueError) as error:
        raise ImageError(f"The image's pixels cannot be read ({first_line(error)}).") from None
    raise ImageError(
        f"A value of type {type(pixels).__name__} is no image. Give a path, bytes, a data URL or a PIL image."
    )


def checked_size(data: bytes, path: Path | None) -> tuple[int, int]:
    """Check that a file is a whole image, as cheaply as its format allows. Return its upright size."""
    import PIL.Image

    name = f"The image {path}" if path else "The image"
    try:
        image = _open(data)
        width, height = image.size
        if image.format == "PNG" and not _may_have_orientation(data):
            image.verify()  # Its checksums tell, without decoding.
            return width, height
        if image.format != "TIFF" and image.getexif().get(EXIF_ORIENTATION) in SIDEWAYS:
            width, height = height, width  # Pillow does this itself for a TIFF.
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()
        return width, height
    except PIL.Image.DecompressionBombError:
        raise ImageError(f"{name} has too many pixels to be decoded. Scale it down.") from None
    except PIL.UnidentifiedImageError:
        found = f"it starts with {data[:16]!r}" if data else "it is empty"
        raise ImageError(f"{name} is in no known format: {found}. Save it as PNG or JPEG.") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise ImageError(f"{name} is broken ({first_line(error)}). Save or download it again.") from None


def decode(data: bytes) -> "PIL.Image.Image":
    """Decode a file, or its first frame, as a viewer shows it."""
    return _as_seen(_open(data))


def plain(data: bytes) -> tuple[str, bytes]:
    """Return the media type and the bytes of a file in which any program finds the pixels of `decode`."""
    image = _open(data)
    is_common = image.format in ("PNG", "JPEG") and not getattr(image, "is_animated", False)
    is_opaque_rgb = image.mode == "RGB" and not image.has_transparency_data
    may_be_turned = image.format == "JPEG" or _may_have_orientation(data)
    is_turned = may_be_turned and image.getexif().get(EXIF_ORIENTATION, 1) != 1
    if is_common and is_opaque_rgb and not is_turned:
        return f"image/{str(image.format).lower()}", data
    return "image/png", _as_png(_as_seen(image))


def format_of(data: bytes) -> str:
    """Return which of `FORMATS` a file has."""
    format_ = str(_open(data).format)
    return "JPEG" if format_ == "MPO" else format_  # A phone's photo, with a second picture inside.


def is_image(data: bytes) -> bool:
    """Tell whether a file is meant as an image, even if it is broken after its header."""
    import PIL.Image

    try:
        _open(data)
    except Exception as error:
        return not isinstance(error, PIL.UnidentifiedImageError)
    return True


def _may_have_orientation(png: bytes) -> bool:
    """Tell, without decoding it, whether a PNG may say that it is turned."""
    return any(chunk in png for chunk in PNG_ORIENTATION_CHUNKS)


def _open(data: bytes) -> "PIL.Image.Image":
    """Read a file's header."""
    import PIL.Image

    return PIL.Image.open(io.BytesIO(data), formats=FORMATS)


def _as_seen(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Return a copy of an image that is upright, in RGB, and on white where it is transparent."""
    import PIL.Image

    # Pillow's `exif_transpose` also writes the EXIF anew, and fails at a tag of the wrong type.
    image.load()  # This turns a TIFF.
    turn = TURNS.get(image.getexif().get(EXIF_ORIENTATION, 1))
    if turn:
        image = image.transpose(PIL.Image.Transpose[turn])
    if image.mode.startswith(("I", "F")):
        image = PIL.Image.fromarray(_in_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # A colour profile or a transparent colour no longer fits these pixels.
    return image


def _in_8_bits(grey: np.ndarray) -> np.ndarray:
    """Scale deeper shades of grey down. Pillow would clip them, and leave a 16-bit scan nearly all white."""
    grey = np.nan_to_num(grey)
    brightest = grey.max()
    if grey.dtype.kind == "f" and brightest <= 1:
        white = 1
    elif grey.dtype.itemsize > 2 and brightest <= 255:
        white = 255
    else:
        white = max(65535, brightest)
    return (grey.clip(0) * (255 / white)).round().astype(np.uint8)


def _as_png(image: "PIL.Image.Image") -> bytes:
    """Encode an image without loss, and quickly."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


class _SpoolFile:
    """A temporary file without a name. Its space is freed with its last image, or when the process ends."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        self.size = 0
        self.writer = os.getpid()
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True)
class Spooled:
    """Some bytes in a temporary file."""

    spool_file: _SpoolFile
    offset: int
    length: int

    def read_bytes(self) -> bytes:
        """Read them. Any thread may."""
        return os.pread(self.spool_file.file.fileno(), self.length, self.offset)


Source = Path | Spooled
"""Where the file of an image is."""

_spool_file: _SpoolFile | None = None
_spool_lock = threading.Lock()


def spool(data: bytes) -> Spooled:
    """Move bytes to the temporary folder. A data set's images, or a step's frames, may not fit in RAM."""
    global _spool_file
    with _spool_lock, writing_to(Path(tempfile.gettempdir())):
        current = _spool_file
        # A forked process must not write where its parent does.
        if current is None or current.size >= SPOOL_FILE_BYTES or current.writer != os.getpid():
            current = _spool_file = _SpoolFile()
        current.file.seek(current.size)
        current.file.write(data)
        current.file.flush()
        current.size += len(data)
        return Spooled(current, current.size - len(data), len(data))

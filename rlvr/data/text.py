"""Read a text file in pieces, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from rlvr.errors import RunError

log = logging.getLogger(__name__)

MAX_ROW = 2**27
"""The most characters in one row."""
PIECE = 2**20
"""The most characters that are read at a time."""

SEARCHED_BYTES = 2**30
"""How far a file is searched for a byte that is not ASCII. A small gzip file can unpack almost endlessly."""
BLOCK_BYTES = 2**16

GZIP_MAGIC = b"\x1f\x8b"


def open_bytes(path: Path) -> IO[bytes] | Any:
    """Open a file, and unpack it if it is gzipped."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == GZIP_MAGIC
    return gzip.open(path) if is_gzipped else path.open("rb")


def too_long(place: str) -> RunError:
    """Return the error for a row that is over the limit."""
    return RunError(
        f"{place}: the row has over {MAX_ROW:,} characters. Shorten it, or close its quote or bracket."
    )


def read_pieces(path: Path) -> Iterator[str]:
    r"""Yield the lines of a text file, with `\n` for any line end. A long line comes in several pieces."""
    line = 1
    try:
        encoding = _encoding(path)
        with io.TextIOWrapper(open_bytes(path), encoding) as file:
            for piece in iter(partial(file.readline, PIECE), ""):
                if "\0" in piece:
                    raise RunError(
                        f"{path}, line {line}: this is not text. Save it as JSONL, CSV or parquet."
                    )
                # Files that were joined with `cat` have a byte-order mark where each of them starts.
                yield piece.removeprefix("\ufeff")
                if piece.endswith("\n"):
                    line += 1
    except UnicodeDecodeError as error:
        # The decoder works some lines ahead of those that have been yielded.
        line += error.object.count(b"\n", 0, error.start)
        raise RunError(
            f"{path}, line {line}: this is broken, or in another encoding than the text before it. "
            "Save the whole file as UTF-8."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunError(f"{path}: the gzip data is broken ({error}). Copy it again.") from error


def _encoding(path: Path) -> str:
    """Return a file's encoding: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    sample = _sample(path)
    # Only one form of Unicode competes, since almost any bytes are valid UTF-16.
    candidates = [json.detect_encoding(sample).removesuffix("-sig"), "cp1252"]
    # With `chunk_size=0` the library asks only whether the bytes are valid, and not whether the text looks
    # like prose. Formulas, emoji and code do not, and valid UTF-8 would then lose to Windows-1252.
    match = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if match is None:
        raise RunError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if match.encoding == "cp1252":
        log.warning(f"{path} is not UTF-8, so it is read as Windows-1252.")
    return match.encoding


def _sample(path: Path) -> bytearray:
    """Return a file's first stretch of bytes that are not plain ASCII, such as an accent or UTF-16's zeros.

    Given the whole file, the library would hold it in memory several times over, and would take a UTF-8 file
    with one broken byte for Windows-1252.
    """
    sample = bytearray()
    with open_bytes(path) as file:
        blocks = islice(iter(partial(file.read, BLOCK_BYTES), b""), SEARCHED_BYTES // BLOCK_BYTES)
        for block in dropwhile(_is_plain, blocks):
            # At a multiple of four bytes, and after two ASCII bytes, no encoding is inside a character.
            for start in range(0, len(block), 4):
                word = block[start : start + 4]
                if not sample and _is_plain(word):
                    continue
                sample += word
                if word[-2:].isascii() or len(sample) > MAX_ROW:
                    return sample
    return sample


def _is_plain(data: bytes) -> bool:
    """Tell whether bytes are ASCII text, which says nothing about the encoding."""
    return data.isascii() and b"\0" not in data

"""Read a text file in pieces, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlvr.errors import RunError

log = logging.getLogger(__name__)

MAX_ROW = 2**27
"""Characters in one row."""
PIECE = 2**20

_UNDECODED, _DECODED = re.compile("[\udc80-\udcff]"), re.compile("[^\0-\x7f\udc80-\udcff]")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def open_bytes(path: Path) -> IO[bytes] | Any:
    """Open a file, and unpack it if it is gzipped."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def too_long(place: str) -> RunError:
    """Return the refusal of a row that is over the limit."""
    return RunError(
        f"{place}: the row has over {MAX_ROW:,} characters. Shorten it, or close its quote or bracket."
    )


def read_pieces(path: Path) -> Iterator[str]:
    r"""Yield the lines, each ending in `\n`. A long one comes in several pieces.

    Text that is not UTF-8 is read as Windows-1252. Text that is both is refused.
    """
    line, first_of = 1, dict[str, int]()
    try:
        with open_bytes(path) as raw:
            encoding = _encoding(raw.read(4))
            raw.seek(0)
            file = io.TextIOWrapper(raw, encoding, "surrogateescape" if "8" in encoding else "strict")
            while piece := file.readline(PIECE):
                if "\0" in piece:
                    raise RunError(
                        f"{path}, line {line}: this is not text. Save it as JSONL, CSV or parquet."
                    )
                if not piece.isascii():
                    piece = _repair(piece.removeprefix("\ufeff"), path, line, first_of)
                yield piece
                line += piece.endswith("\n")
    except UnicodeError as error:
        raise RunError(
            f"{path}, line {line}: the encoding is unknown or broken. Save it as UTF-8."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunError(f"{path}, line {line}: the gzip data is broken ({error}). Copy it again.") from error


def _encoding(start: bytes) -> str:
    """Tell the encoding by its byte-order mark, or by the zero bytes of UTF-16."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in start]
    return {(False, True) * 2: "utf-16-le", (True, False) * 2: "utf-16-be"}.get(tuple(zeros), "utf-8")


def _repair(piece: str, path: Path, line: int, first_of: dict[str, int]) -> str:
    """Read bytes that are not UTF-8 as Windows-1252. `first_of` has the first line in each encoding."""
    if _DECODED.search(piece):
        first_of.setdefault("UTF-8", line)
    if not (legacy := _UNDECODED.search(piece)) and "Windows" not in first_of:
        return piece
    if legacy and "Windows" not in first_of and "UTF-8" not in first_of:
        log.warning(f"{path}, line {line}: this is not UTF-8, so the file is read as Windows-1252.")
    first_of.setdefault("Windows", line)
    if "UTF-8" in first_of:
        raise RunError(
            f"{path}, line {first_of['Windows']}: this is not UTF-8, though line {first_of['UTF-8']} is. "
            "Save the whole file in one encoding."
        )
    return piece.encode(errors="surrogateescape").decode("cp1252")

"""Read the records of a run that may be live, or may have been killed in the middle of a line.

Whatever is unfinished at the end of a file is left out, and a missing file reads as an empty one.
"""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rlvr.runs.directory import RunDirectory
from rlvr.types import Metrics

GZIP_WBITS = zlib.MAX_WBITS + 16
"""Tells zlib to expect gzip's header and trailer."""
GZIP_TRAILER_BYTES = 8
BLOCK_BYTES = 2**16


def whole_lines(path: Path) -> Iterator[bytes]:
    """Yield the finished lines of a file, which may be gzipped, without their newlines."""
    with (
        suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error),
        # ISA-L's reader is faster, but drops whole members that come before a cut one.
        gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file,
    ):
        for line in file:
            if line.endswith(b"\n"):
                yield line[:-1]


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each finished line of a JSON Lines file, parsed."""
    return _parse_lines(whole_lines(path))


def read_metrics(directory: RunDirectory) -> list[Metrics]:
    """Return the lines of a run's `metrics.jsonl`."""
    return list(records(directory.path / "metrics.jsonl"))


class Piece(NamedTuple):
    """A part of a file that can be read alone: a line, or a gzip member of lines.

    An uploader remembers a piece by its place and its checksum, and so finds out if a resume has replaced it.
    """

    start: int
    end: int
    checksum: int
    data: bytes
    """The lines, decompressed."""

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield each of the lines, parsed."""
        return _parse_lines(self.data.splitlines())


def pieces(path: Path, start: int = 0) -> Iterator[Piece]:
    """Yield the finished pieces of a file, from the byte `start` on."""
    read_piece = _read_member if path.suffix == ".gz" else _read_line
    with suppress(FileNotFoundError, zlib.error), path.open("rb") as file:
        file.seek(start)
        while True:
            data = read_piece(file)
            if data is None:
                return
            end = file.tell()
            yield Piece(start, end, checksum(path, start, end), data)
            start = end


def checksum(path: Path, start: int, end: int) -> int:
    """Return the checksum of the piece that lies between these bytes now."""
    if path.suffix == ".gz":
        start = end - GZIP_TRAILER_BYTES  # The trailer has a checksum of the member's content.
    with path.open("rb") as file:
        file.seek(start)
        return zlib.crc32(file.read(end - start))


def _parse_lines(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON. One that a killed job left half written is skipped."""
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)


def _read_line(file: BinaryIO) -> bytes | None:
    """Read the next line, or return None if it is unfinished."""
    line = file.readline()
    return line if line.endswith(b"\n") else None


def _read_member(file: BinaryIO) -> bytes | None:
    """Read and decompress the next gzip member, or return None if it is unfinished."""
    decompressor = zlib.decompressobj(GZIP_WBITS)
    parts = []
    while not decompressor.eof:
        block = file.read(BLOCK_BYTES)
        if not block:
            return None
        parts.append(decompressor.decompress(block))

    file.seek(-len(decompressor.unused_data), os.SEEK_CUR)  # The last block may reach into the next member.
    return b"".join(parts)

"""Read the records of a run that may be live, or may have been killed in the middle of a line."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rlvr.runs.directory import RunDirectory
from rlvr.types import Metrics


def whole_lines(path: Path) -> Iterator[bytes]:
    """Yield the finished lines of a file, which may be gzipped or missing."""
    with (
        suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error),
        # ISA-L's reader is faster, but drops whole members that come before a cut one.
        gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file,
    ):
        for line in file:
            if line.endswith(b"\n"):
                yield line[:-1]


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON."""
    for line in whole_lines(path):
        with suppress(ValueError):
            yield json.loads(line)


def read_metrics(directory: RunDirectory) -> list[Metrics]:
    """Read `metrics.jsonl`."""
    return list(records(directory.path / "metrics.jsonl"))


class Piece(NamedTuple):
    """What one append wrote: a line, or a gzip member of lines."""

    start: int
    end: int
    checksum: int
    data: bytes

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the lines that are JSON."""
        for line in self.data.splitlines():
            with suppress(ValueError):
                yield json.loads(line)


def pieces(path: Path, start: int = 0) -> Iterator[Piece]:
    """Yield the finished pieces of a file, from the byte `start` on."""
    read = _member if path.suffix == ".gz" else _line
    with suppress(FileNotFoundError, zlib.error), path.open("rb") as file:
        file.seek(start)
        while (data := read(file)) is not None:
            end = file.tell()
            yield Piece(start, end, checksum(path, start, end), data)
            start = end


def checksum(path: Path, start: int, end: int) -> int:
    """Sum up the piece that is at this place now. A gzip member ends in a checksum of its own."""
    with path.open("rb") as file:
        start = file.seek(end - 8 if path.suffix == ".gz" else start)
        return zlib.crc32(file.read(end - start))


def _line(file: BinaryIO) -> bytes | None:
    """Read a line, if it is whole."""
    return line if (line := file.readline()).endswith(b"\n") else None


def _member(file: BinaryIO) -> bytes | None:
    """Read a gzip member, if it is whole."""
    unzip, parts = zlib.decompressobj(wbits=31), []
    while not unzip.eof and (block := file.read(2**16)):
        parts.append(unzip.decompress(block))
    file.seek(-len(unzip.unused_data), os.SEEK_CUR)
    return b"".join(parts) if unzip.eof else None

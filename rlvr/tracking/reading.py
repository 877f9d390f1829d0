"""Read the records of a run that may be live, or may have been killed in the middle of a line."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvr.runs.directory import RunDirectory
from rlvr.types import Metrics


def whole_lines(path: Path) -> Iterator[bytes]:
    """Yield the finished lines of a file, which may be gzipped or missing."""
    with (
        suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error),
        gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file,
    ):
        rest = b""
        while block := file.read1(2**20):
            *lines, rest = (rest + block).split(b"\n")
            yield from lines


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON."""
    for line in whole_lines(path):
        with suppress(ValueError):
            yield json.loads(line)


def read_metrics(directory: RunDirectory) -> list[Metrics]:
    """Read `metrics.jsonl`."""
    return list(records(directory.path / "metrics.jsonl"))

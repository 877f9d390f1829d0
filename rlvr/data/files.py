"""Read the rows of a file. Its content says whether it is JSON, a table or parquet, whatever its name.

Every row comes with its place, such as "train.csv, line 7", so that a later error can point at it.
"""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rlvr.data.json_rows import json_rows
from rlvr.data.messages import is_turn
from rlvr.data.tables import table_rows
from rlvr.data.text import open_bytes, read_pieces
from rlvr.errors import RunError, first_line

MAX_DEPTH = 100
"""The most levels of nesting in a row. Pickling and hashing a task recurse once for each level."""
PARQUET_BATCH_BYTES = 2**24
PARQUET_BATCH_ROWS = 1024
PARQUET_BUFFER_BYTES = 2**20

PARQUET_MAGIC = b"PAR1"
ZIP_MAGIC = b"PK\3\4"  # An .xlsx workbook is a zip file.
XLS_MAGIC = b"\xd0\xcf\x11\xe0"

Row = dict[str, Any]


def file_rows(path: Path, known: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Yield the place and the values of each row of a file.

    Args:
        path: A JSONL, JSON, CSV, TSV or parquet file, gzipped or not.
        known: The column names by which a table's header is told from a title above it.
    """
    if not path.is_file():
        what = "a folder, not a file" if path.is_dir() else "no file"
        raise RunError(
            f"{path.absolute()} is {what}. A relative path starts at the folder that you launch from, "
            "and a hub data set is {hub: NAME}."
        )

    try:
        with open_bytes(path) as file:
            magic = file.read(4)
        if magic in (ZIP_MAGIC, XLS_MAGIC):
            raise RunError(f"{path} is a workbook or a zip file. Save it as CSV, or unpack it.")

        rows = _parquet_rows(path) if magic == PARQUET_MAGIC else _text_rows(path, known)
        for place, row in rows:
            yield place, checked_row(place, row)
    except (OSError, EOFError, zlib.error) as error:
        raise RunError(f"{path} cannot be read ({first_line(error)}). Check it, or copy it again.") from error


def checked_row(place: str, row: Any) -> Row:
    """Return a row, or refuse it if it is nested too deeply, or is neither a mapping nor a list of turns."""
    if isinstance(row, list) and row and is_turn(row[0]):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise RunError(
            f'{place}: the row is not a JSON object. Write each as {{"question": ..., "answer": ...}}.'
        )

    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            values = container.values() if isinstance(container, dict) else container
            next_level += [value for value in values if isinstance(value, dict | list)]
        if not next_level:
            return row
        level = next_level
    raise RunError(f"{place}: the row is nested too deeply, over {MAX_DEPTH} levels. Flatten it.")


def without_nulls(value: Any) -> Any:
    """Drop the null keys, at any depth, that Arrow adds to a row because other rows have them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _text_rows(path: Path, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Read a text file as JSON or as a table, by the look of its first line that is not blank."""
    pieces = read_pieces(path)
    blank_lines = 0
    for first in pieces:
        if first.strip():
            break
        if first.endswith("\n"):
            blank_lines += 1
    else:
        return

    # The blank lines go back in, because the readers count lines for their messages.
    pieces = chain("\n" * blank_lines, [first], pieces)
    if _is_json(path, first.strip()):
        yield from json_rows(path, pieces)
    else:
        yield from table_rows(path, pieces, known)


def _is_json(path: Path, opening: str) -> bool:
    """Tell whether a file is JSON, from its first line or, where that leaves a doubt, from its name."""
    if opening.startswith(("{", "[{")) or opening == "[":
        return True

    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".json", ".jsonl", ".ndjson"}:
        return True
    # A table's title may start with a bracket too.
    return opening.startswith("[") and not suffixes & {".csv", ".tsv"}


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Read a parquet file in batches, so that only a few megabytes of it are in memory at a time."""
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as file, tempfile.TemporaryFile() as unpacked:
        seekable = file
        if isinstance(file, gzip.GzipFile):
            # Parquet is read from its end, and gzip can only seek by unpacking from the start.
            shutil.copyfileobj(file, unpacked)
            seekable = unpacked

        try:
            table = pyarrow.parquet.ParquetFile(seekable, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
            number = 0
            for batch in table.iter_batches(_rows_per_batch(table)):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield f"{path}, row {number}", without_nulls(row)
        except pyarrow.ArrowException as error:
            raise RunError(f"{path} is broken parquet ({first_line(error)}). Copy it again.") from error


def _rows_per_batch(table: Any) -> int:
    """Return how many rows of a parquet file fit in a batch, going by the row group with the largest rows."""
    row_bytes = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        row_bytes = max(row_bytes, group.total_byte_size // max(1, group.num_rows))
    return min(PARQUET_BATCH_ROWS, PARQUET_BATCH_BYTES // (row_bytes + 1) + 1)

"""Read CSV and TSV as spreadsheets and people write them. Every cell stays text, so 047 stays 047."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from rlvr.data.formats import column_name
from rlvr.data.text import MAX_ROW, too_long
from rlvr.errors import RunError

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,(?:\d{1,2}|\d{4,})")


def table_rows(
    path: Path, pieces: Iterator[str], known: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with its place. The header is the first line with the `known` names of columns."""
    csv.field_size_limit(MAX_ROW)
    lines = _lines(path, pieces)
    start = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for _, line in start):
        return
    index, delimiter, header = _find_header(path, [line for _, line in start], known)
    if above := sum(bool(line.strip(f"{delimiter} \n")) for _, line in start[:index]):
        log.warning(
            f"{path}: the header is on line {index + 1}; the {above} line(s) of text above it are no rows."
        )
    names, warned = list(map(column_name, header)), False
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise RunError(f"{path}, line {index + 1}: two columns are named {twice[0]!r}. Rename one.")
    width = max(place for place, name in enumerate(names, 1) if name)
    for number, line in (lines := chain(start[index + 1 :], lines)):
        place = f"{path}, line {number}"
        if not any(cells := _cells(place, line, lines, delimiter)):
            continue
        if cells[0] == header[0] and cells[:width] == header[:width]:
            log.warning(f"{place} repeats the header, and is no row.")
            continue
        if any(cells[width:]) or any(name in known for name in names[len(cells) :]):
            raise RunError(
                f"{place}: the row has {len(cells)} cell(s), and the header {width}. "
                f"Put quotes around a cell with {delimiter!r} or a line break in it, or remove the line."
            )
        if delimiter == ";" and not warned and (odd := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
            warned = True
            log.warning(
                f"{place}: {odd} is kept as it is, and graded as a list. If it is one number, write a point."
            )
        yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}


def _lines(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Join pieces into numbered lines."""
    number, parts, size = 1, [], 0
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) > MAX_ROW:
            raise too_long(f"{path}, line {number}")
        if piece.endswith("\n"):
            yield number, "".join(parts)
            number, parts, size = number + 1, [], 0
    if parts:
        yield number, "".join(parts)


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's index, its delimiter and its cells. A title may have one name, but not two."""
    best, most = None, 0
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = [
                c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            found = len({name for name in map(column_name, cells) if name in known})
            if (merit := found and found + (sum(map(bool, cells)) > 1) / 2) > most:
                best, most = (index, delimiter, cells), merit
        if most > 2:
            break
    if not best:
        number, line = next((n, line) for n, line in enumerate(lines, 1) if line.strip())
        raise RunError(
            f"{path}, line {number}: {line.strip()[:80]!r} is no header that names a known column. "
            "Add one such as question,answer, or name yours: columns={prompt: NAME, reference: NAME}."
        )
    return best


def _cells(place: str, line: str, more: Iterator[tuple[int, str]], delimiter: str) -> list[str]:
    """Split a row, which inside quotes goes on over more lines."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    taken = []

    def source() -> Iterator[str]:
        yield line
        for _, following in more:
            taken.append(following)
            yield following

    try:
        cells = next(csv.reader(source(), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(place) from None
        if not (cells := _loosely("".join([line, *taken]), delimiter)):
            raise RunError(
                f"{place}: a quote is not closed where its cell ends. "
                "Close it, and double any quote inside a cell."
            ) from None
    return [re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in cells]


def _loosely(text: str, delimiter: str) -> list[str] | None:
    """Split a row that has spaces after its closing quotes, or in TSV, quotes that are just text."""
    tidy = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text)
    with suppress(csv.Error):
        return next(csv.reader([tidy], delimiter=delimiter, skipinitialspace=True, strict=True))
    return text.split("\t") if delimiter == "\t" and "\n" not in text.strip() else None

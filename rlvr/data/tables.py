"""Read CSV and TSV as spreadsheets and people write them. Every cell stays text, so 047 stays 047."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from rlvr.data.columns import column_name
from rlvr.data.text import MAX_ROW, too_long
from rlvr.errors import RunError

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50
"""The header must be among this many first lines."""

_DECIMAL_COMMA = re.compile(r"-?[\d.]+,(?:\d{1,2}|\d{4,})")
"""A number such as 3,5. With exactly three digits after it, the comma is taken to separate thousands."""
_EXCEL_TEXT = re.compile(r'^="(.*)"$')
"""A cell such as ="047", which keeps Excel from reading it as a number."""

NumberedLines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class _Header:
    """A table's header: the number of its line, counted from 1, its delimiter and its cells."""

    line_number: int
    delimiter: str
    cells: list[str]


def table_rows(
    path: Path, pieces: Iterator[str], known: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the place and the cells of each row. An empty cell is left out of its row.

    Args:
        path: The file, for messages.
        pieces: Its text, from `text.read_pieces`.
        known: The column names by which the header is told from a title above it.
    """
    csv.field_size_limit(MAX_ROW)
    lines = _numbered_lines(path, pieces)
    first_lines = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for _, line in first_lines):
        return

    header = _find_header(path, first_lines, known)
    _warn_of_title(path, first_lines, header)
    body = chain(first_lines[header.line_number :], lines)
    yield from _body_rows(path, body, header, known)


def _numbered_lines(path: Path, pieces: Iterator[str]) -> NumberedLines:
    """Join pieces of text into whole lines, and number them from 1."""
    number = 1
    parts = []
    length = 0
    for piece in pieces:
        parts.append(piece)
        length += len(piece)
        if length > MAX_ROW:
            raise too_long(f"{path}, line {number}")
        if piece.endswith("\n"):
            yield number, "".join(parts)
            number += 1
            parts = []
            length = 0
    if parts:
        yield number, "".join(parts)


def _find_header(path: Path, lines: list[tuple[int, str]], known: Collection[str]) -> _Header:
    """Find the line, and the delimiter, that give the most known column names.

    A title may have one such name by chance, so the search stops only at a line with two.
    """
    best = None
    best_names = 0
    best_has_several_cells = False
    for number, line in lines:
        for delimiter in DELIMITERS:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader, [])]
            names = len({column_name(cell) for cell in cells if column_name(cell) in known})

            # Of two lines with equally many names, a lone cell is the more likely to be a title.
            has_several_cells = len([cell for cell in cells if cell]) > 1
            if names and (names, has_several_cells) > (best_names, best_has_several_cells):
                best = _Header(number, delimiter, cells)
                best_names = names
                best_has_several_cells = has_several_cells
        if best_names >= 2:
            break

    if best is None:
        number, line = next((number, line) for number, line in lines if line.strip())
        raise RunError(
            f"{path}, line {number}: {line.strip()[:80]!r} is no header that names a known column. "
            "Add one such as question,answer, or name yours: columns={prompt: NAME, reference: NAME}."
        )
    return best


def _warn_of_title(path: Path, lines: list[tuple[int, str]], header: _Header) -> None:
    """Say how many lines of text lie above the header, since they are not read."""
    above = lines[: header.line_number - 1]
    with_text = [line for _, line in above if line.strip(f"{header.delimiter} \n")]
    if with_text:
        log.warning(
            f"{path}: the header is on line {header.line_number}; "
            f"the {len(with_text)} line(s) of text above it are no rows."
        )


def _body_rows(
    path: Path, lines: NumberedLines, header: _Header, known: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the rows below the header, and refuse one whose cells do not line up with it."""
    names = [column_name(cell) for cell in header.cells]
    repeated = [name for name in names if name and names.count(name) > 1]
    if repeated:
        raise RunError(
            f"{path}, line {header.line_number}: two columns are named {repeated[0]!r}. Rename one."
        )

    # Spreadsheets may add empty columns at the right. They do not count.
    width = max(position for position, name in enumerate(names, 1) if name)
    # Spreadsheets write semicolons where the decimal mark is a comma.
    watch_for_decimal_comma = header.delimiter == ";"

    for number, line in lines:
        place = f"{path}, line {number}"
        cells = _split_row(place, line, lines, header.delimiter)
        if not any(cells):
            continue
        if cells[0] == header.cells[0] and cells[:width] == header.cells[:width]:
            log.warning(f"{place} repeats the header, and is no row.")
            continue

        has_extra_cells = any(cells[width:])
        lacks_known_column = any(name in known for name in names[len(cells) :])
        if has_extra_cells or lacks_known_column:
            raise RunError(
                f"{place}: the row has {len(cells)} cell(s), and the header {width}. Put quotes around "
                f"a cell with {header.delimiter!r} or a line break in it, or remove the line."
            )

        if watch_for_decimal_comma:
            ambiguous = next(filter(_DECIMAL_COMMA.fullmatch, cells), None)
            if ambiguous:
                log.warning(
                    f"{place}: {ambiguous} is kept as it is, and graded as a list. "
                    "If it is one number, write a point."
                )
                watch_for_decimal_comma = False

        yield place, {name: cell for name, cell in zip(header.cells, cells, strict=False) if name and cell}


def _split_row(place: str, line: str, following: NumberedLines, delimiter: str) -> list[str]:
    """Split a row into cells. A quoted cell may go on over more lines, which are taken from `following`."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]

    row_lines = [line]

    def lines_on_demand() -> Iterator[str]:
        yield line
        for _, next_line in following:
            row_lines.append(next_line)
            yield next_line

    try:
        cells = _parse_strictly(lines_on_demand(), delimiter)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(place) from None
        cells = _parse_leniently("".join(row_lines), delimiter)
        if not cells:
            raise RunError(
                f"{place}: a quote is not closed where its cell ends. "
                "Close it, and double any quote inside a cell."
            ) from None
    return [_EXCEL_TEXT.sub(r"\1", cell.strip()) for cell in cells]


def _parse_strictly(lines: Iterable[str], delimiter: str) -> list[str]:
    """Return the cells of the first row of these lines. Bad quoting raises `csv.Error`."""
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))


def _parse_leniently(text: str, delimiter: str) -> list[str] | None:
    """Split a row that has spaces after its closing quotes or, in TSV, quotes that are only text."""
    without_spaces = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text)
    with suppress(csv.Error):
        return _parse_strictly([without_spaces], delimiter)

    is_one_line = "\n" not in text.strip()
    if delimiter == "\t" and is_one_line:
        return text.split("\t")
    return None

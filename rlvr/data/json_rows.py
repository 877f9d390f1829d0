"""Read JSON a row at a time: one on each line, a list of them, or one after another.

A list is not parsed whole, so it takes no more memory than the same rows as JSONL.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvr.data.messages import is_turn
from rlvr.data.text import MAX_ROW, PIECE, too_long
from rlvr.errors import RunError

WRAPPERS = ("data", "rows", "records", "items", "examples", "questions", "problems", "tasks", "train")
"""The keys under which a file such as `{"data": [...]}` may keep its rows."""
LONGEST_TOKEN = 12
"""The characters of an escaped surrogate pair. An error this near the end of a text may be only a cut."""

_SPACE = re.compile(r"\s*")


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse one that has a key twice, where Python would keep the last value."""
    result = dict(pairs)
    if len(result) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r} is there twice")
    return result


def _parse_constant(name: str) -> float | None:
    """Read `Infinity` as a number, and `NaN`, which stands for an empty cell, as null."""
    return None if name == "NaN" else float(name)


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_repeats, parse_constant=_parse_constant)


class _Scanner:
    """Reads JSON values from a stream of text, through a buffer that grows only as far as one value needs."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path = path
        self._pieces = pieces
        self._buffer = ""
        self._position = 0
        self._line = 1

    @property
    def place(self) -> str:
        """The file and the current line."""
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skip white space and return the next character, or an empty string at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space  # The pattern matches an empty text too.
            self._advance_to(space.end())
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def accept(self, character: str) -> bool:
        """Step over the next character if it is this one, and tell whether it was."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def read_value(self) -> Any:
        """Parse the next value, or refuse it with its line."""
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            raise self._syntax_error(error) from None
        except RecursionError:
            raise RunError(f"{self.place}: the row is nested too deeply. Flatten it.") from None
        except ValueError as error:
            # On a huge integer, what follows the semicolon is Python's advice to programmers.
            reason = str(error).partition(";")[0]
            raise RunError(f"{self.place}: {reason}. Mend or remove the row.") from None

        if end - self._position > MAX_ROW:
            raise too_long(self.place)
        self._advance_to(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        """Return the next value and where it ends. The buffer is extended while the value runs past it."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_the_end = error.pos >= len(self._buffer) - LONGEST_TOKEN
                may_be_cut = near_the_end or error.msg.startswith("Unterminated")
                if not may_be_cut:
                    raise
                if len(self._buffer) - self._position > MAX_ROW:
                    raise too_long(self.place) from None
                if not self._read_more():
                    raise

    def _syntax_error(self, error: json.JSONDecodeError) -> RunError:
        """Describe a syntax error by the line where its row starts and, if that differs, by its own line."""
        error_position = min(error.pos, len(self._buffer.rstrip()))
        error_line = self._line + self._buffer.count("\n", self._position, error_position)

        reason = error.msg.removesuffix(" at")
        if error_line != self._line:
            reason += f" in line {error_line}"
        return RunError(f"{self.place}: the row is not JSON ({reason}). Mend or remove it.")

    def _advance_to(self, position: int) -> None:
        """Move forward in the buffer, and count the lines on the way."""
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what has been parsed from the buffer, and extend it. Return False at the end of the file."""
        unparsed = self._buffer[self._position :]

        # A value is parsed from its start after every read. Doubling the buffer keeps that linear in time.
        wanted = max(PIECE, len(unparsed))
        wanted = min(wanted, MAX_ROW + PIECE - len(unparsed))

        parts = [unparsed]
        while wanted > 0:
            piece = next(self._pieces, None)
            if piece is None:
                break
            parts.append(piece)
            wanted -= len(piece)

        self._buffer = "".join(parts)
        self._position = 0
        return len(parts) > 1


def json_rows(path: Path, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield the place and the value of each row. A file that is `{"data": [...]}` has them in that list."""
    scanner = _Scanner(path, pieces)
    is_first = True
    while scanner.peek():
        if scanner.accept("["):
            yield from _rows_of_list(scanner)
        else:
            place = scanner.place
            value = scanner.read_value()
            scanner.accept(",")

            is_whole_file = is_first and not scanner.peek()
            wrapped = _wrapped_rows(place, value) if is_whole_file else []
            if wrapped:
                for number, row in enumerate(wrapped, 1):
                    yield f"{path}, row {number}", row
            else:
                yield place, value
        is_first = False


def _rows_of_list(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    """Yield the items of a list as rows. A list of a conversation's turns is itself one row."""
    items = _list_items(scanner)
    for place, first in items:
        if is_turn(first):
            yield place, [first, *(turn for _, turn in items)]
        else:
            yield place, first
            yield from items


def _list_items(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    """Yield the place and the value of each item of a list whose opening bracket has been read."""
    while not scanner.accept("]"):
        if not scanner.peek():
            raise RunError(f"{scanner.place}: the list never ends. Copy the whole file, or add its ].")
        place = scanner.place
        yield place, scanner.read_value()
        scanner.accept(",")


def _wrapped_rows(place: str, value: Any) -> list[Any]:
    """Return the rows that an object holds under one of `WRAPPERS`, or none if it is itself a row."""
    if not isinstance(value, dict):
        return []

    keys = [key for key, item in value.items() if _is_list_of_objects(item)]
    if not any(key.lower() in WRAPPERS for key in keys):
        return []
    if len(keys) > 1:
        raise RunError(
            f"{place}: there are rows under each of {', '.join(keys)}. Give each list its own file."
        )
    return value[keys[0]]


def _is_list_of_objects(value: Any) -> bool:
    """Tell whether a value is a list that starts with an object."""
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)

"""Read JSON a row at a time: one on each line, a list of them, or one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvr.data.text import MAX_ROW, PIECE, too_long
from rlvr.errors import RunError

WRAPPERS = ("data", "rows", "records", "items", "examples", "questions", "problems", "tasks", "train")
_SPACE = re.compile(r"\s*")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse an object with a key twice, where Python would keep the last."""
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return result


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique, parse_constant=lambda name: None if name == "NaN" else float(name)
)


class _Scanner:
    """A window on a text, which grows only as far as one value needs."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        """The file and the line in hand."""
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skip white space, and return the next character, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # pyright: ignore[reportOptionalMemberAccess]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Pass the next character if it is this one."""
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        """Read the next value."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(self._text) - 12 or error.msg.startswith("Unterminated")
                if cut_short and len(self._text) - self._at > MAX_ROW:
                    raise too_long(self.place) from None
                if cut_short and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, min(error.pos, len(self._text.rstrip())))
                where = f" in line {line}" * (line != self._line)
                raise RunError(
                    f"{self.place}: the row is not JSON ({error.msg.removesuffix(' at')}{where}). "
                    "Mend or remove it."
                ) from None
            except RecursionError:
                raise RunError(f"{self.place}: the row is nested too deeply. Flatten it.") from None
            except ValueError as error:
                raise RunError(
                    f"{self.place}: {str(error).partition(';')[0]}. Mend or remove the row."
                ) from None
            if end - self._at > MAX_ROW:
                raise too_long(self.place)
            self._move(end)
            return value

    def _move(self, end: int) -> None:
        """Go on to a position."""
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Drop what has been read, and add as much again as is left, so that time stays linear."""
        parts = [self._text[self._at :]]
        wanted = min(max(PIECE, len(parts[0])), MAX_ROW + PIECE - len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def json_rows(path: Path, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. A file that is `{"data": [...]}` has its rows in that list."""
    scanner, first = _Scanner(path, pieces), True
    while scanner.peek():
        if scanner.take("["):
            while not scanner.take("]"):
                if not scanner.peek():
                    raise RunError(
                        f"{scanner.place}: the list never ends. Copy the whole file, or add its ]."
                    )
                yield scanner.place, scanner.value()
                scanner.take(",")
        else:
            place, row = scanner.place, scanner.value()
            scanner.take(",")
            if first and not scanner.peek() and (rows := _wrapped(place, row)):
                yield from ((f"{path}, row {number}", inner) for number, inner in enumerate(rows, 1))
            else:
                yield place, row
        first = False


def _wrapped(place: str, value: Any) -> list[Any]:
    """Return the list of rows in a lone object, if that is what it holds."""
    items = value.items() if isinstance(value, dict) else ()
    lists = {
        key: item for key, item in items if isinstance(item, list) and item and isinstance(item[0], dict)
    }
    if not any(key.lower() in WRAPPERS for key in lists):
        return []
    if len(lists) > 1:
        raise RunError(
            f"{place}: there are rows under each of {', '.join(lists)}. Give each list its own file."
        )
    return next(iter(lists.values()))

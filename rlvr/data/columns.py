"""The usual names of columns, and reading a row's cells whatever the case and spacing of their names."""

import ast
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from rlvr.errors import RunError

# Both are in order of preference: of the names that a row has, the first is used.
PROMPTS = ("messages", "prompt", "question", "problem", "instruction", "query", "input", "conversations")
REFERENCES = (
    "reference",
    "ground_truth",
    "final_answer",
    "answer",
    "answers",
    "answerkey",
    "expected_answer",
    "gold",
    "target",
    "label",
    "output",
    "solution",
)
KNOWN_COLUMNS = frozenset([*PROMPTS, *REFERENCES, "tests", "input_output", "test", "test_list"])

_ERROR_CELL = re.compile(
    r"#(N/A|NV|N/D|NULL!|DIV/0!|VALUE!|WERT!|VALEUR!|REF!|BEZUG!|NAME\?|NOM\?|NUM!|ZAHL!|NOMBRE!"
    r"|SPILL!|CALC!|FIELD!|BLOCKED!|CONNECT!|BUSY!|UNKNOWN!|ERROR!|GETTING_DATA|[¡¿][A-Z/0]+[!?])"
    r"|Err:5\d\d"
)
"""What Excel, Google Sheets and LibreOffice write for a failed formula, in their most common languages."""


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """Normalize a column's name, so that " Final Answer:" becomes "final_answer"."""
    words = header.lower().replace("-", " ").strip(" \t#*:\xa0\u200b").split()
    return "_".join(words)


def as_text(value: Any) -> Any:
    """Write a number as its digits: 142.0 as "142", and 1e-7 as "0.0000001". Other values stay as they are.

    NaN, which stands for an empty cell, becomes None.
    """
    if isinstance(value, str) or not isinstance(value, Real | Decimal):
        return value
    if isinstance(value, Integral):
        return str(value)
    if math.isnan(value):
        return None

    text = str(value)
    is_fraction = "/" in text
    if is_fraction or math.isinf(value):
        return text
    return f"{Decimal(text):f}".removesuffix(".0")


def parse_json_cell(value: Any) -> Any:
    """Parse a list or an object that a cell holds as JSON text. Return any other value as it is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def parse_list_cell(value: Any) -> Any:
    """Parse a cell as `parse_json_cell` does, or else as a list that pandas wrote in Python's notation."""
    value = parse_json_cell(value)
    # numpy writes no commas, and Python would read its ['a' 'b'] as one text.
    if isinstance(value, str) and value.startswith("[") and not re.search(r"""['"]\s+['"]""", value):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def is_error_cell(value: Any) -> bool:
    """Tell whether a cell is a spreadsheet's error, such as #N/A, which stands for no value."""
    return isinstance(value, str) and bool(_ERROR_CELL.fullmatch(value.strip()))


class RowColumns:
    """A row's columns, looked up by their normalized names. What is not taken becomes the task's metadata."""

    def __init__(self, place: str, row: dict[str, Any]) -> None:
        self.metadata = dict(row)
        """The columns that are left, under the names that they have in the file."""
        self.used: list[str] = []
        """The names of the columns that have been taken, in order."""
        self.available: dict[str, str] = {}
        """For each column that has a value and is not yet taken: its normalized name -> its own."""
        self.cells: dict[str, Any] = {}
        """Every value, taken or not, by its column's normalized name."""

        for header, value in row.items():
            if value is None:
                continue
            name = column_name(header)
            self.cells.setdefault(name, value)
            first_header = self.available.setdefault(name, header)
            if first_header != header and name in KNOWN_COLUMNS:
                raise RunError(
                    f"{place}: the row has both {first_header!r} and {header!r}. Remove or rename one."
                )

    def take(self, *names: str) -> Any:
        """Remove and return the first of these columns that has a value. Return None if none has."""
        for name in names:
            if name in self.available:
                header = self.available.pop(name)
                self.used.append(header)
                return self.metadata.pop(header)
        return None

    def take_and_keep(self, *names: str) -> Any:
        """Take a column as `take` does, but keep it in the metadata as the file has it."""
        value = self.take(*names)
        if value is not None:
            self.metadata[self.used[-1]] = value
        return value

    def raw(self, name: str) -> Any:
        """Return a column as the file has it, without taking it. A missing or taken column is None."""
        return self.cells[name] if name in self.available else None

    def peek(self, name: str) -> Any:
        """Return a column as `raw` does, but with JSON text parsed."""
        return parse_json_cell(self.raw(name))

    def take_path(self, path: str) -> Any:
        """Take a column by its name, or read a value inside one by a path: `reward_model.ground_truth`."""
        if column_name(path) in self.available:
            return self.take(column_name(path))

        column, *keys = path.split(".")
        value = self.peek(column_name(column))
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            self.used.append(path)
        return value

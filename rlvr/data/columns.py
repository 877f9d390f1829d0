"""The usual names of columns, and reading a row's cells whatever the case and spacing of their names."""

import json
import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from rlvr.errors import RunError

# Both are in order of preference: of the names that a row has, the first is used.
PROMPTS = ("messages", "prompt", "question", "problem", "instruction", "query", "input")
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


class RowColumns:
    """A row's columns, looked up by their normalized names. What is not taken becomes the task's metadata."""

    def __init__(self, place: str, row: dict[str, Any]) -> None:
        self.metadata = dict(row)
        """The columns that are left, under the names that they have in the file."""
        self.used: list[str] = []
        """The names of the columns that have been taken, in order."""
        self.available: dict[str, str] = {}
        """For each column that has a value and is not yet taken: its normalized name -> its own."""

        for header, value in row.items():
            if value is None:
                continue
            name = column_name(header)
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

    def peek(self, name: str) -> Any:
        """Return a column without taking it. JSON text is parsed, and a missing column is None."""
        if name not in self.available:
            return None
        return parse_json_cell(self.metadata[self.available[name]])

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

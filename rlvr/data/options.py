"""The options of a multiple-choice row, and the letter of the right one."""

import re
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from rlvr.data.columns import PROMPTS, REFERENCES, RowColumns, column_name, parse_list_cell

OPTION_LISTS = ("choices", "options", "answer_choices")

_OPTION_NUMBER = re.compile(r"\d\d?")
_OPTION_LETTER = re.compile(r"\(?[A-Ja-j]\)?")
_OPTION_COLUMN = re.compile(r"(?:option|choice)_?(?:[a-j]|\d|10)|op[a-e]")
"""Such as option_a or choice1. The last form is MedMCQA's."""


def options_of(row: RowColumns) -> dict[str, Any]:
    """Return the options of a multiple-choice row by their letters. Any other row has none."""
    options = _option_list(row)
    if options is None:
        options = [row.raw(name) for name in _option_columns(row)]

    if isinstance(options, dict):
        # ARC and CommonsenseQA list them under `text`. Others have a key for each letter.
        has_letters = all(_OPTION_LETTER.fullmatch(key) for key in options)
        keys = sorted(options) if has_letters else options
        options = options.get("text") or [options[key] for key in keys]
    if not isinstance(options, list):
        return {}
    if len(options) > len(ascii_uppercase):
        raise ValueError("it has more options than there are letters; write them into the question")
    return dict(zip(ascii_uppercase, options, strict=False))


def take_options(question: str, row: RowColumns, *, once: bool) -> str:
    """Write the options that follow a question, one on each line. A single text of them stays as it is.

    Args:
        question: The question's own text.
        row: Its row.
        once: Whether to leave out a list of options that the question has already.
    """
    options = options_of(row)
    as_given = _option_list(row)
    for name in OPTION_LISTS:
        if as_given and parse_list_cell(row.raw(name)) == as_given:
            row.take_and_keep(name)

    if isinstance(as_given, str):
        return "" if as_given.strip() in question else as_given.strip()
    if once and _lists_options(question, list(options.values())):
        return ""
    return "\n".join(f"({letter}) {text}" for letter, text in options.items())


def _lists_options(question: str, options: list[Any]) -> bool:
    """Tell whether a question has each option after a label or a bullet, as in "B) Rome"."""
    texts = [str(option) for option in options]
    if not all(text in question for text in texts):  # Much faster than the patterns.
        return False
    label = r"(?:\b\w ?[).:\]]|^[-*]|^)\s*"
    return all(re.search(label + re.escape(text), question, re.MULTILINE) for text in texts)


def option_letter(answer: Any, row: RowColumns) -> str | None:
    """Return the letter of the option that a number stands for, as its place or as its value.

    Returns:
        None if the answer is no such number, or the row has no options.
    """
    if not _OPTION_NUMBER.fullmatch(str(answer)):
        return None
    options = options_of(row)
    if not options:
        return None

    candidates = {letter for letter, option in options.items() if option == answer}
    index = int(answer)
    columns = _option_columns(row) if _option_list(row) is None else []
    if columns and columns[0].endswith("1"):
        index -= 1
    if 0 <= index < len(options):
        candidates.add(ascii_uppercase[index])

    if len(candidates) != 1:
        raise ValueError(f"the answer {answer} may be any of {len(candidates)} options; write its letter")
    return candidates.pop()


def _option_list(row: RowColumns) -> Any:
    """Return the column that has all of a row's options, or None if there is none."""
    for name in OPTION_LISTS:
        options = parse_list_cell(row.raw(name))
        if options:
            return options
    return None


def _option_columns(row: RowColumns) -> list[str]:
    """Return the names of the columns that each hold an option, such as A, B, C or option1, option2."""
    if row.available.keys() >= {"a", "b", "c"} and _has_letter_as_answer(row):  # Or else they are operands.
        return list(takewhile(row.available.__contains__, ascii_lowercase))

    names = [name for name in row.available if _OPTION_COLUMN.fullmatch(name)]
    names.sort(key=lambda name: (len(name), name))
    labels = "".join(name[-1] for name in names)
    if labels in ("", "a", "0", "1"):
        return []

    question = next((row.cells[name] for name in PROMPTS if name in row.cells), None)
    if not isinstance(question, str) or _lists_options(question, [row.raw(name) for name in names]):
        return []
    # After an empty cell, each option would get another's letter.
    if not any(order.startswith(labels) for order in (ascii_lowercase, "0123456789", "1234567890")):
        raise ValueError(f"an option is missing beside {', '.join(names)}")
    return names


def _has_letter_as_answer(row: RowColumns) -> bool:
    """Tell whether one of a row's usual columns for the answer holds an option's letter."""
    answers = [value for header, value in row.metadata.items() if column_name(header) in REFERENCES]
    return any(_OPTION_LETTER.fullmatch(str(answer)) for answer in answers)

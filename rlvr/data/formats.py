"""Make a task of a row: by a data set's own shape, by usual column names, or by the user's `columns`."""

import re
from typing import Any

from rlvr.data.columns import KNOWN_COLUMNS, RowColumns, as_text, column_name, parse_json_cell
from rlvr.data.config import Columns
from rlvr.data.row_shapes import RowShape, final_answer, shape_of
from rlvr.errors import RunError
from rlvr.types import Message, Task

__all__ = ["KNOWN_COLUMNS", "as_text", "column_name", "mapped_column", "to_task"]

ROLE_WITHIN = 1000
"""A text is tried as a JSON list of messages only if `"role"` is among this many first characters."""

_SURROGATE = re.compile("[\ud800-\udfff]")


def to_task(
    place: str, values: dict[str, Any], columns: Columns, *, prompted: bool = True
) -> tuple[Task, str]:
    """Make a task of a row.

    Args:
        place: Where the row is, for messages.
        values: The row.
        columns: The user's names for the prompt and the reference. They beat the row's shape.
        prompted: Whether the row must have a prompt. If not, a missing prompt becomes an empty one.

    Returns:
        The task, whose reference is None if the row has none, and a description of how the row was read,
        such as "usual columns (question, answer)".
    """
    row = RowColumns(place, values)
    shape = shape_of(row)
    try:
        reference = _read_reference(row, shape, columns)
        prompt = row.take_path(columns.prompt) if columns.prompt else shape.read_prompt(row)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise RunError(
            f"{place}: the row does not fit its shape, {shape.name} ({error!r}). Mend it, or set `columns`."
        ) from error

    reference = _normalized_reference(reference)
    prompt = _checked_prompt(place, prompt, values) if prompted or prompt else ""

    used_columns = ", ".join(reversed(row.used))  # The reference was read first.
    return Task(prompt, reference, row.metadata), f"{shape.name} ({used_columns})"


def mapped_column(place: str, values: dict[str, Any], path: str) -> Any:
    """Return the value in a row that a name in `columns` points at, or None if there is none."""
    return RowColumns(place, values).take_path(path)


def _read_reference(row: RowColumns, shape: RowShape, columns: Columns) -> Any:
    """Take a row's reference from the column that the user named, or else as its shape has it."""
    if "reference" not in columns.model_fields_set:
        return shape.read_reference(row)
    if not columns.reference:  # `reference: null` says that there is none.
        return None
    return final_answer(row.take_path(columns.reference))


def _normalized_reference(reference: Any) -> Any:
    """Write a reference's numbers as text, and return None for an empty reference."""
    if isinstance(reference, list):
        return [as_text(item) for item in reference] or None

    reference = as_text(reference)
    is_blank = isinstance(reference, str) and not reference.strip()
    if is_blank or reference == {}:
        return None
    return reference


def _checked_prompt(place: str, prompt: Any, values: dict[str, Any]) -> str | list[Message]:
    """Return a prompt as text or as a list of text messages, or refuse its row."""
    prompt = as_text(prompt)
    if isinstance(prompt, str) and '"role"' in prompt[:ROLE_WITHIN]:
        parsed = parse_json_cell(prompt)
        if isinstance(parsed, list):
            prompt = parsed

    texts = [_content_of(message) for message in prompt] if isinstance(prompt, list) else [prompt]
    if not all(isinstance(text, str) for text in texts) or not any(text.strip() for text in texts):
        raise RunError(
            f"{place}: the row has no prompt in its columns ({', '.join(values)[:200]}). "
            "Put text, or a list of {role, content}, under `question` or `prompt`, "
            "or name your column: columns={prompt: NAME}."
        )
    # JSON can spell a lone surrogate, which cannot be encoded as UTF-8.
    if any(not text.isascii() and _SURROGATE.search(text) for text in texts):
        raise RunError(f"{place}: the prompt has half of a character, such as \\ud83d. Remove that.")

    # An assistant's message at the end is the solution, which the policy must not see.
    while isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    return prompt


def _content_of(message: Any) -> Any:
    """Return the content of a chat message, or None if the value is no message."""
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        return message.get("content")
    return None

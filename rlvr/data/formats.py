"""Make a task of a row: by a data set's own shape, by usual column names, or by the user's `columns`."""

import re
from typing import Any

from rlvr.data.columns import KNOWN_COLUMNS, RowColumns, as_text, column_name, is_error_cell
from rlvr.data.config import Columns
from rlvr.data.messages import ROLES, normalized_message, parse_messages_cell, refuse_media
from rlvr.data.preamble import with_preamble
from rlvr.data.prompts import PROMPT_PARTS, warn_of_unused
from rlvr.data.row_shapes import RowShape, final_answer, shape_of
from rlvr.errors import RunError
from rlvr.types import Message, Task

__all__ = ["KNOWN_COLUMNS", "as_text", "column_name", "mapped_column", "to_task"]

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
    if prompted or prompt:
        try:
            prompt = _whole_prompt(place, prompt, row, values)
            if prompted:  # A stored reply can be graded without a video.
                refuse_media(row.metadata)
                warn_of_unused(place, row, PROMPT_PARTS, prompt)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RunError(f"{place}: the row cannot be used ({error}). Mend or remove it.") from error
    else:
        prompt = ""

    used_columns = ", ".join(reversed(row.used))  # The reference was read first.
    return Task(prompt, reference, row.metadata), f"{shape.name} ({used_columns})"


def mapped_column(place: str, values: dict[str, Any], path: str) -> Any:
    """Return the value in a row that a name in `columns` points at, or None if there is none."""
    return RowColumns(place, values).take_path(path)


def _read_reference(row: RowColumns, shape: RowShape, columns: Columns) -> Any:
    """Take a row's reference from the column that the user named, or else as its shape has it."""
    if "reference" not in columns.model_fields_set:
        return _accepted_targets(shape.read_reference(row))
    if not columns.reference:  # `reference: null` says that there is none.
        return None
    return final_answer(row.take_path(columns.reference))


def _accepted_targets(reference: Any) -> Any:
    """Unwrap Search-R1's `{target: [...]}`. A mapping with more keys, as Countdown's, is for its reward."""
    is_wrapper = isinstance(reference, dict) and reference.keys() == {"target"}
    if is_wrapper and isinstance(reference["target"], list | str):
        return reference["target"]
    return reference


def _normalized_reference(reference: Any) -> Any:
    """Write a reference's numbers as text, and return None for an empty one or a spreadsheet's error."""
    if isinstance(reference, list):
        return [as_text(item) for item in reference] or None

    reference = as_text(reference)
    is_blank = isinstance(reference, str) and not reference.strip()
    if is_blank or reference == {} or is_error_cell(reference):
        return None
    return reference


def _whole_prompt(place: str, prompt: Any, row: RowColumns, values: dict[str, Any]) -> str | list[Message]:
    """Return a prompt, with its row's system prompt and history, as text or as a list of text messages."""
    prompt = parse_messages_cell(as_text(prompt))
    messages = []
    if isinstance(prompt, str) and not is_error_cell(prompt):
        messages = Task(prompt).messages
    elif isinstance(prompt, list) and all(_role_of(message) for message in prompt):
        messages = _prompt_messages(prompt)

    if not any(message["content"].strip() for message in messages):
        raise RunError(
            f"{place}: the row has no prompt in its columns ({', '.join(values)[:200]}). "
            "Put text, or a list of {role, content}, under `question` or `prompt`, "
            "or name your column: columns={prompt: NAME}."
        )
    whole = with_preamble(messages, row)

    # JSON can spell a lone surrogate, which cannot be encoded as UTF-8.
    texts = [message["content"] for message in whole]
    if any(not text.isascii() and _SURROGATE.search(text) for text in texts):
        raise RunError(f"{place}: the prompt has half of a character, such as \\ud83d. Remove that.")
    return prompt if isinstance(prompt, str) and whole == messages else whole


def _prompt_messages(given: list[Any]) -> list[Message]:
    """Return a list of messages in any format as a prompt of text messages."""
    # An assistant's message at the end is the solution, which the policy must not see.
    while len(given) > 1 and _role_of(given[-1]).strip().lower() in ("assistant", "gpt"):
        given = given[:-1]

    messages = []
    for message in given:
        refuse_media(message)
        messages.append(message if _is_ready(message) else normalized_message(message))
    return messages


def _is_ready(message: Message) -> bool:
    """Tell whether a message can go to a chat template as it is. A template may have roles of its own."""
    role = message.get("role")
    if not isinstance(role, str) or not isinstance(message.get("content"), str):
        return False
    return role in ROLES or role.strip().lower() not in (*ROLES, "human", "gpt")


def _role_of(message: Any) -> str:
    """Return the role of a chat message, or an empty text if the value is no message."""
    role = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
    return role if isinstance(role, str) else ""

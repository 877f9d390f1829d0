"""Join a question with the columns beside it that are needed to answer it: a body, passages, options."""

import json
import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from rlvr.data.columns import RowColumns, parse_json_cell, parse_list_cell
from rlvr.data.options import OPTION_LISTS, take_options

log = logging.getLogger(__name__)

BODIES = (
    "background",
    "situation",
    "scenario",
    "premise",
    "story",
    "article",
    "document",
    "paragraph",
    "passage",
    "passages",
    "contexts",
    "table",
)
"""What a `question` may be about. Beside a `prompt` they are not added: a story may be what it asks for."""
PROMPT_PARTS = frozenset(["instruction", "input", "body", "context", "starter_code", *BODIES, *OPTION_LISTS])

_LABEL = re.compile(r"[\w./:#-]*", re.ASCII)
"""A name, a number or a path, which only says where a question comes from."""


def whole_question(question: str, name: str, row: RowColumns, *, once: bool = False) -> str:
    """Return a question with all that its row has for it.

    Args:
        question: The text of the column `name`.
        name: The normalized name of that column.
        row: The row. The columns that are added are taken from it.
        once: Whether to leave out starter code, a list of options and a context that the question quotes.
            Other parts are never added twice.
    """
    prompt = question
    if name == "instruction" and row.raw("input"):  # Alpaca
        prompt += f"\n\n{row.take('input')}"
    for column in ("query", "input"):
        text = row.raw(column)
        is_part = isinstance(text, str) and (column == "input" or name == "instruction")
        # A text that quotes the question is another wording of the whole prompt.
        if is_part and _adds_to(prompt, text) and question not in text:
            prompt += f"\n\n{row.take_and_keep(column)}"

    starter_code = row.take("starter_code")
    if starter_code and not (once and quotes(question, starter_code)):
        prompt += f"\n\nStart from this code:\n\n```python\n{starter_code}\n```"

    options = take_options(question, row, once=once)
    if options:
        prompt += f"\n\n{options}"

    if not (once and quotes(question, row.peek("context") or row.peek("passage"))):
        prompt = _after_context(prompt, row)

    earlier = [_as_prose(row.take_and_keep(column)) for column in _earlier_columns(prompt, name, row)]
    return "\n\n".join([*earlier, prompt])


def quotes(prompt: str, value: Any) -> bool:
    """Tell whether a prompt has every text that is in a cell."""
    return all(text.strip() in prompt for text in _texts_in(value))


def warn_of_unused(place: str, row: RowColumns, names: frozenset[str], messages: Any) -> None:
    """Warn, once for a file, of each of these columns whose text is not among a row's messages."""
    unused = names & row.available.keys()
    if not unused:
        return

    text = "\n".join(_texts_in(messages))
    for name in sorted(unused):
        value = parse_list_cell(row.raw(name))
        # A column may be the prompt's own lines, joined in another way.
        pieces = value.splitlines() if isinstance(value, str) else value
        if _adds_to(text, pieces) and not _is_label(value):
            _warn_once(place.rpartition(", ")[0] or place, row.available[name])


@cache
def _warn_once(source: str, header: str) -> None:
    """Say that a column of a file is not shown to the model."""
    log.warning(
        f"{source}: the model is not shown the column `{header}`. If it should be, write it into the "
        "messages, or into the column that is read. `rlvr data` shows the result."
    )


def _earlier_columns(prompt: str, name: str, row: RowColumns) -> list[str]:
    """Return the columns that go before a question whose own column is `name`."""
    columns = []
    if name in ("question", "problem") and prompt not in _as_prose(row.raw("instruction")):
        columns.append("instruction")
    if name in ("question", "query"):
        columns += [body for body in BODIES if body in row.available and not _is_label(row.raw(body))]
    columns.append("body")  # SVAMP and ASDiv
    return [column for column in columns if _adds_to(prompt, row.raw(column))]


def _adds_to(prompt: str, value: Any) -> bool:
    """Tell whether a cell has something that a prompt lacks."""
    if isinstance(value, str):
        return value.strip() not in prompt
    return isinstance(value, list | dict) and bool(value) and not quotes(prompt, value)


def _is_label(value: Any) -> bool:
    """Tell whether a cell is one word, such as a table's name."""
    return isinstance(value, str) and bool(_LABEL.fullmatch(value))


def _as_prose(value: Any) -> str:
    """Write a cell for a prompt: a list of texts as paragraphs, and any other structure as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _texts_in(value: Any) -> Iterator[str]:
    """Yield the texts and the numbers in a cell, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)


def _after_context(prompt: str, row: RowColumns) -> str:
    """Put a row's `context` or `passage`, if it has one, before a prompt."""
    name = "context" if row.peek("context") else "passage"
    context = row.peek(name)
    if not context:
        return prompt
    if not isinstance(context, list | dict):
        return f"{row.take(name)}\n\n{prompt}"
    try:
        return f"{numbered_passages(row.take(name))}Question: {prompt}"
    except (LookupError, TypeError):
        raise ValueError(f"`{name}` is neither text nor a list of passages") from None


def listed_passages(passages: Any) -> Any:
    """Turn the hub's export of passages, which has a list for each field, into (title, sentences) pairs."""
    if not isinstance(passages, dict):
        return passages
    titles = passages["title"]
    sentences = passages.get("sentences") or passages["content"]
    return list(zip(titles, sentences, strict=True))


def numbered_passages(cell: Any) -> str:
    """Write each of a cell's passages under a heading "Passage N:"."""
    texts = [_passage_text(passage) for passage in listed_passages(parse_json_cell(cell))]
    return "".join(f"Passage {number}:\n{text}\n\n" for number, text in enumerate(texts, 1))


def _passage_text(passage: Any) -> str:
    """Write a passage as its title and its text. Plain text stays as it is."""
    if isinstance(passage, str):
        return passage

    if isinstance(passage, dict):  # MuSiQue
        title = passage["title"]
        sentences = [passage.get("paragraph_text") or passage["text"]]
    else:  # HotpotQA and 2Wiki
        title = passage[0]
        sentences = passage[1]
    body = " ".join(map(str.strip, sentences))
    return f"{title}\n{body}"

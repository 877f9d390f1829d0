"""Put a row's system prompt and its earlier turns, which have columns of their own, before its messages."""

from typing import Any

from rlvr.data.columns import RowColumns, parse_list_cell
from rlvr.data.messages import messages_of, text_and_reasoning
from rlvr.types import Message

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")


def with_preamble(prompt: list[Message], row: RowColumns) -> list[Message]:
    """Return a prompt with its row's system prompt and history, unless it has them already."""
    for name in HISTORY_COLUMNS:
        value = _cell(row, name)
        if value:
            prompt = _with_history(prompt, _turns(name, value))
            row.take_and_keep(name)

    for name in SYSTEM_COLUMNS:
        value = _cell(row, name)
        if value:
            prompt = _with_system(prompt, _system_text(name, value))
            row.take_and_keep(name)
    return prompt


def _cell(row: RowColumns, name: str) -> Any:
    """Return a column as the file has it, or None if it is blank or only a number."""
    value = row.raw(name)
    if isinstance(value, str):
        return value if value.strip() else None
    return value if isinstance(value, list | dict) else None


def _system_text(name: str, value: Any) -> str:
    """Return the text of a system prompt, which may be a list of typed parts."""
    try:
        text, _ = text_and_reasoning(value)
    except (AttributeError, ValueError):
        raise ValueError(f"`{name}` is not text; rename the column if it is no system prompt") from None
    return text


def _turns(name: str, value: Any) -> list[Message]:
    """Read a history: a list of messages, or of [question, reply] pairs."""
    items = parse_list_cell(value)
    error = ValueError(
        f"`{name}` is no list of messages or of [question, reply] pairs; "
        "rename the column if it holds no earlier turns"
    )
    if not isinstance(items, list):
        raise error

    turns = []
    for item in items:
        if isinstance(item, dict) and item.keys() & {"role", "from"}:
            turns.append(item)
        elif isinstance(item, list | tuple) and len(item) == 2:
            turns.append({"role": "user", "content": item[0]})
            turns.append({"role": "assistant", "content": item[1]})
        else:
            raise error
    return messages_of(turns)


def _with_history(prompt: list[Message], history: list[Message]) -> list[Message]:
    """Put earlier turns after a prompt's system message, and before the rest."""
    text = "\n".join(message["content"] for message in prompt)
    if all(turn["content"] in text for turn in history):
        return prompt

    if prompt and prompt[0]["role"] == "system":
        return _with_system(history + prompt[1:], prompt[0]["content"])
    return history + prompt


def _with_system(prompt: list[Message], system: str) -> list[Message]:
    """Start a prompt with a system prompt. Two become one message, since chat templates take only one."""
    if prompt and prompt[0]["role"] == "system":
        own = prompt[0]["content"]
        if system.strip() in own:
            return prompt
        return [prompt[0] | {"content": f"{system}\n\n{own}".strip()}, *prompt[1:]]

    if prompt and prompt[0]["content"].startswith((f"{system}\n", f"{system} ")):
        return prompt
    return [{"role": "system", "content": system}, *prompt]

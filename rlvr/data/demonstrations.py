"""Read conversations for supervised fine-tuning, from data sets and from the episodes of earlier runs.

A demonstration is a task whose prompt is what precedes the first reply, so that none is held out while
another answer to it is trained on. Its reference lists its conversations, each `{messages, tools}`. There are
several if it comes from an episode, in which every call is a conversation of its own.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from rlvr.data.columns import column_name
from rlvr.data.files import Row, file_rows
from rlvr.data.stored_calls import whole
from rlvr.errors import RunError
from rlvr.types import Message, Task, tool_call
from rlvr.utils.files import read_json

log = logging.getLogger(__name__)

ROLES = ("system", "user", "assistant", "tool")
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "developer": "system"}
OPTIONAL_MESSAGE_KEYS = ("reasoning_content", "tool_call_id", "name", "weight")

PROMPTS = ("prompt", "question", "instruction")
REPLIES = ("completion", "response", "output", "answer")
COLUMNS = frozenset(["messages", "conversations", *PROMPTS, *REPLIES])
EXAMPLE_ROW = '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}'

Talk = dict[str, Any]
"""A checked conversation: `{messages, tools}`."""
RawConversation = tuple[Any, Any]
"""The messages and the tools of a conversation, as a row has them."""


def run_rows(folder: Path) -> Iterator[tuple[str, Row]]:
    """Yield a run's training groups as rows, or its evaluation groups if it only evaluated."""
    only_evaluated = "evaluation" in read_json(folder / "run.json")
    file = folder / "episodes" / ("eval.jsonl.gz" if only_evaluated else "train.jsonl.gz")
    if not file.is_file() or not file.stat().st_size:
        raise RunError(f"{folder} has no episodes. Give a run that has finished a step, or a file.")

    if only_evaluated:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        if config["eval"]["split"] != "train":
            log.warning(
                f"{folder} rolled out evaluation tasks, so a model trained on it cannot be judged on them."
            )
    return file_rows(file, known=())


def demonstrations(place: str, row: Row) -> Iterator[Task]:
    """Yield the demonstrations in a row. Episodes and trajectories that did not succeed give none."""
    with refusing_bad_row(place, "conversation", EXAMPLE_ROW):
        for raw in _raw_demonstrations(with_normalized_names(row)):
            conversations = checked_conversations(raw)
            yield Task(shared_prompt(conversations), conversations)


@contextmanager
def refusing_bad_row(place: str, what: str, example: str) -> Iterator[None]:
    """Turn an error in reading a row into a `RunError` that says it is no `what`, and shows an `example`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise RunError(f"{place}: the row is no {what} ({reason}). Write it as {example}.") from error


def with_normalized_names(row: Row) -> Row:
    """Return a row with its columns named as `column_name` spells them."""
    return {column_name(name): value for name, value in row.items()}


def first_value(row: Row, names: tuple[str, ...]) -> Any:
    """Return the value of the first of these columns that a row has, or None."""
    return next((row[name] for name in names if name in row), None)


def checked_conversations(raw: list[RawConversation]) -> list[Talk]:
    """Normalize the conversations of one example, and raise `ValueError` if they cannot be trained on."""
    conversations = []
    for messages, tools in raw:
        conversations.append({"messages": messages_of(messages), "tools": _as_list(tools or [])})

    if not shared_prompt(conversations) or not trained_messages(conversations):
        raise ValueError("it needs a prompt, and then an assistant's message to train on")
    for conversation in conversations:
        if not all(isinstance(tool["function"]["name"], str) for tool in conversation["tools"]):
            raise ValueError("a tool has no name")

    # This raises on a lone surrogate, or a value that is not JSON, while the row's place is still known.
    json.dumps(conversations, ensure_ascii=False).encode()
    return conversations


def shared_prompt(conversations: list[Talk]) -> list[Message]:
    """Return the messages before the first reply of the first conversation, or none if it has no reply."""
    messages = conversations[0]["messages"]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            return messages[:index]
    return []


def is_trained(message: Message) -> bool:
    """Tell whether the loss covers a message: it is the assistant's, and its `weight` is not 0."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def trained_messages(conversations: list[Talk]) -> list[Message]:
    """Return the messages of these conversations that the loss covers."""
    trained = []
    for conversation in conversations:
        trained += [message for message in conversation["messages"] if is_trained(message)]
    return trained


def messages_of(value: Any) -> list[Message]:
    """Normalize a list of messages, which may be given as JSON text."""
    return [_normalized_message(message) for message in _as_list(value)]


def episode_conversations(episode: Row) -> list[RawConversation]:
    """Return each call of a stored episode as a conversation in which only the reply is trained."""
    conversations = []
    for call in whole(episode["calls"]):
        context = [message | {"weight": 0} for message in call["messages"]]
        conversations.append(([*context, call["reply"]], call["tools"]))
    return conversations


def _raw_demonstrations(row: Row) -> Iterator[list[RawConversation]]:
    """Yield the conversations of each demonstration in a row, whichever format it has."""
    if "per_instance" in row:  # Several of verl-code's trajectories.
        for trajectory in row["per_instance"]:
            yield from _raw_demonstrations(trajectory)

    elif "transcript" in row:  # verl-code rebuilds the prompt in each turn, so each is a conversation.
        turns = [turn for turn in row["transcript"] if turn.get("valid_action", True)]
        if row.get("outcome", "won") == "won" and turns:
            yield [(_exchange(turn["user_prompt"], turn["assistant_response"]), None) for turn in turns]

    elif "episodes" in row:  # A group of one of our runs.
        for episode in row["episodes"]:
            score = episode["score"] or {}
            if score.get("correct") and episode["outcome"] == "finished":
                yield episode_conversations(episode)

    else:
        messages = row.get("messages") or row.get("conversations") or _prompt_and_completion(row)
        yield [(messages, row.get("tools"))]


def _prompt_and_completion(row: Row) -> list[Message]:
    """Return the messages of a row that has its prompt and its reply in two columns."""
    prompt = first_value(row, PROMPTS)
    reply = first_value(row, REPLIES)
    if prompt is None or reply is None:
        raise ValueError("it has no `messages`, nor a `prompt` with a `completion`")

    if "instruction" in row and row.get("input"):  # Alpaca
        prompt = prompt + f"\n\n{row['input']}"
    return _exchange(prompt, reply)


def _exchange(prompt: Any, reply: Any) -> list[Message]:
    """Join a prompt and a reply, each of which is a text or a list of messages."""
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(reply, list):
        reply = [{"role": "assistant", "content": str(reply)}]
    return prompt + reply


def _as_list(value: Any) -> list[Any]:
    """Return a list, which a table's cell may hold as JSON text."""
    if isinstance(value, str):
        value = json.loads(value)
    if not isinstance(value, list):
        raise TypeError("messages and tools are lists")
    return value


def _normalized_message(given: Any) -> Message:
    """Rewrite a message in OpenAI's or ShareGPT's format as the gateway would record it."""
    role = (given.get("role") or given["from"]).strip().lower()
    role = ROLE_ALIASES.get(role, role)

    content = given.get("content", given.get("value"))
    if content is None and given.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = "".join(part["text"] for part in content)

    if not isinstance(content, str) or role not in ROLES:
        raise ValueError("a message needs text, and the role system, user, assistant or tool")

    message: Message = {"role": role, "content": content}
    for key in OPTIONAL_MESSAGE_KEYS:
        if given.get(key) is not None:
            message[key] = given[key]
    if given.get("tool_calls"):
        message["tool_calls"] = [
            _normalized_tool_call(call, number) for number, call in enumerate(given["tool_calls"])
        ]
    return message


def _normalized_tool_call(call: Any, number: int) -> dict[str, Any]:
    """Rewrite a tool call with its arguments parsed. One without an id gets its number as nine digits."""
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return tool_call(call.get("id") or f"{number:09d}", function["name"], arguments)

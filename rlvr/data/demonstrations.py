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

from rlvr.data.columns import RowColumns, column_name, is_error_cell
from rlvr.data.files import Row, file_rows
from rlvr.data.messages import (
    REASONING_KEYS,
    messages_of,
    parse_messages_cell,
    refuse_media,
    tools_of,
    with_reasoning,
)
from rlvr.data.options import option_letter, take_options
from rlvr.data.preamble import with_preamble
from rlvr.data.prompts import PROMPT_PARTS, warn_of_unused, whole_question
from rlvr.data.stored_calls import whole
from rlvr.errors import RunError
from rlvr.types import Message, Task
from rlvr.utils.files import read_json

log = logging.getLogger(__name__)

PROMPTS = ("prompt", "question", "instruction")
REPLIES = ("completion", "response", "output", "answer")
REASONING_COLUMNS = (*REASONING_KEYS, "thoughts", "cot", "complex_cot", "chain_of_thought")
EXPLANATIONS = frozenset(["solution", "rationale", "explanation"])
"""These may be written for people, and so are not taken for a model's thinking."""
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
        for raw in _raw_demonstrations(place, normalized_row(row)):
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


def normalized_row(row: Row) -> Row:
    """Name a row's columns as `column_name` does, and empty its error cells. Refuse one with images."""
    refuse_media(row)
    return {column_name(name): None if is_error_cell(value) else value for name, value in row.items()}


def columns_beside_reply(place: str, row: Row) -> RowColumns:
    """Return a row's columns without the one that `columns.reference` copied its reply from.

    A reply that is taken from `context` must not also be shown as the question's context.
    """
    reply = row.get("completion")
    if not isinstance(reply, str) or len(reply) < 2:  # Python has one object for each single character.
        return RowColumns(place, row)
    beside = {name: value for name, value in row.items() if value is not reply or name == "completion"}
    return RowColumns(place, beside)


def first_value(row: Row, names: tuple[str, ...]) -> Any:
    """Return the value of the first of these columns that a row has, or None."""
    return next((row[name] for name in names if name in row), None)


def checked_conversations(raw: list[RawConversation]) -> list[Talk]:
    """Normalize the conversations of one example, and raise `ValueError` if they cannot be trained on."""
    conversations = []
    for messages, tools in raw:
        conversations.append({"messages": messages_of(messages), "tools": tools_of(tools)})

    if not shared_prompt(conversations) or not trained_messages(conversations):
        raise ValueError("it needs a prompt, and then an assistant's message to train on")

    # This raises on a lone surrogate, or a value that is not JSON, while the row's place is still known.
    json.dumps(conversations, ensure_ascii=False).encode()
    return conversations


def shared_prompt(conversations: list[Talk]) -> list[Message]:
    """Return the messages before the first reply of the first conversation, or none if it has no reply.

    A greeting that is not trained is no reply: every conversation of a data set may start with the same.
    """
    messages = conversations[0]["messages"]
    has_question = False
    for index, message in enumerate(messages):
        if message["role"] == "user":
            has_question = True
        elif message["role"] == "assistant" and (has_question or is_trained(message)):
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


def episode_conversations(episode: Row) -> list[RawConversation]:
    """Return each call of a stored episode as a conversation in which only the reply is trained."""
    conversations = []
    for call in whole(episode["calls"]):
        context = [message | {"weight": 0} for message in call["messages"]]
        conversations.append(([*context, call["reply"]], call["tools"]))
    return conversations


def _raw_demonstrations(place: str, row: Row) -> Iterator[list[RawConversation]]:
    """Yield the conversations of each demonstration in a row, whichever format it has."""
    if "per_instance" in row:  # Several of verl-code's trajectories.
        for trajectory in row["per_instance"]:
            yield from _raw_demonstrations(place, trajectory)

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
        yield [_conversation(place, row)]


def _conversation(place: str, row: Row) -> RawConversation:
    """Return a data set's row as one conversation, with all that its other columns add to it."""
    columns = columns_beside_reply(place, row)
    given = row.get("messages") or row.get("conversations") or _prompt_and_completion(row, columns)
    messages = messages_of(given)
    if not messages:
        raise ValueError("it has no messages")

    # A greeting that opens a conversation answers nothing.
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            break
        messages[index] = message | {"weight": 0}

    *prompt, last = messages
    if last["role"] == "assistant":
        last = with_reasoning(last, [columns.raw(name) for name in REASONING_COLUMNS])
    messages = [*with_preamble(prompt, columns), last]
    warn_of_unused(place, columns, PROMPT_PARTS | EXPLANATIONS, messages)

    tools = row.get("tools")
    if not tools and any("tool_calls" in message for message in messages):
        tools = row.get("functions")  # OpenAI's earlier name.
    return messages, tools


def _prompt_and_completion(row: Row, columns: RowColumns) -> list[Message]:
    """Return the messages of a row that has its prompt and its reply in two columns."""
    prompt = parse_messages_cell(first_value(row, PROMPTS))
    reply = first_value(row, REPLIES)
    if prompt is None or reply is None:
        raise ValueError("it has no `messages`, nor a `prompt` with a `completion`")

    if isinstance(prompt, list):
        reply = parse_messages_cell(reply)
    elif isinstance(prompt, str):
        # Options that are added have letters, so an answer that counts them must become a letter.
        if reply is row.get("answer") and take_options(prompt, RowColumns("", row), once=True):
            reply = option_letter(reply, columns) or reply
        name = next(name for name in PROMPTS if name in row)
        prompt = whole_question(prompt, name, columns, once=True)

    if row.get("tool_calls") and isinstance(reply, str):
        reply = [{"role": "assistant", "content": reply, "tool_calls": row["tool_calls"]}]
    return _exchange(prompt, reply)


def _exchange(prompt: Any, reply: Any) -> list[Message]:
    """Join a prompt and a reply, each of which is a text or a list of messages."""
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(reply, list):
        reply = [{"role": "assistant", "content": str(reply)}]
    return prompt + reply

"""Read conversations to imitate.

A demonstration is a task whose prompt is what precedes the first reply, so that none is held out while
another answer to it is trained on. Its reference lists conversations, each `{messages, tools}`.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from rlvr.data.files import Row, file_rows
from rlvr.data.formats import column_name
from rlvr.data.stored_calls import whole
from rlvr.errors import RunError
from rlvr.types import Message, Task, tool_call
from rlvr.utils.files import read_json

log = logging.getLogger(__name__)

ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
PROMPTS, REPLIES = ("prompt", "question", "instruction"), ("completion", "response", "output", "answer")
COLUMNS = frozenset(["messages", "conversations", *PROMPTS, *REPLIES])

Talk = dict[str, Any]


def run_rows(folder: Path) -> Iterator[tuple[str, Row]]:
    """Yield a run's training groups, or those of a run that only evaluated."""
    evaluated = "evaluation" in read_json(folder / "run.json")
    file = folder / "episodes" / f"{'eval' if evaluated else 'train'}.jsonl.gz"
    if not file.is_file() or not file.stat().st_size:
        raise RunError(f"{folder} has no episodes. Give a run that has finished a step, or a file.")
    if evaluated and yaml.safe_load((folder / "config.yaml").read_bytes())["eval"]["split"] != "train":
        log.warning(f"{folder} played evaluation tasks, so a model trained on it cannot be judged on them.")
    return file_rows(file, ())


def demonstrations(place: str, row: Row) -> Iterator[Task]:
    """Yield a row's demonstrations. Episodes and trajectories that did not win give none."""
    example = '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}'
    with refused(place, "conversation", example):
        for talks in map(conversations, _attempts({column_name(name): value for name, value in row.items()})):
            yield Task(opening(talks), talks)


@contextmanager
def refused(place: str, what: str, example: str) -> Iterator[None]:
    """Say how a row that cannot be read should look."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise RunError(f"{place}: the row is no {what} ({reason}). Write it as {example}.") from error


def conversations(given: list[tuple[Any, Any]]) -> list[Talk]:
    """Check the messages and the tools of one attempt's conversations."""
    talks = [{"messages": messages_of(messages), "tools": _list(tools or [])} for messages, tools in given]
    if not opening(talks) or not any(is_trained(m) for talk in talks for m in talk["messages"]):
        raise ValueError("it needs a prompt, and then an assistant's message to train on")
    if not all(isinstance(tool["function"]["name"], str) for talk in talks for tool in talk["tools"]):
        raise ValueError("a tool has no name")
    json.dumps(talks, ensure_ascii=False).encode()
    return talks


def opening(talks: list[Talk]) -> list[Message]:
    """Return what precedes the first reply."""
    messages = talks[0]["messages"]
    return messages[: next((i for i, message in enumerate(messages) if message["role"] == "assistant"), 0)]


def messages_of(value: Any) -> list[Message]:
    """Read a list of messages."""
    return list(map(_message, _list(value)))


def calls_of(episode: Row) -> list[tuple[Any, Any]]:
    """Return a stored episode's calls as conversations, in each of which only the reply is trained."""
    return [
        ([*(message | {"weight": 0} for message in call["messages"]), call["reply"]], call["tools"])
        for call in whole(episode["calls"])
    ]


def is_trained(message: Message) -> bool:
    """Tell whether a message is the assistant's, and does not have a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _attempts(row: Row) -> Iterator[list[tuple[Any, Any]]]:
    """Yield the messages and the tools of each demonstration's conversations."""
    if "per_instance" in row:
        for trajectory in row["per_instance"]:
            yield from _attempts(trajectory)
    elif "transcript" in row:  # verl-code rebuilds the prompt in each turn.
        turns = [turn for turn in row["transcript"] if turn.get("valid_action", True)]
        if row.get("outcome", "won") == "won" and turns:
            yield [(_pair(turn["user_prompt"], turn["assistant_response"]), None) for turn in turns]
    elif "episodes" in row:
        for episode in row["episodes"]:
            if (episode["score"] or {}).get("correct") and episode["outcome"] == "finished":
                yield calls_of(episode)
    elif messages := row.get("messages") or row.get("conversations"):
        yield [(messages, row.get("tools"))]
    else:
        prompt, reply = (next((row[n] for n in names if n in row), None) for names in (PROMPTS, REPLIES))
        if prompt is None or reply is None:
            raise ValueError("it has no `messages`, nor a `prompt` with a `completion`")
        given = f"\n\n{row['input']}" if "instruction" in row and row.get("input") else ""
        yield [(_pair(prompt + given if given else prompt, reply), row.get("tools"))]


def _pair(prompt: Any, reply: Any) -> list[Message]:
    """Join a prompt and a reply, each a text or messages."""
    return [
        *(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]),
        *(reply if isinstance(reply, list) else [{"role": "assistant", "content": str(reply)}]),
    ]


def _list(value: Any) -> list[Any]:
    """Return a list that a table may hold as JSON."""
    if not isinstance(value := json.loads(value) if isinstance(value, str) else value, list):
        raise TypeError("messages and tools are lists")
    return value


def _message(given: Any) -> Message:
    """Write OpenAI's or ShareGPT's message as the gateway would."""
    role, content = (
        (given.get("role") or given["from"]).strip().lower(),
        given.get("content", given.get("value")),
    )
    content = "" if content is None and given.get("tool_calls") else content
    content = "".join(part["text"] for part in content) if isinstance(content, list) else content
    if not isinstance(content, str) or ROLES.get(role, role) not in ("system", "user", "assistant", "tool"):
        raise ValueError("a message needs text, and the role system, user, assistant or tool")
    kept = ("reasoning_content", "tool_call_id", "name", "weight")
    message = {"role": ROLES.get(role, role), "content": content}
    message |= {key: given[key] for key in kept if given.get(key) is not None}
    for number, call in enumerate(given.get("tool_calls") or []):
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        call = tool_call(call.get("id") or f"{number:09d}", function["name"], arguments)
        message.setdefault("tool_calls", []).append(call)
    return message

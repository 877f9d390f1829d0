"""`rlvr data`: show how a file is read, through the same code that reads it in a run."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

from rlvr.algorithms.config import PREFERENCE_LOSSES
from rlvr.cli.options import settings
from rlvr.config.schema import validate
from rlvr.content import Content, pieces_of
from rlvr.data.config import DataConfig, parts_of
from rlvr.data.demonstrations import Talk, is_trained
from rlvr.data.sources import Part, read_part
from rlvr.types import Message, Task

log = logging.getLogger(__name__)

SHOWN_TASKS = 3
SHOWN_DATA_SOURCES = 20
SHOWN_CHARACTERS = 300

FORMS = ["tasks", "demonstrations", *dict.fromkeys(PREFERENCE_LOSSES.values())]
"""What a file can be read as."""
SIDES = {"pairs": ("better", "worse"), "costs": ("less safe", "safer")}
"""For each form that has pairs, the words for a pair's first and second answer."""
LABELS = {"labels": ("bad", "good"), "costs": ("safe", "unsafe")}
"""For each form that has labels, the words for a negative and a positive one."""


def data(file: str, overrides: Sequence[str], against: str | None, as_json: bool, form: str) -> None:
    """Print a summary of a file with a few examples, or all its tasks as JSON.

    Args:
        file: A path, or a data source written as a mapping in braces.
        overrides: Further keys of the source, each as `key=value`.
        against: Another file. The tasks whose prompt is in that one too are counted.
        as_json: Whether to print a line of JSON for each task. All else then goes to standard error.
        form: One of `FORMS`.
    """
    output = sys.stdout
    with redirect_stdout(sys.stderr if as_json else output):
        parts = read_source(file, overrides, form)
        for part in parts:
            if as_json:
                _print_as_json(part, output)
            else:
                log.info(_describe(part, form))

        if against:
            overlap = _count_overlap(parts, read_source(against, overrides, form))
            log.info(f"{overlap} of these tasks have a prompt that is also in {against}.")


def read_source(file: str, overrides: Sequence[str], form: str) -> list[Part]:
    """Read a source as a run would read its `data.train`."""
    source = validate({"train": settings(file, "file", overrides)}, DataConfig).train
    return [read_part("data.train", part, form=form) for part in parts_of(source)]


def _print_as_json(part: Part, output: TextIO) -> None:
    """Print a line of JSON for each task."""
    for task in part.tasks:
        row = {"id": task.id, "messages": task.messages, "reference": task.reference}
        print(json.dumps(row, default=str), file=output)


def _count_overlap(parts: list[Part], others: list[Part]) -> int:
    """Count the tasks of `parts` whose prompt is also in `others`."""
    other_ids = {prompt_id for part in others for prompt_id in part.tasks.prompt_ids}
    return sum(prompt_id in other_ids for part in parts for prompt_id in part.tasks.prompt_ids)


def _describe(part: Part, form: str) -> str:
    """Say which columns were used, and show the first tasks."""
    lines = [f"{len(part.tasks)} tasks, with {len(set(part.tasks.prompt_ids))} different prompts"]
    for shape, count in part.shapes.most_common():
        lines.append(f"  {count} read as {shape}")
    lines += _metadata_lines(part)

    for task in part.tasks[:SHOWN_TASKS]:
        lines.append("")
        lines += _task_lines(task, form)
    return "\n".join(lines)


def _metadata_lines(part: Part) -> list[str]:
    """List the keys of the tasks' metadata, and count the tasks of each `data_source`."""
    keys: set[str] = set()
    sources: Counter[str] = Counter()
    for task in part.tasks:
        keys.update(task.metadata)
        sources[str(task.metadata.get("data_source") or "")] += 1

    lines = []
    if keys:
        lines.append(_shorten(f"  metadata: {', '.join(sorted(keys))}"))
    for name, count in sources.most_common(SHOWN_DATA_SOURCES):
        if name:
            lines.append(f"  data_source {name}: {count}")
    return lines


def _task_lines(task: Task, form: str) -> list[str]:
    """Show a task's prompt and reference. In the supervised forms, the reference holds the conversations."""
    if form == "tasks":
        prompt = [_message_line(message) for message in task.messages]
        return [*prompt, f"reference: {_shorten(repr(task.reference))}"]

    lines = []
    for conversation in task.reference:
        lines += _conversation_lines(conversation, form)
    return lines


def _conversation_lines(conversation: Talk, form: str) -> list[str]:
    """Show a conversation, and mark each reply that is trained with its side and its label."""
    words = []
    if form in SIDES:
        words.append(SIDES[form][conversation["side"]])
    if form in LABELS:
        negative, positive = LABELS[form]
        words.append(positive if conversation["label"] > 0 else negative)
    mark = f" ({', '.join(words) or 'trained'})"

    return [
        _message_line(message, mark if is_trained(message) else "") for message in conversation["messages"]
    ]


def _message_line(message: Message, mark: str = "") -> str:
    """Show a message on one line."""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    # `repr` also keeps a file's escape codes from reaching the terminal.
    text = " ".join(repr(item) for item in [_shown(message["content"]), *calls])
    return f"{message['role']}{mark}: {_shorten(text)}"


def _shown(content: Content) -> str:
    """Return a message's content with each image's size in its place."""
    return "".join(
        piece if isinstance(piece, str) else f"<image {piece.width}x{piece.height}>"
        for piece in pieces_of(content)
    )


def _shorten(text: str) -> str:
    """Leave out the middle of a long text."""
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} [...] {text[-half:]}"

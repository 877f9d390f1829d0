"""`rlvr data`: show how a file is read."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout

from rlvr.algorithms.config import PREFERENCE_LOSSES
from rlvr.cli.options import settings
from rlvr.config.schema import validate
from rlvr.data.config import DataConfig, parts_of
from rlvr.data.demonstrations import Talk, is_trained
from rlvr.data.sources import Part, read_part
from rlvr.types import Message

log = logging.getLogger(__name__)

EXAMPLES, SHOWN_CHARACTERS = 3, 300
FORMS = ["tasks", "demonstrations", *dict.fromkeys(PREFERENCE_LOSSES.values())]
SIDES = {"pairs": ("better", "worse"), "costs": ("less safe", "safer")}
LABELS = {"labels": ("bad", "good"), "costs": ("safe", "unsafe")}


def data(file: str, overrides: Sequence[str], against: str | None, as_json: bool, form: str) -> None:
    """Print a summary with examples, or every task as JSON. Warnings then go to standard error."""
    output = sys.stdout
    with redirect_stdout(sys.stderr if as_json else output):
        parts = _read(file, overrides, form)
        for part in parts:
            if not as_json:
                log.info(_describe(part, form))
                continue
            for task in part.tasks:
                row = {"id": task.id, "messages": task.messages, "reference": task.reference}
                print(json.dumps(row, default=str), file=output)
        if against:
            ids = {id_ for part in _read(against, overrides, form) for id_ in part.tasks.ids}
            overlap = sum(id_ in ids for part in parts for id_ in part.tasks.ids)
            log.info(f"{overlap} of these tasks have a prompt that is also in {against}.")


def _read(file: str, overrides: Sequence[str], form: str) -> list[Part]:
    """Read a source as a run would."""
    source = validate({"train": settings(file, "file", overrides)}, DataConfig).train
    return [read_part("data.train", part, form=form) for part in parts_of(source)]


def _describe(part: Part, form: str) -> str:
    """Say which columns were used, and show the first tasks."""
    lines = [f"{len(part.tasks)} tasks, with {len(set(part.tasks.ids))} different prompts"]
    lines += [f"  {number} read as {shape}" for shape, number in part.shapes.most_common()]
    names, sources = set[str](), Counter[str]()
    for task in part.tasks:
        names.update(task.metadata)
        sources[str(task.metadata.get("data_source") or "")] += 1
    if names:
        lines.append(_short(f"  metadata: {', '.join(sorted(names))}"))
    lines += [f"  data_source {name}: {number}" for name, number in sources.most_common(20) if name]
    for task in part.tasks[:EXAMPLES]:
        if form == "tasks":
            lines += ["", *map(_message, task.messages), f"reference: {_short(repr(task.reference))}"]
        else:
            lines += ["", *(line for talk in task.reference for line in _talk(talk, form))]
    return "\n".join(lines)


def _talk(talk: Talk, form: str) -> list[str]:
    """Show a conversation, and mark the replies that count with what is known of them."""
    marks = [SIDES[form][talk["side"]]] if form in SIDES else []
    marks += [LABELS[form][talk["label"] > 0]] if form in LABELS else []
    mark = f" ({', '.join(marks) or 'trained'})"
    return [_message(message, mark * is_trained(message)) for message in talk["messages"]]


def _message(message: Message, mark: str = "") -> str:
    """Show a message on one line."""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return f"{message['role']}{mark}: " + _short(" ".join(map(repr, [message["content"], *calls])))


def _short(text: str) -> str:
    """Leave out the middle of a long text."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"

"""`rlvr data`: show how a file is read."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout

from rlvr.cli.options import settings
from rlvr.config import validate
from rlvr.data.config import DataConfig, parts_of
from rlvr.data.sources import Part, read_part

log = logging.getLogger(__name__)

EXAMPLES, SHOWN_CHARACTERS = 3, 300


def data(file: str, overrides: Sequence[str], against: str | None, as_json: bool) -> None:
    """Print a summary with examples, or every task as JSON. Warnings then go to standard error."""
    output = sys.stdout
    with redirect_stdout(sys.stderr if as_json else output):
        parts = _read(file, overrides)
        for part in parts:
            if not as_json:
                log.info(_describe(part))
                continue
            for task in part.tasks:
                row = {"id": task.id, "messages": task.messages, "reference": task.reference}
                print(json.dumps(row, default=str), file=output)
        if against:
            ids = {id_ for part in _read(against, overrides) for id_ in part.tasks.ids}
            overlap = sum(id_ in ids for part in parts for id_ in part.tasks.ids)
            log.info(f"{overlap} of these tasks have a prompt that is also in {against}.")


def _read(file: str, overrides: Sequence[str]) -> list[Part]:
    """Read a source as a run would."""
    source = validate({"train": settings(file, "file", overrides)}, DataConfig).train
    return [read_part("data.train", part) for part in parts_of(source)]


def _describe(part: Part) -> str:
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
        lines += [
            "",
            *(f"{message['role']}: {_short(repr(message['content']))}" for message in task.messages),
        ]
        lines.append(f"reference: {_short(repr(task.reference))}")
    return "\n".join(lines)


def _short(text: str) -> str:
    """Leave out the middle of a long text."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"

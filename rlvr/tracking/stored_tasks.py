"""How a group's task is stored, so that megabytes of tests are written once and not at every step.

A large `reference` or `metadata` goes to `episodes/tasks/HASH.json.gz`. The task then has null in its place,
and the hash under `stored`, as in `{"reference": null, "stored": {"reference": "9f2c..."}}`.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from isal import igzip

from rlvr.types import Task
from rlvr.utils.files import write_bytes

FOLDER = "episodes/tasks"
LARGE_BYTES = 2**16
"""A smaller value costs less than a group's replies do, and would only add to the count of files."""
HASH_CHARACTERS = 32


def stored_task(run: Path, task: Task) -> dict[str, Any]:
    """Return a task's record, and write its large values to the run folder unless they are there."""
    record = dict(vars(task))
    for name in ("reference", "metadata"):
        data = json.dumps(record[name], default=json_fallback).encode()
        if len(data) < LARGE_BYTES:
            continue

        digest = hashlib.sha256(data).hexdigest()[:HASH_CHARACTERS]
        path = run / FOLDER / f"{digest}.json.gz"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_bytes(path, igzip.compress(data))
        record[name] = None
        record.setdefault("stored", {})[name] = digest
    return record


def whole_task(run: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Undo `stored_task`. A value whose file the user has cleared away stays null."""
    task = dict(record)
    for name, digest in task.pop("stored", {}).items():
        path = run / FOLDER / f"{digest}.json.gz"
        with suppress(FileNotFoundError):
            task[name] = json.loads(igzip.decompress(path.read_bytes()))
    return task


def json_fallback(value: object) -> object:
    """Stand in for a value that JSON cannot hold: a dataclass's fields, or the text of anything else."""
    return vars(value) if hasattr(value, "__dataclass_fields__") else str(value)

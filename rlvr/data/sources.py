"""Read the tasks of one source. A row that cannot be read stops the launch, and none is dropped silently."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from rlvr.data.config import Columns, Selection
from rlvr.data.demonstrations import demonstrations
from rlvr.data.files import Row
from rlvr.data.formats import mapped_column, to_task
from rlvr.data.generators.multi_hop import keychain, multi_hop
from rlvr.data.generators.needles import needles
from rlvr.data.preferences import Preferences
from rlvr.data.rows import source_rows
from rlvr.data.tasks import Tasks
from rlvr.errors import RunError, first_line
from rlvr.types import Task, digest
from rlvr.utils.settings import checked_arguments, load_target

log = logging.getLogger(__name__)

GENERATORS = {function.__name__: function for function in (keychain, multi_hop, needles)}


@dataclass(frozen=True)
class Part:
    """The tasks of one source, its weight in a mix, and how many rows were understood in which way."""

    tasks: Tasks
    weight: float | None = None
    shapes: Counter[str] = field(default_factory=Counter)
    source: dict[str, Any] = field(default_factory=dict)

    @property
    def budget(self) -> int | None:
        """The tokens that no prompt exceeds, if one of our generators made them."""
        return self.source["tokens"] if self.source.get("_target_") in GENERATORS else None


def read_part(key: str, source: dict[str, Any], template: str = "", *, form: str = "tasks") -> Part:
    """Read a source that is no mix, which config `key` names, in a form that `algorithm` asks for."""
    imitated, preferences = form != "tasks", Preferences(form)
    read = demonstrations if form == "demonstrations" else preferences
    shapes, name = Counter[str](), source.get("file") or source.get("hub") or source["_target_"]
    chosen = Selection.model_validate({k: v for k, v in source.items() if k in Selection.model_fields})
    window = chosen.skip, chosen.limit and chosen.skip + chosen.limit
    if "_target_" in source:
        arguments = {k: v for k, v in source.items() if k not in Selection.model_fields}
        made = _generated(key, arguments, template) if "." in name else _built_in(key, arguments)
        tasks = islice(made, *window)
        if imitated:
            rows = ({"prompt": t.prompt, "completion": t.reference or []} | t.metadata for t in tasks)
            tasks = (task for row in rows for task in read(f"{key}: {name}", row))
    else:
        columns = Columns.model_validate(source.get("columns", {}))
        rows = islice(source_rows(key, source, form=form), *window)
        tasks = _imitated(rows, columns, read) if imitated else _understood(rows, columns, shapes)
    if label := chosen.data_source:
        tasks = (replace(task, metadata=task.metadata | {"data_source": label}) for task in tasks)
    packed = Tasks(tasks)
    preferences.report()
    if not packed:
        after = f" after the {chosen.skip} that are skipped" * bool(chosen.skip)
        what = {"tasks": "tasks", "demonstrations": "winning episodes or conversations"}.get(
            form, "preferences"
        )
        raise RunError(f"{key}: {name} has no {what}{after}. Give it at least one.")
    if not imitated:
        _report_duplicates(name, packed)
    return Part(packed, chosen.weight, shapes, source)


def _understood(rows: Iterator[tuple[str, Row]], columns: Columns, shapes: Counter[str]) -> Iterator[Task]:
    """Yield the rows' tasks. Those without a reference could never earn anything, and are reported."""
    needed = columns.reference or "reference" not in columns.model_fields_set
    missing, first = 0, list[str]()
    for place, row in rows:
        if row.keys() == {"prompt", "reference", "metadata"} and isinstance(row["metadata"], dict):
            task, _ = to_task(place, {"prompt": row["prompt"]}, Columns())  # as `rlvr eval` keeps it
            shapes["tasks (prompt, reference, metadata)"] += 1
            yield Task(task.prompt, row["reference"], row["metadata"])
            continue
        task, shape = to_task(place, row, columns)
        if needed and task.reference is None:
            missing += 1
            if missing <= 10:
                first.append(place.rpartition(", ")[2] if first else place)
        else:
            shapes[shape] += 1
            yield task
    if missing and not shapes:
        raise RunError(
            f"{first[0]}: there is no reference here or in any other row. Put it under `answer`, "
            "or name your column: columns={reference: NAME}. "
            "If there is none, as for a rubric, set that to null."
        )
    if missing:
        more = ", ..." * (missing > len(first))
        log.warning(f"{missing} row(s) have no reference, and are left out: {', '.join(first)}{more}")


def _imitated(
    rows: Iterator[tuple[str, Row]], columns: Columns, read: Callable[[str, Row], Iterator[Task]]
) -> Iterator[Task]:
    """Yield the rows' demonstrations or preferences. `columns` names a prompt and its reply."""
    for place, row in rows:
        mapped = {"prompt": columns.prompt, "completion": columns.reference}
        yield from read(
            place, row | {to: mapped_column(place, row, name) for to, name in mapped.items() if name}
        )


def _built_in(key: str, target: dict[str, Any]) -> Iterator[Task]:
    """Yield the tasks of one of our generators, with its name as their `data_source`."""
    arguments = dict(target)
    if (name := arguments.pop("_target_")) not in GENERATORS:
        raise RunError(
            f"{key}: there is no generator {name!r}. Give an import path, or one of: {', '.join(GENERATORS)}."
        )
    generate = partial(GENERATORS[name], key)
    for task in generate(**checked_arguments(key, name, generate, arguments)):
        yield replace(task, metadata=task.metadata | {"data_source": name})


def _generated(key: str, target: dict[str, Any], template: str) -> Iterator[Task]:
    """Yield the tasks of a user's function."""
    generate = load_target(key, target, template)
    try:
        for task in generate():
            if not isinstance(task, Task):
                raise RunError(f"{key}: {target['_target_']} yields something else than rlvr.Task objects.")
            yield task
    except RunError:
        raise
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[:2][-1]
        raise RunError(
            f"{key}: {target['_target_']} raised {first_line(error)} "
            f"({where.filename}, line {where.lineno}). Check the function and the keys under {key}."
        ) from error


def _report_duplicates(name: str, tasks: Tasks) -> None:
    """Say how many tasks repeat a prompt, and how many of those prompts have several references."""
    if not (repeats := len(tasks) - len(set(tasks.ids))):
        return
    first, references, conflicts = dict[str, int](), dict[str, str](), set[str]()
    for place, id_ in enumerate(tasks.ids):
        if (earlier := first.setdefault(id_, place)) != place:
            if id_ not in references:
                references[id_] = digest(tasks[earlier].reference)
            if references[id_] != digest(tasks[place].reference):
                conflicts.add(id_)
    example = tasks[first[min(conflicts or references)]].messages[-1]["content"]
    log.warning(
        f"{name}: {repeats} of {len(tasks)} tasks are duplicates of an earlier prompt, and are kept."
        + f" {len(conflicts)} of those prompts have different references." * bool(conflicts)
        + f" One is {example[:60]!r}."
    )

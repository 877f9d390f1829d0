"""Read the tasks of one source. A row that cannot be read stops the launch, and none is dropped silently."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from rlvr.content import text_of
from rlvr.data.config import MAX_IMAGE_PIXELS, Columns, Selection
from rlvr.data.demonstrations import demonstrations
from rlvr.data.endless import unless_endless
from rlvr.data.files import Row
from rlvr.data.formats import mapped_column, to_task
from rlvr.data.generators.multi_hop import keychain, multi_hop
from rlvr.data.generators.needles import needles
from rlvr.data.image_cells import with_named_images
from rlvr.data.preferences import Preferences
from rlvr.data.row_images import RowImages
from rlvr.data.rows import folder_of, source_rows
from rlvr.data.tasks import Tasks
from rlvr.errors import RunError, first_line
from rlvr.image_files import ImageError, at_place
from rlvr.images import check_pixels
from rlvr.types import Task, digest
from rlvr.utils.exits import exit_error
from rlvr.utils.settings import checked_arguments, load_target

log = logging.getLogger(__name__)

GENERATORS = {"keychain": keychain, "multi_hop": multi_hop, "needles": needles}
LISTED_ROWS = 10
"""The most rows without a reference that a warning lists."""

Item = TypeVar("Item")
RowReader = Callable[[str, Row], Iterator[Task]]
"""Takes a row's place and its values, and yields its examples for supervised training."""


@dataclass(frozen=True)
class Part:
    """The tasks of one source, which may be one part of a mix."""

    tasks: Tasks
    weight: float | None = None
    """Its weight in a mix, if it has one."""
    shapes: Counter[str] = field(default_factory=Counter)
    """How many rows were read in which way, for `rlvr data` to show."""
    source: dict[str, Any] = field(default_factory=dict)

    @property
    def budget(self) -> int | None:
        """The number of tokens that no prompt exceeds, if a built-in generator made the prompts."""
        if self.source.get("_target_") in GENERATORS:
            return self.source["tokens"]
        return None


def read_part(
    key: str,
    source: dict[str, Any],
    template: str = "",
    *,
    form: str = "tasks",
    max_pixels: int = MAX_IMAGE_PIXELS,
) -> Part:
    """Read all the tasks of a source.

    Args:
        key: The config key that names the source, for messages.
        source: A mapping with `file`, `hub` or `_target_`. Split a mix with `parts_of` first.
        template: The package in which a relative `_target_` is imported.
        form: What the algorithm trains on: "tasks" for RL, "demonstrations" for SFT, or "pairs", "labels"
            or "costs" for learning from preferences.
        max_pixels: `data.max_image_pixels`.
    """
    name = source.get("file") or source.get("hub") or source["_target_"]
    selection = Selection.of(source)
    preferences = Preferences(form)
    read_examples = demonstrations if form == "demonstrations" else preferences
    shapes = Counter[str]()
    last_place = name
    is_generated = "_target_" in source
    columns = Columns() if is_generated else Columns.model_validate(source.get("columns", {}))
    images = RowImages(folder_of(source), columns)

    def text_rows(rows: Iterator[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
        nonlocal last_place
        for place, row in rows:
            last_place = place
            yield place, images.take_out(place, row)

    def with_images(tasks: Iterator[Task]) -> Iterator[Task]:
        return (images.put_back(task, is_example=form != "tasks") for task in tasks)

    if is_generated:
        tasks = _selected(_generated_tasks(key, source, template), selection)
        if form != "tasks":
            rows = text_rows(_rows_of_tasks(f"{key}: {name}", tasks))
            tasks = with_images(_examples_of_rows(rows, columns, read_examples))
    else:
        rows = text_rows(_selected(source_rows(key, source, form=form), selection))
        if form == "tasks":
            tasks = with_images(_tasks_of_rows(rows, columns, shapes))
        else:
            tasks = with_images(_examples_of_rows(rows, columns, read_examples))

    if selection.data_source:
        tasks = _with_data_source(tasks, selection.data_source)

    # Everything above is lazy: the rows are read here, one at a time.
    packed = Tasks(tasks, lambda: last_place)
    preferences.report()
    images.finish()
    _check_image_sizes(packed, max_pixels)
    if not packed:
        raise _empty_source_error(key, name, form, selection.skip)
    if len(set(packed.ids)) == 1:
        variants = packed.as_variants()
        packed = variants if len(set(variants.ids)) > 1 else packed
    if form == "tasks":
        _report_duplicates(name, packed)
    return Part(packed, selection.weight, shapes, source)


def _selected(items: Iterator[Item], selection: Selection) -> Iterator[Item]:
    """Apply a source's `skip` and `limit`."""
    stop = None if selection.limit is None else selection.skip + selection.limit
    return islice(items, selection.skip, stop)


def _with_data_source(tasks: Iterator[Task], data_source: str) -> Iterator[Task]:
    """Label each task's metadata with a `data_source`."""
    for task in tasks:
        yield replace(task, metadata=task.metadata | {"data_source": data_source})


def _empty_source_error(key: str, name: str, form: str, skipped: int) -> RunError:
    """Return the error for a source that gave nothing to train on."""
    if form == "tasks":
        lacking = "tasks"
    elif form == "demonstrations":
        lacking = "winning episodes or conversations"
    else:
        lacking = "preferences"

    if skipped:
        lacking += f" after the {skipped} that are skipped"
    return RunError(f"{key}: {name} has no {lacking}. Give it at least one.")


def _tasks_of_rows(rows: Iterator[tuple[str, Row]], columns: Columns, shapes: Counter[str]) -> Iterator[Task]:
    """Yield the task of each row, and count in `shapes` how the rows were read.

    A task without a reference could never earn a reward, so it is left out and reported.
    """
    has_no_references = "reference" in columns.model_fields_set and not columns.reference
    missing = 0
    first_missing: list[str] = []

    for place, row in rows:
        if _is_stored_task(row):
            checked, _ = to_task(place, {"prompt": row["prompt"]}, Columns())
            shapes["tasks (prompt, reference, metadata)"] += 1
            yield Task(checked.prompt, row["reference"], row["metadata"])
            continue

        task, shape = to_task(place, row, columns)
        if task.reference is not None or has_no_references:
            shapes[shape] += 1
            yield task
        else:
            missing += 1
            if missing <= LISTED_ROWS:
                first_missing.append(place)

    if missing and not shapes:
        raise RunError(
            f"{first_missing[0]}: there is no reference here or in any other row. Put it under `answer`, "
            "or name your column: columns={reference: NAME}. "
            "If there is none, as for a rubric, set that to null."
        )
    if missing:
        _report_missing_references(missing, first_missing)


def _is_stored_task(row: Row) -> bool:
    """Tell whether a row is a `Task` as `rlvr eval` writes it, which must be read back unchanged."""
    return row.keys() == {"prompt", "reference", "metadata"} and isinstance(row["metadata"], dict)


def _report_missing_references(count: int, first_places: list[str]) -> None:
    """Say how many rows have no reference, and list the first few, with the file's name only once."""
    listed = [first_places[0]]
    listed += [place.rpartition(", ")[2] for place in first_places[1:]]
    if count > len(first_places):
        listed.append("...")
    log.warning(f"{count} row(s) have no reference, and are left out: {', '.join(listed)}")


def _examples_of_rows(rows: Iterator[tuple[str, Row]], columns: Columns, read: RowReader) -> Iterator[Task]:
    """Yield the demonstrations or preferences in rows. Here `columns.reference` names the reply."""
    for place, row in rows:
        mapped = {}
        if columns.prompt:
            mapped["prompt"] = mapped_column(place, row, columns.prompt)
        if columns.reference:
            mapped["completion"] = mapped_column(place, row, columns.reference)
        yield from read(place, row | mapped)


def _rows_of_tasks(place: str, tasks: Iterator[Task]) -> Iterator[tuple[str, Row]]:
    """Yield generated tasks as rows of demonstrations or preferences. Their metadata gives more columns."""
    for task in tasks:
        yield place, {"prompt": task.prompt, "completion": task.reference or []} | task.metadata


def _check_image_sizes(tasks: Tasks, max_pixels: int) -> None:
    """Refuse a task with an image that is too large."""
    for place, images in zip(tasks.places, tasks.images, strict=True):
        for image in images:
            with at_place(place):
                check_pixels(image, max_pixels)


def _generated_tasks(key: str, source: dict[str, Any], template: str) -> Iterator[Task]:
    """Yield the tasks of a `_target_`: an import path, or the bare name of a built-in generator."""
    target = {name: value for name, value in source.items() if name not in Selection.model_fields}
    if "." not in target["_target_"]:
        return _built_in_tasks(key, target)
    return _user_tasks(key, target, template, has_limit=source.get("limit") is not None)


def _built_in_tasks(key: str, target: dict[str, Any]) -> Iterator[Task]:
    """Yield the tasks of a built-in generator, with its name as their `data_source`."""
    arguments = dict(target)
    name = arguments.pop("_target_")
    if name not in GENERATORS:
        raise RunError(
            f"{key}: there is no generator {name!r}. Give an import path, or one of: {', '.join(GENERATORS)}."
        )

    generate = partial(GENERATORS[name], key)
    arguments = checked_arguments(key, name, generate, arguments)
    yield from _with_data_source(generate(**arguments), name)


def _user_tasks(key: str, target: dict[str, Any], template: str, *, has_limit: bool) -> Iterator[Task]:
    """Yield the tasks of a user's function. If it raises, name the line in it that did."""
    generate = load_target(key, target, template)
    made = 0
    try:
        tasks = generate() if has_limit else unless_endless(key, target["_target_"], generate())
        for task in tasks:
            if not isinstance(task, Task):
                raise RunError(f"{key}: {target['_target_']} yields something else than rlvr.Task objects.")
            yield with_named_images(task)
            made += 1
    except ImageError:
        with at_place(f"{key}: {target['_target_']}, task {made + 1}"):
            raise
    except RunError:
        raise
    except SystemExit as error:
        raise exit_error(error, f"{key}: {target['_target_']}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        outside = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
        frame = (outside or frames)[0]
        raise RunError(
            f"{key}: {target['_target_']} raised {first_line(error)} "
            f"({frame.filename}, line {frame.lineno}). Check the function and the keys under {key}."
        ) from error


def _report_duplicates(name: str, tasks: Tasks) -> None:
    """Say how many tasks repeat a prompt, and how many of those prompts have several references."""
    if tasks.are_variants and len({digest(task.reference) for task in tasks}) > 1:
        log.warning(
            f"{name}: all {len(tasks)} tasks have the same prompt, and they have different references. "
            "Unless your agent builds each task from the rest of its row, check which column is the prompt."
        )

    repeats = len(tasks) - len(set(tasks.ids))
    if not repeats:
        return

    first_index: dict[str, int] = {}
    first_reference: dict[str, str] = {}  # Only of repeated prompts, so that other tasks stay pickled.
    conflicting: set[str] = set()
    for index, task_id in enumerate(tasks.ids):
        if task_id not in first_index:
            first_index[task_id] = index
            continue
        if task_id not in first_reference:
            first_reference[task_id] = digest(tasks[first_index[task_id]].reference)
        if digest(tasks[index].reference) != first_reference[task_id]:
            conflicting.add(task_id)

    example_id = min(conflicting or first_reference)
    example = text_of(tasks[first_index[example_id]].messages[-1]["content"])

    message = f"{name}: {repeats} of {len(tasks)} tasks are duplicates of an earlier prompt, and are kept."
    if conflicting:
        message += f" {len(conflicting)} of those prompts have different references."
    log.warning(f"{message} One is {example[:60]!r}.")

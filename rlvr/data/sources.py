"""Read the tasks of one source. No row is dropped: one that cannot be read stops the launch."""

import codecs
import json
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvr.data.config import HubSource, Source
from rlvr.errors import RunError, first_line
from rlvr.settings import load_target
from rlvr.types import Task

PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
REFERENCE_COLUMNS = ("reference", "answer")


def read_source(key: str, source: Source, template: str) -> list[Task]:
    """Return the tasks of the source that config `key` names."""
    if isinstance(source, str):
        tasks = [_to_task(row, place) for place, row in _file_rows(key, Path(source).expanduser())]
    elif "hub" in source:
        tasks = [_to_task(row, place) for place, row in _hub_rows(key, HubSource.model_validate(source))]
    else:
        generate = load_target(key, source, template)
        try:
            tasks = list(generate())
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise RunError(
                f"{key}: {source['_target_']} raised {first_line(error)} "
                f"({where.filename}, line {where.lineno}). Check the function and the keys under {key}."
            ) from error
        if not all(isinstance(task, Task) for task in tasks):
            raise RunError(f"{key}: {source['_target_']} yields something else than rlvr.Task objects.")
    if not tasks:
        raise RunError(f"{key}: {source} has no tasks. Give it at least one.")
    return tasks


def _file_rows(key: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a JSONL file, each with its place for messages."""
    if not path.is_file():
        raise RunError(f"{key}: there is no file {path.absolute()}. Check the path, or use {{hub: NAME}}.")
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        with path.open(encoding="utf-16" if wide else "utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield f"{path}, line {number}", _parse(line, f"{path}, line {number}")
    except UnicodeError as error:
        raise RunError(f"{key}: {path} is not UTF-8 text. Save it as JSONL in UTF-8.") from error


def _parse(line: str, place: str) -> Any:
    """Parse one line of JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RunError(f"{place} is not JSON ({error}). Write one JSON object on each line.") from error


def _hub_rows(key: str, source: HubSource) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a hub data set, each with its place for messages."""
    from datasets import load_dataset

    try:
        rows = load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except Exception as error:
        raise RunError(
            f"{key}: cannot load {source.hub} ({first_line(error)}). "
            f"Check its name, config and split, or download it and pass {key}=FILE."
        ) from error
    for number, row in enumerate(rows):
        yield f"{source.hub}, row {number}", row


def _to_task(row: Any, place: str) -> Task:
    """Pick a row's prompt and reference; its other columns are the metadata."""
    if not isinstance(row, dict):
        raise RunError(f"{place} is not a JSON object. Write one object on each line.")
    metadata = dict(row)
    prompt = _pop_column(metadata, PROMPT_COLUMNS)
    reference = _pop_column(metadata, REFERENCE_COLUMNS)
    if not _is_prompt(prompt):
        raise RunError(
            f"{place} has no prompt. Put text, or a list of {{role, content}}, "
            f"in one of: {', '.join(PROMPT_COLUMNS)}."
        )
    if isinstance(reference, str) and "####" in reference:  # GSM8K: the working, then "#### 72"
        metadata["solution"] = reference
        reference = reference.rpartition("####")[2].strip()
    if reference is None or reference == "":
        raise RunError(f"{place} has no reference. Put it in one of: {', '.join(REFERENCE_COLUMNS)}.")
    return Task(prompt, reference, metadata)


def _pop_column(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of the columns that has a value, whatever the case of its name."""
    columns = {column.strip().lower(): column for column, value in row.items() if value is not None}
    return next((row.pop(columns[name]) for name in names if name in columns), None)


def _is_prompt(value: Any) -> bool:
    """Tell whether a value is text or a list of text messages, and not empty."""
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(message, dict) and all(isinstance(message.get(k), str) for k in ("role", "content"))
            for message in value
        )
    return isinstance(value, str) and bool(value.strip())

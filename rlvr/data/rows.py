"""Read the rows of a source: a file, the episodes of an earlier run, or a hub data set."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvr.data import demonstrations, preferences
from rlvr.data.columns import KNOWN_COLUMNS, column_name
from rlvr.data.config import FileSource, HubSource
from rlvr.data.files import Row, checked_row, file_rows, without_nulls
from rlvr.errors import RunError, first_line

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"(?:grand |sub-?)?totals?|sum|average|mean", re.IGNORECASE)
_FIGURE = re.compile(r"[\W\d]*|=.*")
"""A number with any signs and separators, or a formula."""


def source_rows(key: str, source: dict[str, Any], *, form: str = "tasks") -> Iterator[tuple[str, Row]]:
    """Yield the place and the values of every row of a source, whatever its `skip` and `limit`.

    Args:
        key: The config key that names the source, for messages.
        source: A mapping with `file` or `hub`.
        form: What the rows will be read as; see `sources.read_part`.
    """
    if "file" in source:
        return _file_rows(FileSource.model_validate(source), form)
    return _hub_rows(key, HubSource.model_validate(source))


def folder_of(source: dict[str, Any]) -> Path:
    """Return the folder at which the relative paths in a source's rows start."""
    path = Path(source.get("file", "")).expanduser()
    return path if path.is_dir() else path.parent


def _file_rows(source: FileSource, form: str) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a file. For supervised training, the path may also be a run directory."""
    path = Path(source.file).expanduser()
    if form != "tasks" and (path / "run.json").is_file():
        return demonstrations.run_rows(path)

    header_names = set(_usual_columns(form))
    for mapped in (source.columns.prompt, source.columns.reference):
        if mapped:
            # `gold.value` may be a column of that name, or a key inside the column `gold`.
            header_names.add(column_name(mapped))
            header_names.add(column_name(mapped.partition(".")[0]))
    return _without_totals(file_rows(path, header_names))


def _without_totals(rows: Iterator[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """Leave out, with a warning, the rows at the end in which a spreadsheet adds the others up."""
    held_back = []
    for number, (place, row) in enumerate(rows):
        held_back.append((place, row))
        if number == 0 or not _looks_like_total(row):
            yield from held_back
            held_back.clear()

    for place, _ in held_back:
        log.warning(f"{place} looks like a total of the rows above it, and is left out.")


def _looks_like_total(row: Row) -> bool:
    """Tell whether a row is a word such as "Total", and after it nothing but figures."""
    cells = (cell for cell in row.values() if cell not in (None, ""))
    label = next(cells, None)
    if not isinstance(label, str) or not _TOTAL.fullmatch(label.strip(" :*")):
        return False
    return all(_FIGURE.fullmatch(str(cell)) for cell in cells)


def _usual_columns(form: str) -> frozenset[str]:
    """Return the column names that the reader of a form knows."""
    if form == "tasks":
        return KNOWN_COLUMNS
    if form == "demonstrations":
        return demonstrations.COLUMNS
    return preferences.COLUMNS


def _hub_rows(key: str, source: HubSource) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a hub data set."""
    from datasets import load_dataset

    try:
        rows = load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except Exception as error:
        raise RunError(
            f"{key}: cannot load {source.hub} ({first_line(error)}). "
            f"Check its name, config and split, or download it and pass {key}=FILE."
        ) from error

    _leave_images_encoded(rows.info.features)
    for number, row in enumerate(rows, 1):
        place = f"{source.hub}, row {number}"
        yield place, checked_row(place, without_nulls(row))


def _leave_images_encoded(feature: Any) -> None:
    """Have a data set give the files of its images, at any depth. By default it decodes each that is read."""
    from datasets import Image

    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):  # A list.
        _leave_images_encoded(feature.feature)

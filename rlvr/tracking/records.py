"""The files that steps append to. A checkpoint notes their lengths, and a resume cuts them back to those."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from isal import igzip

from rlvr.content import images_in
from rlvr.data.stored_calls import shortened
from rlvr.data.stored_images import store_images
from rlvr.errors import writing_to
from rlvr.images import Image
from rlvr.tokens import TokenArray
from rlvr.tracking.stored_tasks import json_fallback, stored_task
from rlvr.types import Call, Episode, Group, Metrics, arrays_of, derive_seed
from rlvr.utils.files import sync

METRICS_FILE = "metrics.jsonl"
TRAIN_FILE = "episodes/train.jsonl.gz"
EVAL_FILE = "episodes/eval.jsonl.gz"
FILES = (METRICS_FILE, TRAIN_FILE, EVAL_FILE)

SEED_RANGE = 2**60
"""`derive_seed` is uniform below this."""
MEMBER_BYTES = 2**23
"""Lines are compressed about so many at a time, so neither the writer nor a reader holds a whole step."""
COMPRESSION_LEVEL = 2
"""ISA-L's levels go from 0 to 3. It writes ordinary gzip, several times as fast as zlib."""

_as_json = json.JSONEncoder(default=json_fallback, separators=(",", ":")).encode


class Records:
    """Appends to a run's `metrics.jsonl` and `episodes/`.

    Args:
        folder: The run directory.
        lengths: What to `cut_back` to at once. With None, the files stay as they are.
        store_rate: The share of training groups that is kept.
    """

    def __init__(self, folder: Path, lengths: Mapping[str, int] | None, store_rate: float = 1.0) -> None:
        self._folder = folder
        self._store_rate = store_rate
        (folder / "episodes").mkdir(exist_ok=True)
        for name in FILES:
            (folder / name).touch()
        if lengths is not None:
            self.cut_back(lengths)

    def cut_back(self, lengths: Mapping[str, int]) -> None:
        """Cut the files to what `lengths` returned for the checkpoint that is resumed, or to nothing."""
        for name in FILES:
            path = self._folder / name
            # The user may have cleared a file away, and truncating to a greater length would add zeros.
            os.truncate(path, min(lengths.get(name, 0), path.stat().st_size))

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        """Append a line of metrics."""
        line = json.dumps({"step": step} | metrics) + "\n"
        self._append(METRICS_FILE, [line.encode()])

    def add_groups(
        self, kind: Literal["train", "eval"], step: int, groups: Sequence[Group], name: str = ""
    ) -> None:
        """Append a line for each group. `name` is that of an evaluation set."""
        header: dict[str, Any] = {"step": step}
        if name:
            header["set"] = name
        if kind == "train":
            groups = [group for group in groups if is_sampled(step, group.task.id, self._store_rate)]

        lines = (self._line(header, group) for group in groups)
        self._append(TRAIN_FILE if kind == "train" else EVAL_FILE, _gzip_members(lines))

    def lengths(self) -> dict[str, int]:
        """Flush the files to the disk, and return their lengths."""
        for name in FILES:
            sync(self._folder / name)
        return {name: (self._folder / name).stat().st_size for name in FILES}

    def _line(self, header: dict[str, Any], group: Group) -> bytes:
        """Return a group as a line of JSON, which starts with the fields of `header`."""
        store_images(self._folder, _images_of(group))  # First, so that no line refers to a missing file.
        fields = header | {"task_id": group.task.id} | vars(group)
        fields["task"] = stored_task(self._folder, group.task)
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        return orjson.dumps(_encodable_fields(fields), option=options)

    def _append(self, name: str, pieces: Iterable[bytes]) -> None:
        """Append all of the pieces, or if the disk is full, none of them."""
        path = self._folder / name
        length = path.stat().st_size
        try:
            for piece in pieces:
                # Opened anew each time: if another job takes the run over, this path stops working.
                with writing_to(path), path.open("ab") as file:
                    file.write(piece)
        except OSError:
            os.truncate(path, length)
            raise


def is_sampled(step: int, task_id: str, rate: float) -> bool:
    """Tell whether a training group is in the share `rate` of all groups.

    Storing and uploading use this same draw, so the groups of a lower rate are among those of a higher one.
    """
    return derive_seed(step, task_id) < rate * SEED_RANGE


def _images_of(group: Group) -> Iterator[Image]:
    """Yield the images that the policy was shown in a group, some of them many times."""
    yield from group.task.images
    for episode in [*group.episodes, *filter(None, [group.greedy])]:
        for call in episode.calls:
            if len(arrays_of(call).prompt_ids):
                yield from (placed.image for placed in call.images)
            else:  # A call to `eval.url`.
                yield from images_in(call.messages)


def _gzip_members(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Compress whole lines into gzip members, each of which can be read alone."""
    waiting: list[bytes] = []
    size = 0
    for line in lines:
        waiting.append(line)
        size += len(line)
        if size >= MEMBER_BYTES:
            yield igzip.compress(b"".join(waiting), COMPRESSION_LEVEL)
            waiting.clear()
            size = 0
    if waiting:
        yield igzip.compress(b"".join(waiting), COMPRESSION_LEVEL)


def _encodable(value: Any) -> Any:
    """Prepare a field of a group, an episode or a call for orjson.

    orjson writes the arrays, without a Python object for each token. All else goes through the standard
    library, which takes the lone surrogates, huge integers and NaN that users and models produce.
    """
    if isinstance(value, TokenArray):
        return np.ascontiguousarray(value)
    if isinstance(value, list) and value and isinstance(value[0], Episode):
        return [_encodable(episode) for episode in value]
    if isinstance(value, Episode):
        calls = shortened([_fields_of(call) for call in value.calls])
        other_fields = {name: item for name, item in vars(value).items() if name != "calls"}
        return {"calls": [_encodable_fields(call) for call in calls]} | _encodable_fields(other_fields)
    return orjson.Fragment(_as_json(value))


def _encodable_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Prepare each of an object's fields for orjson."""
    return {name: _encodable(value) for name, value in fields.items()}


def _fields_of(call: Call) -> dict[str, Any]:
    """Return what `vars` would, but with arrays in the place of lists."""
    arrays = arrays_of(call)._asdict()
    names = [name for name in call.__dataclass_fields__ if name != "images"]  # The messages have those.
    return {name: arrays[name] if name in arrays else getattr(call, name) for name in names}

"""What each of the head job's children is for, on the disk, so that a later attempt can take it over."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlvr.cluster import slurm
from rlvr.utils.files import read_json, write_text

PREFIX = "rlvr-child-of-"
REAPER = "reaper"
SHRINKER = "shrinker"
"""The slots of the two children that are not replicas. Neither has a GPU."""


def children_name(head: str | None = None) -> str:
    """Return the name that all the children of a head job have. By default, that is the current job."""
    return f"{PREFIX}{head or slurm.JobAttempt.current().job}"


@dataclass(frozen=True)
class ChildRecord:
    """The record of one child job."""

    slot: str = ""
    """Its place in the run, such as "vLLM replica 2". Empty if the head died before it could say."""
    log: str = ""
    note: dict[str, Any] = field(default_factory=dict)
    """Whatever its user needs in order to take it over."""


class ChildRecords:
    """The files `children/JOB.json` in a launch's folder."""

    def __init__(self, launch_folder: Path) -> None:
        self.folder = launch_folder / "children"

    def add(self, job: str, record: ChildRecord) -> None:
        """Store the record of a job that has just been submitted."""
        self.folder.mkdir(exist_ok=True)
        write_text(self.folder / f"{job}.json", json.dumps(asdict(record)))

    def in_queue(self) -> dict[str, ChildRecord]:
        """Return the records of the current job's children that are queued or running, oldest first."""
        entries = slurm.queue(children_name())
        jobs = sorted((job for job, entry in entries.items() if entry.state != "COMPLETING"), key=int)
        # Each is opened by its name, since another node's listing of the folder may be out of date.
        return {job: ChildRecord(**read_json(self.folder / f"{job}.json")) for job in jobs}

"""What a run last said of itself, and what has really become of it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal

from rlvr.cluster import slurm
from rlvr.cluster.slurm import SlurmJob
from rlvr.files import read_json, write_text
from rlvr.runs.directory import RunDirectory


@dataclass(frozen=True)
class Status:
    """`status.json`. A process that is killed cannot correct it, so `observe` checks it."""

    state: Literal["new", "queued", "running", "finished", "stopped", "failed", "died"] = "new"
    detail: str = ""
    job: SlurmJob | None = None
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, directory: RunDirectory) -> "Status":
        """Return the stored status."""
        values = read_json(directory.path / "status.json")
        job = values.pop("job", None)
        return cls(**values, job=SlurmJob(**job) if job else None)

    def write(self, directory: RunDirectory) -> None:
        """Store the status, unless the disk is too full even for that."""
        with suppress(OSError):
            write_text(directory.path / "status.json", json.dumps(asdict(self), indent=2))

    @classmethod
    def observe(cls, directory: RunDirectory) -> "Status":
        """Return the status as the queue, or without a job the lock, bears it out."""
        status = cls.read(directory)
        job = status.job if slurm.available() else None  # The run may have been copied off its cluster.
        if job and status.state != "finished" and (seen := job.state()):
            state, where = seen
            if state == "PENDING":
                return cls("queued", f"SLURM's reason: {where.strip('()')}", status.job, status.warnings)
            if state != "COMPLETING":  # Whatever is stored may be from before a requeue.
                return cls("running", f"{state.lower()} on {where}", status.job, status.warnings)
        if not status.is_live or (not job and directory.is_locked()):
            return status
        status = cls.read(directory)  # It may have ended in good order just now.
        return cls("died", "", status.job, status.warnings) if status.is_live else status

    @property
    def is_live(self) -> bool:
        """Whether the run is waiting or working."""
        return self.state in ("queued", "running")

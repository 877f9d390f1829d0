"""A run's state, as it last stored it and as it really is.

A process that is killed cannot correct `status.json`. So `Status.observe` checks a stored "queued" or
"running" against SLURM's queue, or against the run's lock.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from rlvr.cluster import slurm
from rlvr.cluster.slurm import SlurmJob
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import is_locked
from rlvr.utils.files import read_json, write_despite_full_disk

State = Literal["new", "queued", "running", "finished", "stopped", "failed", "died"]
KEPT_WARNINGS = 5


@dataclass(frozen=True)
class Status:
    """The content of a run's `status.json`."""

    state: State = "new"
    """A run has "died" if it is gone without having said so. Only `observe` gives that state."""
    detail: str = ""
    """The error of a failed run, or what SLURM says of its job."""
    job: SlurmJob | None = None
    """The head job, if the last launch submitted one."""
    warnings: list[str] = field(default_factory=list)
    children: str | None = None
    """The name of the jobs that the head job may have queued."""

    @classmethod
    def read(cls, directory: RunDirectory) -> "Status":
        """Return the stored status, which may be out of date."""
        values = read_json(directory.path / "status.json")
        job_values = values.pop("job", None)
        job = SlurmJob(**job_values) if job_values else None
        return cls(**values, job=job)

    def write(self, folder: Path) -> None:
        """Store the status in a run's folder. A failure is not raised, since it would hide the run's own."""
        write_despite_full_disk(folder / "status.json", json.dumps(asdict(self), indent=2))

    def with_warning(self, warning: str) -> "Status":
        """Return a status with one more warning. It keeps only the last few, and each of them once."""
        distinct = list(dict.fromkeys([*self.warnings, warning]))
        return replace(self, warnings=distinct[-KEPT_WARNINGS:])

    @classmethod
    def observe(cls, directory: RunDirectory) -> "Status":
        """Return the true status: the stored one, corrected by the queue, or without a job by the lock."""
        status = cls.read(directory)
        job = status.job if slurm.available() else None  # The run may have been copied off its cluster.

        entry = None
        if job and status.state != "finished":
            entry = job.queue_entry()
        if entry and entry.state != "COMPLETING":
            # The queue is believed, since whatever is stored may be from before a requeue.
            return status._as_in_queue(entry)
        if entry and status.state == "queued":
            return status  # It has requeued itself, and is completing on its way back to the queue.

        if not status.is_live:
            return status
        if not job and is_locked(directory):
            return status

        # Nothing runs it, but it may have ended in good order since the first reading.
        status = cls.read(directory)
        if status.is_live:
            return replace(status, state="died", detail="")
        return status

    def _as_in_queue(self, entry: slurm.QueueEntry) -> "Status":
        """Return the status of a run whose job has this entry in SLURM's queue."""
        assert self.job
        lines = [str(entry)]
        if entry.is_held:
            lines.append(f"It is held, and starts only after `scontrol release {self.job.id}`.")
        if entry.is_waiting and self.state == "queued":
            lines.append(self.detail)  # why the job has requeued itself
        state = "queued" if entry.is_waiting else "running"
        return replace(self, state=state, detail="\n".join(lines).strip())

    @property
    def is_live(self) -> bool:
        """Whether the run is queued or running."""
        return self.state in ("queued", "running")

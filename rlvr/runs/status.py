"""What a run last said of itself, and what has really become of it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from rlvr.cluster import slurm
from rlvr.cluster.slurm import SlurmJob
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import is_locked
from rlvr.utils.files import read_json, write_text


@dataclass(frozen=True)
class Status:
    """`status.json`. A process that is killed cannot correct it, so `observe` checks it."""

    state: Literal["new", "queued", "running", "finished", "stopped", "failed", "died"] = "new"
    detail: str = ""
    job: SlurmJob | None = None
    warnings: list[str] = field(default_factory=list)
    children: str | None = None
    """The name of the jobs that the job's latest life may have queued."""

    @classmethod
    def read(cls, directory: RunDirectory) -> "Status":
        """Return the stored status."""
        values = read_json(directory.path / "status.json")
        job = values.pop("job", None)
        return cls(**values, job=SlurmJob(**job) if job else None)

    def write(self, folder: Path) -> None:
        """Store the status. On a full disk, that can only be done in the space that the last one took."""
        path, text = folder / "status.json", json.dumps(asdict(self), indent=2)
        try:
            write_text(path, text)
        except OSError:
            with suppress(OSError), path.open("r+") as file:
                file.write(text.ljust(path.stat().st_size))

    @classmethod
    def observe(cls, directory: RunDirectory) -> "Status":
        """Return the status as the queue, or without a job the lock, bears it out."""
        status = cls.read(directory)
        job = status.job if slurm.available() else None  # The run may have been copied off its cluster.
        if job and status.state != "finished" and (seen := job.look()):
            if seen.state != "COMPLETING":  # Whatever is stored may be from before a requeue.
                return replace(
                    status, state="queued" if seen.state == "PENDING" else "running", detail=str(seen)
                )
            if status.state == "queued":  # It has requeued itself.
                return status
        if not status.is_live or (not job and is_locked(directory)):
            return status
        status = cls.read(directory)  # It may have ended in good order just now.
        return replace(status, state="died", detail="") if status.is_live else status

    @property
    def is_live(self) -> bool:
        """Whether the run is waiting or working."""
        return self.state in ("queued", "running")

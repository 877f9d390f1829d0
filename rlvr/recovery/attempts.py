"""What one attempt of the head job leaves for the next: how it ended, and how many have got nowhere.

Each attempt is a new process, so both are files in the launch's folder `jobs/N/`. A launch by hand has a new
folder, and so starts the counts over.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rlvr.cluster.slurm import JobAttempt
from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.directory import RunDirectory
from rlvr.utils.files import read_json, write_despite_full_disk, write_text

Cause = Literal["stopped", "signal", "mistake", "crash", "full disk", "killed", "frozen"]
"""Why an attempt ended before the run was finished.

- stopped: the user ran `rlvr stop`.
- signal: SLURM warned of the time limit or of preemption, and the driver saved.
- mistake: an error that another attempt would meet too, until the user mends it.
- crash: a lost process or service, or an unexpected exception.
- killed, frozen: the driver could not say. Only the supervisor gives these two.
"""


@dataclass(frozen=True)
class Ending:
    """How an attempt ended."""

    cause: Cause
    message: str = ""

    def write(self, folder: Path) -> None:
        """Tell the supervisor. If the disk has no room for that, the supervisor finds out by itself."""
        with suppress(OSError):
            stored = asdict(self) | {"attempt": str(JobAttempt.current())}
            write_text(folder / "ending.json", json.dumps(stored), durable=False)

    @classmethod
    def read(cls, folder: Path) -> "Ending | None":
        """Return what the current attempt's driver has written, if it got that far."""
        stored = read_json(folder / "ending.json")
        if stored.pop("attempt", None) != str(JobAttempt.current()):
            return None
        return cls(**stored)


def saved_work(directory: RunDirectory, *, eval_only: bool) -> int:
    """Return a number that grows whenever a run saves work, by which it knows that another attempt helps."""
    # An evaluation and mining write no checkpoints, but resume from files that grow.
    pattern = "episodes/eval.jsonl.gz" if eval_only else "mining/stage-*"
    saved_bytes = sum(file.stat().st_size for file in directory.path.glob(pattern))
    return max(saved_steps(directory.checkpoints), default=0) + saved_bytes


@dataclass
class Attempts:
    """The counts that bound a run's attempts. They start over whenever it saves more work than ever."""

    most_work: int = 0
    """The highest `saved_work` so far. Going back to an older checkpoint and on again is no progress."""
    counted_from: int = 0
    """SLURM's count of the job's restarts when that work was first seen, plus any waits for room since.

    Requeues are counted from SLURM's own number, which grows even if this record cannot be written.
    """
    failures: int = 0
    """The crashes, kills, freezes and time limits."""
    full_disks: int = 0
    """The attempts that started with room on the disk, and ran out of it."""
    full_since: float | None = None
    """The time of the first of those."""
    waits_for_room: bool = False
    """Whether the job was requeued to wait for room on the disk, and has not found any yet."""
    short_of_room: bool = False
    """Whether the disk has proved too small for one more checkpoint. This outlasts progress."""

    @classmethod
    def read(cls, folder: Path) -> "Attempts":
        """Return the stored counts."""
        return cls(**read_json(folder / "attempts.json"))

    def write(self, folder: Path) -> None:
        """Store the counts."""
        write_despite_full_disk(folder / "attempts.json", json.dumps(asdict(self)))

    def note_work(self, work: int) -> bool:
        """Start the counts over if the run has saved more work than ever, and tell whether it has."""
        if work <= self.most_work:
            return False
        self.most_work = work
        self.counted_from = JobAttempt.current().restart
        self.failures = 0
        self.full_disks = 0
        self.full_since = None
        return True

    @property
    def requeues(self) -> int:
        """How often the job has been requeued without progress, for any reason but a full disk."""
        return JobAttempt.current().restart - self.counted_from

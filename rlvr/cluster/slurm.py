"""SLURM's commands. Jobs are looked up with `squeue`, which is right even without accounting."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlvr.errors import RunError

TIME_LIMIT_SIGNAL = signal.SIGWINCH
"""Harmless to vLLM and to an image's mount, unlike SIGUSR2; and Apptainer passes it on, unlike SIGURG."""


@dataclass(frozen=True)
class JobAttempt:
    """One start of a job. A requeued job keeps its id."""

    job: str
    restart: int

    @classmethod
    def current(cls) -> "JobAttempt":
        """Return the life that this process is part of."""
        return cls(os.environ.get("SLURM_JOB_ID", ""), int(os.environ.get("SLURM_RESTART_COUNT", 0)))

    def __str__(self) -> str:
        return f"{self.job}.{self.restart}"


@dataclass(frozen=True)
class Queued:
    """What SLURM says of a job."""

    state: str
    where: str
    """Its nodes, or why it waits."""
    seconds_left: float

    def __str__(self) -> str:
        pending = self.state == "PENDING"
        return f"SLURM's reason: {self.where}" if pending else f"{self.state.lower()} on {self.where}"


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job. Its name guards against another job that has got the same id since."""

    id: str
    name: str
    log: str

    def look(self) -> Queued | None:
        """Return the job's state, or None once it has left the queue."""
        return queue(self.name).get(self.id)

    def cancel(self) -> None:
        """Cancel the job, if it is still there."""
        if available() and self.look():
            run(["scancel", self.id])


def available() -> bool:
    """Tell whether this machine has SLURM's commands."""
    return shutil.which("sbatch") is not None


def queue(name: str) -> dict[str, Queued]:
    """Return the jobs of a name, by id."""
    lines = run(["squeue", "--noheader", "--all", f"--name={name}", "--format=%i|%T|%L|%R"]).splitlines()
    rows = [line.split("|", 3) for line in lines]
    return {job: Queued(state, where.strip("()"), _seconds(left)) for job, state, left, where in rows}


def cancel_named(name: str) -> None:
    """Cancel all of this user's jobs of a name."""
    run(["scancel", f"--user={os.getuid()}", f"--name={name}"])


def run(command: Sequence[str], text: str = "", explain: Callable[[str], str] | None = None) -> str:
    """Run one of SLURM's commands, without the user's SQUEUE_ and SCANCEL_ filters, and return its output."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    name = "sbatch" if command[0] == "env" else command[0]
    try:
        result = subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=120, env=environment
        )
    except FileNotFoundError as error:
        raise missing(name) from error
    except subprocess.TimeoutExpired as error:
        raise RunError(f"{name} did not answer. Try again when SLURM is back.") from error
    if result.returncode:
        raise RunError(explain(result.stderr) if explain else f"{name} failed: {result.stderr.strip()}")
    return result.stdout


def missing(command: str) -> RunError:
    """Explain that this is no login node."""
    return RunError(f"There is no {command} here. Use a login node, or launch with compute=local.")


def _seconds(text: str) -> float:
    """Read `[[DAYS-]HOURS:]MINUTES:SECONDS`. INVALID is past the limit, and any other word is no limit."""
    parts = text.replace("-", ":").split(":")
    if not all(part.isdecimal() for part in parts):
        return 0 if text == "INVALID" else float("inf")
    return sum(int(part) * unit for part, unit in zip(reversed(parts), (1, 60, 3600, 86400), strict=False))

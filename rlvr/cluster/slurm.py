"""Run SLURM's commands, and read their answers.

Jobs are looked up with `squeue`. submitit uses `sacct`, which lags behind, and knows nothing at all on a
site without accounting.
"""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from rlvr.errors import RunError

T = TypeVar("T")

TIME_LIMIT_SIGNAL = signal.SIGWINCH
"""The signal by which SLURM warns a job of its time limit.

It reaches every process of the job. submitit's usual SIGUSR2 would kill vLLM and the process that mounts a
container image. SIGURG is as harmless as this one, but Apptainer does not pass it on.
"""
COMMAND_SECONDS = 120
RETRY_SECONDS = (1, 2, 5, 10, 30, *[60] * 30)
"""The pauses between the tries of a command that must not fail. They outlast a restart of the controller."""

QUEUED_STATES = ("PENDING", "REQUEUED", "REQUEUE_FED")
HELD_STATES = ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
SUSPENDED_STATES = ("SUSPENDED", "STOPPED")


@dataclass(frozen=True, order=True)
class JobAttempt:
    """One start of a SLURM job's driver. A requeued job keeps its id, so that does not tell them apart."""

    job: str
    """The job's id. Empty outside SLURM."""
    restart: int
    """How often the job had been requeued before this start."""
    start: int = 0
    """How often its batch script had started the driver since then."""

    @classmethod
    def current(cls) -> "JobAttempt":
        """Return the attempt that this process is part of."""
        return cls.of(os.environ)

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "JobAttempt":
        """Return the attempt that a process with these environment variables is part of."""
        job = variables.get("SLURM_JOB_ID", "")
        restart = int(variables.get("SLURM_RESTART_COUNT", 0))
        start = int(variables.get("RLVR_START", 0))
        return cls(job, restart, start)

    def is_running(self) -> bool:
        """Ask SLURM whether the job runs, and has not been requeued since this attempt started."""
        fields = "--Format=jobid,state,restartcnt"
        output = run(["squeue", "--noheader", "--all", f"--user={os.getuid()}", fields])
        return [self.job, "RUNNING", str(self.restart)] in [line.split() for line in output.splitlines()]

    def __str__(self) -> str:
        return f"{self.job}.{self.restart}.{self.start}"


@dataclass(frozen=True)
class QueueEntry:
    """What `squeue` says of a job."""

    state: str
    """SLURM's word, such as PENDING, RUNNING or COMPLETING."""
    where: str
    """The job's nodes, or the reason why it waits."""
    seconds_left: float
    """Until the time limit. Infinite if there is none."""

    @property
    def is_held(self) -> bool:
        """Whether the job stays in the queue until somebody releases it."""
        return self.state in HELD_STATES or (self.state == "PENDING" and "held" in self.where.lower())

    @property
    def is_waiting(self) -> bool:
        """Whether the job has yet to start, to start again, or to go on."""
        return self.state in (*QUEUED_STATES, *HELD_STATES, *SUSPENDED_STATES)

    def __str__(self) -> str:
        if self.state in HELD_STATES:
            return f"SLURM's reason: {self.state}"
        if self.state in QUEUED_STATES:
            return f"SLURM's reason: {self.where or self.state}"
        return f"{self.state.lower()} on {self.where}"


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job. It is looked up by name too, since another job may have got the same id since."""

    id: str
    name: str
    log: str
    """The path of the job's output."""

    @classmethod
    def current(cls) -> "SlurmJob":
        """Return the job that this process is part of, without its log."""
        return cls(os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NAME"], log="")

    def queue_entry(self) -> QueueEntry | None:
        """Ask SLURM for the job's state. Return None once it has left the queue."""
        return queue(self.name).get(self.id)

    def cancel(self) -> None:
        """Cancel the job, if it is still there."""
        if available() and self.queue_entry():
            run(["scancel", self.id])


def available() -> bool:
    """Tell whether this machine has SLURM's commands."""
    return shutil.which("sbatch") is not None


def queue(name: str) -> dict[str, QueueEntry]:
    """Return the queued and running jobs that have a name, by id."""
    # --all includes hidden partitions.
    output = run(["squeue", "--noheader", "--all", f"--name={name}", "--format=%i|%T|%L|%R"])
    entries = {}
    for line in output.splitlines():
        job_id, state, time_left, where = line.split("|", 3)
        entries[job_id] = QueueEntry(state, where.strip("()"), _parse_time_left(time_left))
    return entries


def cancel_named(name: str) -> None:
    """Cancel all of this user's jobs that have a name."""
    run(["scancel", f"--user={os.getuid()}", f"--name={name}"])


def postpone(job: str, seconds: float) -> None:
    """Have a queued job start no sooner than in `seconds`."""
    run(["scontrol", "update", f"JobId={job}", f"StartTime=now+{seconds:.0f}"])


def requeue_this_job(delay: float = 0) -> None:
    """Have SLURM end the current job and queue it again, to start no sooner than in `delay` seconds."""
    # SLURM sends this to all of the job's processes at once, and the commands below inherit the setting.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job = JobAttempt.current().job
    patiently(lambda: run(["scontrol", "requeue", job]))
    if delay:
        with suppress(RunError):  # It then starts after SLURM's own delay of two minutes.
            postpone(job, delay)


def patiently(ask: Callable[[], T]) -> T:
    """Call a function that runs SLURM's commands, again and again for half an hour if they fail."""
    for seconds in RETRY_SECONDS:
        with suppress(RunError):
            return ask()
        time.sleep(seconds)
    return ask()


def run(command: Sequence[str], text: str = "", explain: Callable[[str], str] | None = None) -> str:
    """Run one of SLURM's commands, and return its output.

    Args:
        command: The program and its arguments. sbatch may be called through `env`.
        text: The command's standard input.
        explain: Makes the error's message from the command's standard error.

    Raises:
        RunError: The command is missing, does not answer, or fails.
    """
    name = "sbatch" if command[0] == "env" else command[0]

    # The user's default filters, such as SQUEUE_PARTITION, could hide our jobs.
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(filters)}
    try:
        result = subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=COMMAND_SECONDS, env=environment
        )
    except FileNotFoundError as error:
        raise missing(name) from error
    except subprocess.TimeoutExpired as error:
        raise RunError(f"{name} did not answer. Try again when SLURM is back.") from error

    if result.returncode == 0:
        return result.stdout
    if explain:
        raise RunError(explain(result.stderr))
    raise RunError(f"{name} failed: {result.stderr.strip()}")


def missing(command: str) -> RunError:
    """Make the error for a machine that lacks one of SLURM's commands."""
    return RunError(f"There is no {command} here. Use a login node, or launch with compute=local.")


def _parse_time_left(text: str) -> float:
    """Turn squeue's `[[DAYS-]HOURS:]MINUTES:SECONDS` into seconds."""
    if text == "INVALID":  # The job is past its limit.
        return 0

    parts = text.replace("-", ":").split(":")
    if not all(part.isdecimal() for part in parts):  # A word such as UNLIMITED.
        return float("inf")

    units = (1, 60, 60 * 60, 24 * 60 * 60)
    return sum(int(part) * unit for part, unit in zip(reversed(parts), units, strict=False))

"""`rlvr stop`: have a run or a sweep save and end, and leave none of its jobs in the queue."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from rlvr.cli.status import POLL_SECONDS
from rlvr.cli.status import status as print_status
from rlvr.cluster import slurm
from rlvr.errors import is_disk_full
from rlvr.runs.directory import RunDirectory, find_runs
from rlvr.runs.status import Status

log = logging.getLogger(__name__)

CANCEL_SECONDS = 10
"""How long all cancelled jobs together are waited for. One on a broken node may take much longer."""
CANCEL_POLL_SECONDS = 0.5

Cancelled = list[tuple[RunDirectory, slurm.SlurmJob]]


def stop(run: Path, wait: float) -> None:
    """Ask each run to save and end. Cancel a job that is only queued, or takes over `wait` seconds."""
    # Last first, so that no queued run of a sweep takes the place of one that has just ended.
    waiting = list(reversed(find_runs(run)))
    cancelled: Cancelled = []
    deadline = time.monotonic() + wait
    while True:
        waiting = [directory for directory in waiting if not _try_to_stop(directory, deadline, cancelled)]
        if not waiting:
            break
        time.sleep(POLL_SECONDS)

    # Until the signal reaches it, a driver that is just starting may still store "running".
    deadline = time.monotonic() + CANCEL_SECONDS
    for directory, job in cancelled:
        while time.monotonic() < deadline and slurm.available() and job.queue_entry():
            time.sleep(CANCEL_POLL_SECONDS)
        _record_stop(directory, job)
    print_status(run)


def _try_to_stop(directory: RunDirectory, deadline: float, cancelled: Cancelled) -> bool:
    """Take the next step towards stopping a run, and tell whether there is nothing more to do."""
    status = Status.observe(directory)
    # SLURM calls a job running before its driver has started, and until then there is nothing to save.
    can_save = status.state == "running" and Status.read(directory).state == "running"

    if can_save and not directory.stop_request.exists():
        log.info(f"{directory.path}: asking it to save and stop")
        try:
            directory.stop_request.touch()
        except FileNotFoundError:
            pass  # It has just ended.
        except OSError as error:
            if not is_disk_full(error):
                raise
            can_save = False  # Nor is there room for a checkpoint.
    if can_save and time.monotonic() < deadline:
        return False

    _cancel_jobs(directory, status, cancelled)
    return True


def _cancel_jobs(directory: RunDirectory, status: Status, cancelled: Cancelled) -> None:
    """Cancel a run's head job and its replicas. If the run was live, record the stop and list the job."""
    if status.job and status.state != "finished":
        status.job.cancel()  # Even a job that is ending may be on its way back into the queue.
        if status.is_live:
            _record_stop(directory, status.job)  # Now too, since the user may not wait for the job to go.
            cancelled.append((directory, status.job))

    if status.children and slurm.available():
        slurm.cancel_named(status.children)


def _record_stop(directory: RunDirectory, job: slurm.SlurmJob) -> None:
    """Store that a run has stopped, unless it has said how it ended, or has been launched again."""
    stored = Status.read(directory)
    if stored.is_live and stored.job == job:
        replace(stored, state="stopped", detail="cancelled").write(directory.path)

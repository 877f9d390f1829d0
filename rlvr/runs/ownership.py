"""Make sure that a run has one writer at a time, its owner.

The owner holds a file lock, which ends with its process. That is not enough on a cluster: a job that SLURM
has given up on may live on with the lock, frozen or cut off, and wake up while its successor trains.

So the owner and its jobs write only through `RunDirectory.own`, a link in `live/` that leads back to the run.
The next owner deletes that link. After that, nothing that they write reaches the run, whenever they wake.
"""

import json
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rlvr.cluster.slurm import JobAttempt
from rlvr.errors import RunError
from rlvr.runs.directory import RunDirectory
from rlvr.utils.files import read_json, remove_folder, remove_leftovers, write_text
from rlvr.utils.standstill import excused

LOCK_FILE = ".lock"
OWNER_FILE = ".owner"
"""Says who holds the lock: the process under "who", and any SLURM job attempt under "life"."""
APPENDED_FILES = ("metrics.jsonl", "episodes/*.gz", "mining/*.jsonl", "logs/run.log")
"""The files that an owner writes in place. All others are replaced by a rename, which needs the link."""


def is_locked(directory: RunDirectory) -> bool:
    """Tell whether a process owns the run."""
    try:
        with FileLock(directory.path / LOCK_FILE, blocking=False):
            return False
    except Timeout:
        return True
    except PermissionError:  # Another user's lock cannot be tried, so that run's status is believed.
        return True


def _last_owner(directory: RunDirectory) -> JobAttempt | None:
    """Return the job attempt that last owned the run, or None if that was no job."""
    stored = read_json(directory.path / OWNER_FILE).get("life")
    return JobAttempt(**stored) if stored else None


def has_later_owner(directory: RunDirectory, attempt: JobAttempt) -> bool:
    """Tell whether a later attempt of the same job has taken the run over."""
    owner = _last_owner(directory)
    return owner is not None and owner.job == attempt.job and owner > attempt


def take_over(directory: RunDirectory, successor: JobAttempt, disk_delay: float) -> None:
    """Free the run for `owned`, if an earlier attempt of the same job still holds it.

    Any other owner is left alone. SLURM only starts a job again once it has given up on the last attempt,
    whereas nothing says that another job or a local process should stop.

    Args:
        directory: The run.
        successor: The job attempt that wants the run.
        disk_delay: The most seconds that another node takes to see a change on the shared disk.
    """
    lock_file = directory.path / LOCK_FILE
    if not lock_file.exists() or not is_locked(directory):
        return

    owner = _last_owner(directory)
    is_predecessor = owner and owner.job == successor.job and owner < successor
    if not is_predecessor:
        return

    # This deletes the old owner's link. If that owner is awake, it notices and ends, which frees the lock.
    remove_folder(directory.live)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=disk_delay)
    except Timeout:
        # It is frozen or cut off. By now its node has forgotten the link, but it keeps what it has open.
        with excused():  # The episodes may be hundreds of gigabytes.
            _detach_appended_files(directory.path)
        lock_file.unlink()  # The next owner locks a new file of this name.
    else:
        lock.release()


def _detach_appended_files(run: Path) -> None:
    """Replace each appended file by a copy, so that whoever has it open writes to a deleted file."""
    paths: list[Path] = []
    for pattern in APPENDED_FILES:
        paths.extend(run.glob(pattern))

    for path in paths:
        copy = path.with_name(f".{path.name}.copy")
        shutil.copy(path, copy)
        copy.replace(path)


@contextmanager
def owned(directory: RunDirectory, attempt: JobAttempt | None = None, patience: float = 1) -> Iterator[None]:
    """Own the run for the length of the block, in which `directory.own` exists.

    What a killed owner has left behind is cleared away first.

    Args:
        directory: The run. Its folder is made if it is missing.
        attempt: The SLURM job attempt that this process is. Without one, nobody can `take_over` from it.
        patience: The seconds to wait for the lock. `is_locked` in another process holds it for a moment.

    Raises:
        RunError: Another process owns the run, or its folder cannot be written to.
    """
    lock = _acquire_lock(directory.path, patience)
    try:
        remove_folder(directory.live)
        remove_leftovers(directory.path)
        remove_leftovers(directory.checkpoints)

        directory.live.mkdir(0o700, exist_ok=True)  # Private, since it will hold secrets.
        directory.own.symlink_to("..")
        owner = {
            "who": f"process {os.getpid()} on {socket.gethostname()}",
            "life": vars(attempt) if attempt else None,
        }
        write_text(directory.path / OWNER_FILE, json.dumps(owner), durable=False)
        yield
    finally:
        # `live` is reached through our own link. If that is gone, the folder is the next owner's, and stays.
        trash = directory.path / ".live.trash"
        with suppress(OSError):
            (directory.own / "live").rename(trash)
            shutil.rmtree(trash)
        lock.release()


def _acquire_lock(run: Path, patience: float) -> FileLock:
    """Lock a run's folder, and return the lock. Say who has it if that takes over `patience` seconds."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run / LOCK_FILE)
        lock.acquire(timeout=patience)
    except Timeout:
        who = read_json(run / OWNER_FILE).get("who", "a process")
        raise RunError(
            f"run.dir: {run} is in use by {who}. Stop that run, or choose another run.dir."
        ) from None
    except OSError as error:
        raise RunError(
            f"Cannot write to {run} ({error.strerror}). Set run.dir or compute.scratch to a folder of yours."
        ) from error
    return lock

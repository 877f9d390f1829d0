"""Who may write to a run.

The owner holds a lock, which ends with its process. But a job that SLURM has given up on may live on, frozen
or cut off, with the lock. So the owner and its jobs write only through `RunDirectory.own`, a link that the
next owner deletes: after that, nothing they write reaches the run, whenever they wake.
"""

import json
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from rlvr.cluster.slurm import JobAttempt
from rlvr.errors import RunError
from rlvr.runs.directory import RunDirectory
from rlvr.utils.files import read_json, remove_folder, remove_leftovers, write_text

APPENDED = ("metrics.jsonl", "episodes/*.gz", "mining/*.jsonl", "logs/run.log")


def is_locked(directory: RunDirectory) -> bool:
    """Tell whether a process is writing to the run."""
    try:
        with FileLock(directory.path / ".lock", blocking=False):
            return False
    except (Timeout, PermissionError):  # Another user's run cannot be tried, and is taken at its word.
        return True


def take_over(directory: RunDirectory, successor: JobAttempt, disk_delay: float) -> None:
    """Take the run from an earlier life of a job, if one still holds it."""
    if not (directory.path / ".lock").exists() or not is_locked(directory):
        return
    life = read_json(directory.path / ".owner").get("life")
    if not life or life["job"] != successor.job or life["restart"] >= successor.restart:
        return
    remove_folder(directory.live)
    try:  # If it is awake, it notices and ends. If not, its node forgets the link in this time.
        FileLock(directory.path / ".lock").acquire(timeout=disk_delay).lock.release()
    except Timeout:
        for path in [path for pattern in APPENDED for path in directory.path.glob(pattern)]:
            shutil.copy(path, copy := path.with_name(f".{path.name}.copy"))  # It may have them open.
            copy.replace(path)
        (directory.path / ".lock").unlink()


@contextmanager
def owned(directory: RunDirectory, life: JobAttempt | None = None, patience: float = 1) -> Iterator[None]:
    """Be the only writer, and clear up after a killed one."""
    path = directory.path
    try:
        path.mkdir(parents=True, exist_ok=True)
        (lock := FileLock(path / ".lock")).acquire(timeout=patience)
    except Timeout:
        who = read_json(path / ".owner").get("who", "a process")
        raise RunError(
            f"run.dir: {path} is in use by {who}. Stop that run, or choose another run.dir."
        ) from None
    except OSError as error:
        raise RunError(
            f"Cannot write to {path} ({error.strerror}). Set run.dir or compute.scratch to a folder of yours."
        ) from error
    try:
        remove_folder(directory.live)
        remove_leftovers(path)
        remove_leftovers(directory.checkpoints)
        directory.live.mkdir(0o700, exist_ok=True)
        directory.own.symlink_to("..")
        owner = {"who": f"process {os.getpid()} on {socket.gethostname()}", "life": life and vars(life)}
        write_text(path / ".owner", json.dumps(owner), durable=False)
        yield
    finally:
        with suppress(OSError):  # If the link is gone, `live` is the next owner's.
            (directory.own / "live").rename(path / ".live.trash")
            shutil.rmtree(path / ".live.trash")
        lock.release()

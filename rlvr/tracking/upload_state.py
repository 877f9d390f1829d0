"""A run's folder `uploads/`: the id by which servers know the run, and a ledger of what each of them has.

The driver's uploader and `rlvr upload` may run at the same time, so both are used under file locks.
"""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rlvr.runs.directory import RunDirectory
from rlvr.types import digest
from rlvr.utils.files import write_text

log = logging.getLogger(__name__)

NAME_CHARACTERS = 50
SILENT_WAIT_SECONDS = 5
"""A longer wait for a ledger's lock is announced."""


def upload_id(directory: RunDirectory) -> str:
    """Return the run's name and a random ending, which a new run in the same place does not share."""
    file = directory.path / "uploads" / "id"
    file.parent.mkdir(exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", directory.path.name)[:NAME_CHARACTERS]
            write_text(file, f"{name}-{secrets.token_hex(4)}")
        return file.read_text()


@contextmanager
def locked_ledger(directory: RunDirectory, name: str, address: object) -> Iterator[Path]:
    """Yield the path of a destination's ledger, and keep other uploaders from sending there meanwhile.

    Args:
        directory: The run.
        name: The kind of destination, such as `wandb`.
        address: A JSON-like value that identifies the server and the project. Each has its own ledger.
    """
    key = digest(upload_id(directory), address)[:12]
    file = directory.path / "uploads" / f"{name}-{key}.ledger"
    lock_file = file.with_suffix(".lock")
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=SILENT_WAIT_SECONDS)
    except Timeout:
        log.info(f"Waiting for another upload of {directory.path} to {name}.")
        lock = FileLock(lock_file)
        lock.acquire()
    try:
        yield file
    finally:
        lock.release()

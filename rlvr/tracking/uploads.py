"""The folder `uploads/`: the name under which a run is known elsewhere, and a ledger for each destination."""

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


def upload_id(directory: RunDirectory) -> str:
    """Return the run's name and a random ending, which a new run in the same place does not share."""
    (file := directory.path / "uploads" / "id").parent.mkdir(exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", directory.path.name)[:50]
            write_text(file, f"{name}-{secrets.token_hex(4)}")
        return file.read_text()


@contextmanager
def locked_ledger(directory: RunDirectory, name: str, place: object) -> Iterator[Path]:
    """Yield the ledger's file for a server and project, and be the only one who sends there."""
    file = directory.path / "uploads" / f"{name}-{digest(upload_id(directory), place)[:12]}.ledger"
    try:
        (lock := FileLock(file.with_suffix(".lock"))).acquire(timeout=5)
    except Timeout:
        log.info(f"Waiting for another upload of {directory.path} to {name}.")
        (lock := FileLock(file.with_suffix(".lock"))).acquire()
    try:
        yield file
    finally:
        lock.release()

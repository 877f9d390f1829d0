"""Write and delete files and folders so that neither a crash nor a reader ever finds them half done.

The work is done under a hidden name, `.NAME.partial` or `.NAME.trash`, and one rename makes it count.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlvr.errors import writing_to
from rlvr.utils.standstill import excused

STALE_RETRIES = 3


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with excused():  # It may be hundreds of gigabytes.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, *, private: bool = False, durable: bool = True) -> None:
    """Replace a file with UTF-8 text in one step, as `write_bytes` does."""
    data = text.encode(errors="backslashreplace")  # UTF-8 cannot hold a lone surrogate.
    write_bytes(path, data, private=private, durable=durable)


def write_bytes(path: Path, data: bytes, *, private: bool = False, durable: bool = True) -> None:
    """Replace a file in one step.

    Args:
        path: The file, whose folder must exist.
        data: Its new content.
        private: Let no other user read it, even while it is written.
        durable: Wait until the content is on the disk. A file that means nothing after a crash, such as a
            heartbeat, can do without.
    """
    partial = path.with_name(f".{path.name}.partial")
    partial.touch(0o600 if private else 0o666)
    with writing_to(path):
        partial.write_bytes(data)
        if durable:
            sync(partial)
    partial.replace(path)


def write_despite_full_disk(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a small file, or on a full disk write over it. If that fails too, the file stays as it was."""
    try:
        write_text(path, text, durable=durable)
    except OSError:
        # There is no room for a new file, but the old one has its block. Spaces cover what is left of it.
        with suppress(OSError), path.open("r+") as file:
            file.write(text.ljust(path.stat().st_size))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file that another machine may be replacing. A missing file gives an empty dict."""
    for _ in range(STALE_RETRIES):
        try:
            return json.loads(path.read_text())
        except FileNotFoundError:
            return {}
        except OSError as error:
            if error.errno != errno.ESTALE:  # NFS says this when the file was replaced as we read it.
                raise
    return json.loads(path.read_text())


def remove_folder(path: Path) -> None:
    """Delete a folder, if it exists, without ever leaving a part of it under its name."""
    trash = path.with_name(f".{path.name}.trash")
    shutil.rmtree(trash, ignore_errors=True)  # One that a crash has left would block the rename.
    if path.exists():
        path.rename(trash)
        with excused():
            shutil.rmtree(trash, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` if the block succeeds, and is deleted if not.

    Args:
        path: The folder's final name. Its parents are made if they are missing.
        durable: Wait until all of it is on the disk, so that it is whole even after a loss of power.
    """
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with writing_to(path):
            yield partial
            if durable:
                for item in [*partial.rglob("*"), partial]:
                    sync(item)

        remove_folder(path)  # A rename cannot replace a folder that has files in it.
        partial.rename(path)
        if durable:
            sync(path.parent)  # The new name is part of the parent.
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """Delete the folders that a killed `atomic_folder` or `remove_folder` left in `folder`."""
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.trash")]:
        shutil.rmtree(path, ignore_errors=True)

"""Writes that a crash cannot leave half done."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlvr.errors import writing_to


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, *, private: bool = False, durable: bool = True) -> None:
    """Replace a file in one step. A private file is never readable by other users."""
    write_bytes(path, text.encode(errors="backslashreplace"), private=private, durable=durable)


def write_bytes(path: Path, data: bytes, *, private: bool = False, durable: bool = True) -> None:
    """Like `write_text`."""
    partial = path.with_name(f".{path.name}.partial")
    partial.touch(0o600 if private else 0o666)
    with writing_to(path):
        partial.write_bytes(data)
        if durable:
            sync(partial)
    partial.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that another machine may be replacing. A missing file is empty."""
    for _ in range(3):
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
    shutil.rmtree(trash, ignore_errors=True)
    if path.exists():
        path.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block succeeds, and is deleted if not."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with writing_to(path):
            yield partial
            if durable:
                for item in [*partial.rglob("*"), partial]:
                    sync(item)
        remove_folder(path)
        partial.rename(path)
        if durable:
            sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """Delete the folders that a killed `atomic_folder` or `remove_folder` left in `folder`."""
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.trash")]:
        shutil.rmtree(path, ignore_errors=True)

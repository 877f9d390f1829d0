"""Read and write, from outside the sandbox, in a folder whose content the model controls.

No link is followed, only regular files are opened, and nothing is read without a bound. What the model has
caused raises `ValueError`, with a message for it; any other error is the machine's.
"""

import errno
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

MIN_ENTRY_BYTES = 4096
"""Even an empty file counts as one block of the disk."""
STAT_BLOCK_BYTES = 512
"""The unit of `st_blocks`."""
MAX_DEPTH = 100
NAME_CHARACTERS = 200
"""How much of a path an error message repeats."""

# O_NONBLOCK, since opening a named pipe would otherwise wait for its other end.
_SAFE_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK

_CAUSED_BY_THE_MODEL = {
    errno.EACCES,
    errno.EEXIST,
    errno.EILSEQ,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENXIO,
    errno.EPERM,
    errno.ETXTBSY,
}


class Listing(NamedTuple):
    """All that is in a folder, at any depth."""

    entries: dict[str, os.stat_result]
    """Each file, folder and link, by its relative path."""
    total_bytes: int


def read(root: Path, name: str, limit: int) -> bytes:
    """Return the content of the file `name` under `root`, which may have at most `limit` bytes."""
    with (
        _open_parent(root, name) as (folder_fd, file_name),
        open(_open_regular(folder_fd, file_name, os.O_RDONLY), "rb") as file,
    ):
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise ValueError(f"{name} is larger than {limit} bytes.")
        return file.read(size)


def write(root: Path, name: str, content: bytes, owner: int | None) -> None:
    """Write the file `name` under `root`, and make its folders. With an `owner`, they become that user's."""
    with (
        _open_parent(root, name, create=True, owner=owner) as (folder_fd, file_name),
        open(_open_regular(folder_fd, file_name, os.O_WRONLY | os.O_CREAT), "wb") as file,
    ):
        if owner:
            os.fchown(file.fileno(), owner, owner)
        file.truncate()
        file.write(content)


def delete(root: Path, name: str, *, folders: bool = False) -> None:
    """Delete the file or link `name` under `root`, if there is one. With `folders`, it may be a folder."""
    with suppress(ValueError), _open_parent(root, name) as (folder_fd, file_name):
        if folders and stat.S_ISDIR(os.lstat(file_name, dir_fd=folder_fd).st_mode):
            shutil.rmtree(file_name, dir_fd=folder_fd)
        else:
            os.unlink(file_name, dir_fd=folder_fd)


def scan(root: Path, limit: float) -> Listing:
    """List all that is under `root`, and raise `ValueError` as soon as it has more than `limit` bytes.

    Each entry counts as a block at least, so the limit also bounds the time that this takes.
    """
    entries: dict[str, os.stat_result] = {}
    total_bytes = 0
    pending = [""]
    while pending:
        prefix = pending.pop()
        # A command may be running, so anything may be gone by the time that we look at it.
        with (
            _as_value_error("A folder of the workspace"),
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(root / prefix) as children,
        ):
            for child in children:
                with suppress(FileNotFoundError):
                    info = child.stat(follow_symlinks=False)
                    entries[prefix + child.name] = info
                    total_bytes += max(MIN_ENTRY_BYTES, info.st_size, info.st_blocks * STAT_BLOCK_BYTES)
                    if stat.S_ISDIR(info.st_mode):
                        pending.append(f"{prefix}{child.name}/")
                if total_bytes > limit:
                    raise ValueError("The workspace is over its limit on disk space.")
    return Listing(entries, total_bytes)


def remove(root: Path) -> None:
    """Delete a folder, however deep it is and whatever its permissions are."""
    with suppress(OSError, RecursionError):
        shutil.rmtree(root)
    if root.exists():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, root], capture_output=True, env={"PATH": os.defpath}, check=False)


@contextmanager
def _open_parent(
    root: Path, name: str, *, create: bool = False, owner: int | None = None
) -> Iterator[tuple[int, str]]:
    """Yield a descriptor of the folder that holds `name`, and the file's own name in that.

    Folders are opened one at a time, because O_NOFOLLOW guards only the last part of a path.
    """
    parts = os.path.normpath(name).split("/")
    *folders, file_name = parts
    # After `normpath`, "" starts an absolute path, and ".." one that leads out.
    if any(part in ("", ".", "..") for part in parts) or len(folders) > MAX_DEPTH:
        raise ValueError(f"{name[:NAME_CHARACTERS]} is no file in the workspace.")

    with _as_value_error(name[:NAME_CHARACTERS]), ExitStack() as stack:
        folder_fd = os.open(root, os.O_DIRECTORY)
        stack.callback(os.close, folder_fd)
        for folder in folders:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=folder_fd)
            folder_fd = os.open(folder, os.O_DIRECTORY | _SAFE_OPEN, dir_fd=folder_fd)
            stack.callback(os.close, folder_fd)
            if owner:
                os.fchown(folder_fd, owner, owner)
        yield folder_fd, file_name


def _open_regular(folder_fd: int, name: str, flags: int) -> int:
    """Open a regular file and return its descriptor. A link, a pipe or a device is refused."""
    descriptor = os.open(name, flags | _SAFE_OPEN, 0o644, dir_fd=folder_fd)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise ValueError(f"{name} is no regular file.")
    return descriptor


@contextmanager
def _as_value_error(name: str) -> Iterator[None]:
    """Turn the errors that a model can cause into a `ValueError` about `name`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CAUSED_BY_THE_MODEL:
            raise
        reason = "It is a link" if error.errno == errno.ELOOP else error.strerror
        raise ValueError(f"{name}: {reason}.") from None

"""The errors that users see without a traceback."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

DISK_FULL = ("No space left on device", "Disk quota exceeded")


class RunError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


class LostError(RunError):
    """A process that the run relies on is gone. Another start may go better."""


class DiskFullError(RunError):
    """A write found no room."""


class BudgetError(RunError):
    """Sharded ranks ran out of memory, and may fit if they start again with the token `budget`."""

    @property
    def budget(self) -> int:
        """The budget to try."""
        return self.args[0]


class GapError(RunError):
    """An update was refused for its `logprob_gap`, before its first optimizer step."""


def first_line(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def damaged(checkpoint: Path, error: BaseException) -> RunError:
    """Say that a checkpoint cannot be read. The disk may only be failing for now, so it is left alone."""
    return RunError(
        f"{checkpoint.resolve()} is damaged ({first_line(error)[:200]}). Move it away to go on without it."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _disk_full_line(error: BaseException) -> str | None:
    """Return the line in which an error, or one of its causes, speaks of a full disk."""
    lines = (line for cause in _causes(error) for line in str(cause).splitlines())
    return next((line for line in lines if any(text in line for text in DISK_FULL)), None)


def is_disk_full(error: BaseException) -> bool:
    """Look for a full disk among an error's causes; torch and safetensors wrap it in errors of their own."""
    return _disk_full_line(error) is not None


def full_path(error: BaseException) -> Path | None:
    """Return the file or folder that found no room, if an error or one of its causes names it."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            name = cause.filename2 or cause.filename  # Of a copy's two names, the second is written.
            if isinstance(name, str | Path):
                return Path(name)
    return None


def disk_full(path: Path | None) -> OSError:
    """Make a full disk's error, which keeps its path when it is sent to another process."""
    return OSError(errno.ENOSPC, DISK_FULL[0], path and str(path))


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Have a full disk's error name `path`. By itself, a failed `write` names no file."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error) and not full_path(error):
            raise disk_full(path) from error
        raise


@contextmanager
def renamed(keys: Mapping[str, str]) -> Iterator[None]:
    """Have the errors of a part that serves two sections of the config name the keys of the other."""
    try:
        yield
    except RunError as error:
        for old, new in keys.items():
            error.args = (str(error).replace(old, new),)
        raise


@contextmanager
def explained(run: Path) -> Iterator[None]:
    """Turn a full disk, wherever it strikes, into a `RunError` that says which disk it is."""
    try:
        yield
    except Exception as error:
        line = _disk_full_line(error)
        if line is None or isinstance(error, DiskFullError):
            raise
        path = full_path(error)
        if path is None:
            temporary = os.environ.get("TMPDIR", "/tmp")
            message = (
                f"A disk is full ({line.strip()[-200:]}). Look at the run's, the temporary folder's and the "
                f"caches' with `df -h {run} {temporary} ~` and `quota`, free some space"
            )
        elif path.resolve().is_relative_to(run.resolve()):
            message = (
                f"The disk of {run} is full. Its checkpoints are whole: "
                "free some space or lower checkpoint.keep_last"
            )
        else:
            message = f"The disk of {path} is full. Free some space there"
        raise DiskFullError(f"{message}, and run the same command again.") from error

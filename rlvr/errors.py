"""The errors that users see without a traceback, and the helpers that word them.

A `RunError` is a problem that the user can mend. Any other exception is a bug, in the library or in the
user's code, and keeps its traceback.
"""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

DISK_FULL = ("No space left on device", "Disk quota exceeded")
"""A full disk is known by these texts, since torch and safetensors wrap it in errors without an errno."""
DISK_AWAY = (errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EACCES)
"""How network disks fail for a while. An expired Kerberos ticket gives the last."""
MAX_QUOTE_LENGTH = 200
"""How much of another error's message is quoted in one of ours."""


class RunError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


class TransientError(RunError):
    """A failure that another attempt need not meet. After most other `RunError`s, a job is not requeued."""


class LostError(TransientError):
    """A process that the run relies on is gone."""


class HangError(LostError):
    """A backprop rank stands still, or waits for one that does."""


class DamagedCheckpointError(RunError):
    """A checkpoint cannot be loaded. Its arguments are the checkpoint's folder and the reason."""

    @property
    def checkpoint(self) -> Path:
        """The folder `step-N`."""
        return self.args[0]

    @property
    def finding(self) -> str:
        """What is wrong, without the cure."""
        return f"{self.checkpoint} is damaged ({self.args[1]})."

    def __str__(self) -> str:
        return f"{self.finding} Move it away to go on without it."


class DiskFullError(RunError):
    """A disk is full, or the user's quota on it is used up."""


class BudgetError(RunError):
    """Sharded ranks ran out of memory, and may fit if they start again with smaller micro-batches."""

    @property
    def budget(self) -> int:
        """The `train.micro_batch_tokens` to try next, which is the error's only argument."""
        return self.args[0]


class GapError(RunError):
    """An update was refused for its `logprob_gap`, before its first optimizer step."""


class DivergedError(RunError):
    """Training has ruined a model's weights, or its updates are no longer finite. Nothing more is saved."""


class LoopError(RunError):
    """A loop has misused a verb. The message starts in lower case, since the loop's line is put before it."""


def first_line(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    kind = type(error).__name__
    lines = str(error).strip().splitlines()
    return f"{kind}: {lines[0]}" if lines else kind


def damaged(checkpoint: Path, error: BaseException) -> RunError:
    """Make the error for a checkpoint that cannot be read. A disk that is away says nothing about it."""
    reason = first_line(error)[:MAX_QUOTE_LENGTH]
    if isinstance(error, OSError) and error.errno in DISK_AWAY:
        return TransientError(
            f"{checkpoint.resolve()} cannot be read now ({reason}). Check the disk, and launch it again."
        )
    return DamagedCheckpointError(checkpoint.resolve(), reason)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _disk_full_line(error: BaseException) -> str | None:
    """Return the line in which an error, or one of its causes, speaks of a full disk."""
    for cause in _causes(error):
        for line in str(cause).splitlines():
            if any(text in line for text in DISK_FULL):
                return line
    return None


def is_disk_full(error: BaseException) -> bool:
    """Tell whether an error, or one of its causes, is that of a full disk."""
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
    filename = str(path) if path else None
    return OSError(errno.ENOSPC, DISK_FULL[0], filename)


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
    """Replace config keys in the message of any `RunError` from the block.

    This is for code that serves several sections: a critic that cannot be fetched should be reported under
    `algorithm.critic.model`, and not under `model.name`.

    Args:
        keys: For each key that the code names, the one that the user wrote.
    """
    try:
        yield
    except DamagedCheckpointError:
        raise  # It names no key.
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
        advice = _disk_full_advice(run, full_path(error), line)
        raise DiskFullError(f"{advice}, and run the same command again.") from error


def _disk_full_advice(run: Path, path: Path | None, line: str) -> str:
    """Say where to free space. Without the `path` that found no room, quote the error's `line` instead."""
    if path is None:
        quote = line.strip()[-MAX_QUOTE_LENGTH:]
        temporary = os.environ.get("TMPDIR", "/tmp")
        return (
            f"A disk is full ({quote}). Look at the run's, the temporary folder's and the "
            f"caches' with `df -h {run} {temporary} ~` and `quota`, free some space"
        )
    if path.resolve().is_relative_to(run.resolve()):
        return (
            f"The disk of {run} is full. Its checkpoints are whole: "
            "free some space or lower checkpoint.keep_last"
        )
    return f"The disk of {path} is full. Free some space there"

"""The errors that users see without a traceback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

DISK_FULL = ("No space left on device", "Disk quota exceeded")


class RunError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


class LostError(RunError):
    """A process that the run relies on is gone. Another start may go better."""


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


def is_disk_full(error: BaseException | None) -> bool:
    """Look for a full disk among an error's causes; torch and safetensors wrap it in errors of their own."""
    return error is not None and (
        any(text in str(error) for text in DISK_FULL) or is_disk_full(error.__cause__ or error.__context__)
    )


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
    """Turn a full disk, wherever it strikes, into a `RunError`."""
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise RunError(
            f"The disk of {run} is full. Its checkpoints are whole: "
            "free some space or lower checkpoint.keep_last, and run the same command again."
        ) from error

"""Turn a call of `exit` in the user's code into an error. By itself it would end a run without a word."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlvr.errors import RunError


def exit_error(error: SystemExit, culprit: str = "") -> RunError:
    """Make the error that says where `exit` was called.

    Args:
        error: What `exit` raised.
        culprit: What the config calls the code that was running, if that is known.
    """
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        # If argparse exits, say, it is its caller that the user can mend.
        if module.partition(".")[0] not in sys.stdlib_module_names:
            place = f" in {module}.{frame.f_code.co_qualname} ({frame.f_code.co_filename}, line {line})"

    return RunError(
        f"{culprit or 'Your code'} called exit({error.code!r}){place}. "
        "Return, or raise an exception, in its place."
    )


@contextmanager
def exit_as_error(culprit: str = "") -> Iterator[None]:
    """Raise the `exit_error` if the block calls `exit`."""
    try:
        yield
    except SystemExit as error:
        raise exit_error(error, culprit) from error


def call_without_exit(culprit: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function under `exit_as_error`, in a form that can be sent to a thread or a process."""
    with exit_as_error(culprit):
        return function(*arguments)

"""The one error that users see without a traceback."""


class RunError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


def first_line(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__

"""Quote a job's log in an error message."""

import re
from pathlib import Path

EXCEPTION = re.compile(r"(?<![\w`])\w+(Error|Exception): ")
"""The last line of a traceback. A name after a backtick is only prose about an exception."""
MAX_BYTES = 2**18
"""How much of a log's end is read."""
MAX_LINE_LENGTH = 400


def log_tail(path: Path, lines: int = 12, *, until: str = "") -> str:
    """Return the last `lines` of a log, after the first exception above them, which is often the cause.

    Args:
        path: The log.
        lines: How many lines to quote.
        until: The log is taken to end with the first line that has this text.
    """
    if not path.is_file():
        return f"It left no log at {path}."

    end = _end_of_first_line_with(until, path) if until else path.stat().st_size
    start = max(0, end - MAX_BYTES)
    with path.open("rb") as file:
        file.seek(start)
        text = file.read(end - start).decode(errors="replace")

    job_lines = []
    for line in text.splitlines():
        if line.strip() and not line.startswith("submitit "):
            job_lines.append(line[:MAX_LINE_LENGTH])

    quoted = [f"The end of {path}:"]
    for line in job_lines[:-lines]:
        if EXCEPTION.search(line):
            quoted += [line, "..."]
            break
    quoted += job_lines[-lines:]
    return "\n".join(quoted)


def _end_of_first_line_with(text: str, path: Path) -> int:
    """Return the offset after the first line that has a text, or the file's size if none has."""
    wanted = text.encode()
    with path.open("rb") as file:
        for line in file:
            if wanted in line:
                break
        return file.tell()

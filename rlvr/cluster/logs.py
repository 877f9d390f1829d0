"""Quote a job's log in an error message."""

import re
from pathlib import Path

EXCEPTION = re.compile(r"(?<![\w`])\w+(Error|Exception): ")
"""The last line of a traceback. A name after a backtick is only prose about an exception."""
MAX_BYTES = 2**18
"""How much of a log's end is read."""
MAX_LINE_LENGTH = 400


def log_tail(path: Path, lines: int = 12) -> str:
    """Return the last `lines` of a log, after the first exception above them, which is often the cause."""
    if not path.is_file():
        return f"It left no log at {path}."

    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_BYTES))
        text = file.read().decode(errors="replace")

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

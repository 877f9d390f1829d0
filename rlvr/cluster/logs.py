"""Quote a job's log in an error message."""

import re
from pathlib import Path

EXCEPTION = re.compile(r"(?<![\w`])\w+(Error|Exception): ")
MAX_BYTES = 2**18


def log_tail(path: Path, lines: int = 12) -> str:
    """Return a log's end, and an earlier exception, which is often the cause of the last one."""
    if not path.is_file():
        return f"It left no log at {path}."
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_BYTES))
        text = file.read().decode(errors="replace")
    own = [line[:400] for line in text.splitlines() if line.strip() and not line.startswith("submitit ")]
    cause = [f"{line}\n..." for line in own[:-lines] if EXCEPTION.search(line)][:1]
    return "\n".join([f"The end of {path}:", *cause, *own[-lines:]])

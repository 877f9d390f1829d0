"""Get the stacks of processes that hang, as they are being ended.

With its fault handler on, Python prints every thread's stack when it gets SIGABRT. That works while C code
holds the GIL, and needs no right to trace the process.
"""

import re
import resource
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

PRINT_STACKS = "export PYTHONFAULTHANDLER=1; ulimit -S -c 0"
"""A line for a job's script. Without the limit, each aborted process would write a core file."""
STACKS = re.compile(r"(Fatal Python error: |Traceback \(most recent).*", re.DOTALL)
"""Finds an aborted process's stacks, or the traceback of one that has given up waiting by itself."""
NOISE = "Extension modules: "
"""Python ends them with a long line that starts with this."""


def abort(processes: Iterable[psutil.Process]) -> None:
    """Have processes on this machine print their stacks and end."""
    for process in processes:
        with suppress(psutil.Error):
            if psutil.LINUX:
                process.rlimit(resource.RLIMIT_CORE, (0, 0))
            process.send_signal(signal.SIGABRT)
            process.resume()  # A stopped process would not handle it.


class StackCollector:
    """Gathers the stacks that jobs print into their own logs.

    Args:
        sizes: For each log, the bytes at its start that are not looked at.
    """

    def __init__(self, sizes: Mapping[Path, int]) -> None:
        self._sizes = sizes

    @classmethod
    def from_now_on(cls, logs: Path) -> "StackCollector":
        """Make a collector for what is yet to be written to the logs in a folder, at any depth."""
        return cls({path: path.stat().st_size for path in logs.rglob("*_log.out")})

    def collect(self) -> str:
        """Return the stacks, each under its log's name. Another node's may not have reached this one yet."""
        parts = ["The stacks of the processes:"]
        for path, size in sorted(self._sizes.items()):
            with suppress(OSError), path.open(errors="replace") as file:
                file.seek(size)
                found = STACKS.search(file.read())
                if found:
                    lines = [line for line in found[0].splitlines() if line and not line.startswith(NOISE)]
                    parts += [f"\nFrom {path}:", *lines]
        return "\n".join(parts)

"""The parent of an agent's program, which leaves none of that program's processes behind.

It is run as a script, with the driver's process id and then the command. It ends with the program, at
SIGTERM, or when the driver is gone, and its exit status is the program's.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.02


def supervise(driver_pid: int, command: list[str]) -> int:
    """Run a command, kill what is left of it, and return its status as a shell would."""
    if sys.platform == "linux":  # Orphans become our children, even those that have left our session.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    select.select([sys.stdin], [], [])  # Until the driver sends the task, it may still end us with SIGKILL.

    # The handler only takes note, so that it cannot cut the killing short.
    requests = []
    signal.signal(signal.SIGTERM, lambda *_: requests.append("stop"))
    try:
        program = subprocess.Popen(command, process_group=0)  # Or a script's `kill 0` would reach us.
    except OSError as error:
        sys.exit(f"it cannot start: {error}")

    status = -signal.SIGKILL
    while not requests and os.getppid() == driver_pid:
        ended_pid, wait_status = os.waitpid(-1, os.WNOHANG)  # It clears away the orphans that end, too.
        if ended_pid == program.pid:
            status = os.waitstatus_to_exitcode(wait_status)
            break
        time.sleep(POLL_SECONDS)

    _kill_descendants()
    return status if status >= 0 else 128 - status


def _kill_descendants() -> None:
    """Kill until no child is left, since a process may start another at the last moment."""
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2:]))

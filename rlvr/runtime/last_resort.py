"""A process beside the driver, for when code in C keeps the driver from running any Python.

It is run as a script, with the driver's process id. Its standard input has a byte for each signal that the
driver gets, which is written even then, and a `HEARTBEAT` whenever the driver's threads can run.
"""

import os
import select
import signal
import sys
import time

HEARTBEAT = b"\0"
ECHO_SECONDS = 1.0
"""A Ctrl-C so soon after the first is the same one: wrappers such as `uv run` pass a signal on again."""
SILENT_SECONDS = 2.0
EXIT_SECONDS = 1.0
"""How long the driver gets to exit by itself after a second Ctrl-C."""


def stand_by(driver_pid: int) -> None:
    """Kill the driver if it outlasts a second Ctrl-C, and wake its threads if they fall silent."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM sends it to every process of a job.
    first_ctrl_c_time = None
    while os.getppid() == driver_pid:
        readable, _, _ = select.select([sys.stdin], [], [], SILENT_SECONDS)
        if not readable:
            # A regular expression keeps the GIL, but runs signal handlers, in which other threads get a turn.
            _send(driver_pid, signal.SIGURG)
            continue

        numbers = os.read(sys.stdin.fileno(), 1024)
        if not numbers:
            return
        if signal.SIGINT not in numbers:
            continue
        if first_ctrl_c_time is None:
            first_ctrl_c_time = time.monotonic()
        elif time.monotonic() - first_ctrl_c_time > ECHO_SECONDS:
            time.sleep(EXIT_SECONDS)
            _send(driver_pid, signal.SIGKILL)


def _send(driver_pid: int, number: int) -> None:
    """Send the driver a signal, unless it has ended and its id may be another's."""
    if os.getppid() == driver_pid:
        os.kill(driver_pid, number)


if __name__ == "__main__":
    stand_by(int(sys.argv[1]))

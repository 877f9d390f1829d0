"""Find the RLIMIT_NPROC under which a program can start `sandbox.processes` processes and threads.

The kernel counts more against that limit than the program's own: the launcher's threads, and on some systems
all that the user runs anywhere. So a probe measures how many threads can start under a known limit.
"""

import os
import re
from pathlib import Path

import psutil

PROBE_LIMIT = 64
"""The limit that the probe runs under, and the number of threads that it tries to start."""

PROBE = f"""
import os, threading
threading.stack_size(2**16)
started = 0
try:
    while started < {PROBE_LIMIT}:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        started += 1
except RuntimeError:
    pass
print(started, os.getuid(), os.stat("/proc/self/ns/user").st_ino if os.path.exists("/proc/self/ns") else 0)
"""
"""A program that prints how many threads it could start, its user id, and its user namespace."""

HEADROOM = 1024
"""Where all of the user's threads count together, room for those that start after the probe."""
FIRST_KERNEL_WITH_SEPARATE_COUNTS = (5, 14)


def process_limit(probe_output: bytes, processes: int, sandboxes: int) -> int | None:
    """Return the limit to set, or None if no limit holds in this kind of sandbox.

    Args:
        probe_output: What `PROBE` printed in a sandbox.
        processes: How many processes and threads one program may have.
        sandboxes: How many programs run at a time.
    """
    started, user, namespace = map(int, probe_output.split())
    if started >= PROBE_LIMIT:
        return None

    if started and (user != os.getuid() or _has_own_count(namespace)):
        launcher_threads = PROBE_LIMIT - started - 1  # The 1 is the probe's main thread.
        return processes + launcher_threads
    return _threads_of_this_user() + HEADROOM + processes * sandboxes


def _has_own_count(namespace: int) -> bool:
    """Tell whether a user namespace has its own count of processes. Otherwise all of the user's count."""
    major_and_minor = re.findall(r"\d+", os.uname().release)[:2]
    if tuple(map(int, major_and_minor)) < FIRST_KERNEL_WITH_SEPARATE_COUNTS:
        return False
    return namespace not in (0, Path("/proc/self/ns/user").stat().st_ino)


def _threads_of_this_user() -> int:
    """Count the threads of all this user's processes on the machine."""
    threads = 0
    for process in psutil.process_iter(["uids", "num_threads"]):
        uids = process.info["uids"]
        if uids and uids.real == os.getuid():
            threads += process.info["num_threads"] or 0
    return threads

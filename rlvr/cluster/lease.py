"""The lease: a file that the head job keeps rewriting, so that its children know when it is gone.

It works where nothing else does, since it needs neither the head's node nor the SLURM controller.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlvr.utils.files import write_text

INTERVAL = 1.0
"""The seconds between two renewals, and between two looks at the lease."""


@contextmanager
def renewed(lease: Path, check: Callable[[], None]) -> Iterator[None]:
    """Keep renewing the lease for the length of the block, and call `check` before each renewal.

    A thread does it, so that a busy event loop does not let the lease run out.
    """
    block_ended = threading.Event()

    def renew() -> None:
        while True:
            check()
            with suppress(OSError):  # The run reports a full disk itself.
                write_text(lease, str(time.time()), durable=False)
            if block_ended.wait(INTERVAL):
                return

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        block_ended.set()
        thread.join()


def wait_for_expiry(lease: Path, seconds: float) -> None:
    """Return once the lease has not changed for `seconds`, or its folder is gone.

    The folder goes when the head job ends in good order, or when the run gets a new owner.
    """
    # The time in the file is never compared with ours, since the clocks of two nodes may differ. Counting
    # our own looks also leaves out any time in which this process was frozen, or stuck on the disk.
    last_text = ""
    unchanged_seconds = 0.0
    while unchanged_seconds < seconds:
        unchanged_seconds += INTERVAL
        with suppress(OSError):  # A lease that cannot be read counts as unchanged.
            if not lease.parent.exists():
                return
            text = lease.read_text()
            if text != last_text:
                last_text = text
                unchanged_seconds = 0.0
        time.sleep(INTERVAL)

"""A file that a head job keeps rewriting, so that its jobs on other nodes know when it is gone."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlvr.utils.files import write_text

INTERVAL = 1.0


@contextmanager
def renewed(lease: Path, check: Callable[[], None]) -> Iterator[None]:
    """Renew the lease and call `check`, from a thread, for the length of the block."""

    def renew() -> None:
        while True:
            check()
            with suppress(OSError):  # The run reports a full disk itself.
                write_text(lease, str(time.time()), durable=False)
            if over.wait(INTERVAL):
                return

    over = threading.Event()
    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def wait_for_expiry(lease: Path, seconds: float) -> None:
    """Return once the lease's folder is gone, or the lease has not changed for so long by our own clock."""
    seen, unchanged = "", 0.0
    while unchanged < seconds:
        unchanged += INTERVAL
        with suppress(OSError):
            if not lease.parent.exists():
                return
            if seen != (seen := lease.read_text()):
                unchanged = 0.0
        time.sleep(INTERVAL)

"""The lease: a file that the driver keeps rewriting, to show its supervisor and its replicas that it runs.

It works where nothing else does, since it needs neither the head's node nor the SLURM controller.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlvr.cluster.slurm import SlurmJob
from rlvr.errors import RunError
from rlvr.utils.files import write_despite_full_disk

LEASE_FILE = "lease"
"""Its name in the launch's folder, where it outlasts each attempt of the job."""
INTERVAL = 1
"""The seconds between two renewals, and between two looks at the lease."""
ASK_SECONDS = 30
"""While the lease is not renewed, SLURM is asked so often whether the head job is still there."""
USERS_LIMITS = ("QOSMax", "QOSGrp", "AssocMax", "AssocGrp", "MaxGRESPer")
"""If the head waits for such a reason, its own replicas' GPUs may be what keeps it from starting."""


@contextmanager
def every_interval(function: Callable[[], None]) -> Iterator[None]:
    """Keep calling a function during the block. A thread does it, since the event loop may be busy."""
    block_ended = threading.Event()

    def repeat() -> None:
        function()
        while not block_ended.wait(INTERVAL):
            function()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        block_ended.set()
        thread.join()


def renew(lease: Path) -> None:
    """Rewrite the lease."""
    write_despite_full_disk(lease, str(time.time()), durable=False)


class LeaseReader:
    """Looks for renewals. The time in the file is never compared with ours, since clocks may differ."""

    def __init__(self, lease: Path) -> None:
        self._lease = lease
        self._text = ""
        self.has_changed()  # What an earlier attempt has left is no renewal.

    def has_changed(self) -> bool:
        """Tell whether the lease differs from the last look. One that cannot be read does not."""
        before = self._text
        with suppress(OSError):
            self._text = self._lease.read_text()
        return self._text != before


def wait_until_abandoned(lease: Path, seconds: float, head: SlurmJob) -> None:
    """Return once the lease has not changed for `seconds`, or sooner if waiting for the head is of no use."""
    reader = LeaseReader(lease)
    # Counting our own looks leaves out any time in which this process was frozen, or stuck on the disk.
    unchanged_seconds = 0
    while unchanged_seconds < seconds:
        time.sleep(INTERVAL)
        if reader.has_changed():
            unchanged_seconds = 0
            continue

        unchanged_seconds += INTERVAL
        if unchanged_seconds % ASK_SECONDS == 0:
            with suppress(RunError):  # A controller that is down says nothing about the head.
                entry = head.queue_entry()
                if not entry or entry.where.startswith(USERS_LIMITS):
                    return

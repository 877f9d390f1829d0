"""Send runs to Langfuse and the trackers, with a thread for each destination so that none holds up another.

`rlvr upload` uses `Uploader` directly. Run as a module, this is the process that `tracking.follower` starts.
"""

import logging
import os
import select
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, Protocol, cast

from rlvr.cluster.local import end_this_job
from rlvr.errors import RunError, first_line
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.config import TrackingConfig

log = logging.getLogger("rlvr.tracking.upload")  # In the uploader's own process, `__name__` is "__main__".

Stage = Literal["live", "paused", "over"]
"""A live run is followed. The others are sent once, and a paused one may yet lose its unsaved steps."""

MAX_BACKOFF_SECONDS = 120
RECORDS_POLL_SECONDS = 1
DRIVER_POLL_SECONDS = 0.2
STDOUT = 1
STDERR = 2


class Sender(Protocol):
    """Sends one run to one destination. `sent` counts what it has sent, in its `unit`."""

    sent: int
    unit: str

    def send(self, *, over: bool) -> None:
        """Send what the destination lacks. If the run is `over`, no resume is expected to drop a step."""


def make_sender(name: str, directory: RunDirectory, config: TrackingConfig) -> Sender:
    """Return the sender for a destination, and import only the libraries that it needs."""
    if name == "langfuse":
        from rlvr.tracking.langfuse.sender import LangfuseSender

        return LangfuseSender(directory, config)

    from rlvr.tracking.curves import CurveSender

    return CurveSender(name, directory, config)


class Uploader:
    """Uploads runs, and follows those that are live. It warns once for each destination that fails.

    Args:
        runs: Each run, with the settings that say where it goes.
        stage: Tells whether a run is still live. It is asked before each upload.
        poll: The seconds between the uploads of a live run.
    """

    def __init__(
        self, runs: Mapping[RunDirectory, TrackingConfig], stage: Callable[[RunDirectory], Stage], poll: float
    ) -> None:
        self._runs = runs
        self._stage = stage
        self._poll = poll
        self.hurry = threading.Event()
        """Set it once no run is live, to cut all pauses short."""
        self._unfinished = {(name, run) for run, config in runs.items() for name in config.destinations()}

    def run(self) -> list[str]:
        """Upload until no run is live, and return the destinations that did not get everything."""
        names = {name for name, _ in self._unfinished}
        threads = [threading.Thread(target=self._upload_to, args=[name], daemon=True) for name in names]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return sorted({name for name, _ in self._unfinished})

    def _upload_to(self, name: str) -> None:
        """Send to one destination. A run that has ended is retried for as long as that gets any further."""
        senders = {
            run: make_sender(name, run, config)
            for run, config in self._runs.items()
            if name in config.destinations()
        }
        pause = 0.0
        warned = False
        while senders:
            self.hurry.wait(pause)
            failed = False
            for run, sender in list(senders.items()):
                stage = "live"  # If even the run's state cannot be read, it is tried again.
                sent_before = sender.sent
                try:
                    stage = self._stage(run)
                    sender.send(over=stage == "over")
                except Exception as error:
                    if not warned:
                        log.warning(_describe_failure(name, run, error))
                    warned = True
                    failed = True
                    if stage != "live" and sender.sent == sent_before:
                        del senders[run]
                    continue

                if stage != "live":
                    log.info(f"{run.path}: {name} is up to date, after {sender.sent} new {sender.unit}.")
                    self._unfinished.remove((name, run))
                    del senders[run]
            pause = min(2 * pause + 1, MAX_BACKOFF_SECONDS) if failed else self._poll


def _describe_failure(name: str, run: RunDirectory, error: Exception) -> str:
    """Say in one line why an upload failed, and how to repeat it."""
    cause = f"The upload to {name} failed ({first_line(error)})."
    if isinstance(error, RunError):
        cause = str(error)
    return f"{cause} The records are kept; to send them later: rlvr upload {shlex.quote(str(run.path))}"


def _follow_driver(directory: RunDirectory) -> bool:
    """Upload until the driver writes a `Stage` to stdin, and tell whether all was sent. Die if it does."""
    # SLURM sends SIGTERM to every process of a job. The driver then saves, and has more to upload.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _keep_stdout_for_warnings()

    stage: Stage = "live"
    driver = os.getppid()
    config = TrackingConfig(**directory.stored_config().get("tracking", {}))
    uploader = Uploader({directory: config}, lambda _: stage, RECORDS_POLL_SECONDS)

    def watch_driver() -> None:
        nonlocal stage
        while os.getppid() == driver:  # An orphan gets a new parent.
            if uploader.hurry.is_set():
                time.sleep(DRIVER_POLL_SECONDS)
                continue
            readable, _, _ = select.select([sys.stdin], [], [], DRIVER_POLL_SECONDS)
            if readable:
                word = sys.stdin.readline().strip()
                if not word:  # The pipe closed without a word, so the driver has died.
                    break
                stage = cast(Stage, word)
                uploader.hurry.set()
        end_this_job()

    threading.Thread(target=watch_driver, daemon=True).start()
    failed_destinations = uploader.run()
    return not failed_destinations


def _keep_stdout_for_warnings() -> None:
    """Send only our warnings to stdout, which the driver shows. What libraries print goes to stderr."""
    to_driver = logging.StreamHandler(os.fdopen(os.dup(STDOUT), "w"))
    to_driver.setLevel(logging.WARNING)
    os.dup2(STDERR, STDOUT)

    logger = logging.getLogger("rlvr")
    logger.handlers = [to_driver, logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


if __name__ == "__main__":
    sent_all = _follow_driver(RunDirectory(Path(sys.argv[1])))
    sys.exit(0 if sent_all else 1)

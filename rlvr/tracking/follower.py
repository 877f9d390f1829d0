"""Start and stop the process that uploads a run while it trains.

The uploader is a process of its own, so that no server can slow a step or hold up the driver's exit. It
writes its warnings to stdout, and reads from stdin whether the run is over. `tracking.upload` is its side.
"""

import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from rlvr.runs.directory import RunDirectory
from rlvr.tracking.config import TrackingConfig

log = logging.getLogger(__name__)

EXIT_SECONDS = 9
"""How long the uploader has to finish, once the run has ended."""
LAST_WARNING_SECONDS = 0.5


@contextmanager
def followed(directory: RunDirectory) -> Iterator[None]:
    """Upload the run while the block lasts, and for up to `EXIT_SECONDS` more, if it has anywhere to go."""
    config = TrackingConfig(**directory.stored_config().get("tracking", {}))
    if not config.destinations():
        yield
        return

    warned = threading.Event()

    def relay_warnings(lines: Iterable[str]) -> None:
        for line in lines:
            warned.set()
            log.warning(line.strip())

    uploader = _start_uploader(directory)
    relay = threading.Thread(target=relay_warnings, args=[uploader.stdout], daemon=True)
    relay.start()

    stage = "paused"  # After an exception the run may be resumed, and lose its unsaved steps.
    try:
        yield
        stage = "over"
    finally:
        _stop_uploader(uploader, stage)
        relay.join(LAST_WARNING_SECONDS)
        if uploader.wait() != 0 and not warned.is_set():
            command = f"rlvr upload {shlex.quote(str(directory.path))}"
            log.warning(f"Not all was uploaded. Send the rest: {command}")


def _start_uploader(directory: RunDirectory) -> subprocess.Popen[str]:
    """Start the uploader in a process group of its own, so that what the trackers start can end with it."""
    # `-P` and this PYTHONPATH make it import the same code as the driver does.
    command = [sys.executable, "-P", "-m", "rlvr.tracking.upload", str(directory.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (directory.own / "logs" / "upload.log").open("a") as log_file:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            env=environment,
            process_group=0,
        )


def _stop_uploader(uploader: subprocess.Popen[str], stage: str) -> None:
    """Tell the uploader how the run has ended, give it time to finish, and then kill its process group."""
    with suppress(OSError, subprocess.TimeoutExpired):
        assert uploader.stdin
        with uploader.stdin:
            print(stage, file=uploader.stdin)
        uploader.wait(EXIT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(uploader.pid, signal.SIGKILL)

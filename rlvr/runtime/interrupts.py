"""Turn a request to stop into a cancellation that never lands in the middle of a change of state."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlvr.cluster.slurm import TIME_LIMIT_SIGNAL

log = logging.getLogger(__name__)

ECHO_SECONDS = 1.0
"""Wrappers such as `uv run` pass a signal on a second time."""


class Interrupts:
    """The first request cancels the current task, though not inside `held`. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._holds = 0
        self._pending = False

    @contextmanager
    def installed(self, stop_request: Path, *, in_job: bool) -> Iterator[None]:
        """Handle the signals, and the appearance of the file `stop_request`, for the length of the block."""
        loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        # Outside a job, the time limit's signal only says that the terminal was resized.
        signals = [signal.SIGINT, signal.SIGTERM, *[TIME_LIMIT_SIGNAL] * in_job]
        for number in signals:
            loop.add_signal_handler(number, self._on_signal, number)
        watcher = loop.create_task(self._watch(stop_request))
        try:
            yield
        finally:
            watcher.cancel()
            for number in signals:
                loop.remove_signal_handler(number)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Let the block finish before a signal takes effect."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        if self._pending and not self._holds:
            self._pending = False
            raise asyncio.CancelledError

    async def _watch(self, path: Path) -> None:
        """Wait for the file that `rlvr stop` makes, perhaps on another machine."""
        while not await asyncio.to_thread(path.exists):  # noqa: ASYNC110 - a shared disk sends no events
            await asyncio.sleep(1)
        self._on_signal(signal.SIGTERM)

    def _on_signal(self, number: int) -> None:
        """Take one request."""
        if self._first is None:
            self._first, self._pending = time.monotonic(), self._holds > 0
            hints = {
                signal.SIGINT: " Ctrl-C again quits without saving.",
                TIME_LIMIT_SIGNAL: " The time limit is near.",
            }
            log.warning(f"Stopping: saving the finished steps first.{hints.get(signal.Signals(number), '')}")
            if self._task and not self._pending:
                self._task.cancel()
        elif number == signal.SIGINT and time.monotonic() - self._first > ECHO_SECONDS:
            os._exit(130)

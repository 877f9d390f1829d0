"""Turn a request to stop into a cancellation that never lands in the middle of a change of state.

A request is Ctrl-C, SIGTERM, SLURM's warning of the time limit, or the file that `rlvr stop` makes.
"""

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
"""A Ctrl-C so soon after the first is the same one: wrappers such as `uv run` pass a signal on again."""
POLL_SECONDS = 1
EXIT_INTERRUPTED = 128 + signal.SIGINT
"""The exit status by which shells know a program that Ctrl-C has ended."""


class Interrupts:
    """Handles requests to stop a run.

    The first request cancels the run's task, though never inside `held`. Later ones are ignored, so that they
    cannot cut the saving short, except that a second Ctrl-C exits at once.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._first_request_time: float | None = None
        self._open_holds = 0
        self._cancel_after_holds = False

    @contextmanager
    def installed(self, stop_request: Path, *, in_job: bool) -> Iterator[None]:
        """Have a request to stop cancel the current task, for the length of the block.

        Args:
            stop_request: The file that `rlvr stop` makes.
            in_job: Whether this is a SLURM job. Elsewhere, the time limit's signal only says that the
                terminal was resized.
        """
        loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()

        signals = [signal.SIGINT, signal.SIGTERM]
        if in_job:
            signals.append(TIME_LIMIT_SIGNAL)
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
        """Let the block finish before a request takes effect. If blocks nest, the outermost one raises."""
        self._open_holds += 1
        try:
            yield
        finally:
            self._open_holds -= 1

        # This is not reached if the block has raised, so a request never hides an error.
        if self._cancel_after_holds and self._open_holds == 0:
            self._cancel_after_holds = False
            raise asyncio.CancelledError

    def raise_if_requested(self) -> None:
        """Cancel the caller if a stop has been asked for, even if an earlier cancellation was caught."""
        if self._first_request_time is not None:
            raise asyncio.CancelledError

    async def _watch(self, path: Path) -> None:
        """Wait for the file that `rlvr stop` makes, perhaps on another machine."""
        # In a thread, since a shared disk may be slow to answer.
        while not await asyncio.to_thread(path.exists):  # noqa: ASYNC110 - a shared disk sends no events
            await asyncio.sleep(POLL_SECONDS)
        self._on_signal(signal.SIGTERM)

    def _on_signal(self, number: int) -> None:
        """Handle one request to stop."""
        if self._first_request_time is None:
            self._first_request_time = time.monotonic()
            self._begin_stop(number)
        elif number == signal.SIGINT and time.monotonic() - self._first_request_time > ECHO_SECONDS:
            os._exit(EXIT_INTERRUPTED)

    def _begin_stop(self, number: int) -> None:
        """Tell the user, and cancel the task: now, or once no block holds it any more."""
        message = "Stopping: saving the finished steps first."
        if number == signal.SIGINT:
            message += " Ctrl-C again quits without saving."
        elif number == TIME_LIMIT_SIGNAL:
            message += " The time limit is near."
        log.warning(message)

        if self._open_holds > 0:
            self._cancel_after_holds = True
        elif self._task:
            self._task.cancel()

"""Turn Ctrl-C and SIGTERM into a cancellation that never lands in the middle of a change of state."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 1.0
"""Wrappers such as `uv run` pass a signal on a second time."""


class Interrupts:
    """The first signal cancels the current task, though not inside `held`. A later one exits at once."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._holds = 0
        self._pending = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the signals for the length of the block."""
        loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        for number in SIGNALS:
            loop.add_signal_handler(number, self._on_signal)
        try:
            yield
        finally:
            for number in SIGNALS:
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

    def _on_signal(self) -> None:
        """Take one signal."""
        if self._first is None:
            self._first, self._pending = time.monotonic(), self._holds > 0
            log.warning("Stopping: saving the finished steps first. Ctrl-C again quits without saving.")
            if self._task and not self._pending:
                self._task.cancel()
        elif time.monotonic() - self._first > ECHO_SECONDS:
            os._exit(130)

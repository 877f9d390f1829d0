"""Interrupt a task that blocks the event loop past its time.

asyncio's own timeouts need the loop, so they never come if an async function sleeps or computes for ever. A
thread notices that a task is overdue, and a signal gets the main thread to raise an exception in it.
"""

import asyncio
import functools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

POLL_SECONDS = 1.0
SIGNAL = signal.SIGURG
"""It does nothing by default. SIGALRM would be simpler, but math-verify uses that."""
CLEANUP_SECONDS = 3.0
"""For how long code that is cleaning up is not interrupted. Tasks that are interrupted in a row share it."""


class Blocked(BaseException):
    """Raised in the blocking code. It is no `Exception`, so that this code's own handlers let it through."""


class _GracePeriod:
    """Keeps the signal from code that is cleaning up.

    A second exception would cut the `finally` blocks of an interrupted task short. And Python prints and
    drops an exception that is raised in a finalizer.
    """

    def __init__(self) -> None:
        self.last_interrupted: object = None
        self._seconds_used = 0.0
        self._last_signal_time = 0.0

    def covers(self, task: object, frame: FrameType | None) -> bool:
        """Tell whether to let this signal pass. Call it for each signal, since it counts the time."""
        now = time.monotonic()
        since_last_signal = now - self._last_signal_time
        self._last_signal_time = now

        was_interrupted = task is not None and task is self.last_interrupted
        if since_last_signal > 2 * POLL_SECONDS and not was_interrupted:
            # The signals had stopped, so these have another cause.
            self._seconds_used = 0.0
            since_last_signal = 0.0

        if self._seconds_used >= CLEANUP_SECONDS or not (was_interrupted or _in_finalizer(frame)):
            return False
        self._seconds_used += since_last_signal
        return True


def _in_finalizer(innermost: FrameType | None) -> bool:
    """Tell whether a stack is disposing of an object."""
    return any(
        frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") in ("weakref", "_weakrefset")
        for frame, _ in traceback.walk_stack(innermost)
    )


class _Watch:
    """The deadlines of the main thread's tasks. Making one starts its thread."""

    def __init__(self) -> None:
        self.deadlines: dict[object, float] = {}
        self.handlers: list[Callable[[FrameType | None], None]] = []
        self._last_seen: object = None
        self._grace = _GracePeriod()
        signal.signal(SIGNAL, self._on_signal)
        threading.Thread(target=self._poll, name="blocked-loop", daemon=True).start()

    def _poll(self) -> None:
        """Signal the main thread for as long as any task is overdue."""
        while True:
            time.sleep(POLL_SECONDS)
            now = time.monotonic()
            if any(deadline < now for deadline in self.deadlines.copy().values()):
                signal_main_thread()

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        """Let the running task be interrupted, unless it is cleaning up."""
        task = None
        with suppress(RuntimeError):  # The loop has ended.
            task = asyncio.current_task()
        if self._grace.covers(task, frame):
            return

        try:
            for handler in self.handlers:
                handler(frame)
            self._raise_if_overdue(task)
        except BaseException:
            self._grace.last_interrupted = task
            raise

    def _raise_if_overdue(self, task: object) -> None:
        """Raise in the running task, if it is overdue and was also running at the last signal."""
        # Seen only once, it may just be cleaning up after an ordinary timeout.
        seen_before = task is self._last_seen
        self._last_seen = task
        if seen_before and task in self.deadlines and self.deadlines[task] < time.monotonic():
            raise Blocked


@functools.cache
def _watch() -> _Watch:
    """Return the process's one watch."""
    return _Watch()


def handlers() -> list[Callable[[FrameType | None], None]]:
    """Return the list of other functions that the signal calls, with the frame that it has interrupted."""
    return _watch().handlers


def signal_main_thread() -> None:
    """Have the main thread run the signal's handlers, even if it is waiting in a system call."""
    signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)


@contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """Raise `Blocked` in the current task, if it still holds the event loop so many seconds from now."""
    if threading.current_thread() is not threading.main_thread():  # Only that thread gets signals.
        yield
        return

    deadlines = _watch().deadlines
    task = asyncio.current_task()
    deadlines[task] = time.monotonic() + seconds
    try:
        yield
    finally:
        del deadlines[task]

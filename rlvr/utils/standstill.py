"""Tell from another thread whether a process's main thread is stuck, and not merely busy.

A thread that works is found at another instruction from one look to the next. One that is in a deadlock, or
waits for a GPU or a disk that does not answer, is always at the same. So is one that does long work in one
system call after another, which therefore has to be `excused`.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

_excuses: list[None] = []
"""One item for each `excused` block that is open."""


@contextmanager
def excused() -> Iterator[None]:
    """Let the main thread wait for as long as it must within the block."""
    _excuses.append(None)
    try:
        yield
    finally:
        _excuses.pop()


class Standstill:
    """Counts the looks in a row that find the main thread where it was."""

    def __init__(self) -> None:
        self._place: tuple[CodeType, int] | None = None
        self._looks = 0

    def look(self) -> int:
        """Look once more, and return the count. It is 0 if the thread has moved, or may wait."""
        frame = main_threads_frame()
        place = (frame.f_code, frame.f_lasti) if frame else None
        if not frame or place != self._place or _excuses or _is_idle_event_loop(frame):
            self._looks = 0
        else:
            self._looks += 1
        self._place = place
        return self._looks


def main_threads_frame() -> FrameType | None:
    """Return the frame that the main thread is running."""
    was_enabled = gc.isenabled()
    gc.disable()  # In early releases of Python 3.11, a collection in this call can deadlock.
    try:
        return sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if was_enabled:
            gc.enable()


def _is_idle_event_loop(frame: FrameType) -> bool:
    """Tell whether the innermost frame is asyncio's wait for something to do."""
    caller = frame.f_back
    in_selector = frame.f_globals.get("__name__") == "selectors"
    return in_selector and caller is not None and caller.f_code.co_name == "_run_once"

"""See from a thread when the event loop stands still, whose code holds it, and get that code to let go.

Only the user's code is ever named or interrupted. The library's own work may hold the loop for as long as
it needs, also where the user's code has called it.
"""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rlvr.utils import blocking
from rlvr.utils.settings import named_packages
from rlvr.utils.standstill import main_threads_frame

POLL_SECONDS = 0.2
MAX_SECONDS_PER_POLL = 1.0
"""If a poll is later, the whole process stood still, as in garbage collection or after Ctrl-Z."""
PATIENCE_SECONDS = 3.0
"""A shorter stall is let pass."""
SIGNAL_SECONDS = 0.005
"""The time between the signals that interrupt. It is short, since thousands of tasks may block in turn."""

AnyTask = asyncio.Task[Any]


@dataclass
class Stall:
    """A stretch of time in which the event loop has not got round to anything new."""

    seconds: float = 0.0
    task: AnyTask | None = None
    """The task that is running now."""
    task_seconds: float = 0.0
    """For how long that task has been running."""
    place: str = ""
    """Where in the user's code it is. Empty if it is in ours."""
    seconds_at: dict[str, float] = field(default_factory=dict)
    """For how long each place has held the loop, in all tasks together."""


class LoopWatch:
    """Watches the running loop from `start` until `close`.

    Args:
        on_poll: Called in the watch's thread a few times a second, with a stall that is mostly of no length.
    """

    def __init__(self, on_poll: Callable[[Stall], None]) -> None:
        self._on_poll = on_poll
        self._thread = threading.Thread(target=self._poll, name="loop-watch", daemon=True)
        self._closed = threading.Event()
        self._answered = threading.Event()
        self._interruption: Callable[[AnyTask], None] | None = None
        self._last_signalled: AnyTask | None = None

    def start(self) -> None:
        """Start the thread. Only the main thread gets signals, so a loop in any other is not watched."""
        if threading.current_thread() is not threading.main_thread():
            return
        self.loop = asyncio.get_running_loop()
        self._answered.set()
        blocking.handlers().append(self._on_signal)
        self._thread.start()

    def close(self) -> None:
        """End the thread."""
        self._closed.set()
        if self._thread.ident:  # It was started.
            self._thread.join()
            blocking.handlers().remove(self._on_signal)

    def interrupt(self, interruption: Callable[[AnyTask], None]) -> None:
        """Have a function called inside any user's code that blocks in this stall. Call this in `on_poll`.

        Args:
            interruption: Given the task that blocks, it raises what that task's code is to get, or returns.
        """
        self._interruption = interruption
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline and not self._answered.wait(SIGNAL_SECONDS):
            blocking.signal_main_thread()

    def _poll(self) -> None:
        """Keep a question in the loop's queue, and follow the stall for as long as it is not answered."""
        stall = Stall()
        last_poll = time.monotonic()
        while not self._closed.wait(POLL_SECONDS) and not self.loop.is_closed():
            now = time.monotonic()
            if self._answered.is_set():
                stall = Stall()
                self._answered.clear()
                with suppress(RuntimeError):  # The loop has just been closed.
                    self.loop.call_soon_threadsafe(self._answer)
            else:
                self._extend(stall, min(now - last_poll, MAX_SECONDS_PER_POLL))
            last_poll = now
            self._on_poll(stall)

    def _extend(self, stall: Stall, seconds: float) -> None:
        """Add the time since the last poll to a stall."""
        task = asyncio.current_task(self.loop)
        stall.seconds += seconds
        stall.place = users_place(main_threads_frame()) if task else ""
        if task is stall.task:
            stall.task_seconds += seconds
            stall.seconds_at[stall.place] = stall.seconds_at.get(stall.place, 0.0) + seconds
        else:  # A loop that goes from task to task is merely busy.
            stall.task = task
            stall.task_seconds = 0.0

    def _answer(self) -> None:
        """Note, on the loop, that it has moved."""
        self._interruption = None
        self._last_signalled = None
        self._answered.set()

    def _on_signal(self, frame: FrameType | None) -> None:
        """Interrupt the running task, if it is in the user's code and was also running at the last signal."""
        if not self._interruption:
            return
        task = asyncio.current_task(self.loop)
        seen_before = task is self._last_signalled
        self._last_signalled = task
        if task and seen_before and users_place(frame):
            self._interruption(task)


def users_place(innermost: FrameType | None) -> str:
    """Name the user's function and line that a stack is at work for, or none if the work is the library's."""
    if innermost is None:
        return ""
    for frame, line in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        file = frame.f_code.co_filename
        if module in (__name__, blocking.__name__):  # A signal's handler runs on top of any code.
            continue
        if module.startswith("rlvr.") and not module.startswith("rlvr.templates."):
            return ""
        if file.startswith("<frozen importlib"):  # An import happens once, and must not be left half done.
            return ""
        if _is_users(module.partition(".")[0], file):
            return f"{module}.{frame.f_code.co_qualname} ({file}, line {line})"
    return ""


def _is_users(package: str, file: str) -> bool:
    """Tell whether code is in a file that the user may mend, rather than in a library that it calls."""
    if package in sys.stdlib_module_names or file.startswith("<"):
        return False
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return package in named_packages or not is_installed

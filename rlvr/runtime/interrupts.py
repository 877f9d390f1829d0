"""Turn a request to stop into a cancellation that never lands in the middle of a change of state.

A request is Ctrl-C, SIGTERM, SLURM's warning of the time limit, or the file that `rlvr stop` makes. None
relies on the event loop to be noticed, since the user's code may be blocking that.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

from rlvr.cluster.slurm import TIME_LIMIT_SIGNAL
from rlvr.runtime import last_resort
from rlvr.utils import stalls
from rlvr.utils.stalls import AnyTask, LoopWatch, Stall

log = logging.getLogger(__name__)

POLL_SECONDS = 1
STUCK_SECONDS = 20
"""After a request, the process exits if the user's code blocks for so long and cannot be interrupted."""
EXIT_INTERRUPTED = 128 + signal.SIGINT
"""The exit status by which shells know a program that Ctrl-C has ended."""


class Interrupts:
    """Handles requests to stop a run.

    The first request cancels the run's task, though never inside `held`. Later ones are ignored, so that they
    cannot cut the saving short, except that a second Ctrl-C exits at once.
    """

    _time_limit_is_near = False
    """SLURM warns a job only once, so that is remembered for the whole process, and not for one stage."""

    @classmethod
    def listen_for_time_limit(cls) -> None:
        """Remember a warning that comes before or between stages, so that the next stage stops at once."""

        def remember(*_: object) -> None:
            cls._time_limit_is_near = True

        signal.signal(TIME_LIMIT_SIGNAL, remember)

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._first_request_time: float | None = None
        self._open_holds = 0
        self._cancel_after_holds = False
        self._has_cancelled = False
        self._watch = LoopWatch(self._check_stall)

    @contextmanager
    def installed(self, stop_request: Path, *, in_job: bool) -> Iterator[None]:
        """Have a request to stop cancel the current task, for the length of the block.

        Args:
            stop_request: The file that `rlvr stop` makes.
            in_job: Whether this is a SLURM job. Elsewhere, the time limit's signal only says that the
                terminal was resized.
        """
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()

        signals = [signal.SIGINT, signal.SIGTERM]
        if in_job:
            signals.append(TIME_LIMIT_SIGNAL)
        with ExitStack() as stack:
            self._heartbeats = stack.enter_context(_last_resort())
            for number in signals:
                earlier = signal.signal(number, lambda number, _: self._on_request(number))
                stack.callback(signal.signal, number, earlier)
            if self._time_limit_is_near:
                self._on_request(TIME_LIMIT_SIGNAL)

            self._watch.start()
            stack.callback(self._watch.close)

            closed = threading.Event()
            threading.Thread(target=self._wait_for_file, args=[stop_request, closed], daemon=True).start()
            stack.callback(closed.set)
            yield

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
            self._has_cancelled = True
            raise asyncio.CancelledError

    def _wait_for_file(self, path: Path, closed: threading.Event) -> None:
        """Wait, in a thread, for the file that `rlvr stop` makes, perhaps on another machine."""
        while not os.path.exists(path):  # noqa: PTH110 - Path.exists can raise
            if closed.wait(POLL_SECONDS):
                return
        if not closed.is_set():
            self._on_request(signal.SIGTERM)

    def _on_request(self, number: int) -> None:
        """Take note of a request. This may run in the middle of any code, so the rest is left to the loop."""
        if number == TIME_LIMIT_SIGNAL:
            Interrupts._time_limit_is_near = True  # This stage may end, or start over, before it stops.

        now = time.monotonic()
        if self._first_request_time is None:
            self._first_request_time = now
            self._loop.call_soon_threadsafe(self._begin_stop, number)
        elif number == signal.SIGINT and now - self._first_request_time > last_resort.ECHO_SECONDS:
            os._exit(EXIT_INTERRUPTED)

    def _begin_stop(self, number: int) -> None:
        """Tell the user, and cancel the task: now, or once no block holds it any more."""
        message = "Stopping: saving the finished steps first."
        if number == signal.SIGINT:
            message += " Ctrl-C again quits without saving."
        elif number == TIME_LIMIT_SIGNAL:
            message += " The time limit is near."
        log.warning(message)

        if self._has_cancelled:
            return
        self._has_cancelled = True
        if self._open_holds > 0:
            self._cancel_after_holds = True
        elif self._task:
            self._task.cancel()

    def _check_stall(self, stall: Stall) -> None:
        """Get the user's code out of the way of a request. This runs in the watch's thread."""
        self._heartbeats.write(last_resort.HEARTBEAT)
        if self._first_request_time is None or not stall.place or stall.seconds < stalls.PATIENCE_SECONDS:
            return

        waited = min(stall.task_seconds, time.monotonic() - self._first_request_time)
        if waited > STUCK_SECONDS:
            log.warning(f"Stopping without saving, since {stall.place} still blocks the event loop.")
            os._exit(EXIT_INTERRUPTED)
        self._watch.interrupt(self._cancel_blocker)

    def _cancel_blocker(self, task: AnyTask) -> None:
        """Raise in a task that blocks. The run's own task is cancelled once, and not inside `held`."""
        if task is self._task:
            if self._has_cancelled or self._open_holds > 0:
                return
            self._has_cancelled = True
        raise asyncio.CancelledError


@contextmanager
def _last_resort() -> Iterator[FileIO]:
    """Run `last_resort` for the length of the block, and yield the pipe that tells it of our signals."""
    reading_end, writing_end = os.pipe()
    os.set_blocking(writing_end, False)
    # The reading end stays open here too, or Python would complain at each signal if that process died.
    with FileIO(reading_end) as reader, FileIO(writing_end, "w") as writer:
        command = [sys.executable, "-I", "-S", last_resort.__file__, str(os.getpid())]
        process = subprocess.Popen(command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True)
        earlier = signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
        try:
            yield writer
        finally:
            signal.set_wakeup_fd(earlier)
            process.kill()
            process.wait()

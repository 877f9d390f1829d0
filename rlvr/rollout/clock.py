"""An episode's time limit, which counts its agent and its tools and nothing else.

Thousands of episodes share one event loop with the gateway. An agent that is ready to go on may wait
seconds for its turn, so the wall clock would punish it for the size of the step. Each step of each task
is therefore timed, and the time in which the loop ran anything but an episode's own tasks is not charged.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_running_for: ContextVar["EpisodeClock | None"] = ContextVar("episode_clock", default=None)
"""The clock of the episode that a task works for. The tasks that an agent starts inherit it."""


class LoopMeter:
    """Adds up the time for which an event loop has been working. Use it from the loop's thread."""

    def __init__(self) -> None:
        self._blocked_seconds = 0.0
        """The time in which tasks held the loop without using the CPU, as in a blocking read."""
        self._cpu_before_step: float | None = None
        """The thread's CPU time when the step in progress began, or None between steps."""

    @property
    def busy_seconds(self) -> float:
        """The loop's working time so far. The step in progress is left out until its owner is charged."""
        # The thread's CPU time also covers what `install` cannot time: callbacks, and older tasks.
        if self._cpu_before_step is None:
            return time.thread_time() + self._blocked_seconds
        return self._cpu_before_step + self._blocked_seconds

    def install(self) -> None:
        """Time every task that the running loop creates from now on."""

        def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
            return asyncio.Task(_TimedCoroutine(work, self), loop=loop, **options)

        asyncio.get_running_loop().set_task_factory(make_task)

    def step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        """Run the current task up to its next wait, and note how long that took."""
        start = time.monotonic()
        cpu_at_start = time.thread_time()
        self._cpu_before_step = cpu_at_start
        try:
            return resume(*arguments)
        finally:
            self._cpu_before_step = None
            cpu_seconds = time.thread_time() - cpu_at_start
            seconds = time.monotonic() - start
            self._blocked_seconds += seconds - cpu_seconds

            clock = _running_for.get()
            if clock:
                clock.own_seconds += seconds


class _TimedCoroutine(Coroutine[Any, Any, Any]):
    """A coroutine that reports how long each of its steps takes."""

    def __init__(self, work: Coroutine[Any, Any, Any], meter: LoopMeter) -> None:
        self._work = work
        self._meter = meter
        self.clock = _running_for.get()

    def send(self, value: Any, /) -> Any:
        """Run a step."""
        return self._meter.step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        """Run a step that starts with an exception."""
        return self._meter.step(self._work.throw, *error)

    def close(self) -> None:
        """Abandon the coroutine."""
        self._work.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)  # anyio and tracebacks look at a task's frame.


def clock_of(task: asyncio.Task[Any]) -> "EpisodeClock | None":
    """Return the clock of the episode that has started a task, if one has. Any thread may ask."""
    return getattr(task.get_coro(), "clock", None)


class EpisodeClock:
    """A countdown that starts when it is made, and calls `expire` once an episode has used up its time."""

    def __init__(self, seconds: float, meter: LoopMeter, expire: Callable[[], None]) -> None:
        self.own_seconds = 0.0
        """The part of the loop's busy time that went to this episode's tasks."""
        self._seconds_left = seconds
        self._meter = meter
        self.expire = expire
        self._pauses = 0
        self._start()

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Count the current task, and the tasks that it starts in the block, as the episode's own."""
        token = _running_for.set(self)
        try:
            yield
        finally:
            _running_for.reset(token)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the countdown for the length of the block. Pauses may overlap, as parallel calls do."""
        self.stop()
        try:
            yield
        finally:
            self._pauses -= 1
            if self._pauses == 0:
                self._start()

    def stop(self) -> None:
        """Stop the countdown."""
        if self._pauses == 0:
            self._timer.cancel()
            self._seconds_left -= self._now() - self._started
        self._pauses += 1

    def _now(self) -> float:
        """Return a time that stands still while the loop works for others."""
        return time.monotonic() - (self._meter.busy_seconds - self.own_seconds)

    def _start(self) -> None:
        """Count from now, and set a timer for the earliest moment at which the time could be up."""
        self._started = self._now()
        self._timer = asyncio.get_running_loop().call_later(self._seconds_left, self._check)

    def _check(self) -> None:
        """Expire, unless the loop spent part of the time on other episodes."""
        self._seconds_left -= self._now() - self._started
        if self._seconds_left > 0:
            self._start()
        else:
            self.expire()

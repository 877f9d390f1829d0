"""Tasks that leave nothing running when one fails, and threads that hold nothing up when they hang."""

import asyncio
import gc
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from rlvr.utils.exits import exit_error

T = TypeVar("T")

YOUNG_OBJECTS = 20_000
"""The collector runs after so many new objects. With Python's 700, one long request would set it off."""


class Signal:
    """Lets tasks wait until a condition holds.

    Unlike `asyncio.Condition` it has no lock, so a function that is not async can wake the waiting tasks.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        """Have all waiting tasks check their conditions again."""
        self._event.set()
        self._event.clear()  # Those that were waiting wake all the same.

    async def until(self, condition: Callable[[], bool]) -> None:
        """Return at a moment when the condition holds. It is checked now, and after each `send`."""
        while not condition():
            await self._event.wait()


class LooseThreads(ThreadPoolExecutor):
    """An executor that starts a daemon thread for each call.

    So a user's tool that hangs neither takes a worker from the others nor keeps the process from exiting.
    It is a `ThreadPoolExecutor` only because an event loop takes no other kind as its default.
    """

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        """Start a call in a new thread, and return the future of its result."""
        future: Future[T] = Future()
        call = partial(function, *arguments, **options)
        threading.Thread(target=_settle, args=[future, call], daemon=True).start()
        return future


class LooseThread:
    """Calls blocking functions one at a time, in a daemon thread.

    Python cannot kill a thread. So if a call hangs, its thread is left behind, and the next gets a new one.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None
        """The current thread's queue, if there is a thread. A None in the queue ends the thread."""

    async def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Return the function's result, or raise `TimeoutError`. Waiting for earlier calls is not timed."""
        async with self._lock:
            if self._calls is None:
                self._calls = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=[self._calls], daemon=True).start()

            future: Future[Any] = Future()
            self._calls.put((future, function))
            try:
                return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
            finally:
                if not future.done():  # The thread is still in the function, and may never come out.
                    self.close()

    def close(self) -> None:
        """Have the thread end after its current call, without waiting for that."""
        if self._calls is not None:
            self._calls.put(None)
        self._calls = None

    @staticmethod
    def _serve(calls: queue.SimpleQueue[Any]) -> None:
        """Make the calls in a queue, until it gives None."""
        for future, function in iter(calls.get, None):
            _settle(future, function)


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    """Call a function, and give a future its result or its exception. A cancelled future is skipped."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except SystemExit as error:  # In an asyncio future, it would end the event loop.
        future.set_exception(exit_error(error))
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            future.set_exception(error)
        else:
            future.set_exception(RuntimeError(repr(error)))  # An asyncio future refuses StopIteration.


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines at the same time, and return their results in order.

    The first failure cancels the rest, unlike in `asyncio.gather`. It is raised as it is, and not in an
    `ExceptionGroup`, so that callers can catch it by its type.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as errors:
        failure = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise failure  # Outside the `except`, so that the group does not become its context.


async def unless_failed(
    failure: asyncio.Future[Exception], work: Coroutine[Any, Any, T], grace: float | None = None
) -> T:
    """Return the result of `work`, or cancel it if something that it relies on fails first.

    Args:
        failure: A future whose result is the exception to raise, such as that of a lost process.
        work: The coroutine to run.
        grace: The seconds that cancelled work gets to clean up. After that, it is cancelled again and left
            behind. Left out, it is waited for.
    """
    task = asyncio.create_task(work)
    task.add_done_callback(_mark_as_seen)
    try:
        await asyncio.wait([task, failure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()  # This does nothing to work that is done.
        await asyncio.wait([task], timeout=grace)

    if not task.done():
        task.cancel()
        raise failure.result()
    if task.cancelled():
        raise failure.result()
    return task.result()


def _mark_as_seen(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from printing the traceback of a task that failed while its caller was being cancelled."""
    if not task.cancelled():
        task.exception()


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Keep Python's collector from stalling a process that holds a step's millions of objects."""
    thresholds = gc.get_threshold()
    gc.freeze()  # What exists by now, such as torch's modules, is never walked again.
    gc.set_threshold(YOUNG_OBJECTS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()

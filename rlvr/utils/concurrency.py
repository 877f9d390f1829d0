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

T = TypeVar("T")

YOUNG_OBJECTS = 20_000
"""The collector runs after so many new objects. With Python's 700, one long request would set it off."""


class Signal:
    """Lets tasks wait for a condition that plain functions make true."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        """Have those who wait check again."""
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Return at a moment when the condition holds."""
        while not condition():
            await self._event.wait()


class LooseThreads(ThreadPoolExecutor):
    """An event loop's executor with a daemon thread for each call: a tool that hangs holds nothing up."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        """Start a call."""
        call = partial(_settle, future := Future[T](), partial(function, *arguments, **options))
        threading.Thread(target=call, daemon=True).start()
        return future


class LooseThread:
    """Calls plain functions one at a time, off the event loop. Unlike an executor's, a hung one is left."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None

    async def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Return the function's result. Its time starts when its turn comes."""
        async with self._turn:
            if not self._calls:
                self._calls = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=[self._calls], daemon=True).start()
            self._calls.put((future := Future(), function))
            try:
                return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
            finally:
                if not future.done():
                    self.close()

    def close(self) -> None:
        """Have the thread end after the call in hand."""
        if self._calls:
            self._calls.put(None)
        self._calls = None

    @staticmethod
    def _serve(calls: queue.SimpleQueue[Any]) -> None:
        """Make the calls."""
        for future, function in iter(calls.get, None):
            _settle(future, function)


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    """Give a future a function's outcome. It can carry neither SystemExit nor StopIteration."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if plain else RuntimeError(repr(error)))


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Return every result in order. The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in work]
    except ExceptionGroup as errors:
        failure = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise failure


async def unless_failed(
    failure: asyncio.Future[Exception], work: Coroutine[Any, Any, T], grace: float | None = None
) -> T:
    """Return the work's result; or if `failure` gets its exception first, cancel the work and raise that.

    Work that has not ended `grace` seconds after that is cancelled again, and left behind.
    """
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task, failure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=grace)
    if task.cancel() or task.cancelled():
        raise failure.result()
    return task.result()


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

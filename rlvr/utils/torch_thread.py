"""A thread for torch's work, off the event loop."""

import asyncio
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_OMP_PAUSE_SOFT = 1

# The function is looked up through torch's own library, to get the OpenMP runtime that torch uses.
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


class TorchThread:
    """A thread that runs torch code, one call at a time, and frees its OpenMP workers after each call.

    Every thread that uses torch gets workers of its own. Once there are more workers than cores, idle or
    not, they all sleep between operations, and waking them costs more than a small operation does. A new
    thread for each call would cure that too, but fragment the heap.
    """

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in the thread, after any earlier calls, and return its result."""

        def call() -> T:
            try:
                return function(*arguments)
            finally:
                if _pause_openmp is not None:
                    _pause_openmp(_OMP_PAUSE_SOFT)

        return await asyncio.wrap_future(self._thread.submit(call))

    def close(self) -> None:
        """Wait for the calls that were submitted, and end the thread."""
        self._thread.shutdown()

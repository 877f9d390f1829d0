"""A thread for torch's work, off the event loop."""

import asyncio
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_SOFT = 1
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", lambda _: None)


class TorchThread:
    """Does one job at a time, and lets its OpenMP workers go after each.

    With more of those than cores, idle or not, they all sleep between operations, and waking them costs
    more than a small operation does. A new thread for each job would cure that too, but scatter the heap.
    """

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return a job's result."""

        def job() -> T:
            try:
                return function(*arguments)
            finally:
                _pause_openmp(_SOFT)

        return await asyncio.wrap_future(self._thread.submit(job))

    def close(self) -> None:
        """Wait for the job in hand."""
        self._thread.shutdown()

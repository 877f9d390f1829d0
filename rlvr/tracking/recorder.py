"""Write a run's records in a thread, beside the next rollout, and in the order in which they came."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from rlvr.tracking.records import Records
from rlvr.types import Group, Metrics

T = TypeVar("T")


class Recorder:
    """A queue of writes to a run's `Records`, so that a step does not wait for the disk.

    Only `flush` and `close` wait. After one write has failed, nothing more is written.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._thread = ThreadPoolExecutor(1, "records")
        self._failure: Exception | None = None

    def cut_back(self, lengths: Mapping[str, int]) -> None:
        """Queue cutting off the steps that a resume has lost."""
        self._queue(self._records.cut_back, lengths)

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        """Queue a line of metrics."""
        self._queue(self._records.add_metrics, step, dict(metrics))

    def add_groups(
        self, kind: Literal["train", "eval"], step: int, groups: Sequence[Group], name: str = ""
    ) -> None:
        """Queue groups, which must not change any more."""
        self._queue(self._records.add_groups, kind, step, groups, name)

    def lengths(self) -> Future[dict[str, int]]:
        """Return the lengths that the files will have once all that is queued now is on the disk."""
        return self._queue(self._records.lengths)

    def check(self) -> None:
        """Raise the error of any write so far, without waiting for the others."""
        if self._failure:
            raise self._failure

    async def flush(self) -> None:
        """Wait for all that is queued, and raise the error of any write."""
        await asyncio.wrap_future(self._queue(lambda: None))

    def close(self) -> None:
        """Finish all that is queued."""
        self._thread.shutdown()

    def _queue(self, write: Callable[..., T], *arguments: Any) -> Future[T]:
        """Have the thread call a function, after all that is already queued."""

        def job() -> T:
            self.check()  # Otherwise a checkpoint could vouch for files that lack a step.
            try:
                return write(*arguments)
            except Exception as error:
                self._failure = error
                raise

        return self._thread.submit(job)

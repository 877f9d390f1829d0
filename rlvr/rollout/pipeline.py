"""Rollouts that run ahead of the update.

Each step's tasks are drawn in order and trained on together, however long they take. So overlap favours no
kind of episode, and changes only which weights sampled it.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlvr.errors import RunError
from rlvr.rollout.config import RolloutConfig
from rlvr.types import Group, Progress, Task, arrays_of

log = logging.getLogger(__name__)

Take = Callable[[int], dict[int, Task]]
Collect = Callable[[Mapping[int, Task], Progress], Coroutine[Any, Any, list[Group]]]


@dataclass
class _Batch:
    """One step's rollout, under way."""

    tasks: dict[int, Task]
    groups: asyncio.Task[list[Group]]


class Pipeline:
    """Keeps `max_staleness` batches under way behind the one that is asked for. With 0, none."""

    def __init__(self, take: Take, collect: Collect, config: RolloutConfig, steps: int) -> None:
        self._take, self._collect, self._config, self._steps = take, collect, config, steps
        self._batches: deque[_Batch] = deque()
        self._progress: Progress = lambda *_: None

    async def next(self, version: int, progress: Progress) -> list[Group]:
        """Return the groups to train `version` on. The engine must have that version by now."""
        while len(self._batches) < min(self._config.max_staleness + 1, self._steps - version):
            self._start(self._take(self._config.prompts_per_step))
        self._progress, batch = progress, self._batches[0]
        try:
            groups = dict(zip(batch.tasks, await batch.groups, strict=True))
        finally:
            self._progress = lambda *_: None
        self._batches.popleft()
        if old := self._too_old(groups, version):
            log.warning(f"{len(old)} groups are older than rollout.max_staleness, and are played again.")
            groups |= zip(old, await self._collect(old, progress), strict=True)
            if self._too_old(groups, version):
                raise RunError(f"The engine does not sample from version {version}. Start the run again.")
        return list(groups.values())

    async def close(self) -> None:
        """Abandon the batches under way. Their tasks were never consumed, so a resume draws them again."""
        for batch in self._batches:
            batch.groups.cancel()
        await asyncio.gather(*(batch.groups for batch in self._batches), return_exceptions=True)

    def _start(self, tasks: dict[int, Task]) -> None:
        """Start a batch, which shows its progress while it is waited for."""

        def progress(done: int, total: int) -> None:
            if self._batches[0].tasks is tasks:
                self._progress(done, total)

        self._batches.append(_Batch(tasks, asyncio.create_task(self._collect(tasks, progress))))

    def _too_old(self, groups: Mapping[int, Group], version: int) -> dict[int, Task]:
        """Return the tasks whose groups have a token from before the bound."""
        oldest = version - self._config.max_staleness
        return {
            draw: group.task for draw, group in groups.items() if oldest_version([group], version) < oldest
        }


def oldest_version(groups: Iterable[Group], newest: int) -> int:
    """Return the oldest weights that sampled any token of these groups, or `newest` if there is none."""
    calls = (call for group in groups for episode in group.episodes for call in episode.calls)
    return min((int(np.min(arrays_of(call).versions)) for call in calls), default=newest)

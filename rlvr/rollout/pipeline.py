"""Rollouts that run ahead of the update.

Each rollout's tasks are trained on together and in the order in which they were started, however long they
take. So overlap favours no kind of episode, and changes only which weights sampled it.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlvr.errors import RunError
from rlvr.types import Group, Progress, Task, arrays_of

log = logging.getLogger(__name__)

Collect = Callable[[Mapping[int, Task], Progress], Coroutine[Any, Any, list[Group]]]
"""Rolls out tasks, which are given by their draws."""


@dataclass
class _Rollout:
    """A rollout that is under way."""

    tasks: dict[int, Task]
    groups: asyncio.Task[list[Group]]


class Pipeline:
    """A queue of rollouts in the background: the current step's, and up to `max_staleness` later steps'.

    Args:
        collect_again: Takes the place of `collect` for the groups that are too old.
    """

    def __init__(
        self, collect: Collect, max_staleness: int, last_step: int, collect_again: Collect | None = None
    ) -> None:
        self._collect = collect
        self._collect_again = collect_again or collect
        self._max_staleness = max_staleness
        self._last_step = last_step
        self._rollouts: deque[_Rollout] = deque()
        self._progress: Progress | None = None
        """The progress bar, while the oldest rollout is waited for."""

    @property
    def is_empty(self) -> bool:
        """Whether no rollout has been started that `next` has not returned."""
        return not self._rollouts

    def has_room(self, version: int) -> bool:
        """Tell whether one more rollout, started after `version` steps, would be trained on in time."""
        if not self._max_staleness:
            return False
        steps_left = self._last_step - version
        return len(self._rollouts) < min(self._max_staleness + 1, steps_left)

    def start(self, tasks: dict[int, Task]) -> None:
        """Start a rollout behind the others."""

        def progress(done: int, total: int) -> None:
            if self._progress and self._rollouts and self._rollouts[0].tasks is tasks:
                self._progress(done, total)

        self._rollouts.append(_Rollout(tasks, asyncio.create_task(self._collect(tasks, progress))))

    async def wait(self, progress: Progress) -> list[int]:
        """Wait for the oldest rollout, and return its draws. It goes on if this wait is cancelled."""
        self._progress = progress
        try:
            await asyncio.wait([self._rollouts[0].groups])
        finally:
            self._progress = None
        return list(self._rollouts[0].tasks)

    async def next(self, version: int, progress: Progress) -> list[Group]:
        """Return the oldest rollout's groups, to train `version` on. The engine must have that version."""
        await self.wait(progress)
        rollout = self._rollouts.popleft()
        groups = dict(zip(rollout.tasks, rollout.groups.result(), strict=True))
        return await within_bound(groups, version, self._max_staleness, self._collect_again, progress)

    async def close(self) -> None:
        """Abandon the rollouts under way. Their tasks were never trained on, so a resume draws them again."""
        for rollout in self._rollouts:
            rollout.groups.cancel()
        await asyncio.gather(*(rollout.groups for rollout in self._rollouts), return_exceptions=True)


async def within_bound(
    groups: dict[int, Group], version: int, max_staleness: int, collect: Collect, progress: Progress
) -> list[Group]:
    """Return groups, which are given by their draws, after sampling again those that are too old.

    A replica that was slow to get new weights, or a loop that waited long, can break the bound.
    """

    def too_old() -> dict[int, Task]:
        return {
            draw: group.task
            for draw, group in groups.items()
            if oldest_version([group], version) < version - max_staleness
        }

    again = too_old()
    if again:
        log.warning(f"{len(again)} groups are older than rollout.max_staleness, and are sampled again.")
        groups.update(zip(again, await collect(again, progress), strict=True))
        if too_old():
            raise RunError(f"The engine does not sample from version {version}. Start the run again.")
    return list(groups.values())


def oldest_version(groups: Iterable[Group], newest: int) -> int:
    """Return the oldest weights that sampled any token of these groups, or `newest` if there is none."""
    episodes = [episode for group in groups for episode in group.episodes]
    versions = [int(np.min(arrays_of(call).versions)) for episode in episodes for call in episode.calls]
    return min(versions, default=newest)

"""Partial rollouts: sample more groups than a step needs, and train on those that finish first.

The others are interrupted by the update, and go on with the new weights. Nothing is cut short or dropped: a
step waits for any group that would otherwise pass the staleness bound. So every task is trained on once, and
a long reply changes only the step in which that happens.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

from rlvr.rollout.pipeline import Collect, within_bound
from rlvr.types import Group, Progress, Task
from rlvr.utils.concurrency import Signal

RollOut = Callable[[int, Task], Coroutine[Any, Any, Group]]
"""Rolls out one task, which is given with its draw."""


@dataclass(frozen=True, eq=False)
class _Started:
    """A group that is under way, or finished and not yet trained on."""

    draw: int
    due: int
    """The last version that may be trained on it."""
    group: asyncio.Task[Group]

    @property
    def has_failed(self) -> bool:
        """Whether its rollout has raised."""
        return self.group.done() and (self.group.cancelled() or self.group.exception() is not None)


class PartialPipeline:
    """Like `Pipeline`, but `next` returns the first groups to finish: as many as the oldest rollout has.

    Args:
        roll_out: Samples a group.
        check: Is given the groups that `next` will return, and raises if too many episodes have failed.
        collect: Samples groups again, if they are too old after all.
        version: Returns the version of the weights that a group would start on now.
    """

    def __init__(
        self,
        roll_out: RollOut,
        check: Callable[[list[Group]], None],
        collect: Collect,
        version: Callable[[], int],
        *,
        max_staleness: int,
        last_step: int,
    ) -> None:
        self._roll_out = roll_out
        self._check = check
        self._collect = collect
        self._version = version
        self._max_staleness = max_staleness
        self._last_step = last_step
        # The average group waits so many steps. The other half of the bound is for those that take longer.
        self._surplus_steps = max_staleness / 2

        self._sizes: deque[int] = deque()
        """The number of tasks of each rollout that `next` has yet to answer for."""
        self._queued: deque[tuple[int, Task]] = deque()
        """Their tasks that have not started. The staleness of a group counts from its start."""
        self._started: list[_Started] = []
        """The others, the oldest first."""
        self._chosen: list[_Started] | None = None
        """What `wait` has chosen for `next`."""
        self._group_ended = Signal()

    @property
    def is_empty(self) -> bool:
        """Whether `next` has answered for every rollout that was started."""
        return not self._sizes

    def has_room(self, version: int) -> bool:
        """Tell whether the tasks of one more rollout are needed, and would be trained on before the end."""
        steps_left = self._last_step - version
        return len(self._sizes) < min(1 + math.ceil(self._surplus_steps), steps_left)

    def start(self, tasks: dict[int, Task]) -> None:
        """Queue some tasks behind the others, and start as many as a step and its surplus need."""
        self._sizes.append(len(tasks))
        self._queued.extend(tasks.items())
        self._start_queued()

    async def wait(self, progress: Progress) -> list[int]:
        """Wait until enough groups are finished, and return their draws. They go on if this is cancelled."""
        if self._chosen is None:
            self._start_queued()
            await self._group_ended.until(lambda: self._has_enough(progress))
            # Those that have failed come first, so that `next` raises. Otherwise the oldest finished ones do.
            ordered = sorted(self._started, key=lambda each: (not each.has_failed, not each.group.done()))
            self._chosen = ordered[: self._sizes[0]]
        return [each.draw for each in self._chosen]

    async def next(self, version: int, progress: Progress) -> list[Group]:
        """Return a step's groups, to train `version` on. The engine must have that version."""
        await self.wait(progress)
        chosen = self._chosen or []
        self._chosen = None
        self._sizes.popleft()
        leaving = set(chosen)
        self._started = [each for each in self._started if each not in leaving]

        await _abandon(chosen)  # They are all finished, unless one has failed.
        groups = {each.draw: each.group.result() for each in chosen}
        self._check(list(groups.values()))
        return await within_bound(groups, version, self._max_staleness, self._collect, progress)

    async def close(self) -> None:
        """Abandon the groups under way. Their tasks were never trained on, so a resume draws them again."""
        await _abandon(self._started)

    def _start_queued(self) -> None:
        """Start tasks, until the next step has its own and its surplus."""
        wanted = math.ceil(self._sizes[0] * (1 + self._surplus_steps))
        due = self._version() + self._max_staleness
        while self._queued and len(self._started) < wanted:
            draw, task = self._queued.popleft()
            group = asyncio.create_task(self._roll_out(draw, task))
            group.add_done_callback(lambda _: self._group_ended.send())
            self._started.append(_Started(draw, due, group))

    def _has_enough(self, progress: Progress) -> bool:
        """Tell whether a step's groups are finished, and leave none that later steps cannot take in time."""
        size = self._sizes[0]
        finished = [each for each in self._started if each.group.done()]
        progress(min(len(finished), size), size)
        if any(each.has_failed for each in finished):
            return True
        if len(finished) < size:
            return False

        version = self._version()
        later_sizes = chain(islice(self._sizes, 1, None), repeat(self._sizes[-1]))
        taken_later = 0
        for due in range(version, version + self._max_staleness):
            needed_now = sum(each.due <= due for each in self._started) - taken_later
            if sum(each.due <= due for each in finished) < min(needed_now, size):
                return False
            taken_later += next(later_sizes)
        return True


async def _abandon(started: list[_Started]) -> None:
    """Cancel the groups that are unfinished, and wait until they have ended."""
    for each in started:
        each.group.cancel()
    await asyncio.gather(*(each.group for each in started), return_exceptions=True)

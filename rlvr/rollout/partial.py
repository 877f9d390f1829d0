"""Partial rollouts: sample more groups than a step needs, and train on those that finish first.

The others are interrupted by the update, and go on with the new weights. Nothing is cut short or dropped: a
step waits for any group that would otherwise pass the staleness bound. So every task is trained on once, and
a long reply changes only the step in which that happens.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

from rlvr.rollout.collector import is_unusable
from rlvr.rollout.pipeline import Collect, within_bound
from rlvr.types import Group, Progress, Task

RollOut = Callable[[int, Task], Coroutine[Any, Any, Group]]
"""Rolls out one task, which is given with its draw."""


@dataclass(frozen=True, eq=False)
class _Started:
    """A group that is under way, or finished and not yet trained on."""

    draw: int
    rollout: int
    """The number of the rollout that its task came with."""
    due: int
    """The last version that may be trained on it."""
    group: asyncio.Task[Group]

    @property
    def has_raised(self) -> bool:
        """Whether its rollout has raised."""
        return self.group.done() and (self.group.cancelled() or self.group.exception() is not None)


class PartialPipeline:
    """Like `Pipeline`, but `next` returns the first groups to finish: as many as the oldest rollout has.

    Args:
        roll_out: Samples a group.
        check: Raises if too many episodes have failed. It is called before `next` returns.
        collect_again: Samples groups again, if they are too old after all.
        version: Returns the version of the weights that a group would start on now.
    """

    def __init__(
        self,
        roll_out: RollOut,
        check: Callable[[], None],
        collect_again: Collect,
        version: Callable[[], int],
        *,
        max_staleness: int,
        last_step: int,
    ) -> None:
        self._roll_out = roll_out
        self._check = check
        self._collect_again = collect_again
        self._version = version
        self._max_staleness = max_staleness
        self._last_step = last_step
        # The average group waits so many steps. The other half of the bound is for those that take longer.
        self._surplus_steps = max_staleness / 2

        self._sizes: deque[int] = deque()
        """The number of tasks of each rollout that `next` has yet to answer for."""
        self._answered = 0
        """The number of the first of those rollouts."""
        self._queued: deque[tuple[int, int, Task]] = deque()
        """Their tasks that have not started, with draw and rollout. Staleness counts from the start."""
        self._started: list[_Started] = []
        """The others, the oldest first."""
        self._chosen: list[_Started] | None = None
        """What `wait` has chosen for `next`."""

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
        rollout = self._answered + len(self._sizes)
        self._sizes.append(len(tasks))
        self._queued.extend((draw, rollout, task) for draw, task in tasks.items())
        self._start_queued()

    async def wait(self, progress: Progress) -> list[int]:
        """Wait until enough groups are finished, and return their draws. They go on if this is cancelled."""
        if self._chosen is None:
            self._start_queued()
            ready = await self._wait_for_enough(progress)
            # Those that have raised come first, so that `next` raises. Otherwise the oldest ready ones do.
            ordered = sorted(self._started, key=lambda each: (not each.has_raised, each not in ready))
            self._chosen = ordered[: self._sizes[0]]
        return [each.draw for each in self._chosen]

    async def next(self, version: int, progress: Progress) -> list[Group]:
        """Return a step's groups, to train `version` on. The engine must have that version."""
        await self.wait(progress)
        chosen = self._chosen or []
        self._chosen = None
        self._sizes.popleft()
        self._answered += 1
        leaving = set(chosen)
        self._started = [each for each in self._started if each not in leaving]

        await _abandon(chosen)  # They are all finished, unless one has raised.
        groups = {each.draw: each.group.result() for each in chosen}
        self._check()
        return await within_bound(groups, version, self._max_staleness, self._collect_again, progress)

    async def close(self) -> None:
        """Abandon the groups under way. Their tasks were never trained on, so a resume draws them again."""
        await _abandon(self._started)

    def _start_queued(self) -> None:
        """Start tasks, until the next step has its own and its surplus."""
        wanted = math.ceil(self._sizes[0] * (1 + self._surplus_steps))
        due = self._version() + self._max_staleness
        while self._queued and len(self._started) < wanted:
            draw, rollout, task = self._queued.popleft()
            group = asyncio.create_task(self._roll_out(draw, task))
            self._started.append(_Started(draw, rollout, due, group))

    async def _wait_for_enough(self, progress: Progress) -> set[_Started]:
        """Wait until a step's groups are ready or one has raised, and return all that are ready."""
        size = self._sizes[0]
        missing = self._needed_now()
        ready: set[_Started] = set()

        # A step may have thousands of groups, so each is looked at only once, when it has ended.
        with _as_they_end(self._started) as ended:
            progress(0, size)
            while len(ready) < size or max(missing.values()) > 0 or not ended.empty():
                each = await ended.get()
                if each.has_raised:
                    break
                if not self._waits_for_its_rollout(each):
                    ready.add(each)
                    missing.subtract([due for due in missing if each.due <= due])
                    progress(min(len(ready), size), size)
        return ready

    def _needed_now(self) -> Counter[int]:
        """For each version, count the groups that are due by then and that later steps have no room for.

        If steps have 32 groups, and 40 are due by the next version, then this step must take 8 of those.
        """
        version = self._version()
        later_sizes = chain(islice(self._sizes, 1, None), repeat(self._sizes[-1]))
        taken_later = 0
        needed = Counter[int]()
        for due in range(version, version + self._max_staleness):
            due_by_then = sum(each.due <= due for each in self._started)
            needed[due] = min(due_by_then - taken_later, self._sizes[0])
            taken_later += next(later_sizes)
        return needed

    def _waits_for_its_rollout(self, finished: _Started) -> bool:
        """Tell whether a group has nothing to train on, and is left for the step of its own rollout.

        Such groups often end at once. If they counted as the first to finish, they could fill whole steps.
        """
        steps_early = finished.rollout - self._answered
        if steps_early <= 0 or self._version() + steps_early > finished.due:
            return False
        return all(map(is_unusable, finished.group.result().episodes))


@contextmanager
def _as_they_end(started: list[_Started]) -> Iterator[asyncio.Queue[_Started]]:
    """Yield a queue that gets each of these groups once it has ended, and at once if it has by now."""
    ended: asyncio.Queue[_Started] = asyncio.Queue()
    by_group = {each.group: each for each in started}

    def put(group: asyncio.Task[Group]) -> None:
        ended.put_nowait(by_group[group])

    for group in by_group:
        group.add_done_callback(put)
    try:
        yield ended
    finally:
        for group in by_group:
            group.remove_done_callback(put)  # Or a long group would keep all the others in memory.


async def _abandon(started: list[_Started]) -> None:
    """Cancel the groups that are unfinished, and wait until they have ended."""
    for each in started:
        each.group.cancel()
    await asyncio.gather(*(each.group for each in started), return_exceptions=True)

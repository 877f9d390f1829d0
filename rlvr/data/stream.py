"""The order of training tasks, and which of them have been trained on."""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, count, islice
from typing import Any, NamedTuple

from rlvr.types import Task, derive_seed

ROUND = 1000
"""A mix keeps its weights over every so many draws."""


class _Turn(NamedTuple):
    """One draw within a round of a mix."""

    position: float
    """From 0 to 1. Each source's turns are evenly spaced, so any stretch of draws has about the weights."""
    source: int
    earlier: int
    """How many turns the source has had in this round."""


class TaskStream:
    """An endless sequence of numbered draws, in which every epoch has each task once.

    The saved state lists what was trained on, not what was handed out, so a resumed stream hands out
    again exactly the draws that never reached the weights.

    Args:
        tasks: All the training tasks.
        seed: Fixes the order of each epoch.
        state: What `state` returned, to resume from.
        shares: For a mix, the size and the weight of each source, whose tasks are consecutive. The sources
            take turns in proportion to their weights, and each has its own epochs.
        data_hash: Stands for the tasks. A stream that is resumed with other tasks starts a new epoch.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        seed: int,
        state: dict[str, Any] | None = None,
        shares: Sequence[tuple[int, float]] = (),
        data_hash: str = "",
    ) -> None:
        self._tasks = tasks
        self._seed = seed
        self._data_hash = data_hash

        self._sizes, weights = zip(*shares or [(len(tasks), 1)], strict=True)
        self._starts = [0, *accumulate(self._sizes)]
        self._turns_per_round = [max(1, round(ROUND * weight / sum(weights))) for weight in weights]
        self._turns = sorted(
            _Turn((earlier + 0.5) / turns, source, earlier)
            for source, turns in enumerate(self._turns_per_round)
            for earlier in range(turns)
        )
        self._order = lru_cache(2 * len(weights))(self._shuffle)  # A take may span two epochs of a source.

        # Consumed draws are all those below a number, and with prefetching perhaps a few others.
        self._all_below: int = state["all_below"] if state else 0
        self._others: set[int] = set(state["others"]) if state else set()
        self._first = self._all_below
        """The draw at which the first epoch of these tasks starts."""
        if state and state["edition"] == data_hash:
            self._first = state["first"]

        consumed = frozenset(self._others)
        self._draws = (draw for draw in count(self._all_below) if draw not in consumed)

    def take(self, number: int) -> dict[int, Task]:
        """Hand out the next tasks, by the number of their draw."""
        return {draw: self._task(draw) for draw in islice(self._draws, number)}

    def consume(self, draws: Iterable[int]) -> None:
        """Record that these draws have been trained on."""
        self._others.update(draws)
        while self._all_below in self._others:
            self._others.remove(self._all_below)
            self._all_below += 1

    def state(self) -> dict[str, Any]:
        """Return the consumed draws, under the keys that checkpoints store."""
        return {
            "all_below": self._all_below,
            "others": sorted(self._others),
            "first": self._first,
            "edition": self._data_hash,
        }

    def _task(self, draw: int) -> Task:
        """Return the task of a draw."""
        rounds, place = divmod(draw - self._first, len(self._turns))
        turn = self._turns[place]
        drawn_from_source = rounds * self._turns_per_round[turn.source] + turn.earlier
        epoch, offset = divmod(drawn_from_source, self._sizes[turn.source])
        return self._tasks[self._starts[turn.source] + self._order(turn.source, epoch)[offset]]

    def _shuffle(self, source: int, epoch: int) -> list[int]:
        """Return the order of one epoch of a source."""
        size = self._sizes[source]
        seed = derive_seed(self._seed + source, "epoch", epoch) + self._first
        return random.Random(seed).sample(range(size), size)

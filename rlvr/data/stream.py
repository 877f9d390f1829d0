"""The order of training tasks, and which of them have been consumed."""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count, islice
from typing import Any

from rlvr.types import Task, derive_seed


@lru_cache(maxsize=2)
def _epoch_order(size: int, seed: int) -> list[int]:
    """Shuffle the indices of one epoch."""
    return random.Random(seed).sample(range(size), size)


class TaskStream:
    """An endless sequence of numbered draws, in which every epoch has each task once.

    The saved state lists what was trained on, not what was handed out, so a resumed stream hands out
    again exactly the draws that never reached the weights.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, state: dict[str, Any] | None = None) -> None:
        self._tasks, self._seed = tasks, seed
        self._all_below: int = state["all_below"] if state else 0
        self._others: set[int] = set(state["others"]) if state else set()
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
        """Return the consumed draws, for a checkpoint."""
        return {"all_below": self._all_below, "others": sorted(self._others)}

    def _task(self, draw: int) -> Task:
        """Return the task of a draw."""
        epoch, offset = divmod(draw, len(self._tasks))
        return self._tasks[_epoch_order(len(self._tasks), derive_seed(self._seed, "epoch", epoch))[offset]]

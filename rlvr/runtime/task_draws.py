"""Give every task that is rolled out a number, its draw, and keep track of which have been trained on.

A draw fixes the seeds of the task's episodes. The task stream's draws count up from 0. Any other task, such
as one that the loop has made, gets a negative draw of its own.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlvr.data.splits import Splits
from rlvr.data.stream import TaskStream
from rlvr.errors import LoopError
from rlvr.types import Task, derive_seed, digest

log = logging.getLogger(__name__)


@dataclass
class _Deferral:
    """Draws of the stream that count as trained on once the loop has the groups of some prefetched ones."""

    taken: dict[int, Task]
    waits_for: set[int]


class TaskDraws:
    """Hands tasks to the loop. One counts as trained on when the step that took it finishes.

    A prefetched task counts only in the step that gets its group, so a resume draws it again.

    Args:
        state: What `state` returned, to resume from.
    """

    def __init__(self, splits: Splits, seed: int, state: dict[str, Any] | None) -> None:
        self._tasks = splits.train
        self._seed = seed
        self._warns_of_mix = bool(splits.shares)
        data_hash = digest(splits.train.prompt_ids, splits.shares)
        self._stream = TaskStream(splits.train, seed, state, splits.shares, data_hash)
        self._extra_draws: int = state.get("extra_draws", 0) if state else 0
        self._next_draw: int = state["all_below"] if state else 0
        self._skipped = 0

        self._taken: dict[int, Task] = {}
        """The draws that the current step will have trained on."""
        self._not_rolled_out = defaultdict[int, deque[int]](deque)
        """Those of them that no rollout has used, by the identity of their task."""
        self._last_take: list[int] = []
        self._deferred: dict[int, _Deferral] = {}
        """By each prefetched draw, what waits for its group."""

    def take(self, number: int) -> list[Task]:
        """Return the stream's next tasks."""
        drawn = self._stream.take(number)
        for draw in drawn:
            self._skipped += draw - self._next_draw
            self._next_draw = draw + 1
        self._taken |= drawn
        self._last_take = list(drawn)
        for draw, task in drawn.items():
            self._not_rolled_out[id(task)].append(draw)
        return list(drawn.values())

    def pop_skipped(self) -> int:
        """Return how many draws `take` has skipped since the last call, as trained on before a resume."""
        skipped, self._skipped = self._skipped, 0
        return skipped

    def take_weighted(self, number: int, weights: Sequence[float] | np.ndarray) -> list[Task]:
        """Return tasks that are drawn in proportion to weights. The stream stays where it is."""
        weights = np.asarray(weights, dtype=np.float64)
        if weights.shape != (len(self._tasks),):
            raise LoopError(
                f"run.take needs a weight for each of the {len(self._tasks)} run.tasks, not {weights.shape}."
            )
        if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
            raise LoopError("run.take needs weights that are finite, at least 0, and not all 0.")
        if self._warns_of_mix:
            self._warns_of_mix = False
            log.warning(
                "The loop draws tasks by weights of its own, so those of data.train's mix do not count."
            )

        generator = np.random.default_rng(derive_seed(self._seed, "weighted", self._next_extra_draw()))
        shares = weights / weights.sum()
        too_few = bool(np.count_nonzero(shares) < number)
        places = generator.choice(len(shares), number, replace=too_few, p=shares)
        self._last_take = []
        return [self._tasks[place] for place in places.tolist()]

    def number(self, tasks: Sequence[Task]) -> dict[int, Task]:
        """Return tasks by their draws. A task's second rollout gets a new draw, and so other samples."""
        numbered = {}
        for task in tasks:
            unused = self._not_rolled_out.get(id(task))
            draw = unused.popleft() if unused else self._next_extra_draw()
            numbered[draw] = task
        return numbered

    def defer(self, prefetched: Mapping[int, Task]) -> None:
        """Keep a prefetched rollout's tasks from counting in the current step."""
        made = [draw for draw in prefetched if draw not in self._taken]
        for draw in prefetched:
            if draw in self._taken:
                self._defer([draw], until=[draw])
        if not made:
            return

        # The loop has made tasks, most likely by rewriting those that it took last.
        rewritten = [draw for draw in self._last_take if draw in self._taken]
        if len(rewritten) != len(made):
            self._defer(rewritten, until=made)
            return
        for original, new in zip(rewritten, made, strict=True):  # Partial rollouts return them one by one.
            self._defer([original], until=[new])

    def end_deferral(self, draws: Iterable[int]) -> None:
        """Let the tasks behind some prefetched draws count in the current step."""
        for draw in draws:
            deferral = self._deferred.pop(draw, None)
            if deferral:
                deferral.waits_for.remove(draw)
                if not deferral.waits_for:
                    self._taken |= deferral.taken

    def finish_step(self) -> None:
        """Count the step's tasks as trained on."""
        self._stream.consume(self._taken)
        self._taken.clear()
        self._not_rolled_out.clear()

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        return self._stream.state() | {"extra_draws": self._extra_draws}

    def _defer(self, draws: Sequence[int], until: Sequence[int]) -> None:
        """Take draws out of the current step, until the loop has got the groups of some prefetched ones."""
        taken = {draw: self._taken.pop(draw) for draw in draws}
        for task in taken.values():
            self._not_rolled_out.pop(id(task), None)
        self._deferred |= dict.fromkeys(until, _Deferral(taken, set(until)))

    def _next_extra_draw(self) -> int:
        """Return a negative draw that the run has not used."""
        self._extra_draws += 1
        return -self._extra_draws

"""Ways to choose tasks. A group teaches only if some of its episodes are right and some are wrong.

All that a curriculum has learnt is in `run.state`, so that it is saved with the weights.
"""

import random
import warnings
from collections.abc import Callable

import numpy as np

import rlvr

MakeTask = Callable[[int, random.Random], rlvr.Task]
"""Makes a task at a level, counted from 0, with no other randomness than the generator's."""

MEMORY = 0.7
"""With each new group of a pool, its earlier groups count so much less."""
PRIOR_EPISODES = 0.5
"""A pool starts with so many episodes, half of them right. So no weight ever reaches 0."""
TOO_HARD = 0.05
TOO_EASY = 0.95
"""Pass rates, for the report."""

TARGET_PASS_RATE = 0.5
LEVELS_PER_STEP = 1.0
"""The level moves by this times the pass rate's distance from its target."""
MAX_TRIES = 1000


class Curriculum:
    """Takes every task in turn, as a baseline for the others."""

    def __init__(self, run: rlvr.Run) -> None:
        self.run = run

    def draw(self, number: int) -> list[rlvr.Task]:
        """Return the tasks of one rollout."""
        return self.run.take(number)

    def observe(self, groups: list[rlvr.Group]) -> None:
        """Learn from a graded rollout."""


class PassRates(Curriculum):
    """Draws a pool in proportion to p (1 - p)², where p is its recent pass rate, and then one of its tasks.

    That leans toward the hard pools, which may come within reach. One that is mastered stays so.

    Args:
        pool_by: Tasks with the same value in this column are a pool. Any other task is a pool by itself.
    """

    def __init__(self, run: rlvr.Run, pool_by: str | None) -> None:
        super().__init__(run)
        self._pool_by = pool_by
        pools = [self._pool(task) for task in run.tasks] if pool_by else run.task_ids
        if pool_by and pools == run.task_ids:
            message = f"loop.pool_by: no task has the column {pool_by!r}, so each is rated by itself."
            warnings.warn(message, stacklevel=1)

        self._pool_index = {pool: index for index, pool in enumerate(dict.fromkeys(pools))}
        self._pool_of_task = np.array([self._pool_index[pool] for pool in pools])
        self._pool_size_of_task = np.bincount(self._pool_of_task)[self._pool_of_task]
        run.state.setdefault("pools", {})  # For each pool that has been tried: [right episodes, all].

    def draw(self, number: int) -> list[rlvr.Task]:
        """Prefer the tasks that are sometimes solved, and those of which nothing is known."""
        rates, _ = self._estimates()
        return self.run.take(number, weights=rates * (1 - rates) ** 2 / self._pool_size_of_task)

    def observe(self, groups: list[rlvr.Group]) -> None:
        """Count each group's episodes toward its pool."""
        counts = self.run.state["pools"]
        for group in groups:
            pool = self._pool(group.task)
            right, total = counts.get(pool, (0, 0))
            verdicts = _verdicts([group])
            if verdicts:
                counts[pool] = [MEMORY * right + sum(verdicts), MEMORY * total + len(verdicts)]

        rates, is_tried = self._estimates()
        shares_of_tasks = {
            "curriculum/untried": float(np.mean(~is_tried)),
            "curriculum/too_hard": float(np.mean(rates < TOO_HARD)),
            "curriculum/too_easy": float(np.mean(rates > TOO_EASY)),
        }
        self.run.log(shares_of_tasks)

    def _estimates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each task's pass rate, and whether its pool has been tried."""
        counts = np.zeros((len(self._pool_index), 2))
        for pool, pool_counts in self.run.state["pools"].items():
            if pool in self._pool_index:  # An earlier stage may have had other tasks.
                counts[self._pool_index[pool]] = pool_counts
        right, total = counts[self._pool_of_task].T
        return (right + PRIOR_EPISODES / 2) / (total + PRIOR_EPISODES), total > 0

    def _pool(self, task: rlvr.Task) -> str:
        """Name a task's pool."""
        if self._pool_by and self._pool_by in task.metadata:
            return f"{self._pool_by}={task.metadata[self._pool_by]}"
        return task.id


class Difficulty(Curriculum):
    """Makes new tasks without end, at a level that rises while they are solved, and otherwise falls."""

    def __init__(self, run: rlvr.Run, make_task: MakeTask, levels: int) -> None:
        super().__init__(run)
        self._make_task = make_task
        self._highest = levels - 1
        run.state.setdefault("level", 0.0)
        run.state.setdefault("tasks_made", 0)

    def draw(self, number: int) -> list[rlvr.Task]:
        """Make tasks at the two levels around the current one: at 2.25, a quarter of them are of level 3."""
        return [self._next_task() for _ in range(number)]

    def observe(self, groups: list[rlvr.Group]) -> None:
        """Move the level."""
        state = self.run.state
        verdicts = _verdicts(groups)
        if verdicts:
            level = state["level"] + LEVELS_PER_STEP * (sum(verdicts) / len(verdicts) - TARGET_PASS_RATE)
            state["level"] = min(max(level, 0), self._highest)
        self.run.log({"curriculum/level": state["level"]})

    def _next_task(self) -> rlvr.Task:
        """Make a task that is in no evaluation set. Its number fixes it, so a resume makes the same."""
        state = self.run.state
        state["tasks_made"] += 1
        rng = random.Random(f"{self.run.config.seed}/{state['tasks_made']}")
        level = int(state["level"] + rng.random())

        for _ in range(MAX_TRIES):
            task = self._make_task(level, rng)
            if not self.run.is_held_out(task):
                return task
        raise ValueError(f"every task that loop.make_task gives at level {level} is held out. Vary them more")


def _verdicts(groups: list[rlvr.Group]) -> list[bool]:
    """Tell for each episode whether it was right. One without a score says nothing about its task."""
    return [bool(episode.score.correct) for group in groups for episode in group.episodes if episode.score]

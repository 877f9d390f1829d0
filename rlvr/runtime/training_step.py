"""One training step while it is under way: what it has rolled out, and which models it has updated."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import numpy as np

from rlvr.algorithms.config import KlEstimator
from rlvr.engines.scoring import TokenScores
from rlvr.runtime.batch import Batch, groups_of
from rlvr.runtime.checkpoint_saver import CheckpointSaver
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.rollouts import Rollouts
from rlvr.runtime.step_log import StepLog
from rlvr.runtime.task_draws import TaskDraws
from rlvr.runtime.updates import Updates
from rlvr.tracking.terminal import Terminal
from rlvr.types import Group, Metrics, ModelName, Progress, Role, Task


class TrainingStep:
    """Hands the GPUs back and forth between the engines and the trainer, as the loop's verbs need them.

    From the trainer's first work to the end of the step, a request to stop is held back. The rollout has been
    paid for by then, and weights from the middle of a step could not be saved.

    Args:
        version: The number of steps that were finished before this one.
    """

    def __init__(
        self,
        version: int,
        log: StepLog,
        *,
        draws: TaskDraws,
        rollouts: Rollouts | None,
        updates: Updates,
        saver: CheckpointSaver,
        interrupts: Interrupts,
        terminal: Terminal,
    ) -> None:
        self._version = version
        self._draws = draws
        self._rollouts = rollouts
        self._updates = updates
        self._saver = saver
        self._interrupts = interrupts
        self._terminal = terminal

        self.log = log
        self.groups: list[Group] = []
        """All that the step has rolled out, whether it is trained on or not."""
        self.updated: set[Role] = set()
        self.trained_episodes = 0

        self.stop_hold = ExitStack()
        """Closing it lets a stop through that has been held back."""
        self._update_phase = ExitStack()
        self._update_progress: Progress | None = None
        """The update phase's progress bar, for as long as the trainer has the GPUs."""

    async def rollout(self, tasks: Sequence[Task]) -> list[Group]:
        """Roll tasks out, and wait for their groups."""
        numbered = self._draws.number(tasks)
        async with self._engines_turn() as (rollouts, progress):
            groups = await rollouts.collect(numbered, progress)
        self._note(groups)
        return groups

    def prefetch(self, tasks: Sequence[Task]) -> None:
        """Start a rollout in the background."""
        assert self._rollouts
        numbered = self._draws.number(tasks)
        self._draws.defer(numbered)
        self._rollouts.prefetch(numbered, self._draws.pop_skipped())

    async def prefetched(self) -> list[Group]:
        """Wait for a step's groups from the rollouts in the background."""
        async with self._engines_turn() as (rollouts, progress):
            draws = await rollouts.wait_for_prefetched(progress)
            self._draws.end_deferral(draws)  # They leave the queue now, even if they have failed.
            groups = await rollouts.next_prefetched(self._version, progress)
        self._note(groups)
        return groups

    async def forward(self, batch: Batch, model: ModelName) -> np.ndarray:
        """Return a model's output for each token."""
        if self._is_served(model):
            scores = await self._ask_teacher(batch, top_k=0)
            return np.concatenate([np.zeros(0), *(each.logprobs for each in scores)])
        await self._trainers_turn()
        return await self._updates.forward(batch, model)

    async def top_k(self, batch: Batch, model: ModelName, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the log-probabilities of a model's likeliest tokens, each [tokens, k]."""
        if not batch.episodes:
            return np.zeros((0, k), np.int32), np.zeros((0, k), np.float32)
        if self._is_served(model):
            _, ids, logprobs = zip(*await self._ask_teacher(batch, k), strict=True)
            return np.concatenate(ids), np.concatenate(logprobs)
        await self._trainers_turn()
        return await self._updates.top_k(batch, model, k)

    async def entropy(self, batch: Batch) -> np.ndarray:
        """Return the policy's entropy at each token."""
        await self._trainers_turn()
        return await self._updates.entropy(batch)

    async def kl(self, batch: Batch, estimator: KlEstimator) -> np.ndarray:
        """Return the policy's KL from the reference for each token, and log the mean."""
        await self._trainers_turn()
        divergences = await self._updates.kl(batch, estimator)
        if divergences.size:
            self.log.add({"kl": float(divergences.mean())})
        return divergences

    async def update(self, batches: Sequence[Batch], role: Role) -> Metrics:
        """Train one model, and log its metrics. Only the policy takes more than one batch."""
        progress = await self._trainers_turn()
        if role == "policy":
            again = "policy" in self.updated
            metrics = await self._updates.update_policy(batches, self._version, progress, again=again)
        else:
            metrics = await self._updates.update_other(batches[0], role, self._version, progress)

        # A skipped update's loss is NaN, which JSON cannot hold.
        prefix = "" if role == "policy" else f"{role}/"
        self.log.add({prefix + name: value for name, value in metrics.items() if not math.isnan(value)})
        self.updated.add(role)
        self.trained_episodes += sum(len(batch.episodes) for batch in batches)
        return metrics

    def end_update_phase(self) -> None:
        """Stop the clock of the trainer's turn, if it is running."""
        self._update_progress = None
        self._update_phase.close()

    def _note(self, groups: list[Group]) -> None:
        """Keep groups for the metrics and the records, with the episodes that the loop drops too."""
        self.groups += [replace(group, episodes=list(group.episodes)) for group in groups]

    def _is_served(self, model: ModelName) -> bool:
        """Tell whether a model is on replicas of its own, and not on the trainer's ranks."""
        return model == "teacher" and bool(self._rollouts and self._rollouts.worker.teacher)

    async def _ask_teacher(self, batch: Batch, top_k: int) -> list[TokenScores]:
        """Wait for the teacher's replicas, which may be in the queue."""
        assert self._rollouts
        self._end_trainers_turn()
        calls = [[row.call for row in group.rows] for group in groups_of(batch)]
        with self._terminal.phase("teacher") as progress:
            return await self._rollouts.ask_teacher(calls, top_k, progress)

    def _end_trainers_turn(self) -> None:
        """Prepare for a wait that may be long."""
        self.end_update_phase()
        if not self.updated:
            self.stop_hold.close()  # Nothing has changed, so a stop need not wait.

    async def _trainers_turn(self) -> Progress:
        """Give the trainer the GPUs, unless it has them, and return the progress bar of its phase."""
        if self._update_progress:
            return self._update_progress

        await self._saver.wait_until_staged()
        self.stop_hold.enter_context(self._interrupts.held())
        progress = self._update_phase.enter_context(self._terminal.phase("update"))
        self._update_progress = progress
        if self._rollouts:
            await self._rollouts.sleep()
        return progress

    @asynccontextmanager
    async def _engines_turn(self) -> AsyncIterator[tuple[Rollouts, Progress]]:
        """Enclose the wait for a rollout. If the trainer has had the GPUs, the engines get them back."""
        assert self._rollouts
        self._end_trainers_turn()
        with self._terminal.phase("rollout") as progress:
            await self._rollouts.wake()
            yield self._rollouts, progress

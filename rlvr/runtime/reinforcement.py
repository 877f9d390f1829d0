"""A run that learns from its own episodes, and the verbs that the loop is written in."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import torch

from rlvr.config.functions import make_advantages
from rlvr.data.splits import Splits
from rlvr.rollout.evaluation import Evaluation
from rlvr.rollout.pipeline import Pipeline, oldest_version
from rlvr.rollout.session import Sampling
from rlvr.runtime.core import Run
from rlvr.runtime.mining import mine
from rlvr.runtime.plan import Plan
from rlvr.runtime.rollout_worker import RolloutWorker
from rlvr.runtime.update_step import Teacher
from rlvr.runtime.weight_sync import WeightSync
from rlvr.tracking.accuracy import eval_metrics
from rlvr.training.gap import explainable_gap
from rlvr.types import Group, Metrics, Progress, Task, derive_seed
from rlvr.utils.concurrency import all_of, unless_failed

log = logging.getLogger(__name__)

PRECISION_FLAGS = frozenset({"dtype", "quantization", "kv_cache_dtype"})
"""With any of these, vLLM may round more coarsely than the trainer does."""


class ReinforcedRun(Run):
    """Has players beside the trainer."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.players = RolloutWorker(plan, self.hardware, self.chat)
        self.engines, self._advantages = self.players.engines, make_advantages(self.config, plan.template)

    def _fitting(self, splits: Splits) -> Splits:
        """Leave out long prompts."""
        return splits.without_long_prompts(self.chat.fits, self.chat.max_prompt_tokens)

    async def _start(self, stack: AsyncExitStack) -> None:
        """Start the players and the trainer, and mine if the stage asks for it."""
        await self.players.start(stack)
        saved = self.plan.checkpoints.latest()
        self._teacher = Teacher(
            self.config.algorithm, self.trainer, self._advantages, self.chat.spans, saved and saved.multiplier
        )
        self._publisher = WeightSync(self.plan, self.trainer, self.players, self.interrupts)
        stack.push_async_callback(self._publisher.close)
        self._pipeline = Pipeline(
            lambda number: self.tasks.take(number), self._collect, self.config.rollout, self.plan.last_step
        )
        stack.push_async_callback(self._pipeline.close)
        with self.terminal.phase("load"):
            await self.trainer.start(self._resumed)
            await self.sync_weights()
        mining = mine(self.plan, self.splits, self.players.collector, self.terminal)
        self.splits = await unless_failed(self.trainer.lost, mining)

    async def rollout(self) -> list[Group]:
        """Return the next step's graded groups. Dynamic sampling plays more until enough have a spread."""
        rounds, wanted = self.config.algorithm.sampling_rounds, self.config.rollout.prompts_per_step
        groups = []
        with self.terminal.phase("rollout") as progress:
            for _ in range(rounds):
                groups += await unless_failed(self.trainer.lost, self._pipeline.next(self.step, progress))
                if rounds == 1 or sum(map(self._advantages.has_spread, groups)) >= wanted:
                    return groups
        found = sum(map(self._advantages.has_spread, groups))
        if not self.config.algorithm.fill_up:
            log.warning(
                f"Only {found} of {wanted} groups had a spread after algorithm.sampling_rounds={rounds}."
            )
        return groups

    async def learn(self, groups: Sequence[Group]) -> Metrics:
        """Choose the groups to train on, and update every model."""
        wanted = self.config.rollout.prompts_per_step
        cohorts = self._advantages.choose(groups, wanted)
        teach = partial(self._teacher.teach, cohorts, self._max_gap(groups))
        metrics = await self.update(teach, [group.draw for group in groups])
        metrics["no_signal_share"] = self._advantages.no_signal_share(cohorts, wanted)
        return metrics | {"groups": len(groups), "trained_groups": len(cohorts)}

    def _max_gap(self, groups: Sequence[Group]) -> float:
        """Return the `logprob_gap` above which these groups cannot have come from the trainer's model."""
        rollout = self.config.rollout
        if rollout.max_logprob_gap:
            return rollout.max_logprob_gap
        server_flags = rollout.vllm.args | rollout.replica.args
        return explainable_gap(
            in_fp32=self.hardware.dtype == torch.float32 and PRECISION_FLAGS.isdisjoint(server_flags),
            temperature=rollout.temperature,
            staleness=self.step - oldest_version(groups, self.step),
        )

    async def sync_weights(self) -> None:
        """Publish the trainer's weights as version `step`, and have the engine load them."""
        with self.terminal.phase("sync"):
            await self._publisher.publish(self.step)

    async def _collect(self, tasks: Mapping[int, Task], progress: Progress) -> list[Group]:
        """Play and grade a group of training episodes for each task, and for ReMax a greedy one."""
        await self._publisher.delivered()
        config, collect = self.config, self.players.collector.collect
        seed = derive_seed(config.seed, "train")
        work = [
            collect(tasks, config.rollout.group_size, Sampling(config.rollout.temperature), seed, progress)
        ]
        if config.algorithm.estimator["_target_"] == "remax":
            work.append(collect(tasks, 1, Sampling(0), seed, lambda *_: None))
        groups, *greedy = await all_of(work)
        for group, baseline in zip(groups, *greedy or [[]], strict=False):
            group.greedy = baseline.episodes[0]
        return groups

    async def _evaluate(self, evaluation: Evaluation) -> tuple[list[Group], Metrics]:
        """Play a set's tasks."""
        tasks, seed = dict(enumerate(evaluation.tasks)), derive_seed(self.config.seed, "eval")
        with self.terminal.phase("eval") as progress:
            await self._publisher.delivered()
            work = self.players.collector.collect(
                tasks, evaluation.samples, evaluation.sampling, seed, progress
            )
            groups = await unless_failed(self.trainer.lost, work)
        return groups, eval_metrics(groups)

    def _multiplier(self) -> dict[str, Any] | None:
        """The teacher has it."""
        return self._teacher.state()

    async def _free_gpus(self) -> None:
        """Have the servers on them sleep."""
        await self.players.sleep()

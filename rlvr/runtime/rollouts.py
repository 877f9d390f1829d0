"""The sampling side of an RL run: the rollout worker, the weights that it samples from, and prefetching."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack

from rlvr.engines.scoring import TokenScores
from rlvr.errors import LoopError
from rlvr.rollout.evaluation import Evaluation
from rlvr.rollout.pipeline import Pipeline
from rlvr.rollout.session import Sampling
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.runtime.rollout_worker import RolloutWorker
from rlvr.runtime.weight_sync import WeightSync
from rlvr.training.trainer import Trainer
from rlvr.types import Call, Group, Progress, Task, derive_seed
from rlvr.utils.concurrency import all_of, unless_failed


class Rollouts:
    """Samples groups from the newest weights that were synced.

    Every wait ends at once if the trainer is lost, so that no rollout runs on for an update that cannot come.
    """

    def __init__(self, plan: Plan, worker: RolloutWorker, trainer: Trainer, interrupts: Interrupts) -> None:
        self._config = plan.config
        self._trainer = trainer
        self._weight_sync = WeightSync(plan, trainer, worker, interrupts)
        self._asleep = False

        self.worker = worker
        self.pipeline = Pipeline(self._collect, plan.config.rollout.max_staleness, plan.last_step)
        self.version: int | None = None
        """The number of steps behind the weights that were last synced."""

    async def start(self, stack: AsyncExitStack) -> None:
        """Start all but the servers, which start with the first sync. `stack` closes everything."""
        await self.worker.start(stack)
        stack.push_async_callback(self._weight_sync.close)
        stack.push_async_callback(self.pipeline.close)

    async def sync_weights(self, version: int) -> None:
        """Send the trainer's weights to the engines, which wake with them."""
        await self._weight_sync.publish(version)
        self.version = version
        self._asleep = False

    def check_version(self, step: int, verb: str) -> None:
        """Refuse a verb that would sample from the weights of an earlier step."""
        if self.version != step:
            raise LoopError(
                f"run.{verb} needs the weights of step {step}, and the engines have those of {self.version}. "
                "Put `await run.sync_weights()` right after the training step."
            )

    async def sleep(self) -> None:
        """Have the engines leave the trainer's GPUs."""
        self._asleep = True
        await self.worker.sleep()

    async def wake(self) -> None:
        """Give the engines their GPUs back with the same weights, if they sleep."""
        if self._asleep:
            await self._weight_sync.wake()
            self._asleep = False

    async def collect(self, tasks: Mapping[int, Task], progress: Progress) -> list[Group]:
        """Return a graded training group for each task. The keys are the tasks' draws."""
        return await unless_failed(self._trainer.lost, self._collect(tasks, progress))

    async def wait_for_prefetched(self, progress: Progress) -> None:
        """Wait for the end of the oldest rollout that was started ahead."""
        await unless_failed(self._trainer.lost, self.pipeline.wait(progress))

    async def next_prefetched(self, version: int, progress: Progress) -> list[Group]:
        """Return the groups of the oldest rollout that was started ahead."""
        return await unless_failed(self._trainer.lost, self.pipeline.next(version, progress))

    async def evaluate(self, evaluation: Evaluation, progress: Progress) -> list[Group]:
        """Return a graded group for each task of an evaluation set."""
        await self._weight_sync.delivered()
        await self.wake()
        tasks = dict(enumerate(evaluation.tasks))
        seed = derive_seed(self._config.seed, "eval")
        work = self.worker.collector.collect(tasks, evaluation.samples, evaluation.sampling, seed, progress)
        return await unless_failed(self._trainer.lost, work)

    async def ask_teacher(
        self, groups: Sequence[Sequence[Call]], top_k: int, progress: Progress
    ) -> list[TokenScores]:
        """Return what the teacher's replicas say of each call."""
        assert self.worker.teacher
        return await unless_failed(self._trainer.lost, self.worker.teacher.scores(groups, top_k, progress))

    async def _collect(self, tasks: Mapping[int, Task], progress: Progress) -> list[Group]:
        """Run and grade a group of episodes for each task, and for ReMax also a greedy one."""
        await self._weight_sync.delivered()
        collector = self.worker.collector
        rollout = self._config.rollout
        seed = derive_seed(self._config.seed, "train")
        sampling = Sampling(rollout.temperature, records_experts=self._config.replays_routers)
        on_group = self.worker.teacher.start_scoring if self.worker.teacher else None

        sampled = collector.collect(tasks, rollout.group_size, sampling, seed, progress, on_group)
        if self._config.algorithm.estimator["_target_"] != "remax":
            return await sampled

        greedy = collector.collect(tasks, 1, Sampling(0), seed, lambda *_: None)
        groups, baselines = await all_of([sampled, greedy])
        for group, baseline in zip(groups, baselines, strict=True):
            group.greedy = baseline.episodes[0]
        return groups

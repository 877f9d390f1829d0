"""The sampling side of an RL run: the rollout worker, the weights that it samples from, and prefetching."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack

from rlvr.engines.scoring import TokenScores
from rlvr.errors import LoopError
from rlvr.rollout.evaluation import Evaluation
from rlvr.rollout.failure_check import FailureCheck
from rlvr.rollout.partial import PartialPipeline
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

        rollout = plan.config.rollout
        self._seed = derive_seed(plan.config.seed, "train")
        self._sampling = Sampling(rollout.temperature, records_experts=plan.config.replays_routers)
        self._needs_greedy = plan.config.algorithm.estimator["_target_"] == "remax"
        self._failures = FailureCheck(worker.collector)
        """Of partial rollouts. Any other rollout is checked as a whole, by the collector."""
        self._greedy_failures = FailureCheck(worker.collector)

        self.worker = worker
        self.pipeline = self._make_pipeline(plan.last_step)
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

    def prefetch(self, tasks: dict[int, Task], skipped: int) -> None:
        """Start a rollout in the background.

        Args:
            tasks: Each task by its draw.
            skipped: How many tasks were drawn among these, and trained on before a resume.
        """
        if not self._config.rollout.partial_rollouts:
            self.pipeline.start(tasks)
            return

        # A group that fails is often still untrained at a stop, so a resume starts with too many of them.
        # Their share is therefore taken among all the tasks that were drawn with them.
        drawn = len(tasks) + skipped
        self._failures.expect(tasks, drawn * self._config.rollout.group_size)
        if self._needs_greedy:
            self._greedy_failures.expect(tasks, drawn)

        # Only some of these tasks may start in this step, and the longest gain most from an early start.
        order = self.worker.collector.start_order(tasks, self._sampling)
        self.pipeline.start({draw: tasks[draw] for draw in order})

    async def wait_for_prefetched(self, progress: Progress) -> list[int]:
        """Wait for a step's groups from the rollouts that were started ahead, and return their draws."""
        return await unless_failed(self._trainer.lost, self.pipeline.wait(progress))

    async def next_prefetched(self, version: int, progress: Progress) -> list[Group]:
        """Return those groups."""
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

    def _make_pipeline(self, last_step: int) -> Pipeline | PartialPipeline:
        """Make the queue of the rollouts that are started ahead."""
        rollout = self._config.rollout
        if not rollout.partial_rollouts:
            return Pipeline(self._collect, rollout.max_staleness, last_step, self._collect_again)
        return PartialPipeline(
            self._collect_one,
            self._check,
            self._collect_again,
            lambda: self.version or 0,
            max_staleness=rollout.max_staleness,
            last_step=last_step,
        )

    async def _collect(self, tasks: Mapping[int, Task], progress: Progress, out_of: int = 0) -> list[Group]:
        """Run and grade a group of episodes for each task, and for ReMax also a greedy one."""
        await self._weight_sync.delivered()
        collector = self.worker.collector
        size = self._config.rollout.group_size
        on_group = self.worker.teacher.start_scoring if self.worker.teacher else None

        sampled = collector.collect(tasks, size, self._sampling, self._seed, progress, on_group, out_of)
        if not self._needs_greedy:
            return await sampled

        greedy = collector.collect(tasks, 1, Sampling(0), self._seed, lambda *_: None, out_of=out_of)
        groups, baselines = await all_of([sampled, greedy])
        for group, baseline in zip(groups, baselines, strict=True):
            group.greedy = baseline.episodes[0]
        return groups

    async def _collect_again(self, tasks: Mapping[int, Task], progress: Progress) -> list[Group]:
        """Do the same for a step's groups that are too old. One failure among a few would prove little."""
        return await self._collect(tasks, progress, out_of=self._config.rollout.prompts_per_step)

    async def _collect_one(self, draw: int, task: Task) -> Group:
        """Do the same for one task, and leave it to `_check` to say whether too many episodes have failed."""
        size = self._config.rollout.group_size
        work = [self._counted_group(draw, task, size, self._sampling, self._failures)]
        if self._needs_greedy:
            work.append(self._counted_group(draw, task, 1, Sampling(0), self._greedy_failures))
        group, *baselines = await all_of(work)
        if baselines:
            group.greedy = baselines[0].episodes[0]
        if self.worker.teacher:
            self.worker.teacher.start_scoring(group)
        return group

    async def _counted_group(
        self, draw: int, task: Task, size: int, sampling: Sampling, failures: FailureCheck
    ) -> Group:
        """Run and grade `size` episodes of a task, and count their failures."""
        group = Group(task, [], draw)
        try:
            await self._weight_sync.delivered()
            group = await self.worker.collector.group(draw, task, size, sampling, self._seed, lambda: None)
            return group
        finally:  # Also after an error, which the loop may catch.
            failures.note(draw, group.episodes)

    def _check(self) -> None:
        """Warn of the episodes that cannot be trained on, and stop the run if there are too many."""
        self._failures.check()
        self._greedy_failures.check()

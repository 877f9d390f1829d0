"""Start the parts of a training run, run the user's loop on them, and save whatever way it ends.

The invariant: `_finished` describes the last finished step. It changes all at once, together with the step's
weights, and it is all that a checkpoint keeps of the driver. So a step is saved whole or not at all.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from rlvr.config.functions import make_advantages
from rlvr.engines.kept_servers import KeptServers
from rlvr.errors import DivergedError, LoopError
from rlvr.models.chat import ChatFormat
from rlvr.rollout.evaluation import evaluations
from rlvr.runs.checkpoints import DriverState, random_state, set_random_state
from rlvr.runtime.batch import complete_scores
from rlvr.runtime.checkpoint_saver import CheckpointSaver
from rlvr.runtime.demonstrations import Demonstrations
from rlvr.runtime.evaluator import Evaluator
from rlvr.runtime.factories import choose_hardware, make_terminal, make_trainer
from rlvr.runtime.health import Health
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.loop_state import copy_state
from rlvr.runtime.mining import mine
from rlvr.runtime.plan import Plan
from rlvr.runtime.rollout_worker import RolloutWorker
from rlvr.runtime.rollouts import Rollouts
from rlvr.runtime.step_log import StepLog
from rlvr.runtime.task_draws import TaskDraws
from rlvr.runtime.training_step import TrainingStep
from rlvr.runtime.updates import Updates
from rlvr.runtime.usage import Usage
from rlvr.runtime.verbs import Run
from rlvr.tracking.metrics import rollout_metrics
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.records import Records
from rlvr.types import Metrics
from rlvr.utils.concurrency import rare_garbage_collection, unless_failed
from rlvr.utils.files import atomic_folder

log = logging.getLogger(__name__)


class TrainingStage:
    """One stage of a run, or the whole of a run without `stages`.

    Making one does the last checks of the input, and loads no weights. `train` does the rest.

    Args:
        plan: The stage's plan.
        servers: Has the vLLM servers of the stage before, and takes this stage's for the next.
    """

    def __init__(self, plan: Plan, servers: KeptServers | None = None) -> None:
        self.plan = plan
        self.config = plan.config
        self._hardware = choose_hardware(plan)
        self._chat = ChatFormat(plan.model, plan.config.rollout)
        self._demonstrations = Demonstrations(plan, self._chat)
        self._advantages = make_advantages(plan.config, plan.template)
        self._interrupts = Interrupts()

        if plan.config.supervised:
            self.splits = plan.splits.without_long_prompts(
                self._demonstrations.fits, self._demonstrations.max_tokens, "train.max_tokens"
            )
            self._worker = None
        else:
            self.splits = plan.splits.without_long_prompts(self._chat.fits, self._chat.max_prompt_tokens)
            self._worker = RolloutWorker(plan, self._hardware, self._chat, servers)
        self._eval_sets = evaluations(plan.config.eval, self.splits, plan.config.rollout.temperature)
        if self._eval_sets and not plan.config.reward and not plan.config.supervised:
            log.info("There is no reward, so nothing is evaluated.")
            self._eval_sets = []

    @cached_property
    def held_out_ids(self) -> frozenset[str]:
        """The ids of the tasks in all the evaluation sets."""
        return frozenset(chain(self.splits.eval.ids, *(tasks.ids for tasks in self.splits.named.values())))

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._finished.step

    async def train(self, loop: Callable[[Run], Awaitable[None]]) -> bool:
        """Run a loop from the newest checkpoint on, and return whether the whole run has ended."""
        async with self._started():
            try:
                if self._finished.ended_early_of != self.config.train.steps:  # Or only final/ is missing.
                    await loop(Run(self))
                self._interrupts.raise_if_requested()  # A stop that the loop has caught is still a stop.
                self._remember_loop()
                self.log.write()
                self._health.check_end()
            except (Exception, asyncio.CancelledError, SystemExit) as error:
                if isinstance(error, DivergedError):
                    raise await self._after_divergence(error) from error
                await self._save_after(error)
                raise
            has_ended = await self._finish()

        if not has_ended:
            self._interrupts.raise_if_requested()  # The next stage would not know of a stop that came late.
        return has_ended

    # What the verbs of `Run` come to

    async def prepare_for_step(self) -> None:
        """Do what the loop has left undone after the last step."""
        self._interrupts.raise_if_requested()  # in case the loop has caught the first cancellation
        self.usage.warn(self.step - self._first_step)
        self.log.write()
        self._health.check()
        await self._save_if_due()

    @contextmanager
    def new_step(self) -> Iterator[TrainingStep]:
        """Enclose a training step, and count it if the block ends without an error."""
        step = TrainingStep(
            self.step,
            self._new_log(self.step + 1),
            draws=self.draws,
            rollouts=self.rollouts,
            updates=self.updates,
            saver=self._saver,
            interrupts=self._interrupts,
            terminal=self._terminal,
        )
        step.log.start_clock()
        with step.stop_hold:
            try:
                with self._undone_on_error():
                    yield step
            finally:
                step.end_update_phase()
            self._count(step)

    async def sync_weights(self) -> None:
        """Send the weights to the engines, unless they have them or the run has none."""
        if self.rollouts and self.rollouts.version != self.step:
            with self._terminal.phase("sync"):
                await self.rollouts.sync_weights(self.step)
        self.log.stop_clock()

    async def evaluate(self) -> Metrics:
        """Evaluate the current weights, if that is due and has not been done."""
        self.usage.note("evaluate")
        if not self._evaluator.is_due(self.step) or self._finished.eval_score is not None:
            return {}
        if self.rollouts:
            self.rollouts.check_version(self.step, "evaluate")

        self.log.stop_clock()
        metrics, score = await self._evaluator.evaluate(self.step)
        self.log.add(metrics)
        self._finished = replace(self._finished, eval_score=score, random=random_state())

        if self.step == self._first_step:  # A checkpoint that was resumed keeps the result.
            self.log.write()
            await self._saver.save_now(self._finished)
        return metrics

    async def checkpoint(self) -> None:
        """Write the step's metrics, and start saving it if that is due."""
        self._remember_loop()
        self.log.write()
        await self._save_if_due()

    def _remember_loop(self) -> None:
        """Add what the loop has done since the last step's end to that step's checkpoint."""
        self._finished = replace(self._finished, loop=copy_state(self.loop_state), random=random_state())

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Take back what an abandoned step did to the loop's memory, since the loop may yet save that."""
        loop_state = copy_state(self.loop_state)
        random_before = random_state()
        try:
            yield
        except BaseException as error:
            self.loop_state.clear()
            self.loop_state.update(loop_state)
            # A loop that goes on after an error needs new random numbers, or it would fail the same way.
            if isinstance(error, asyncio.CancelledError):
                set_random_state(random_before)
            raise

    def _count(self, step: TrainingStep) -> None:
        """Make a step that has reached its end the last finished one. Nothing here awaits."""
        if self._health.divergence:  # The loop has caught it.
            raise self._health.divergence
        if not step.updated:
            raise LoopError(
                "a training step ended without `await run.update(batch)`. "
                "If its groups are of no use, roll out again within the step."
            )
        loop_state = copy_state(self.loop_state)  # These two can fail, so they come first.
        complete_scores(step.groups)

        self.draws.finish_step()
        self.updates.finish_step()
        self._finished = DriverState(
            step=self.step + 1,
            tasks=self.draws.state(),
            random=random_state(),
            multiplier=self.updates.multiplier_state(),
            loop=loop_state,
        )

        self._health.note_step(step.groups, step.trained_episodes)
        self.usage.note(*step.updated)
        if self.updates.has_used_staleness:  # A loop may do so by replay, and never prefetch.
            self.usage.note("prefetch")
        self.log = step.log
        if step.groups:
            self.log.add(rollout_metrics(step.groups, self.step - 1) | {"groups": len(step.groups)})
            self._records.add_groups("train", self.step, step.groups)

    async def _save_if_due(self) -> None:
        """Consider the last finished step for a checkpoint, once for each result of its evaluation."""
        considered = (self.step, self._finished.eval_score)
        if considered != self._last_considered and self._health.worth_saving:
            self._last_considered = considered
            await self._saver.save_if_due(self._finished)

    def _new_log(self, step: int) -> StepLog:
        """Make the empty line of metrics for a step."""
        worker = self._worker
        if not worker:
            return StepLog(step, self._records, self._terminal)
        return StepLog(step, self._records, self._terminal, lambda: worker.gateway.idle_seconds)

    # The start and the end

    @asynccontextmanager
    async def _started(self) -> AsyncIterator[None]:
        """Go back to the newest checkpoint and start the parts. Close them in the reverse order."""
        saved = self.plan.checkpoints.latest()
        self._make_parts(saved)
        eval_tasks = sum(len(evaluation.tasks) for evaluation in self._eval_sets)
        log.info(
            f"Training {self.plan.model.name} on {self._hardware}, with {len(self.splits.train)} tasks "
            f"and {eval_tasks} for evaluation.\nRun directory: {self.plan.directory.path}"
        )
        if self.config.supervised:
            epochs = self.config.train.steps * self.config.train.batch_size / len(self.splits.train)
            log.info(f"train.steps={self.config.train.steps} is {epochs:.3g} epochs.")

        async with AsyncExitStack() as stack:
            in_job = self.config.compute.scheduler == "slurm"
            stack.enter_context(rare_garbage_collection())
            stack.enter_context(self._interrupts.installed(self.plan.directory.stop_request, in_job=in_job))
            stack.enter_context(self._terminal.bars)
            stack.callback(self._records.close)
            stack.push_async_callback(self._trainer.close)
            stack.push_async_callback(self._saver.close)
            await self._load(stack, resumed=saved is not None)

            # Mining has changed the tasks by now, and it and the loading may have drawn random numbers.
            self.draws = TaskDraws(self.splits, self.config.seed, saved.tasks if saved else None)
            if saved:
                set_random_state(saved.random)
            yield

    def _make_parts(self, saved: DriverState | None) -> None:
        """Make the parts, which start nothing yet."""
        plan = self.plan
        self._finished = saved or DriverState(step=0, tasks={}, random=[])
        self._first_step = self.step
        self._last_considered = (self.step, self._finished.eval_score)
        self.loop_state: dict[str, Any] = copy_state(self._finished.loop)
        self.usage = Usage(self.config, has_evaluation=bool(self._eval_sets))
        self._health = Health(self.config, self.step)

        records = Records(plan.directory.own, None, self.config.tracking.store_rate)
        self._records = Recorder(records)
        engines = self._worker.engines if self._worker else []
        self._terminal = make_terminal(plan, self._hardware, engines, lambda: self.step)
        self.log = self._new_log(self.step)
        """The metrics of the last finished step."""

        self._trainer = make_trainer(plan, self._hardware)
        self.rollouts = (
            Rollouts(plan, self._worker, self._trainer, self._interrupts) if self._worker else None
        )
        self.updates = Updates(
            self.config,
            self._trainer,
            self._advantages,
            self._chat,
            self._demonstrations,
            health=self._health,
            in_fp32=self._hardware.dtype == torch.float32,
            multiplier=self._finished.multiplier,
        )
        self._evaluator = Evaluator(
            self.config,
            self._eval_sets,
            rollouts=self.rollouts,
            demonstrations=self._demonstrations,
            trainer=self._trainer,
            records=self._records,
            terminal=self._terminal,
        )
        self._saver = CheckpointSaver(
            plan.checkpoints, self._trainer, self._records, self._interrupts, self._terminal
        )

    async def _load(self, stack: AsyncExitStack, *, resumed: bool) -> None:
        """Load the weights, start the engines on them, and mine if the stage asks for that."""
        if self.rollouts:
            await self.rollouts.start(stack)
        with self._terminal.phase("load"):
            await self._trainer.start(self.plan.checkpoints.path(self.step) / "trainer" if resumed else None)
            # Not before the checkpoint has proved good, or trying an older one would cost later records.
            self._records.cut_back(self._finished.records)
            await self.sync_weights()
        if self._worker:
            mining = mine(self.plan, self.splits, self._worker.collector, self._terminal)
            self.splits = await unless_failed(self._trainer.lost, mining)

    async def _save_after(self, error: BaseException) -> None:
        """Keep the finished steps of a loop that was stopped or has failed."""
        try:
            self.log.write()  # That step is in the weights, whatever came after it.
            if self.updates.safe_to_save and self._health.worth_saving:
                await self._saver.save_now(self._finished)
        except Exception as second_error:
            if isinstance(error, asyncio.CancelledError):
                raise
            # The trainer may be what failed, and the first error is the cause.
            log.debug("The finished steps could not be saved:", exc_info=second_error)

    async def _after_divergence(self, error: DivergedError) -> DivergedError:
        """Save nothing more, and return the error with the checkpoint to go back to."""
        # If no update has complained, it is the finished step's own weights that gave no finite output.
        is_finished_step_ruined = self._health.worth_saving
        self._health.divergence = error
        await self._save_after(error)  # This now writes only the metrics.
        await self._saver.close()

        checkpoints = self.plan.checkpoints
        good_steps = checkpoints.steps()
        advice = ""
        if is_finished_step_ruined and self.step in good_steps:
            good_steps.remove(self.step)
            advice = f" Move {checkpoints.path(self.step).resolve()} away, which has these weights."
        if not good_steps:
            return DivergedError(f"{error}{advice} There is no checkpoint from before this.")
        last_good = checkpoints.path(good_steps[-1]).resolve()
        return DivergedError(
            f"{error}{advice} The last good checkpoint is {last_good}. To go on from it with other settings, "
            f"add run.allow_changes=true run.dir={self.plan.directory.path}"
        )

    async def _finish(self) -> bool:
        """Save after the loop has returned. If that ends the whole run, export the model and return True."""
        if not self.updates.safe_to_save:
            raise LoopError("`train` returned in the middle of an update. Do not catch that step's error.")
        if self.step == 0:
            raise LoopError("`train` returned before its first step. Write `while not run.done:` in it.")
        self.usage.warn(self.step - self._first_step)

        has_ended_early = self.step < self.plan.last_step
        if has_ended_early:  # The same command must then find the run finished.
            self._finished = replace(self._finished, ended_early_of=self.config.train.steps)
        await self._saver.save_now(self._finished)
        await self._records.flush()

        if has_ended_early:
            log.info(f"The loop has ended the run at step {self.step} of {self.config.train.steps}.")
        elif self.step < self.config.train.steps:
            if self.rollouts:
                await self.rollouts.sleep()  # The next stage's trainer needs the GPUs first.
            return False
        await self._export()
        return True

    async def _export(self) -> None:
        """Write `final/`."""
        dtype = torch.bfloat16 if self.config.checkpoint.final_precision == "bf16" else torch.float32
        with self._interrupts.held(), self._terminal.phase("export"):
            if self.rollouts:
                await self.rollouts.sleep()  # Sharded weights are gathered on the GPUs.
            with atomic_folder(self.plan.directory.own / "final") as folder:
                await self._trainer.export(folder, dtype)
                # A vision model's template may have come from its processor.
                if self.plan.model.chat_template or self.plan.model.vision:
                    self._chat.tokenizer.save_pretrained(folder)
            log.info(f"Done. The model is in {self.plan.directory.final}")

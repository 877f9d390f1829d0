"""What every kind of training has: a trainer, a stream of tasks, records and checkpoints."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rlvr.data.splits import Splits
from rlvr.data.stream import TaskStream
from rlvr.engines.base import Engine
from rlvr.errors import GapError, RunError
from rlvr.models.chat import ChatFormat
from rlvr.rollout.evaluation import Evaluation, evaluations
from rlvr.runs.checkpoints import DriverState, random_state, set_random_state
from rlvr.runtime.factories import choose_hardware, make_terminal, make_trainer
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.tracking.metrics import for_set
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.records import Records
from rlvr.types import Group, Metrics, Progress, digest
from rlvr.utils.concurrency import rare_garbage_collection
from rlvr.utils.files import atomic_folder

log = logging.getLogger(__name__)


class Run(ABC):
    """One stage of a run. Making it does the last checks, and loads no weights; `started` brings it to life.

    `step` counts the finished updates. It moves together with the weights and the consumed tasks.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config, self.interrupts = plan, plan.config, Interrupts()
        self.hardware, self.chat = choose_hardware(plan), ChatFormat(plan.model, plan.config.rollout)
        learned = (self.config.reward or {}).get("_target_") == "model"  # Its sign says little.
        self._goal = "eval_reward" if learned else "eval_accuracy"
        self._saving: asyncio.Task[None] | None = None
        self.splits, self.engines = self._fitting(plan.splits), list[Engine]()
        self._evaluations = evaluations(self.config.eval, self.splits, self.config.rollout.temperature)

    @abstractmethod
    def _fitting(self, splits: Splits) -> Splits:
        """Leave out what is too long."""

    @abstractmethod
    async def _start(self, stack: AsyncExitStack) -> None:
        """Start the parts, the trainer among them. `splits` is final after this."""

    @abstractmethod
    async def _evaluate(self, evaluation: Evaluation) -> tuple[list[Group], Metrics]:
        """Evaluate on one set."""

    async def _free_gpus(self) -> None:  # noqa: B027 - the trainer may be alone on them
        """Make room for the trainer."""

    def _multiplier(self) -> dict[str, Any] | None:
        """Return the state of the Lagrange multiplier, if there is one."""
        return None

    @asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        """Go back to the newest checkpoint and start the parts; close them in reverse order."""
        plan, config, state = self.plan, self.config, self.plan.checkpoints.latest()
        self.step, self._merit = (state.step, state.merit) if state else (0, None)
        self._resumed = plan.checkpoints.path(self.step) / "trainer" if state else None
        self.records = Recorder(
            Records(plan.directory.own, state.records if state else {}, config.tracking.store_rate)
        )
        self.terminal = make_terminal(plan, self.hardware, self.engines, lambda: self.step)
        self.trainer, self._whole = make_trainer(plan, self.hardware), True
        log.info(
            f"Training {plan.model.name} on {self.hardware}, with {len(self.splits.train)} tasks "
            f"and {sum(len(e.tasks) for e in self._evaluations)} for evaluation.\n"
            f"Run directory: {plan.directory.path}"
        )
        async with AsyncExitStack() as stack:
            stack.enter_context(rare_garbage_collection())
            in_job = config.compute.scheduler == "slurm"
            stack.enter_context(self.interrupts.installed(plan.directory.stop_request, in_job=in_job))
            stack.enter_context(self.terminal.bars)
            stack.callback(self.records.close)
            stack.push_async_callback(self.trainer.close)
            stack.push_async_callback(self._let_saving_end)
            await self._start(stack)
            train, shares = self.splits.train, self.splits.shares
            self.tasks = TaskStream(
                train, config.seed, state and state.tasks, shares, digest(train.ids, shares)
            )
            if state:
                set_random_state(state.random)
            # Noted after each update and evaluation: a resume plays a stopped rollout again from its start.
            self._random = random_state()
            yield

    async def update(
        self, work: Callable[[int, Progress], Awaitable[Metrics]], draws: Iterable[int]
    ) -> Metrics:
        """Do the next step's training, and count it and its tasks as done. `staged` comes first."""
        with self.terminal.phase("update") as progress:
            await self._free_gpus()
            before = self.trainer.finished_updates
            self._whole = False  # Weights from the middle of an update must not be saved.
            log.debug(f"Update {self.step + 1} starts.")
            try:
                metrics = await work(self.step + 1, progress)
            except GapError:
                self._whole = self.trainer.finished_updates == before  # unless another model learnt first
                raise
            except RunError:  # Known failures come before an optimizer step, which may be the only one.
                several_steps = self.config.train.mini_batches * self.config.train.epochs > 1
                partly_updated = self.trainer.mid_update and several_steps
                self._whole = self.trainer.finished_updates == before and not partly_updated
                raise
        self.tasks.consume(draws)
        self.step, self._merit, self._whole = self.step + 1, None, True
        self._random = random_state()
        return metrics

    async def evaluate(self) -> Metrics:
        """Evaluate the current weights, if that is due and not yet done. The first set picks the best."""
        config = self.config.eval
        due = self.step in (0, self.config.train.steps) or (config.every and self.step % config.every == 0)
        if not due or self._merit is not None:
            return {}
        results, metrics = [], {}
        for each in self._evaluations:
            groups, own = await self._evaluate(each)
            results.append((each.name, groups, own | self.terminal.seconds("eval")))
        for name, groups, own in results:  # An evaluation that is stopped records nothing, and is done again.
            self.records.add_groups("eval", self.step, groups, name)
            self.terminal.show_eval(self.step, own, name)
            if self._merit is None:
                self._merit = own[self._goal] if groups else -own["eval_loss"]
            metrics |= for_set(name, own)
        self._random = random_state()
        return metrics

    async def checkpoint(self, *, always: bool = False) -> None:
        """Save the finished steps: at once if `always` is set, or beside the next steps if it is due."""
        checkpoints = self.plan.checkpoints
        if always or self._merit is not None or checkpoints.is_due(self.step, None):
            await self.saved()  # One at a time; and steps cannot be ranked while old ones are deleted.
        if not self.step or not self._whole or not (always or checkpoints.is_due(self.step, self._merit)):
            return
        state = DriverState(self.step, self.tasks.state(), {}, self._random, self._merit, self._multiplier())
        lengths = self.records.lengths()

        async def with_lengths() -> DriverState:
            return replace(state, records=await asyncio.wrap_future(lengths))

        async def write(folder: Path) -> DriverState:
            await self.trainer.save(folder)
            return await with_lengths()

        if self.step in checkpoints.steps():
            if self._merit != checkpoints.read(self.step).merit:
                checkpoints.amend(await with_lengths())
            return
        self._saving = asyncio.create_task(checkpoints.save(self.step, write))
        await asyncio.sleep(0)  # It is the trainer's next message.
        if always:
            await self.saved()

    async def staged(self) -> None:
        """Wait until an update can no longer change the checkpoint that is being written.

        The last step's records are waited for too, so that a slow disk cannot pile episodes up in memory.
        """
        await self.records.flush()
        if self._saving and self._saving.done():
            await self.saved()  # Raises its error, if it failed.
        elif self._saving:
            with self.interrupts.held(), self.terminal.phase("checkpoint"):
                await self.trainer.idle()

    async def saved(self) -> None:
        """Wait for the checkpoint that is being written. The phase is what that costs the run."""
        if saving := self._saving:
            self._saving = None
            with self.interrupts.held(), self.terminal.phase("checkpoint"):
                await saving

    async def _let_saving_end(self) -> None:
        """Keep a checkpoint that was under way when the run failed, and do not hide that failure."""
        try:
            await self.saved()
        except (Exception, asyncio.CancelledError) as error:
            log.debug("The last checkpoint may not be saved:", exc_info=error)

    async def export(self) -> None:
        """Write `final/`."""
        in_bf16 = self.config.checkpoint.final_precision == "bf16"
        with self.interrupts.held(), self.terminal.phase("export"):
            await self._free_gpus()  # Sharded weights are gathered on the GPUs.
            with atomic_folder(self.plan.directory.own / "final") as folder:
                await self.trainer.export(folder, torch.bfloat16 if in_bf16 else torch.float32)
                if self.plan.model.chat_template:
                    self.chat.tokenizer.save_pretrained(folder)
            log.info(f"Done. The model is in {self.plan.directory.final}")

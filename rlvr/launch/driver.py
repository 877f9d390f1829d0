"""The process that runs the loop."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlvr.cluster.environment import prepare_node
from rlvr.engines.kept_servers import KeptServers
from rlvr.errors import BudgetError, DamagedCheckpointError, RunError, explained, first_line
from rlvr.launch.claim import claim
from rlvr.loops.finding import find_loop
from rlvr.runs.checkpoints import seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.tracking.follower import followed
from rlvr.tracking.terminal import logging_to
from rlvr.utils.exits import exit_as_error
from rlvr.utils.standstill import excused

log = logging.getLogger(__name__)

Work = Callable[[], Coroutine[Any, Any, bool | None]]
"""Runs a stage of training, and returns whether the whole run has ended. Or it runs an evaluation."""


def run_here(plan: Plan) -> None:
    """Run in this process. Bad input is refused before the run directory is touched."""
    if "SLURM_JOB_ID" in os.environ:  # an interactive allocation
        prepare_node()
    driver = Driver(plan)
    driver.prepare()
    with explained(plan.directory.path), claim(plan) as unfinished:
        if unfinished:
            with reported(plan.directory, Status()):
                driver.run()


class Driver:
    """Runs an evaluation, or a run's stages one after another.

    Each stage starts from a checkpoint with a new trainer, and so does a stage that has to start over. The
    vLLM servers go on from one to the next.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._servers = KeptServers()
        self._work: Work | None = None
        self._suspect: Path | None = None
        """A checkpoint that has failed to load once."""

    def prepare(self) -> None:
        """Make the evaluation, or the stage that the run has reached. This is where torch is imported."""
        from rlvr.runtime.stage import TrainingStage
        from rlvr.runtime.standalone_eval import StandaloneEval

        plan = self._plan
        if plan.config.eval.only:
            seed_random(plan.config.seed)
            self._work = StandaloneEval(plan).run
            return
        loop = find_loop(plan.template, plan.config)
        seed_random(plan.config.seed)
        self._work = partial(TrainingStage(plan.current_stage(), self._servers).train, loop)

    def run(self) -> None:
        """Run to the end."""
        with closing(self._servers):
            while not self._run_stage():
                self._work = None  # A trainer's memory must be free before the next is made.
                gc.collect()

    def _run_stage(self) -> bool:
        """Run one stage, or as much of it as goes. Return whether the whole run has ended."""
        if not self._work:
            self.prepare()
        assert self._work
        try:
            with exit_as_error():  # Whichever task calls `exit`, asyncio raises it here.
                ended = asyncio.run(self._work())
            return ended or self._plan.config.eval.only
        except BudgetError as error:
            self._lower_budget(error.budget)
        except DamagedCheckpointError as error:
            if not self._can_do_without(error.checkpoint):
                raise
            self._retry_or_set_aside(error)
        return False

    def _lower_budget(self, budget: int) -> None:
        """Give the next trainer smaller micro-batches."""
        log.warning(f"Out of memory in the update: resuming with train.micro_batch_tokens={budget}.")
        config = self._plan.config
        smaller = config.train.model_copy(update={"micro_batch_tokens": budget})
        self._plan = replace(self._plan, config=config.model_copy(update={"train": smaller}))

    def _can_do_without(self, checkpoint: Path) -> bool:
        """Tell whether the run may go on without a damaged checkpoint, and ask nobody."""
        config = self._plan.config
        is_own = checkpoint.parent == self._plan.directory.checkpoints.resolve()
        if not config.requeue.enabled or not is_own:
            return False
        # Without its only checkpoint, a run starts over. That is cheap only if it is the first.
        steps = self._plan.checkpoints.steps()
        return len(steps) > 1 or steps[0] <= config.checkpoint.every

    def _retry_or_set_aside(self, error: DamagedCheckpointError) -> None:
        """Move a checkpoint out of the way once it has failed twice, and say so in the status."""
        if error.checkpoint != self._suspect:  # The disk, the network or another rank may have been at fault.
            self._suspect = error.checkpoint
            log.warning(f"{error.finding} It is read once more.")
            with excused():
                time.sleep(self._plan.config.compute.disk_delay_seconds)
            return

        self._suspect = None
        directory = self._plan.directory
        moved = self._plan.checkpoints.set_aside(error.checkpoint)
        warning = f"{error.finding} It is now {moved.name}, and the run goes on without it."
        log.warning(warning)
        Status.read(directory).with_warning(warning).write(directory.own)


@contextmanager
def reported(directory: RunDirectory, status: Status) -> Iterator[None]:
    """Keep the run's log and its status, and upload its records."""
    replace(status, state="running", detail="").write(directory.own)
    state = "finished"
    detail = ""
    try:
        with explained(directory.path), logging_to(directory.own / "logs" / "run.log"), followed(directory):
            yield
    except (KeyboardInterrupt, asyncio.CancelledError):
        state = "stopped"
        raise
    except BaseException as error:
        state = "failed"
        detail = str(error) if isinstance(error, RunError) else first_line(error)
        raise
    finally:
        replace(Status.read(directory), state=state, detail=detail).write(directory.own)

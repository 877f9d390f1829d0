"""The process that runs the loop."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rlvr.cluster.environment import prepare_node
from rlvr.errors import BudgetError, RunError, explained, first_line
from rlvr.launch.claim import claim
from rlvr.runs.checkpoints import seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.tracking.follower import followed
from rlvr.tracking.terminal import logging_to

log = logging.getLogger(__name__)

Work = Callable[[], Coroutine[Any, Any, None]]


def run_here(plan: Plan) -> None:
    """Run in this process. Bad input is refused before the run directory is touched."""
    if "SLURM_JOB_ID" in os.environ:  # an interactive allocation
        prepare_node()
    prepared = [prepare(plan)]
    with explained(plan.directory.path), claim(plan) as unfinished:
        if unfinished:
            with reported(plan.directory, Status()):
                drive(plan, prepared.pop())


def prepare(plan: Plan) -> Work:
    """Make the evaluation, or the stage that the run has reached. This is where torch is first imported."""
    from rlvr.runtime import stage as loop
    from rlvr.runtime import standalone_eval as assessment

    seed_random(plan.config.seed)
    if plan.config.eval.only:
        return assessment.StandaloneEval(plan).run
    if plan.config.supervised:
        return partial(loop.train, loop.SupervisedRun(plan), loop.supervise)
    return partial(loop.train, loop.ReinforcedRun(plan.current_stage()), loop.reinforce)


def drive(plan: Plan, work: Work) -> None:
    """Run to the end. Each stage starts from a checkpoint, as do sharded ranks that ran out of memory."""
    while True:
        try:
            asyncio.run(work())
            if plan.config.eval.only or plan.checkpoints.steps()[-1] == plan.config.train.steps:
                return
        except BudgetError as error:
            log.warning(
                f"Out of memory in the update: resuming with train.micro_batch_tokens={error.budget}."
            )
            smaller = plan.config.train.model_copy(update={"micro_batch_tokens": error.budget})
            plan = replace(plan, config=plan.config.model_copy(update={"train": smaller}))
        del work  # A trainer's memory must be free before the next is made.
        gc.collect()
        work = prepare(plan)


@contextmanager
def reported(directory: RunDirectory, status: Status) -> Iterator[None]:
    """Keep the run's log and its status, and upload its records."""
    replace(status, state="running", detail="").write(directory.own)
    state, detail = "finished", ""
    try:
        with explained(directory.path), logging_to(directory.own / "logs" / "run.log"), followed(directory):
            yield
    except (KeyboardInterrupt, asyncio.CancelledError):
        state = "stopped"
        raise
    except BaseException as error:
        state, detail = "failed", str(error) if isinstance(error, RunError) else first_line(error)
        raise
    finally:
        replace(Status.read(directory), state=state, detail=detail).write(directory.own)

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
from rlvr.loops.finding import find_loop
from rlvr.runs.checkpoints import seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.tracking.follower import followed
from rlvr.tracking.terminal import logging_to
from rlvr.utils.exits import exit_as_error

log = logging.getLogger(__name__)

Work = Callable[[], Coroutine[Any, Any, bool | None]]
"""Runs a stage of training, and returns whether the whole run has ended. Or it runs an evaluation."""


def run_here(plan: Plan) -> None:
    """Run in this process. Bad input is refused before the run directory is touched."""
    if "SLURM_JOB_ID" in os.environ:  # an interactive allocation
        prepare_node()
    # In a list, so that no variable here keeps the first stage's trainer alive during the second.
    prepared = [prepare(plan)]
    with explained(plan.directory.path), claim(plan) as unfinished:
        if unfinished:
            with reported(plan.directory, Status()):
                drive(plan, prepared.pop())


def prepare(plan: Plan) -> Work:
    """Make the evaluation, or the stage that the run has reached. This is where torch is first imported."""
    from rlvr.runtime.stage import TrainingStage
    from rlvr.runtime.standalone_eval import StandaloneEval

    if plan.config.eval.only:
        seed_random(plan.config.seed)
        return StandaloneEval(plan).run
    loop = find_loop(plan.template, plan.config)
    seed_random(plan.config.seed)
    return partial(TrainingStage(plan.current_stage()).train, loop)


def drive(plan: Plan, work: Work) -> None:
    """Run to the end. Each stage starts from a checkpoint, as do sharded ranks that ran out of memory."""
    while True:
        try:
            with exit_as_error():  # Whichever task calls `exit`, asyncio raises it here.
                ended = asyncio.run(work())
            if ended or plan.config.eval.only:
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

"""The process that runs the loop: on this machine, or as the first task of a SLURM job."""

import asyncio
import logging
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlvr.cluster.environment import environment_changes, prepare_node
from rlvr.cluster.nodes import serve_node
from rlvr.cluster.wrappers import image_of
from rlvr.errors import BudgetError, RunError, explained, first_line
from rlvr.plan import Plan
from rlvr.runs.checkpoints import seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.tracking.terminal import logging_to

if TYPE_CHECKING:
    from rlvr.run import Run

log = logging.getLogger(__name__)


def run_here(plan: Plan) -> None:
    """Train in this process. Bad input is refused before the run directory is touched."""
    if "SLURM_JOB_ID" in os.environ:  # an interactive allocation
        prepare_node()
    run = _prepare(plan)
    with explained(plan.directory.path), plan.claim() as unfinished:
        if unfinished:
            with _reported(plan.directory, Status()):
                _train(run)


def _prepare(plan: Plan) -> "Run":
    """Make the run, which is where torch is first imported."""
    from rlvr.run import Run

    seed_random(plan.config.seed)
    return Run(plan)


def _train(run: "Run") -> None:
    """Run the loop. Sharded ranks that run out of memory start again from the last checkpoint."""
    from rlvr.loop import train

    while True:
        try:
            return asyncio.run(train(run))
        except BudgetError as error:
            log.warning(
                f"Out of memory in the update: resuming with train.micro_batch_tokens={error.budget}."
            )
            smaller = run.config.train.model_copy(update={"micro_batch_tokens": error.budget})
        run = _prepare(replace(run.plan, config=run.config.model_copy(update={"train": smaller})))


@dataclass(frozen=True)
class HeadJob:
    """What SLURM runs on each node. The plan, which may hold secrets, is in the private `folder`."""

    folder: Path
    live: Path

    def __call__(self) -> None:
        """Drive the run from the first node, and run its jobs on the others."""
        prepare_node()
        if node := int(os.environ["SLURM_NODEID"]):
            serve_node(node, self.live)
            return
        signal.signal(
            signal.SIGTERM, signal.SIG_DFL
        )  # submitit ignores it, and there is nothing to save yet.
        try:
            with logging_to():
                self._drive(pickle.loads((self.folder / "plan.pickle").read_bytes()))
        except RunError as error:
            sys.exit(f"error: {error}")
        except asyncio.CancelledError:
            sys.exit("Stopped. To resume, run the command that launched this job again.")

    def _drive(self, plan: Plan) -> None:
        """Train, once the launcher or this job's earlier life has let go of the run directory."""
        with plan.directory.locked(patience=120):
            status = Status.read(plan.directory)
            if not status.job or status.job.id != os.environ["SLURM_JOB_ID"]:
                raise RunError("A later launch has taken this run over, so this job leaves it alone.")
            with _reported(plan.directory, status):
                self._note_environment(plan)
                _train(_prepare(plan))

    def _note_environment(self, plan: Plan) -> None:
        """Warn, in the log and in the status, if packages or the image have changed since the launch."""
        record, image = self.folder / "environment.json", image_of(plan.config.compute)
        if changes := environment_changes(record, image, Path(sys.prefix)):
            log.warning(warning := f"The environment has changed since the launch: {', '.join(changes)}")
            replace(Status.read(plan.directory), warnings=[warning]).write(plan.directory)


@contextmanager
def _reported(directory: RunDirectory, status: Status) -> Iterator[None]:
    """Keep the run's log and its status."""
    replace(status, state="running", detail="").write(directory)
    state, detail = "finished", ""
    try:
        with explained(directory.path), logging_to(directory.logs / "run.log"):
            yield
    except (KeyboardInterrupt, asyncio.CancelledError):
        state = "stopped"
        raise
    except BaseException as error:
        state, detail = "failed", str(error) if isinstance(error, RunError) else first_line(error)
        raise
    finally:
        replace(Status.read(directory), state=state, detail=detail).write(directory)

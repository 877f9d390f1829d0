"""The job that a launch submits: the driver on its first node, and the driver's jobs on the others."""

import asyncio
import logging
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.children import children_name
from rlvr.cluster.environment import environment_changes, prepare_node
from rlvr.cluster.lease import renewed
from rlvr.cluster.nodes import serve_node
from rlvr.cluster.requeue import Requeuer
from rlvr.cluster.wrappers import image_of
from rlvr.errors import LostError, RunError
from rlvr.launch.driver import drive, prepare, reported
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import owned, take_over
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.tracking.terminal import logging_to

log = logging.getLogger(__name__)

KEPT_WARNINGS = 5


@dataclass(frozen=True)
class HeadJob:
    """What SLURM runs on each node. The plan, which may hold secrets, is in the private `folder`."""

    folder: Path
    live: Path

    def __call__(self) -> None:
        """Do this node's part."""
        prepare_node()
        if node := int(os.environ["SLURM_NODEID"]):
            serve_node(node, self.live)
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it; there is nothing to save yet.
        try:
            with logging_to():
                self._live(pickle.loads((self.folder / "plan.pickle").read_bytes()))
        except RunError as error:
            sys.exit(f"error: {error}")
        except asyncio.CancelledError:
            sys.exit("Stopped. Unless SLURM requeues this job, run the command that launched it to resume.")

    def _live(self, plan: Plan) -> None:
        """Take the run over from the launcher or an earlier life, train, and requeue if that is wanted."""
        directory, life = plan.directory, slurm.JobAttempt.current()
        take_over(directory, life, plan.config.compute.disk_delay_seconds)
        with owned(directory, life, patience=120), renewed(plan.lease, lambda: _end_if_deposed(directory)):
            status = Status.read(directory)
            if not status.job or status.job.id != life.job:
                raise RunError("A later launch has taken this run over, so this job leaves it alone.")
            if status.children:
                with suppress(RunError):  # They end with their lease anyway.
                    slurm.cancel_named(status.children)
            record = directory.own / self.folder.relative_to(directory.path) / "attempts.json"
            requeuer = Requeuer(plan.config.requeue, status.job, record, plan.progress)
            try:
                with reported(directory, replace(status, children=children_name())), requeuer.life():
                    self._note_environment(plan)
                    return drive(plan, prepare(plan))
            except (Exception, asyncio.CancelledError) as error:
                if not _prepare_requeue(plan, requeuer, error):
                    raise
        requeuer.requeue()
        return None

    def _note_environment(self, plan: Plan) -> None:
        """Warn, in the log and in the status, if packages or the image have changed since the launch."""
        record, image = self.folder / "environment.json", image_of(plan.config.compute)
        if changes := environment_changes(record, image, Path(sys.prefix)):
            log.warning(warning := f"The environment has changed since the launch: {', '.join(changes)}")
            _with_warning(Status.read(plan.directory), warning).write(plan.directory.own)


def _prepare_requeue(plan: Plan, requeuer: Requeuer, error: BaseException) -> bool:
    """Decide whether the job is requeued after `error`, and put that in the status."""
    directory, crashed = plan.directory, isinstance(error, Exception)
    if directory.stop_request.exists() or (isinstance(error, RunError) and not isinstance(error, LostError)):
        return False
    status = Status.read(directory)
    try:
        if not requeuer.is_wanted(crashed=crashed, warning_seconds=plan.config.compute.warning_seconds):
            return False
    except RunError as refusal:
        log.warning(refusal)
        replace(status, state="failed", detail=f"{refusal}\n{status.detail}".strip()).write(directory.own)
        return False
    if crashed:
        log.warning(error if isinstance(error, RunError) else "".join(traceback.format_exception(error)))
        status = _with_warning(status, f"Requeued after a crash: {status.detail.splitlines()[0]}")
    log.info("Requeueing.")
    replace(status, state="queued", detail="requeued").write(directory.own)
    return True


def _with_warning(status: Status, warning: str) -> Status:
    """Add a warning to a status."""
    return replace(status, warnings=list(dict.fromkeys([*status.warnings, warning]))[-KEPT_WARNINGS:])


def _end_if_deposed(directory: RunDirectory) -> None:
    """End at once if the run has another owner. Ranks and servers end with us."""
    with suppress(OSError):  # A disk that does not answer proves nothing.
        if not directory.own.is_symlink():
            print("The run has a new owner, so this life of the job ends.", file=sys.stderr, flush=True)
            os._exit(1)

"""The head job, which a launch submits: the driver on its first node, and the driver's jobs on the others.

SLURM may start this job many times. Each attempt takes the run over from the one before, resumes from the
newest checkpoint, and decides at its end whether there is to be another.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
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
LOCK_WAIT_SECONDS = 120
"""The launcher owns the run until it has stored the job's id, and the job may start before that."""


@dataclass(frozen=True)
class HeadJob:
    """The function that SLURM runs on each node of the head job.

    submitit pickles it beside the log. So it holds only paths, and not the plan, which may have secrets.
    """

    folder: Path
    """The private folder `jobs/N/`, with the pickled plan and the snapshot of the code."""
    live: Path
    """The run's `live/` folder, where the other nodes find the driver's requests."""

    def __call__(self) -> None:
        """Run the driver on the first node, and serve the driver on any other."""
        prepare_node()
        node = int(os.environ["SLURM_NODEID"])
        if node != 0:
            serve_node(node, self.live)
            return

        # submitit ignores SIGTERM. Until the run handles it there is nothing to save, so it may end the job.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            with logging_to():
                plan = pickle.loads((self.folder / "plan.pickle").read_bytes())
                self._run_attempt(plan)
        except RunError as error:
            sys.exit(f"error: {error}")
        except asyncio.CancelledError:
            sys.exit("Stopped. Unless SLURM requeues this job, run the command that launched it to resume.")

    def _run_attempt(self, plan: Plan) -> None:
        """Take the run over from the launcher or an earlier attempt, train, and requeue if that is wanted."""
        directory = plan.directory
        attempt = slurm.JobAttempt.current()
        take_over(directory, attempt, plan.config.compute.disk_delay_seconds)

        with (
            owned(directory, attempt, patience=LOCK_WAIT_SECONDS),
            renewed(plan.lease, check=partial(_exit_if_taken_over, directory)),
        ):
            status = Status.read(directory)
            if not status.job or status.job.id != attempt.job:
                raise RunError("A later launch has taken this run over, so this job leaves it alone.")

            # The last attempt's children may still be queued: its reaper does not start after a requeue.
            if status.children:
                with suppress(RunError):  # They end with their lease anyway.
                    slurm.cancel_named(status.children)
            new_status = replace(status, children=children_name())

            # The counts are in this launch's own folder, so a launch by hand starts them over.
            record = directory.own / self.folder.relative_to(directory.path) / "attempts.json"
            requeuer = Requeuer(plan.config.requeue, status.job, record, plan.progress)
            try:
                with reported(directory, new_status), requeuer.job_attempt():
                    self._warn_of_environment_changes(plan)
                    drive(plan, prepare(plan))
                    return
            except (Exception, asyncio.CancelledError) as error:
                if not _prepare_requeue(plan, requeuer, error):
                    raise

        # This has SLURM kill us, so it comes last: the status is stored, and the run is free.
        requeuer.requeue()

    def _warn_of_environment_changes(self, plan: Plan) -> None:
        """Warn, in the log and in the status, if packages or the image have changed since the launch."""
        record = self.folder / "environment.json"
        changes = environment_changes(record, image_of(plan.config.compute), Path(sys.prefix))
        if not changes:
            return

        warning = f"The environment has changed since the launch: {', '.join(changes)}"
        log.warning(warning)
        status = _with_warning(Status.read(plan.directory), warning)
        status.write(plan.directory.own)


def _prepare_requeue(plan: Plan, requeuer: Requeuer, error: BaseException) -> bool:
    """Decide whether the job is requeued after `error`, store that in the status, and return it."""
    directory = plan.directory
    if directory.stop_request.exists():  # The user ran `rlvr stop`.
        return False
    if isinstance(error, RunError) and not isinstance(error, LostError):
        return False  # Until the user mends it, another attempt would meet the same error.

    crashed = isinstance(error, Exception)  # A signal arrives as CancelledError, which is no Exception.
    status = Status.read(directory)
    try:
        if not requeuer.should_requeue(crashed=crashed, warning_seconds=plan.config.compute.warning_seconds):
            return False
    except RunError as refusal:
        log.warning(refusal)
        detail = f"{refusal}\n{status.detail}".strip()
        replace(status, state="failed", detail=detail).write(directory.own)
        return False

    # The error is not raised again, so this is the only word of it that the user gets.
    if crashed:
        if isinstance(error, RunError):
            log.warning(error)
        else:
            log.warning("".join(traceback.format_exception(error)))
        status = _with_warning(status, f"Requeued after a crash: {status.detail.splitlines()[0]}")

    log.info("Requeueing.")
    replace(status, state="queued", detail="requeued").write(directory.own)
    return True


def _with_warning(status: Status, warning: str) -> Status:
    """Return a status with one more warning. It keeps only the last few, and each of them once."""
    distinct = list(dict.fromkeys([*status.warnings, warning]))
    return replace(status, warnings=distinct[-KEPT_WARNINGS:])


def _exit_if_taken_over(directory: RunDirectory) -> None:
    """End this process at once if the run has another owner. Its ranks and servers end with it."""
    with suppress(OSError):  # A disk that does not answer proves nothing.
        if not directory.own.is_symlink():
            print("The run has a new owner, so this attempt of the job ends.", file=sys.stderr, flush=True)
            os._exit(1)  # This is the lease's thread, where `sys.exit` would end only the thread.

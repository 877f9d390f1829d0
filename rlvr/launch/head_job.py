"""The head job, which a launch submits: the driver on its first node, and the driver's jobs on the others.

This may be started many times. Each attempt takes the run over from the one before, resumes from the newest
checkpoint, and says how it has ended. `rlvr.recovery.supervisor` then decides whether there is to be another.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlvr.cluster import lease, slurm
from rlvr.cluster.child_records import children_name
from rlvr.cluster.environment import environment_changes, prepare_node
from rlvr.cluster.nodes import serve_node
from rlvr.cluster.wrappers import image_of
from rlvr.errors import DiskFullError, RunError, TransientError, disk_full, first_line, full_path
from rlvr.launch.driver import Driver, reported
from rlvr.launch.sizes import as_allocated
from rlvr.recovery import disk
from rlvr.recovery.attempts import Attempts, Ending, saved_work
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import owned, take_over
from rlvr.runs.status import Status
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.tracking.terminal import logging_to
from rlvr.utils.standstill import Standstill

log = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 120
"""The launcher owns the run until it has stored the job's id, and the job may start before that."""
REQUEUES_PER_ATTEMPT = 10
"""So many starts of any kind are allowed for each of `requeue.max_attempts`.

Preemption is not the run's fault, so it does not count as a failure. But it looks the same as a crash that
takes the node down, which must not be repeated for ever.
"""


@dataclass(frozen=True)
class HeadJob:
    """The function that SLURM runs on each node of the head job.

    submitit pickles it beside the log. So it holds only paths, and not the plan, which may have secrets.
    """

    folder: Path
    """The private folder `jobs/N/`, with the pickled plan and the snapshot of the code."""
    live: Path
    """The run's `live/` folder, where the other nodes find the driver's requests."""
    requeues: bool
    """Whether another attempt follows one that is stuck. If not, a main thread that waits is left to wait."""

    def __call__(self) -> None:
        """Run the driver on the first node, and serve the driver on any other."""
        prepare_node()
        node = int(os.environ["SLURM_NODEID"])
        if node != 0:
            serve_node(node, self.live)
            return

        # submitit ignores SIGTERM. Until the run handles it there is nothing to save, so it may end the job.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        Interrupts.listen_for_time_limit()
        try:
            with logging_to(), lease.every_interval(partial(self._renew_lease, Standstill())):
                plan = pickle.loads((self.folder / "plan.pickle").read_bytes())
                self._run_attempt(plan)
        except RunError as error:
            sys.exit(f"error: {error}")
        except asyncio.CancelledError:
            sys.exit("Stopped. Unless this job is requeued, run the command that launched it to resume.")

    def _renew_lease(self, standstill: Standstill) -> None:
        """Show the supervisor and the replicas that the driver runs, unless its main thread is stuck."""
        if not self.requeues or standstill.look() == 0:
            lease.renew(self.folder / lease.LEASE_FILE)

    def _run_attempt(self, plan: Plan) -> None:
        """Take the run over from the launcher or an earlier attempt, train, and say how that has ended."""
        directory = plan.directory
        attempt = slurm.JobAttempt.current()
        take_over(directory, attempt, plan.config.compute.disk_delay_seconds)

        with (
            owned(directory, attempt, patience=LOCK_WAIT_SECONDS),
            lease.every_interval(partial(_exit_if_taken_over, directory)),
        ):
            status = Status.read(directory)
            if not status.job or status.job.id != attempt.job:
                raise RunError("A later launch has taken this run over, so this job leaves it alone.")

            try:
                with reported(directory, replace(status, children=children_name())):
                    self._train(plan)
            except (Exception, asyncio.CancelledError) as error:
                _ending_of(error, directory).write(self.folder)
                raise

    def _train(self, plan: Plan) -> None:
        """Run to the end on what the job has been given."""
        attempts = self._count_attempt(plan)
        self._warn_of_environment_changes(plan)

        config = as_allocated(plan.config)
        if config.compute.ranks < plan.config.compute.ranks:
            _warn(plan, f"It has started on {config.compute.ranks} of {plan.config.compute.ranks} GPUs.")
        if attempts.short_of_room:
            _warn(
                plan, "The disk is short of room, so the oldest checkpoint goes before a new one is written."
            )
        Driver(replace(plan, config=config, short_of_room=attempts.short_of_room)).run()

    def _count_attempt(self, plan: Plan) -> Attempts:
        """Bring the counts of attempts up to date, and refuse an attempt that would be in vain."""
        directory = plan.directory
        attempts = Attempts.read(self.folder)
        attempts.note_work(saved_work(directory, eval_only=plan.config.eval.only))

        max_starts = REQUEUES_PER_ATTEMPT * plan.config.requeue.max_attempts
        if attempts.requeues >= max_starts:
            raise RunError(
                f"The job has started {max_starts} times without a new checkpoint. "
                "Lower checkpoint.every, or choose a partition with less preemption, and launch it again."
            )
        if attempts.waits_for_room and not disk.has_room_to_train(directory):
            raise disk_full(directory.path)

        attempts.waits_for_room = False
        attempts.write(self.folder)
        return attempts

    def _warn_of_environment_changes(self, plan: Plan) -> None:
        """Warn if packages or the image have changed since the launch."""
        record = self.folder / "environment.json"
        changes = environment_changes(record, image_of(plan.config.compute), Path(sys.prefix))
        if changes:
            _warn(plan, f"The environment has changed since the launch: {', '.join(changes)}")


def _ending_of(error: BaseException, directory: RunDirectory) -> Ending:
    """Tell what an error means for the next attempt."""
    if directory.stop_request.exists():
        return Ending("stopped")
    if isinstance(error, asyncio.CancelledError):
        return Ending("signal")

    # Deleting checkpoints is no cure for any other disk, such as the node's own.
    without_room = full_path(error)
    if without_room and without_room.resolve().is_relative_to(directory.path):
        return Ending("full disk", str(error))
    if isinstance(error, TransientError | DiskFullError):
        return Ending("crash", str(error))
    if isinstance(error, RunError):
        return Ending("mistake", str(error))
    return Ending("crash", first_line(error))


def _warn(plan: Plan, warning: str) -> None:
    """Put a warning in the log and in the status."""
    log.warning(warning)
    Status.read(plan.directory).with_warning(warning).write(plan.directory.own)


def _exit_if_taken_over(directory: RunDirectory) -> None:
    """End this process at once if the run has another owner. Its ranks and servers end with it."""
    with suppress(OSError):  # A disk that does not answer proves nothing.
        if not directory.own.is_symlink():
            print("The run has a new owner, so this attempt of the job ends.", file=sys.stderr, flush=True)
            os._exit(1)  # This is a thread, where `sys.exit` would end only the thread.

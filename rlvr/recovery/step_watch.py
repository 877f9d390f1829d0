"""Wait for the head job's step to end, and end it if its driver is frozen or its time is up.

Silence is counted in this module's own ticks. So a job that SLURM has suspended as a whole is not taken for
a frozen one when it goes on.
"""

import logging
import math
import select
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rlvr.cluster import slurm
from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.lease import LEASE_FILE, LeaseReader
from rlvr.cluster.resizing import postpone_shrinking
from rlvr.cluster.stacks import StackCollector
from rlvr.errors import RunError
from rlvr.recovery.attempts import Ending
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import has_later_owner

log = logging.getLogger(__name__)

TICK = 1.0
START_SECONDS = 60
"""The extra time that a driver has for its first sign of life, which comes after its wrapper and imports."""
EXIT_SECONDS = 60
"""How long aborted processes may take to go. One that is stuck in a GPU's driver never does."""
STACK_SECONDS = 5
"""How long an aborted process may take to print its stack, once the driver has gone."""
VERDICT_SECONDS = 300
"""How long the supervisor may take to act on an attempt's end, besides any wait for room on the disk."""
LAST_SECONDS = 10
"""A job that is still running so long before its time limit is requeued without saving."""
LONGEST_SLEEP_SECONDS = 3600
"""The time that is left is asked for again after this long, since it may be infinite, or be changed."""
RETRY_SECONDS = 10

KILLED = Ending(
    "killed",
    "The driver has ended without saying why. If its log shows no error it was killed, most often "
    "for lack of host memory: raise compute.memory_gb_per_gpu.",
)


class StepWatch:
    """Follows one attempt's step, whose end shows on this process's standard input.

    Args:
        folder: The launch's folder, `jobs/N/`, in which the driver renews its lease.
        directory: The run.
        compute: It has the time limits.
        requeues: Whether a job that is about to time out is requeued.
    """

    def __init__(
        self, folder: Path, directory: RunDirectory, compute: ComputeConfig, *, requeues: bool
    ) -> None:
        self._folder = folder
        self._directory = directory
        self._compute = compute
        self._requeues = requeues
        self._attempt = slurm.JobAttempt.current()

        self._silent_seconds = -START_SECONDS
        self._disk_has_answered = False
        self._is_out_of_time = False
        self._is_superseded = False
        self.step_has_ended = False
        self.stacks = ""
        """The stacks of a frozen attempt's processes."""

    def wait(self) -> Ending:
        """Return what can be seen from outside of how the attempt has ended."""
        # The disk or SLURM may not answer, and this thread has to go on counting.
        threading.Thread(target=self._follow_driver, daemon=True).start()
        if self._requeues:
            threading.Thread(target=self._follow_time_limit, daemon=True).start()
        if self._compute.min_gpus:
            threading.Thread(target=self._keep_size, daemon=True).start()

        limit = self._compute.hang_seconds + self._compute.disk_delay_seconds
        while not self._ends_within(TICK) and not self._is_superseded:
            # Where no other attempt would follow, the run had better sit out a disk that is away.
            if self._requeues or self._disk_has_answered:
                self._silent_seconds += TICK
            self._disk_has_answered = False
            if self._silent_seconds > limit or self._is_out_of_time:
                break

        threading.Thread(target=self._free_nodes_in_the_end, daemon=True).start()
        if self.step_has_ended or self._is_superseded:
            return KILLED
        if self._is_out_of_time:
            log.warning("Out of time, and not saved. Raise compute.warning_seconds.")
            return Ending("signal")
        return self._abort()

    def _free_nodes_in_the_end(self) -> None:
        """Give the nodes back if the supervisor is itself stuck, on a disk that no longer answers."""
        time.sleep(self._compute.hang_seconds + VERDICT_SECONDS)
        if slurm.patiently(self._attempt.is_running):
            command = ["scontrol", "requeue"] if self._requeues else ["scancel"]
            slurm.run([*command, self._attempt.job])

    def _ends_within(self, seconds: float, *, grace: float = 0) -> bool:
        """Wait for the step's end. Once it has come, clear away what the step has left on this node.

        Args:
            seconds: How long to wait for the end.
            grace: How long those processes then have to end by themselves.
        """
        readable, _, _ = select.select([sys.stdin], [], [], seconds)
        if readable:  # The script has written srun's exit status.
            self.step_has_ended = True
            self._kill_leftovers(grace)
        return self.step_has_ended

    def _abort(self) -> Ending:
        """Have every process of the step, on every node, print its stack and end."""
        if slurm.patiently(self._attempt.is_running):  # Or the signals would reach a later attempt.
            collector = StackCollector.from_now_on(self._directory.logs)
            with suppress(RunError):  # The step may just have ended.
                for name in ("CONT", "ABRT"):  # A stopped process would not handle the second.
                    slurm.run(["scancel", f"--signal={name}", self._attempt.job])
            self._ends_within(EXIT_SECONDS, grace=STACK_SECONDS)
            self.stacks = collector.collect()
        return Ending(
            "frozen",
            f"The driver stood still for {self._compute.hang_seconds:.0f} s. Each process's stack is in "
            "logs/run.log. If it was only slow, raise compute.hang_seconds.",
        )

    def _kill_leftovers(self, grace: float) -> None:
        """Kill the step's orphans, which would keep their GPUs. Only SLURM's cgroup plugin finds those."""
        if grace:
            psutil.wait_procs(self._leftovers(), timeout=grace)
        for process in self._leftovers():
            with suppress(psutil.Error):
                process.kill()

    def _leftovers(self) -> list[psutil.Process]:
        """List the step's processes on this node."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                if "SLURM_STEP_ID" in variables and slurm.JobAttempt.of(variables) == self._attempt:
                    found.append(process)
        return found

    def _follow_driver(self) -> None:
        """Note each renewal of the lease, and whether a later attempt has taken the run over."""
        lease = LeaseReader(self._folder / LEASE_FILE)
        while True:
            time.sleep(TICK)
            if lease.has_changed():
                self._silent_seconds = 0.0
            with suppress(OSError):
                self._is_superseded = has_later_owner(self._directory, self._attempt)
                self._disk_has_answered = True

    def _follow_time_limit(self) -> None:
        """Note when the job is in its last seconds. After a timeout, nothing would requeue it."""
        job = slurm.SlurmJob.current()
        while not self._is_out_of_time:
            try:
                entry = job.queue_entry()
            except RunError:  # The controller is down, which does not stop the job.
                time.sleep(RETRY_SECONDS)
                continue

            seconds_left = entry.seconds_left if entry else math.inf
            self._is_out_of_time = seconds_left <= LAST_SECONDS
            time.sleep(max(0, min(seconds_left - LAST_SECONDS, LONGEST_SLEEP_SECONDS)))

    def _keep_size(self) -> None:
        """Keep putting off the job that shrinks this one, so that it starts only once this one waits."""
        seconds = self._compute.shrink_after_minutes * 60
        while True:
            with suppress(RunError, OSError):
                postpone_shrinking(self._folder, seconds)
            time.sleep(max(TICK, seconds / 4))

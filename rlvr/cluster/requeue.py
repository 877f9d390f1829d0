"""Put the head job back in the queue, for as long as the run makes progress.

SLURM requeues a job by itself only after preemption or a lost node. After its time limit or a crash, the job
has to ask. Starts and failures are counted in a file, since each attempt of the job is a new process, and
the counts start over whenever the run has saved more work.
"""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.config import RequeueConfig
from rlvr.errors import RunError
from rlvr.utils.files import read_json, write_text

log = logging.getLogger(__name__)

LAST_SECONDS = 10
"""A job that is still running so long before its time limit is requeued without saving."""
EARLY_WARNING_SECONDS = 60
"""SLURM may send the time limit's signal so much earlier than it was asked to."""
LONGEST_SLEEP_SECONDS = 3600
"""The time that is left is asked for again after this long, since it may be infinite, or be changed."""
RETRY_SECONDS = 10
STARTS_PER_ATTEMPT = 10
"""So many starts of any kind are allowed for each of `requeue.max_attempts`.

Preemption is not the run's fault, so it does not count as a failure. But it looks the same as a crash that
takes the node down, which must not be repeated for ever.
"""
SKIP_STEP_IDS = (
    "for _ in $(seq $((${SLURM_RESTART_COUNT:-0} % 16))); do srun -N1 -n1 --cpu-bind=none true; done"
)
"""A line for the head's batch script, which runs empty steps so that the real one gets an unused id.

Step ids start over in each attempt of a job. The srun of an old attempt that wakes up on a lost node has
SLURM cancel the step with its id, and that would be the new attempt's.
"""


class Requeuer:
    """Decides whether the head job is requeued, and requeues it.

    Args:
        config: Whether to requeue at all, and how often without progress.
        job: The head job.
        record: The JSON file that keeps the counts from one attempt to the next.
        progress: Returns a number that changes whenever the run has saved more work.
    """

    def __init__(
        self, config: RequeueConfig, job: slurm.SlurmJob, record: Path, progress: Callable[[], int]
    ) -> None:
        self._config = config
        self._job = job
        self._record = record
        self._progress = progress

    @contextmanager
    def job_attempt(self) -> Iterator[None]:
        """Count a start, and requeue in the job's last seconds if the block has not ended by then."""
        max_starts = STARTS_PER_ATTEMPT * self._config.max_attempts
        starts = self._count("starts")
        if starts > max_starts:
            raise RunError(
                f"The job has started {max_starts} times without a new checkpoint. "
                "Lower checkpoint.every, or choose a partition with less preemption, and launch it again."
            )

        block_ended = threading.Event()
        if self._config.enabled:
            threading.Thread(target=self._requeue_before_limit, args=[block_ended], daemon=True).start()
        try:
            yield
        finally:
            block_ended.set()

    def should_requeue(self, *, crashed: bool, warning_seconds: float) -> bool:
        """Decide whether the attempt that is ending is followed by another, and count it if it failed.

        Args:
            crashed: Whether it ends with an exception, and not for a signal.
            warning_seconds: How long before the time limit SLURM was asked to send its signal.

        Raises:
            RunError: Too many attempts have failed without progress.
        """
        if not self._config.enabled:
            return False

        # A job that is no longer running was cancelled or preempted, and SLURM decides what becomes of it.
        entry = self._job.queue_entry()
        if not entry or entry.state != "RUNNING":
            return False

        timed_out = entry.seconds_left < warning_seconds + EARLY_WARNING_SECONDS
        progressed = read_json(self._record).get("step") != self._progress()
        if (crashed or timed_out) and not progressed:
            failures = self._count("failures")
            if failures >= self._config.max_attempts:
                cure = "Mend the error" if crashed else "Raise compute.time_limit_minutes"
                raise RunError(
                    f"{self._config.max_attempts} attempts have ended without a new checkpoint, "
                    f"so the job is not requeued again. {cure}, and launch it again."
                )
        return True

    def requeue(self) -> None:
        """Have SLURM end this attempt and queue the next. This process may be killed at any time after."""
        slurm.run(["scontrol", "requeue", self._job.id])

    def _count(self, name: str) -> int:
        """Add one to a count in the record, and return it. Progress since the last count clears them all."""
        counts = read_json(self._record)
        progress = self._progress()
        if counts.get("step") != progress:
            counts = {"step": progress}

        counts[name] = counts.get(name, 0) + 1
        write_text(self._record, json.dumps(counts))
        return counts[name]

    def _requeue_before_limit(self, block_ended: threading.Event) -> None:
        """Requeue a job that missed its warning, or is too slow to save. After a timeout, nothing would."""
        try:
            self._wait_for_last_seconds(block_ended)
            if not block_ended.is_set() and self.should_requeue(crashed=False, warning_seconds=0):
                log.warning("Out of time: requeueing without saving. Raise compute.warning_seconds.")
                self.requeue()
        except (RunError, OSError) as error:
            log.warning(error)

    def _wait_for_last_seconds(self, block_ended: threading.Event) -> None:
        """Return when the job is nearly out of time or has left the queue, or when the block has ended."""
        while not block_ended.is_set():
            try:
                entry = self._job.queue_entry()
            except RunError:  # The controller is down, which does not stop the job.
                block_ended.wait(RETRY_SECONDS)
                continue

            if not entry or entry.seconds_left <= LAST_SECONDS:
                return
            block_ended.wait(min(entry.seconds_left - LAST_SECONDS, LONGEST_SLEEP_SECONDS))

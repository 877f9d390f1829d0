"""Put the head job back in the queue, though not for ever."""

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
STARTS_PER_ATTEMPT = 10
"""Preemption is not the run's fault, but it looks the same as a crash that takes the node down."""
SKIP_STEP_IDS = (
    "for _ in $(seq $((${SLURM_RESTART_COUNT:-0} % 16))); do srun -N1 -n1 --cpu-bind=none true; done"
)
"""Step ids start over in each life, and an old life's srun that wakes up cancels the step with its id."""


class Requeuer:
    """Counts, in the file `record`, the starts and the failures since `saved_step` last changed."""

    def __init__(
        self, config: RequeueConfig, job: slurm.SlurmJob, record: Path, saved_step: Callable[[], int]
    ) -> None:
        self._config, self._job, self._record, self._saved_step = config, job, record, saved_step

    @contextmanager
    def life(self) -> Iterator[None]:
        """Count a start, and requeue in the job's last seconds if the block has not ended by then."""
        most = STARTS_PER_ATTEMPT * self._config.max_attempts
        if self._count("starts") > most:
            raise RunError(
                f"The job has started {most} times without a new checkpoint. "
                "Lower checkpoint.every, or choose a partition with less preemption, and launch it again."
            )
        over = threading.Event()
        if self._config.enabled:
            threading.Thread(target=self._beat_the_limit, args=[over], daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def is_wanted(self, *, crashed: bool, warning_seconds: float) -> bool:
        """Decide whether a life that is ending gets another. Raise if it has failed too often.

        A job that is no longer running was cancelled or preempted, and its fate is SLURM's.
        """
        seen = self._job.look() if self._config.enabled else None
        if not seen or seen.state != "RUNNING":
            return False
        timed_out = seen.seconds_left < warning_seconds + 60  # The warning can come a minute early.
        progressed = read_json(self._record).get("step") != self._saved_step()
        if (crashed or timed_out) and not progressed and self._count("failures") >= self._config.max_attempts:
            cure = "Mend the error" if crashed else "Raise compute.time_limit_minutes"
            raise RunError(
                f"{self._config.max_attempts} attempts have ended without a new checkpoint, "
                f"so the job is not requeued again. {cure}, and launch it again."
            )
        return True

    def requeue(self) -> None:
        """Have SLURM end this life and queue the next."""
        slurm.run(["scontrol", "requeue", self._job.id])

    def _count(self, name: str) -> int:
        """Add one to a count, and return it."""
        counts, step = read_json(self._record), self._saved_step()
        counts = counts if counts.get("step") == step else {"step": step}
        counts[name] = counts.get(name, 0) + 1
        write_text(self._record, json.dumps(counts))
        return counts[name]

    def _beat_the_limit(self, over: threading.Event) -> None:
        """Requeue a job that missed its warning, or is too slow to save: SLURM does not after a timeout."""
        try:
            while (seen := self._look_patiently(over)) and seen.seconds_left > LAST_SECONDS:
                if over.wait(min(seen.seconds_left - LAST_SECONDS, 3600)):
                    return
            if not over.is_set() and self.is_wanted(crashed=False, warning_seconds=0):
                log.warning("Out of time: requeueing without saving. Raise compute.warning_seconds.")
                self.requeue()
        except (RunError, OSError) as error:
            log.warning(error)

    def _look_patiently(self, over: threading.Event) -> slurm.Queued | None:
        """Look at the job, and wait out a controller that is down."""
        while not over.is_set():
            try:
                return self._job.look()
            except RunError:
                over.wait(LAST_SECONDS)
        return None

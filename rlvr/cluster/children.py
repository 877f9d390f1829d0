"""Jobs that the head job queues, and that must not outlive it.

They share a name, which is new in each life of the head. Three things end them, in case one cannot:
the head's batch script as it exits; a reaper, which SLURM starts when the head has ended; and the lease,
for a head that has lost its node and is back in the queue.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.environment import prepare_node
from rlvr.cluster.lease import wait_for_expiry
from rlvr.cluster.local import end_this_job
from rlvr.errors import RunError

log = logging.getLogger(__name__)

PREFIX = "rlvr-child-of-"
CANCEL_AT_EXIT = f"trap 'scancel --user=$UID --name={PREFIX}$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}' EXIT"
REAP = "trap '' TERM; scancel --user=$UID --name=$SLURM_JOB_NAME"
SLOWEST_POLL_SECONDS = 60


def children_name() -> str:
    """Name the children of this life of this job."""
    return f"{PREFIX}{slurm.JobAttempt.current()}"


def reaper_for(compute: ComputeConfig, user: SlurmUserConfig, logs: Path, head: str) -> Submission:
    """Describe the smallest possible job, which starts when the job `head` has ended."""
    small = ComputeConfig(
        gpus_per_node=0,
        cpus_per_gpu=1,
        memory_gb_per_gpu=1,
        partition=compute.partition,
        time_limit_minutes=5,
        sbatch={"dependency": f"afterany:{head}"},
    )
    return Submission(sbatch_options(small, user, f"{PREFIX}{head}") | {"use_srun": False}, "python3", logs)


@dataclass(frozen=True)
class _Task:
    """The child's side."""

    function: Callable[[], None]
    lease: Path
    lease_seconds: float

    def __call__(self) -> None:
        """Run the function while the lease holds."""
        prepare_node()
        threading.Thread(target=self._watch, daemon=True).start()
        self.function()

    def _watch(self) -> None:
        """End with the lease."""
        wait_for_expiry(self.lease, self.lease_seconds)
        print("The head job is gone, so this job ends.", flush=True)
        end_this_job()


class ChildJob:
    """A queued job, as of the last look at the queue."""

    def __init__(self, job: slurm.SlurmJob, cancel: Callable[[], object]) -> None:
        self.id, self.log, self.kill = job.id, Path(job.log), cancel
        self.running = True
        self.waiting = f"job {job.id} is submitted"

    def note(self, seen: slurm.Queued | None) -> None:
        """Take in what SLURM says."""
        self.running = bool(seen and seen.state != "COMPLETING")
        queued = seen and seen.state in ("PENDING", "CONFIGURING")
        self.waiting = f"job {self.id} is queued; {seen}" if queued else ""


class Children:
    """SLURM's commands run one at a time in a thread, so that a slow controller never blocks the run."""

    def __init__(self, reaper: Submission, lease: Path, lease_seconds: float) -> None:
        self._reaper, self._lease, self._lease_seconds = reaper, lease, lease_seconds
        self._name, self._jobs = children_name(), list[ChildJob]()
        self._thread = ThreadPoolExecutor(1, "slurm")
        self._poller: asyncio.Task[None] | None = None
        self._last_submission = 0.0

    async def submit(self, submission: Submission, function: Callable[[], None]) -> ChildJob:
        """Queue a function. The first one is preceded by the reaper."""
        if not self._poller:
            self._poller = asyncio.create_task(self._poll())
            self._thread.submit(self._submit_reaper)
        task = _Task(function, self._lease, self._lease_seconds)
        job = await asyncio.wrap_future(self._thread.submit(submission.named(self._name).submit, task))
        self._last_submission = time.monotonic()
        self._jobs.append(child := ChildJob(job, lambda: self._thread.submit(job.cancel)))
        return child

    async def close(self) -> None:
        """Cancel every child, and the reaper. Should that fail, the batch script tries again."""
        if self._poller:
            self._poller.cancel()
            self._thread.submit(slurm.cancel_named, self._name)
        self._thread.shutdown()

    def _submit_reaper(self) -> None:
        """Queue the reaper. Some sites take no job without a GPU."""
        try:
            self._reaper.named(self._name).submit_command(REAP)
        except RunError as error:
            log.warning(f"If this job loses its node, its queued jobs will stay until they start. {error}")

    async def _poll(self) -> None:
        """Look at the queue: often after a submission, and then less and less."""
        looked = time.monotonic()
        while True:
            await asyncio.sleep(1)
            gap = min(SLOWEST_POLL_SECONDS, (time.monotonic() - self._last_submission) / 10)
            if not (jobs := [job for job in self._jobs if job.running]) or time.monotonic() - looked < gap:
                continue
            self._jobs, looked = list(jobs), time.monotonic()
            try:
                seen = await asyncio.wrap_future(self._thread.submit(slurm.queue, self._name))
            except RunError as error:
                log.warning(error)
                continue
            for job in jobs:
                job.note(seen.get(job.id))

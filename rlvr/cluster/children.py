"""Jobs that the head job queues, such as vLLM replicas. None of them may outlive it.

SLURM does not tie one job to another, so the children share a name by which all can be cancelled at once.
The name is new in each attempt of the head job, so that an old attempt never cancels a new one's children.

A head job that ends in good order cancels them itself. Since it may be killed, three more things end them:

1. The head's batch script cancels them as it exits. That fails if the node is lost.
2. A reaper, a tiny job that SLURM starts once the head has ended, cancels them. It may have to wait in the
   queue, and it does not start if the head is requeued.
3. A child ends by itself when the head's lease runs out. That cannot reach a child that is still queued.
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
"""A line for the head's batch script. The name in it must be the one that `children_name` returns."""
REAP = "trap '' TERM; scancel --user=$UID --name=$SLURM_JOB_NAME"
"""The reaper's command. It has the children's name and so cancels itself too, which must not cut it short."""

FASTEST_POLL_SECONDS = 1
SLOWEST_POLL_SECONDS = 60
POLL_BACKOFF = 10
"""The time between two looks at the queue is the time since the last submission, divided by this."""


def children_name() -> str:
    """Return the name that all the children of the current job attempt have."""
    return f"{PREFIX}{slurm.JobAttempt.current()}"


def reaper_for(compute: ComputeConfig, user: SlurmUserConfig, logs: Path, head: str) -> Submission:
    """Describe the reaper: the smallest possible job, which starts when the job with id `head` has ended."""
    smallest = ComputeConfig(
        gpus_per_node=0,
        cpus_per_gpu=1,
        memory_gb_per_gpu=1,
        partition=compute.partition,
        time_limit_minutes=5,
        sbatch={"dependency": f"afterany:{head}"},
    )
    options = sbatch_options(smallest, user, f"{PREFIX}{head}")
    options["use_srun"] = False  # Its command is a line of shell, not a program.
    return Submission(options, "python3", logs)


@dataclass(frozen=True)
class _ChildMain:
    """What a child job runs: its function, for as long as the head job renews the lease."""

    function: Callable[[], None]
    lease: Path
    lease_seconds: float

    def __call__(self) -> None:
        """Call the function, while a thread watches the lease."""
        prepare_node()
        threading.Thread(target=self._end_with_lease, daemon=True).start()
        self.function()

    def _end_with_lease(self) -> None:
        """Wait for the lease to run out, and then kill this job."""
        wait_for_expiry(self.lease, self.lease_seconds)
        print("The head job is gone, so this job ends.", flush=True)
        end_this_job()


class ChildJob:
    """A child job as of the last look at the queue. It fits the `Job` protocol."""

    def __init__(self, job: slurm.SlurmJob, cancel: Callable[[], object]) -> None:
        self.id = job.id
        self.log = Path(job.log)
        self.kill = cancel
        self.running = True
        self.waiting = f"job {job.id} is submitted"

    def update(self, entry: slurm.QueueEntry | None) -> None:
        """Take in the job's entry in the queue, which is None once the job has left it."""
        # A completing job has ended, and SLURM is only clearing up after it.
        self.running = entry is not None and entry.state != "COMPLETING"

        if entry and entry.state in ("PENDING", "CONFIGURING"):
            self.waiting = f"job {self.id} is queued; {entry}"
        else:
            self.waiting = ""


class Children:
    """Submits the head job's children, follows them in the queue, and cancels them at the end.

    SLURM's commands run in one thread. So a slow controller never blocks the event loop, and the commands
    keep their order: the reaper is queued before any child, and the last cancellation comes after them all.

    Args:
        reaper: The job from `reaper_for`. It is only submitted if there is a child.
        lease: The file that the head job renews.
        lease_seconds: How long a child goes on without a renewal.
    """

    def __init__(self, reaper: Submission, lease: Path, lease_seconds: float) -> None:
        self._reaper = reaper
        self._lease = lease
        self._lease_seconds = lease_seconds
        self._name = children_name()
        self._jobs: list[ChildJob] = []
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="slurm")
        self._poller: asyncio.Task[None] | None = None
        self._last_submission = 0.0

    async def submit(self, submission: Submission, function: Callable[[], None]) -> ChildJob:
        """Queue a job that calls `function`. The first call also queues the reaper."""
        if not self._poller:
            self._poller = asyncio.create_task(self._poll())
            self._thread.submit(self._submit_reaper)

        main = _ChildMain(function, self._lease, self._lease_seconds)
        named = submission.named(self._name)
        job = await asyncio.wrap_future(self._thread.submit(named.submit, main))
        self._last_submission = time.monotonic()

        child = ChildJob(job, cancel=lambda: self._thread.submit(job.cancel))
        self._jobs.append(child)
        return child

    async def close(self) -> None:
        """Cancel every child, and the reaper. A failure is not raised, since the batch script tries again."""
        if self._poller:
            self._poller.cancel()
            self._thread.submit(slurm.cancel_named, self._name)
        self._thread.shutdown()

    def _submit_reaper(self) -> None:
        """Queue the reaper, or go on without one: some sites take no job without a GPU."""
        try:
            self._reaper.named(self._name).submit_command(REAP)
        except RunError as error:
            log.warning(f"If this job loses its node, its queued jobs will stay until they start. {error}")

    async def _poll(self) -> None:
        """Look at the queue often after a submission, and then less and less, to spare the controller."""
        last_poll = time.monotonic()
        while True:
            await asyncio.sleep(FASTEST_POLL_SECONDS)
            since_submission = time.monotonic() - self._last_submission
            interval = min(SLOWEST_POLL_SECONDS, since_submission / POLL_BACKOFF)
            is_due = time.monotonic() - last_poll >= interval
            if is_due and any(job.running for job in self._jobs):
                last_poll = time.monotonic()
                await self._update_jobs()

    async def _update_jobs(self) -> None:
        """Forget the children that have ended, and update the others from the queue."""
        self._jobs = [job for job in self._jobs if job.running]

        # A job that is submitted while we wait may be missing from the answer, and must not count as ended.
        jobs = list(self._jobs)
        try:
            entries = await asyncio.wrap_future(self._thread.submit(slurm.queue, self._name))
        except RunError as error:
            log.warning(error)  # A controller that is down says nothing about the jobs.
            return

        for job in jobs:
            job.update(entries.get(job.id))

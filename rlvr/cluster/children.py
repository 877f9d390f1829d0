"""Jobs that the head job queues, such as vLLM replicas. They outlast its attempts, but never the job itself.

SLURM does not tie one job to another, so the children share a name by which all can be cancelled at once.
Each stage and each attempt of the head takes over the children that it finds in the queue. Three things end
them with the head job:

1. The head's batch script cancels them as it exits, unless it is requeued. That fails if the node is lost.
2. A reaper, a tiny job that SLURM starts once the head has ended, cancels them. It may have to wait in the
   queue.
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
from typing import Any, TypeVar

from rlvr.cluster import slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.child_records import PREFIX, REAPER, SHRINKER, ChildRecord, ChildRecords, children_name
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.environment import prepare_node
from rlvr.cluster.lease import LEASE_FILE, wait_until_abandoned
from rlvr.cluster.local import end_this_job
from rlvr.errors import RunError

log = logging.getLogger(__name__)
T = TypeVar("T")

CANCEL_ALL = f"scancel --user=$UID --name={PREFIX}$SLURM_JOB_ID"
"""A command for the head's batch script. The name in it must be the one that `children_name` returns."""
REAP = "trap '' TERM; scancel --user=$UID --name=$SLURM_JOB_NAME"
"""The reaper's command. It has the children's name and so cancels itself too, which must not cut it short."""

ADMISSION = ("account", "qos", "partition", "reservation", "wckey", "comment")
"""The options of sbatch by which sites admit a job, whatever its size."""

FASTEST_POLL_SECONDS = 1
SLOWEST_POLL_SECONDS = 60
POLL_BACKOFF = 10
"""The time between two looks at the queue is the time since the last submission, divided by this."""


def one_cpu_job(head: ComputeConfig, minutes: int, **sbatch: str) -> ComputeConfig:
    """Return the resources of the smallest possible job that the head's partition would take."""
    inherited = {key: value for key, value in head.sbatch.items() if key in ADMISSION or value is False}
    return ComputeConfig(
        gpus_per_node=0,
        cpus_per_gpu=1,
        memory_gb_per_gpu=1,
        partition=head.partition,
        time_limit_minutes=minutes,
        sbatch=inherited | sbatch,
    )


def reaper_for(compute: ComputeConfig, user: SlurmUserConfig, logs: Path, head: str) -> Submission:
    """Describe the reaper: the smallest possible job, which starts when the job with id `head` has ended."""
    smallest = one_cpu_job(compute, minutes=5, dependency=f"afterany:{head}")
    options = sbatch_options(smallest, user, children_name(head))
    options["use_srun"] = False  # Its command is a line of shell, not a program.
    return Submission(options, "python3", logs)


def submit_reaper(reaper: Submission, records: ChildRecords) -> None:
    """Queue the reaper, or go on without one: some sites take no job without a GPU."""
    try:
        records.add(reaper.submit_command(REAP), ChildRecord(REAPER))
    except RunError as error:
        log.warning(f"If this job loses its node, its queued jobs will stay until they start. {error}")


def cancel_replicas(launch_folder: Path) -> None:
    """Cancel those of the current job's children that have GPUs."""
    for job, record in ChildRecords(launch_folder).in_queue().items():
        if record.slot not in (REAPER, SHRINKER):
            slurm.run(["scancel", job])


@dataclass(frozen=True)
class _ChildMain:
    """What a child job runs: its function, for as long as the head job renews the lease."""

    function: Callable[[], None]
    lease: Path
    lease_seconds: float
    head: slurm.SlurmJob

    def __call__(self) -> None:
        """Call the function, while a thread watches the lease."""
        prepare_node()
        threading.Thread(target=self._end_with_lease, daemon=True).start()
        self.function()

    def _end_with_lease(self) -> None:
        """Wait for the lease to run out, and then kill this job."""
        wait_until_abandoned(self.lease, self.lease_seconds, self.head)
        print("The head job is gone, so this job ends.", flush=True)
        end_this_job()


class ChildJob:
    """A child job as of the last look at the queue. It fits the `Job` protocol."""

    def __init__(self, job: slurm.SlurmJob, cancel: Callable[[], object], note: dict[str, Any]) -> None:
        self.note = note
        self.id = job.id
        self.log = Path(job.log)
        self.kill = cancel
        self.running = True
        self.waiting = f"job {job.id} is submitted"

    def update(self, entry: slurm.QueueEntry | None) -> None:
        """Take in the job's entry in the queue, which is None once the job has left it."""
        # A completing job has ended, and SLURM is only clearing up after it.
        self.running = entry is not None and entry.state != "COMPLETING"

        if entry and (entry.is_waiting or entry.state == "CONFIGURING"):
            self.waiting = f"job {self.id} is queued; {entry}"
        else:
            self.waiting = ""


class Children:
    """Submits the head job's children or takes them over, and follows them in the queue.

    SLURM's commands run in one thread. So a slow controller never blocks the event loop, and the commands
    keep their order: the reaper is queued before any child.

    Args:
        reaper: The job from `reaper_for`. It is only submitted if there is a child.
        launch_folder: The folder with the lease that the driver renews, and the children's records.
        lease_seconds: How long a child goes on without a renewal.
    """

    def __init__(self, reaper: Submission, launch_folder: Path, lease_seconds: float) -> None:
        self._reaper = reaper
        self._lease = launch_folder / LEASE_FILE
        self._lease_seconds = lease_seconds
        self._records = ChildRecords(launch_folder)
        self.folder = self._records.folder
        """A private folder for the children's files, which every attempt of the head job can find."""

        self._name = children_name()
        self._jobs: list[ChildJob] = []
        self._unclaimed: dict[str, ChildJob] | None = None
        """By their slots, the jobs from before that nobody has asked for yet. None until they are known."""
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="slurm")
        self._poller: asyncio.Task[None] | None = None
        self._last_submission = 0.0

    async def inherit(self, slot: str) -> ChildJob | None:
        """Return the job that an earlier stage or attempt has left in a slot. Call this before `submit`."""
        child = await self._in_thread(self._claim, slot)
        if child:
            self._follow(child)
        return child

    async def submit(
        self, slot: str, submission: Submission, function: Callable[[], None], note: dict[str, Any]
    ) -> ChildJob:
        """Queue a job that calls `function`. Whoever inherits it gets the `note`."""
        main = _ChildMain(function, self._lease, self._lease_seconds, slurm.SlurmJob.current())

        def submit_and_record() -> slurm.SlurmJob:
            job = submission.named(self._name).submit(main)
            self._records.add(job.id, ChildRecord(slot, job.log, note))
            return job

        child = self._child(await self._in_thread(submit_and_record), note)
        self._follow(child)
        return child

    async def close(self) -> None:
        """Stop following the children. They stay, for the next stage or attempt."""
        if self._poller:
            self._poller.cancel()
        self._thread.shutdown()

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in the thread for SLURM's commands."""
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _child(self, job: slurm.SlurmJob, note: dict[str, Any]) -> ChildJob:
        """Make the handle of a job."""
        return ChildJob(job, lambda: self._thread.submit(job.cancel), note)

    def _follow(self, child: ChildJob) -> None:
        """Keep a job's handle up to date."""
        self._jobs.append(child)
        self._last_submission = time.monotonic()
        if not self._poller:
            self._poller = asyncio.create_task(self._poll())

    def _claim(self, slot: str) -> ChildJob | None:
        """Take a slot's job from those that were there at the first call."""
        if self._unclaimed is None:
            self._unclaimed = self._take_stock()
        return self._unclaimed.pop(slot, None)

    def _take_stock(self) -> dict[str, ChildJob]:
        """Find the newest job of each slot, cancel all others, and queue the reaper if there is none."""
        self.folder.mkdir(exist_ok=True)
        by_slot = {}
        for job_id, record in reversed(self._records.in_queue().items()):
            job = slurm.SlurmJob(job_id, self._name, record.log)
            if record.slot and record.slot not in by_slot:
                by_slot[record.slot] = self._child(job, record.note)
            else:  # The head died between two of SLURM's commands.
                job.cancel()

        if REAPER not in by_slot:
            submit_reaper(self._reaper, self._records)
        return by_slot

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
            entries = await self._in_thread(slurm.queue, self._name)
        except RunError as error:
            log.warning(error)  # A controller that is down says nothing about the jobs.
            return

        for job in jobs:
            job.update(entries.get(job.id))

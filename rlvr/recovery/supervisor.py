"""The process beside the head job's `srun`, which decides what follows each attempt.

The batch script runs it, outside the job's step. So it outlives a driver that is killed, and whatever ends
that step's other processes. It imports no torch, and takes little memory.

| the attempt | with `requeue=on` |
|---|---|
| crashed, was killed or froze | starts again in the same allocation; if that fails too, it is requeued |
| saved for SLURM's warning, or ran out of time | is requeued |
| ran out of disk space | frees what it can, and waits for room, soon without its GPUs |
| was stopped by the user, or met a mistake | is the last |
"""

import logging
import os
import shutil
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.children import cancel_replicas
from rlvr.cluster.config import ComputeConfig, RequeueConfig
from rlvr.cluster.logs import log_tail
from rlvr.errors import RunError
from rlvr.recovery import disk
from rlvr.recovery.attempts import Attempts, Ending, saved_work
from rlvr.recovery.batch_script import FINISHED, GIVEN_UP, START_AGAIN
from rlvr.recovery.step_watch import StepWatch
from rlvr.runs.config import CheckpointConfig
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import State, Status
from rlvr.tracking.terminal import logging_to

log = logging.getLogger("rlvr.recovery.supervisor")  # `__name__` is `__main__`.

EARLY_WARNING_SECONDS = 60
"""SLURM may send the time limit's signal so much earlier than it was asked to."""
FAILURES_IN_PLACE = 1
"""After more failures without progress than this, the nodes may be at fault, so the job asks for others."""
FULL_DISKS_IN_PLACE = 2
"""The first full disk may be somebody else's doing, and after the second the run keeps fewer checkpoints."""
ROOM_POLLS = 20
LONGEST_DISK_DELAY = 3600
"""The most seconds that a job stays out of the queue between two looks at a full disk."""


class Supervisor:
    """Watches one attempt of the head job. Its methods return the exit status for the batch script.

    Args:
        folder: The launch's folder, `jobs/N/`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._directory = RunDirectory(folder.parents[1])
        self._attempt = slurm.JobAttempt.current()
        self._job = slurm.SlurmJob.current()

        config = self._directory.stored_config()
        self._compute = ComputeConfig(**config["compute"])
        self._requeue = RequeueConfig(**config["requeue"])
        self._checkpoint = CheckpointConfig(**config["checkpoint"])
        self._eval_only = config["eval"]["only"]

    def run(self) -> int:
        """Wait for the attempt's end, and act on it."""
        watch = StepWatch(self._folder, self._directory, self._compute, requeues=self._requeue.enabled)
        seen = watch.wait()

        status = Status.read(self._directory)
        is_ours = status.job is not None and status.job.id == self._job.id
        if is_ours and status.state == "finished":
            shutil.rmtree(self._folder / "children", ignore_errors=True)  # It has the replicas' secrets.
            return FINISHED
        # If the job was cancelled, preempted or given up for lost, SLURM decides what becomes of it.
        if not is_ours or not slurm.patiently(self._attempt.is_running):
            return GIVEN_UP

        with logging_to(self._directory.logs / "run.log"):
            if watch.stacks:
                log.warning(watch.stacks)
            ending = Ending.read(self._folder) or seen
            if ending.cause == "killed" and status.job:
                ending = replace(ending, message=f"{ending.message}\n{log_tail(Path(status.job.log))}")
            return self._decide(ending, can_restart=watch.step_has_ended)

    def _decide(self, ending: Ending, *, can_restart: bool) -> int:
        """Choose what follows an attempt that has not finished the run."""
        if ending.cause == "stopped" or self._directory.stop_request.exists():
            self._store("stopped", "")
            return GIVEN_UP
        if not self._requeue.enabled:
            if ending.cause == "frozen":
                self._store("failed", f"{ending.message} The same command resumes the run.")
            return GIVEN_UP

        attempts = Attempts.read(self._folder)
        progressed = attempts.note_work(saved_work(self._directory, eval_only=self._eval_only))
        # A full disk makes all kinds of things fail, and few of them say why.
        if ending.cause == "full disk" or not disk.has_room(self._folder):
            return self._after_full_disk(attempts, can_restart=can_restart)
        if ending.cause == "mistake":
            return GIVEN_UP

        crashed = ending.cause != "signal"
        timed_out = self._is_nearly_out_of_time()
        if (crashed or timed_out) and not progressed:
            attempts.failures += 1
        attempts.write(self._folder)

        if attempts.failures >= self._requeue.max_attempts:
            cure = "Mend the error" if crashed else "Raise compute.time_limit_minutes"
            return self._give_up(
                f"{self._requeue.max_attempts} attempts have ended without a new checkpoint, "
                f"so the job is not requeued again. {cure}, and launch it again.\n{ending.message}"
            )
        if not crashed:
            return self._queue_again()

        reason = ending.message.partition("\n")[0]
        log.warning(reason)
        warning = f"Started again after a crash: {reason}"
        if can_restart and not timed_out and attempts.failures <= FAILURES_IN_PLACE:
            return self._start_again(warning)
        return self._queue_again(warning)

    def _after_full_disk(self, attempts: Attempts, *, can_restart: bool) -> int:
        """Free what the run can spare, and wait for room: a little while here, and then in the queue."""
        deleted = disk.free_spare_room(self._directory, self._checkpoint)
        warning = f"The disk was full. The run deleted {', '.join(deleted) or 'its temporary files'}."
        log.warning(warning)

        was_waiting = attempts.waits_for_room
        if not was_waiting:
            attempts.full_disks += 1
        if attempts.full_disks > 1:
            attempts.short_of_room = True
        attempts.full_since = attempts.full_since or time.time()
        attempts.write(self._folder)

        waited = time.time() - attempts.full_since
        if waited > self._requeue.disk_wait_hours * 3600:
            return self._give_up(
                f"The disk of {self._directory.path} has been full for over requeue.disk_wait_hours. "
                "Its checkpoints are whole: free some space, and run the same command again."
            )

        worth_holding_gpus = can_restart and not was_waiting and attempts.full_disks <= FULL_DISKS_IN_PLACE
        if worth_holding_gpus and self._room_comes_soon():
            return self._start_again(warning)

        attempts.waits_for_room = True
        attempts.counted_from += 1  # This requeue is bounded by `disk_wait_hours` instead.
        attempts.write(self._folder)
        slurm.patiently(lambda: cancel_replicas(self._folder))
        delay = min(max(waited, self._compute.hang_seconds), LONGEST_DISK_DELAY)
        waiting = f"It waits, without GPUs, for room on the disk of {self._directory.path}."
        return self._queue_again(warning, waiting, delay)

    def _room_comes_soon(self) -> bool:
        """Wait up to `compute.hang_seconds` for room. A place in the queue is worth that much."""
        for _ in range(ROOM_POLLS):
            if self._is_nearly_out_of_time():
                return False
            # First the pause: whoever has filled the disk may be about to take what the run has freed.
            time.sleep(self._compute.hang_seconds / ROOM_POLLS)
            if disk.has_room_to_train(self._directory):
                return True
        return False

    def _is_nearly_out_of_time(self) -> bool:
        """Tell whether SLURM may have sent its one warning of the time limit."""
        entry = slurm.patiently(self._job.queue_entry)
        return not entry or entry.seconds_left < self._compute.warning_ahead + EARLY_WARNING_SECONDS

    def _start_again(self, warning: str) -> int:
        """Have the batch script run another attempt on the nodes that the job has."""
        log.info("Starting again in the same allocation.")
        self._store("queued", "starting again", warning)
        return START_AGAIN

    def _queue_again(self, warning: str = "", detail: str = "requeued", delay: float = 0) -> int:
        """Have SLURM end this attempt and queue the next, which starts no sooner than in `delay` seconds."""
        log.info(f"Requeueing. {detail}" if delay else "Requeueing.")
        self._store("queued", detail, warning)

        try:
            slurm.requeue_this_job(delay)
        except RunError as error:
            return self._give_up(f"The job could not be requeued ({error}). The same command resumes it.")
        return GIVEN_UP

    def _give_up(self, message: str) -> int:
        """End the run as failed."""
        log.warning(message.partition("\n")[0])
        self._store("failed", message.strip())
        return GIVEN_UP

    def _store(self, state: State, detail: str, warning: str = "") -> None:
        """Change the run's stored status."""
        status = replace(Status.read(self._directory), state=state, detail=detail)
        if warning:
            status = status.with_warning(warning)
        status.write(self._directory.path)


def main() -> None:
    """Supervise the attempt of the launch whose folder is the command's argument."""
    exit_status = 1
    try:
        with logging_to():
            exit_status = Supervisor(Path(sys.argv[1])).run()
    except Exception:
        traceback.print_exc()
    finally:
        # An ordinary exit would change the status if the log's disk is full, and wait for stuck threads.
        os._exit(exit_status)


if __name__ == "__main__":
    main()

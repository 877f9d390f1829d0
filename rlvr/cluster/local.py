"""Jobs on this machine, through submitit's local executor. None outlives the process that started it."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlvr.cluster import stacks
from rlvr.cluster.devices import CUDA, visible_gpu_variables

FOREVER_MINUTES = 10 * 365 * 24 * 60
"""submitit's local executor always has a time limit, which is two minutes by default."""
OWNER_POLL_SECONDS = 0.5
EXIT_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class JobSpec:
    """What a job runs. It is pickled beside the job's log, so it must hold no secret."""

    function: Callable[[], None]
    logs: Path
    """The folder for the job's pickle and output."""
    python: str | None = None
    """A shell command that stands for `python`. Left out, this process's own."""
    gpus: range | None = None
    """Which of the node's visible GPUs the job sees. Left out, all."""


def is_alive(process: psutil.Process) -> bool:
    """Tell whether a process still runs, and is not another that got its id."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill(processes: Iterable[psutil.Process]) -> None:
    """Kill those of the processes that are left."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def end_this_job() -> None:
    """Kill all that this process started, and then the process itself.

    Exiting would not do: vLLM's workers outlive their parent, and keep its GPUs.
    """
    this_process = psutil.Process()
    _kill([*this_process.children(recursive=True), this_process])


@dataclass(frozen=True)
class _JobMain:
    """What a local job runs: its function, on the right GPUs, for as long as the job's owner lives."""

    function: Callable[[], None]
    owner_pid: int
    gpu_variables: dict[str, str]

    def __call__(self) -> None:
        """Call the function, while a thread watches the owner."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        faulthandler.enable()  # for `LocalJob.abort`

        # submitit overwrites this variable with "", which hides the GPUs and makes vLLM expect Triton.
        os.environ.pop(CUDA, None)
        os.environ.update(self.gpu_variables)

        owner = psutil.Process(self.owner_pid)
        threading.Thread(target=self._end_with_owner, args=[owner], daemon=True).start()
        self.function()

    def _end_with_owner(self, owner: psutil.Process) -> None:
        """Wait for the owner to end, and then kill this job. An owner that was killed could not do that."""
        while is_alive(owner):
            time.sleep(OWNER_POLL_SECONDS)
        end_this_job()


class LocalJob:
    """A function that runs in a process of its own, with its output in a log file. Making one starts it.

    It does not react to Ctrl-C or SIGTERM. Those reach every process at once, and the driver still needs
    its jobs in order to save a checkpoint.
    """

    waiting = ""
    """A local job never waits in a queue."""

    def __init__(self, spec: JobSpec) -> None:
        import submitit

        main = _JobMain(spec.function, os.getpid(), visible_gpu_variables(spec.gpus))
        executor = submitit.LocalExecutor(spec.logs, python=spec.python)
        executor.update_parameters(timeout_min=FOREVER_MINUTES, stderr_to_stdout=True)

        # The job inherits the blocked signals, so it is safe from them even before Python has started.
        our_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self._job = executor.submit(main)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, our_mask)

        # A local job's id is the pid of submitit's controller, the parent of the job's own process.
        self._controller = psutil.Process(int(self._job.job_id))
        self._processes = {self._controller}
        self.log: Path = self._job.paths.stdout

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        self._remember_processes()
        return not self._job.done()

    def kill(self) -> None:
        """End the job and all that it started. submitit's own `cancel` leaves grandchildren alive."""
        self._remember_processes()
        _kill(self._processes)
        while not self._job.done():
            time.sleep(EXIT_POLL_SECONDS)

    def abort(self) -> None:
        """Have the job, and all that it started, print their stacks into its log and end."""
        self._remember_processes()
        stacks.abort(self._processes - {self._controller})

    def _remember_processes(self) -> None:
        """Add to the job's known processes, which cannot be found any more once their parent has died."""
        with suppress(psutil.NoSuchProcess):
            self._processes.update(self._controller.children(recursive=True))

"""Jobs on this machine, through submitit's local executor. None outlives the process that started it."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

FOREVER_MINUTES = 10 * 365 * 24 * 60


@dataclass(frozen=True)
class JobSpec:
    """What a job runs. It is pickled beside the job's log, so it must hold no secret."""

    function: Callable[[], None]
    logs: Path
    python: str | None = None
    """A shell command that stands for `python`; left out, this process's own."""
    gpus: range | None = None
    """Which of the node's GPUs the job sees; left out, all."""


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
    """Kill this process, and all that it started."""
    _kill([*psutil.Process().children(recursive=True), psutil.Process()])


@dataclass(frozen=True)
class _Task:
    """The job's side: it mends what the executor did to the environment, and watches its owner."""

    function: Callable[[], None]
    owner_pid: int
    visible_gpus: str | None

    def __call__(self) -> None:
        """Run the function."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # The executor sets "", which makes vLLM expect Triton.
        if self.visible_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus
        threading.Thread(target=self._watch, args=[psutil.Process(self.owner_pid)], daemon=True).start()
        self.function()

    def _watch(self, owner: psutil.Process) -> None:
        """End with the owner."""
        while is_alive(owner):
            time.sleep(0.5)
        end_this_job()


class LocalJob:
    """A function that runs in a process of its own, with its output in a log file.

    It is deaf to Ctrl-C and SIGTERM, which reach every process: the driver needs it in order to save.
    """

    waiting = ""

    def __init__(self, spec: JobSpec) -> None:
        import submitit

        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if spec.gpus is not None:
            names = visible.split(",") if visible else list(map(str, range(spec.gpus.stop)))
            visible = ",".join(names[spec.gpus.start : spec.gpus.stop])
        executor = submitit.LocalExecutor(spec.logs, python=spec.python)
        executor.update_parameters(timeout_min=FOREVER_MINUTES, stderr_to_stdout=True)
        # The job inherits the mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self._job = executor.submit(_Task(spec.function, os.getpid(), visible))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._controller = psutil.Process(int(self._job.job_id))
        self._processes = {self._controller}
        self.log: Path = self._job.paths.stdout

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        self._note_processes()
        return not self._job.done()

    def kill(self) -> None:
        """End the job and all that it started; submitit's own cancel leaves grandchildren alive."""
        self._note_processes()
        _kill(self._processes)
        while not self._job.done():
            time.sleep(0.01)

    def _note_processes(self) -> None:
        """Remember the job's processes, which cannot be found any more once their parent has died."""
        with suppress(psutil.NoSuchProcess):
            self._processes.update(self._controller.children(recursive=True))

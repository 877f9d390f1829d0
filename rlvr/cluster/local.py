"""Jobs on this machine, through submitit's local executor."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

FOREVER_MINUTES = 10 * 365 * 24 * 60


def is_alive(process: psutil.Process) -> bool:
    """Tell whether a process still runs, and is not another that got its id."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class LocalJob:
    """A function that runs in a process of its own, with its output in a log file."""

    def __init__(self, function: Callable[[], None], folder: Path) -> None:
        import submitit

        executor = submitit.LocalExecutor(folder)
        executor.update_parameters(timeout_min=FOREVER_MINUTES, stderr_to_stdout=True)
        self._job = executor.submit(function)
        self._controller = psutil.Process(int(self._job.job_id))
        self.log: Path = self._job.paths.stdout

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        return not self._job.done()

    def kill(self) -> None:
        """End the job and all that it started; submitit's own cancel leaves grandchildren alive."""
        processes = [self._controller]
        with suppress(psutil.NoSuchProcess):
            processes += self._controller.children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._job.done()  # Collects the controller's exit status.

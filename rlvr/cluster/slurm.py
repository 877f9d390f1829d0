"""Submit through submitit, and ask SLURM itself about jobs: `squeue` is right even without accounting."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.wrappers import in_container
from rlvr.errors import RunError

# The state of the submitting job, which would break or even re-run a child. The user's SBATCH_ defaults stay.
INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
VARIABLE_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
"""Where the SBATCH_ variable of an option has another name."""
TIME_LIMIT_SIGNAL = signal.SIGWINCH
"""Harmless to vLLM and to an image's mount, unlike SIGUSR2; and Apptainer passes it on, unlike SIGURG."""


def sbatch_options(compute: ComputeConfig, user: SlurmUserConfig, name: str) -> dict[str, Any]:
    """Return submitit's parameters for a job with one task on each node."""
    cpus = compute.cpus_per_gpu * compute.ranks_per_node
    gres = ":".join(filter(None, ["gpu", compute.gpu_type, str(compute.gpus_per_node)]))
    warning = f"{TIME_LIMIT_SIGNAL:d}@{min(compute.warning_seconds, compute.time_limit_minutes * 20)}"
    extra = {key: value for key, value in compute.sbatch.items() if value is not False}
    options = {
        "job_name": name,
        "partition": compute.partition,
        "account": user.account,
        "qos": user.qos,
        "time": compute.time_limit_minutes,
        "nodes": compute.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": cpus,
        "mem": f"{compute.memory_gb_per_gpu * compute.ranks_per_node}G",
        "gres": gres if compute.gpus_per_node else None,
        "wckey": None,
        "stderr_to_stdout": True,
        "srun_args": ["--kill-on-bad-exit=1", "--cpu-bind=none", "--export=ALL", f"--cpus-per-task={cpus}"],
        "additional_parameters": {"signal": warning} | extra,
    }
    return options | dict.fromkeys(options.keys() & compute.sbatch.keys())


@dataclass(frozen=True)
class Submission:
    """A batch job, ready to show, try or submit."""

    options: dict[str, Any]
    python: str
    logs: Path

    def script(self) -> str:
        """Return the sbatch script that `submit` would send."""
        return self._executor()._make_submission_file_text(self._executor()._submitit_command_str, "")

    def check(self) -> None:
        """Ask SLURM whether it would take the job, without submitting it."""
        with _clean_environment(self.options):
            _run(["sbatch", "--test-only"], self.script(), _refusal)

    def submit(self, function: Callable[[], None]) -> "SlurmJob":
        """Queue the job."""
        from submitit.core.utils import FailedJobError

        try:
            with _clean_environment(self.options), contextlib.redirect_stderr(io.StringIO()):
                job = self._executor().submit(function)
        except FailedJobError as error:
            raise RunError(_refusal(str(error))) from error
        return SlurmJob(job.job_id, self.options["job_name"], str(job.paths.stdout))

    def _executor(self) -> Any:
        """Make submitit's executor. It can write a script even where there is no SLURM."""
        import submitit

        class SlurmExecutor(submitit.SlurmExecutor):
            @classmethod
            def affinity(cls) -> int:
                return 1

        executor = SlurmExecutor(self.logs, python=self.python)
        executor.update_parameters(**self.options)
        return executor


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job. Its name guards against another job that has got the same id since."""

    id: str
    name: str
    log: str

    def state(self) -> tuple[str, str] | None:
        """Return the state and SLURM's reason or nodes, or None once the job has left the queue."""
        for line in _run(
            ["squeue", "--noheader", "--all", f"--name={self.name}", "--format=%i|%T|%R"]
        ).splitlines():
            job_id, state, reason = line.split("|", 2)
            if job_id == self.id:
                return state, reason
        return None

    def cancel(self) -> None:
        """Cancel the job, if it is still there."""
        if available() and self.state():
            _run(["scancel", self.id])


def available() -> bool:
    """Tell whether this machine has SLURM's commands."""
    return shutil.which("sbatch") is not None


def _refusal(reason: str) -> str:
    """Pass on why SLURM refused a job."""
    lines = [line.removeprefix("sbatch: error: ") for line in reason.strip().splitlines()]
    return (
        f"SLURM refused the job: {'; '.join(lines).rstrip('.')}. Check user.slurm.account, user.slurm.qos, "
        "compute.partition and compute.gpu_type; dry_run=true shows the script."
    )


def _run(command: Sequence[str], text: str = "", explain: Callable[[str], str] | None = None) -> str:
    """Run one of SLURM's commands, without the user's SQUEUE_ and SCANCEL_ filters, and return its output."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=120, env=environment
        )
    except FileNotFoundError as error:
        raise RunError(
            f"There is no {command[0]} here. Use a login node, or launch with compute=local."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise RunError(f"{command[0]} did not answer. Try again when SLURM is back.") from error
    if result.returncode:
        raise RunError(explain(result.stderr) if explain else f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


@contextlib.contextmanager
def _clean_environment(options: dict[str, Any]) -> Iterator[None]:
    """Hide the job and the container that we may be in, and the variables that would beat `options`."""
    saved = dict(os.environ)
    hidden = INHERITED + (("APPTAINER_", "SINGULARITY_") if in_container() else ())
    given = [key for key, value in (options | options["additional_parameters"]).items() if value is not None]
    beaten = {f"SBATCH_{VARIABLE_NAMES.get(key, key.upper())}" for key in [*given, "output", "error"]}
    for name in saved:
        if name in beaten or (name.startswith(hidden) and name not in KEPT):
            del os.environ[name]
    if host_path := os.environ.pop("RLVR_HOST_PATH", None):
        os.environ["PATH"] = f"{host_path}:{saved['PATH']}"
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)

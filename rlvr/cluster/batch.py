"""Batch jobs, written and submitted by submitit."""

import contextlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlvr.cluster import slurm
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.wrappers import in_container
from rlvr.errors import RunError

# The state of the submitting job, which would break or even re-run a child. The user's SBATCH_ defaults stay.
INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "RLVR_HOST_PATH")
KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
VARIABLE_NAMES = {
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE",
    "no_requeue": "REQUEUE",
    "requeue": "NO_REQUEUE",
}
"""Where the SBATCH_ variable that would beat an option has another name."""


def sbatch_options(
    compute: ComputeConfig, user: SlurmUserConfig, name: str, *, requeue: bool = False
) -> dict[str, Any]:
    """Return submitit's parameters for a job with one task on each node."""
    cpus = compute.cpus_per_gpu * compute.ranks_per_node
    gres = ":".join(filter(None, ["gpu", compute.gpu_type, str(compute.gpus_per_node)]))
    warning = f"{slurm.TIME_LIMIT_SIGNAL:d}@{min(compute.warning_seconds, compute.time_limit_minutes * 20)}"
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
        "additional_parameters": {"signal": warning, "requeue" if requeue else "no_requeue": True} | extra,
    }
    return options | dict.fromkeys(options.keys() & compute.sbatch.keys())


@dataclass(frozen=True)
class Submission:
    """A batch job, ready to show, try or submit."""

    options: dict[str, Any]
    python: str
    logs: Path
    section: str = "compute"
    """The part of the config that describes the job."""

    def named(self, name: str) -> "Submission":
        """Return the same job under another name."""
        return replace(self, options=self.options | {"job_name": name})

    def script(self, command: str | None = None) -> str:
        """Return the sbatch script that `submit` would send, or one that runs a shell command."""
        executor = self._executor()
        return executor._make_submission_file_text(command or executor._submitit_command_str, "")

    def check(self) -> None:
        """Ask SLURM whether it would take the job, without submitting it."""
        slurm.run([*self._sbatch(), "--test-only"], self.script(), self._refusal)

    def submit(self, function: Callable[[], None]) -> slurm.SlurmJob:
        """Queue a function."""
        from submitit.core.utils import FailedJobError

        self.logs.mkdir(0o700, parents=True, exist_ok=True)  # The script holds compute.setup.
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                job = self._executor().submit(function)
        except FailedJobError as error:
            raise RunError(self._refusal(str(error))) from error
        return slurm.SlurmJob(job.job_id, self.options["job_name"], str(job.paths.stdout))

    def submit_command(self, command: str) -> None:
        """Queue a shell command."""
        slurm.run(self._sbatch(), self.script(command), self._refusal)

    def _executor(self) -> Any:
        """Make submitit's executor. It can write a script even where there is no SLURM."""
        import submitit

        sbatch = self._sbatch

        class SlurmExecutor(submitit.SlurmExecutor):
            @classmethod
            def affinity(cls) -> int:
                return 1

            def _make_submission_command(self, submission_file_path: Path) -> list[str]:
                return [*sbatch(), str(submission_file_path)]

        executor = SlurmExecutor(self.logs, python=self.python)
        executor.update_parameters(**self.options)
        return executor

    def _sbatch(self) -> list[str]:
        """Call sbatch without the job and container that we may be in, or variables that beat `options`."""
        if not slurm.available():
            raise slurm.missing("sbatch")
        hidden = INHERITED + (("APPTAINER_", "SINGULARITY_") if in_container() else ())
        options = self.options | self.options["additional_parameters"]
        given = [key for key, value in options.items() if value is not None]
        beaten = {f"SBATCH_{VARIABLE_NAMES.get(key, key.upper())}" for key in [*given, "output", "error"]}
        unset = [n for n in os.environ if n in beaten or (n.startswith(hidden) and n not in KEPT)]
        path = [f"PATH={host}:{os.environ['PATH']}"] if (host := os.environ.get("RLVR_HOST_PATH")) else []
        return ["env", *(f"--unset={name}" for name in unset), *path, "sbatch"]

    def _refusal(self, reason: str) -> str:
        """Pass on why SLURM refused the job."""
        lines = [line.removeprefix("sbatch: error: ") for line in reason.strip().splitlines()]
        return (
            f"SLURM refused the job: {'; '.join(lines).rstrip('.')}. Check user.slurm.account, "
            f"user.slurm.qos, {self.section}.partition and {self.section}.gpu_type; "
            "dry_run=true shows the script."
        )

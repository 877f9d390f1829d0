"""Describe a SLURM batch job, and have submitit write and submit its script.

A job gets what its options say wherever it is submitted from: a login node, another job or a container.
"""

import contextlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlvr.cluster import slurm
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.devices import GPU_VARIABLES
from rlvr.cluster.wrappers import in_container
from rlvr.errors import RunError

JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "RLVR_HOST_", "RLVR_START")
"""The variables of the job that we may be in, which a job submitted from it must not inherit.

With the parent's memory, GPU or CPU-binding variables, the child's srun fails. With an array task's, the
child loads the parent's pickle and submits itself again without end.
"""
CONTAINER_PREFIXES = ("APPTAINER_", "SINGULARITY_")
"""With these, a child on the bare host would seem to be in the parent's container."""
KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
"""sbatch needs these to reach the controller. submitit's `clean_env` drops them, so it is not used."""
VARIABLE_NAMES = {
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE",
    "no_requeue": "REQUEUE",
    "requeue": "NO_REQUEUE",
}
"""For an option, the `SBATCH_` variable that overrides it, where that is not just its name in capitals."""


def sbatch_options(
    compute: ComputeConfig, user: SlurmUserConfig, name: str, *, requeue: bool = False
) -> dict[str, Any]:
    """Return submitit's parameters for a job with one task on each node.

    Args:
        compute: The job's resources.
        user: The account and QOS that pay for it.
        name: The job's name in the queue.
        requeue: Whether SLURM may start the job again after preemption or a lost node.
    """
    cpus = compute.cpus_per_gpu * compute.ranks_per_node
    srun_args = [
        "--kill-on-bad-exit=1",  # Otherwise one crashed task leaves the job running.
        "--cpu-bind=none",  # On some sites, binding fails in a job that another job submitted.
        "--export=ALL",  # srun would follow an sbatch that exports nothing, and lose the script's setup.
        f"--cpus-per-task={cpus}",  # SLURM 22.05's srun does not inherit this from sbatch.
    ]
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
        "gres": gres_of(compute),
        "wckey": None,  # submitit would fill in a key of its own.
        "stderr_to_stdout": True,
        "srun_args": srun_args,
        "additional_parameters": _additional_parameters(compute, requeue=requeue),
    }

    # An option in `compute.sbatch` takes the place of ours. submitit leaves out those that are None.
    for key in options.keys() & compute.sbatch.keys():
        options[key] = None
    return options


def gres_of(compute: ComputeConfig) -> str | None:
    """Return the value of `--gres`, or None for a job without GPUs."""
    if not compute.gpus_per_node:
        return None
    if compute.gpu_type:
        return f"gpu:{compute.gpu_type}:{compute.gpus_per_node}"
    return f"gpu:{compute.gpus_per_node}"


def _additional_parameters(compute: ComputeConfig, *, requeue: bool) -> dict[str, Any]:
    """Return the options that submitit passes to sbatch as they are, the user's own among them."""
    parameters: dict[str, Any] = {"signal": f"{slurm.TIME_LIMIT_SIGNAL:d}@{compute.warning_ahead}"}

    # One of the two is always given, since the default differs from site to site.
    if requeue:
        parameters["requeue"] = True
    else:
        parameters["no_requeue"] = True
    return parameters | compute.sbatch


@dataclass(frozen=True)
class Submission:
    """A batch job that is ready to be shown, checked or submitted."""

    options: dict[str, Any]
    """submitit's parameters, as from `sbatch_options`."""
    python: str
    """The shell command that stands for `python` in the job."""
    logs: Path
    """The folder for the job's script, pickle and output."""
    section: str = "compute"
    """The part of the config that describes the job, for the advice in a refusal."""

    def named(self, name: str) -> "Submission":
        """Return the same job under another name."""
        return replace(self, options=self.options | {"job_name": name})

    def script(self, command: str | None = None) -> str:
        """Return the sbatch script that `submit` would send, or one that runs a shell command."""
        executor = self._executor()
        return executor._make_submission_file_text(command or executor._submitit_command_str, "")

    def check(self) -> None:
        """Ask SLURM whether it would take the job, without submitting it. Raise `RunError` if not."""
        slurm.run([*self._sbatch_command(), "--test-only"], self.script(), self._explain_refusal)

    def submit(self, function: Callable[[], None]) -> slurm.SlurmJob:
        """Queue a job that calls a function. The function is pickled beside the log."""
        from submitit.core.utils import FailedJobError

        # Private, since the script holds compute.setup, which may export a secret.
        self.logs.mkdir(0o700, parents=True, exist_ok=True)
        try:
            # submitit prints sbatch's complaint besides raising it, and the user should see it once.
            with contextlib.redirect_stderr(io.StringIO()):
                job = self._executor().submit(function)
        except FailedJobError as error:
            raise RunError(self._explain_refusal(str(error))) from error
        return slurm.SlurmJob(job.job_id, self.options["job_name"], str(job.paths.stdout))

    def submit_command(self, command: str) -> str:
        """Queue a job that runs a shell command, and return its id."""
        self.logs.mkdir(0o700, parents=True, exist_ok=True)
        answer = slurm.run(
            [*self._sbatch_command(), "--parsable"], self.script(command), self._explain_refusal
        )
        return answer.split()[-1].partition(";")[0]  # A site's own notices may come first.

    def _executor(self) -> Any:
        """Make a submitit executor for this job, which calls sbatch in our way."""
        import submitit

        sbatch_command = self._sbatch_command
        removed = [key for key, value in self.options["additional_parameters"].items() if value is False]
        removed_lines = tuple(f"#SBATCH --{key.replace('_', '-')}=" for key in removed)

        class SlurmExecutor(submitit.SlurmExecutor):
            @classmethod
            def affinity(cls) -> int:
                return 1  # submitit refuses a machine without SLURM, where a dry run still shows the script.

            def _make_submission_command(self, submission_file_path: Path) -> list[str]:
                return [*sbatch_command(), str(submission_file_path)]

            def _make_submission_file_text(self, command: str, uid: str) -> str:
                # submitit has no way to leave out an option of its own, such as --signal.
                lines = super()._make_submission_file_text(command, uid).split("\n")
                return "\n".join(line for line in lines if not line.startswith(removed_lines))

        executor = SlurmExecutor(self.logs, python=self.python)
        executor.update_parameters(**self.options)
        return executor

    def _sbatch_command(self) -> list[str]:
        """Return the command that calls sbatch in a clean environment, which the job then inherits."""
        if not slurm.available():
            raise slurm.missing("sbatch")

        command = ["env"]
        for name in self._variables_to_unset():
            command.append(f"--unset={name}")

        # The container wrapper notes the host's PATH. The job starts on the host, and so needs that one.
        host_path = os.environ.get("RLVR_HOST_PATH")
        if host_path:
            command.append(f"PATH={host_path}:{os.environ['PATH']}")
        # Its srun may need the host's libraries too. They come last, since this sbatch runs in the image.
        host_libraries = os.environ.get("RLVR_HOST_LIBRARIES")
        if host_libraries:
            folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), host_libraries])
            command.append(f"LD_LIBRARY_PATH={':'.join(folders)}")
        return [*command, "sbatch"]

    def _variables_to_unset(self) -> list[str]:
        """List the variables of the job and container that we may be in, and those that override options."""
        prefixes = JOB_PREFIXES
        if in_container():
            prefixes += CONTAINER_PREFIXES

        # An SBATCH_ variable beats the script's #SBATCH line. The user's other SBATCH_ defaults stay.
        options = self.options | self.options["additional_parameters"]
        overriding = {"SBATCH_OUTPUT", "SBATCH_ERROR"}  # submitit sets these options itself.
        for key, value in options.items():
            if value is not None and value is not False:
                overriding.add(f"SBATCH_{VARIABLE_NAMES.get(key, key.upper())}")

        unset = []
        for name in os.environ:
            inherited = name.startswith(prefixes) and name not in KEPT_VARIABLES
            # SLURM sets only some of the variables for GPUs anew. Another of ours could overrule those.
            if inherited or name in overriding or name in GPU_VARIABLES:
                unset.append(name)
        return unset

    def _explain_refusal(self, reason: str) -> str:
        """Turn sbatch's complaint into a message that names the config keys to check."""
        lines = [line.removeprefix("sbatch: error: ") for line in reason.strip().splitlines()]
        complaint = "; ".join(lines).rstrip(".")
        return (
            f"SLURM refused the job: {complaint}. Check user.slurm.account, "
            f"user.slurm.qos, {self.section}.partition and {self.section}.gpu_type; "
            "dry_run=true shows the script."
        )

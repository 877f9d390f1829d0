"""The `compute`, `requeue`, `user` and `sweep` sections of the config."""

import getpass
import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from rlvr.utils.settings import Section

RESERVED_SBATCH_OPTIONS = {"job_name", "output", "error", "array", "nodes", "ntasks_per_node"}
"""A run finds its jobs by name and its logs by path, and expects one task on each of `compute.nodes`."""


def _normalize_sbatch_options(options: dict[str, str | int | bool]) -> dict[str, str | int | bool]:
    """Let `--mail-type` and `mail_type` be the same option, and refuse those that a run relies on."""
    options = {key.lstrip("-").replace("-", "_"): value for key, value in options.items()}
    if options.get("requeue") or options.get("no_requeue"):
        raise ValueError("requeue=on or requeue=off decides that. Remove it")

    reserved = sorted(options.keys() & RESERVED_SBATCH_OPTIONS)
    if reserved:
        raise ValueError(f"the run needs to set {reserved[0]} itself. Remove it")
    return options


SbatchOptions = Annotated[dict[str, str | int | bool], AfterValidator(_normalize_sbatch_options)]


class WrapperConfig(Section):
    """What each kind of job runs in: `venv`, `container`, or the path of a script like theirs."""

    head: str = "venv"
    """The job that SLURM starts. It holds the driver, with the agents and rewards."""
    trainer: str | None = None
    """The backprop ranks. Left out, they use the driver's Python."""
    vllm: str | None = None
    """The vLLM servers. Left out, they use the driver's Python, and replicas the head's wrapper."""
    sglang: str = "venv"
    """The SGLang servers. For them, `venv` means `compute.sglang_venv`."""


class ComputeConfig(Section):
    """The machines of a run. `compute=CLUSTER/PRESET` sets these."""

    scheduler: Literal["local", "slurm"] = "local"
    """`local` runs here and now; `slurm` submits a job and returns."""
    nodes: int = Field(default=1, ge=1)
    """Machines in the job."""
    gpus_per_node: int = Field(default=1, ge=0)
    """Each GPU gets a backprop rank. With `device=cpu` the ranks are the same, but use no GPU."""
    min_gpus: int | None = Field(default=None, ge=1)
    """The fewest GPUs, on all nodes together, with which a job that has to wait may start instead."""
    shrink_after_minutes: float = Field(default=10, gt=0)
    """With `min_gpus`, about how long the job waits for all its GPUs before it asks for fewer."""
    gpu_type: str | None = None
    """As in `--gres=gpu:TYPE:COUNT`."""
    gpu_memory_gb: PositiveFloat | dict[str, PositiveFloat] | None = None
    """Of each GPU as it is sold, or of each `gpu_type`. Left out, only this machine's GPUs are checked."""
    cpus_per_gpu: int = Field(default=8, ge=1)
    """For each GPU, or for the node if there is none."""
    memory_gb_per_gpu: int = Field(default=64, ge=1)
    """Host memory for each GPU, or for the node if there is none."""
    check_fit: bool = True
    """Refuse a launch that cannot fit by the estimate of `dry_run`. With `false`, it is only warned of."""
    partition: str | None = None
    """Left out, the cluster's default."""
    time_limit_minutes: int = Field(default=180, ge=1)
    """The job saves shortly before this, and stops or with `requeue=on` queues again."""
    warning_seconds: int = Field(default=300, ge=0)
    """How long before the time limit to start saving. At most a third of the limit is used."""
    disk_delay_seconds: float = Field(default=60, ge=0)
    """The longest that one node takes to see what another did on the shared disk. NFS's default is 60."""
    hang_seconds: float = Field(default=600, ge=1)
    """A job's driver or a backprop rank is lost if it stands still, or holds others up, for so long."""
    sbatch: SbatchOptions = Field(default_factory=dict)
    """More options for sbatch, such as `{constraint: ib, exclude: node7}`. `false` removes one of ours."""
    setup: list[str] = Field(default_factory=list)
    """Shell lines that the job runs first, such as `module load apptainer`."""
    scratch: str | None = None
    """Runs and download caches go under this folder. `$USER` and other variables are expanded."""
    model_folder: str | None = None
    """The site's own copies of models, which are used before the hub."""
    wrappers: WrapperConfig = WrapperConfig()
    venv: str | None = None
    """For the `venv` wrapper. Left out, `$RLVR_VENV`, or else the environment that launched the run."""
    sglang_venv: str | None = None
    """SGLang's own virtual environment. Left out, `$RLVR_SGLANG_VENV`, or else `.venv-sglang`."""
    image: str | None = None
    """For the `container` wrapper. Left out, `$RLVR_IMAGE`."""
    binds: list[str] = Field(default_factory=list)
    """More folders for the container to see, besides the run, the model and the working folder."""

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        """Refuse several nodes without a scheduler to provide them."""
        if self.scheduler == "local" and self.nodes > 1:
            raise ValueError("several nodes need SLURM. Choose a preset with compute=CLUSTER/PRESET")
        return self

    @model_validator(mode="after")
    def _check_min_gpus(self) -> Self:
        """Refuse a range of GPUs that is empty, or that options of the user's own would overrule."""
        if self.min_gpus is None or self.scheduler == "local":
            return self
        gpus = self.nodes * self.gpus_per_node
        if self.min_gpus > gpus:
            raise ValueError(f"min_gpus={self.min_gpus} is more than the job's {gpus} GPU(s). Lower it")
        for option, value in self.sbatch.items():
            leaves_memory_to_site = option == "mem" and value is False
            if option.startswith(("gres", "gpus", "cpus", "mem", "ntasks")) and not leaves_memory_to_site:
                raise ValueError(
                    f"min_gpus cannot shrink a job whose size sbatch.{option} sets. Remove either"
                )
        return self

    @property
    def warning_ahead(self) -> int:
        """The seconds before the time limit at which SLURM is asked to send its warning."""
        third_of_limit = self.time_limit_minutes * 60 // 3
        return min(self.warning_seconds, third_of_limit)

    @property
    def gpu_gb(self) -> float | None:
        """The memory of each of the job's GPUs in GB, or None if the config does not tell."""
        if not isinstance(self.gpu_memory_gb, dict):
            return self.gpu_memory_gb
        if any(option.startswith(("gres", "gpus")) for option in self.sbatch):
            return None  # These replace our own option, and may name another type.
        return self.gpu_memory_gb.get(self.gpu_type or "")

    @property
    def ranks_per_node(self) -> int:
        """The number of trainer ranks on each node: one for each GPU, or one if there is no GPU."""
        return max(1, self.gpus_per_node)

    @property
    def ranks(self) -> int:
        """The number of trainer ranks on all nodes, which is torch's world size."""
        return self.nodes * self.ranks_per_node


class RequeueConfig(Section):
    """Whether the head job is queued again when it ends early. `requeue=on` and `requeue=off` set this."""

    enabled: bool = False
    """Go on after the time limit, preemption, a crash, a freeze, a full disk or a damaged checkpoint."""
    max_attempts: int = Field(default=3, ge=1)
    """Give up after so many crashes or time limits without a new checkpoint."""
    disk_wait_hours: float = Field(default=72, gt=0)
    """Give up if a full disk has kept the run from a new checkpoint for so long."""
    keep_replicas_minutes: float = Field(default=30, ge=0)
    """How long replicas keep their GPUs, idle, for a head job that is on its way back."""


class SlurmUserConfig(Section):
    """What a user's jobs are charged to, and who hears of their end."""

    account: str | None = Field(default=None, strict=False, coerce_numbers_to_str=True)
    """As in `--account`."""
    qos: str | None = None
    """As in `--qos`."""
    mail: str | None = Field(default=None, pattern=r"^\S+$")
    """The address to which SLURM writes when a run has finished, is stopped or gives up."""


class UserConfig(Section):
    """Personal settings, from `configs/user.yaml` and then `~/.config/rlvr/user.yaml`."""

    slurm: SlurmUserConfig = SlurmUserConfig()
    compute: str | None = None
    """The preset for commands that have no `compute=`."""


class SweepConfig(Section):
    """How `--multirun` uses a cluster."""

    max_running: int = Field(default=4, ge=1)
    """The most runs of a sweep that run at once."""


def expand_path(path: str) -> Path:
    """Expand the variables and the `~` in a path from the config, and make it absolute.

    `$USER` works even where that variable is not set.
    """
    if "$USER" in path:
        path = path.replace("$USER", getpass.getuser())
    return Path(os.path.expandvars(path)).expanduser().absolute()

"""What a run has: by its preset, or on this machine. All sizes are in bytes, and None is unknown."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from rlvr.cluster.config import ComputeConfig, expand_path
from rlvr.cluster.devices import CUDA, HIP, ROCR, torch_is_for_amd
from rlvr.cluster.node_facts import NodeFacts, note_amd_gpus
from rlvr.config.schema import Config
from rlvr.engines.config import ReplicaConfig, VllmConfig
from rlvr.launch.estimate.needs import GIB
from rlvr.runs.directory import RunDirectory

SLURM_UNITS = {"K": 2**10, "M": 2**20, "": 2**20, "G": 2**30, "T": 2**40}
NVIDIA_SMI_SECONDS = 20
NO_GPUS = ("", "-1")
"""The values of a variable such as `CUDA_VISIBLE_DEVICES` that hide every GPU."""


@dataclass(frozen=True)
class Limits:
    """The memory and the disk space that a run has, with one choice of `compute`."""

    compute: ComputeConfig
    on_gpus: bool = True
    local_gpu: int | None = None
    """The memory of this machine's GPUs, for a run that stays here."""
    disk: int | None = None
    """What the run directory may grow to."""

    def on(self, compute: ComputeConfig) -> "Limits":
        """Return the limits with another choice of `compute`."""
        return replace(self, compute=compute)

    @property
    def gpu(self) -> int | None:
        """The memory of each of the head job's GPUs."""
        if not self.on_gpus:
            return None
        size = self.compute.gpu_gb
        return int(size * GIB) if size else self.local_gpu

    @property
    def host(self) -> int | None:
        """The memory of each of the head job's nodes."""
        if self.compute.scheduler == "local":
            return psutil.virtual_memory().total
        return asked_memory(self.compute)

    def gpu_of(self, replica: ReplicaConfig) -> int | None:
        """Return the memory of a replica's GPUs."""
        head = self.compute
        if head.scheduler == "local" or not self.on_gpus:
            return self.gpu

        job = replica.compute(head, VllmConfig())
        # Without a type, the partition or a constraint decides which GPUs a job gets.
        may_go_elsewhere = not job.gpu_type and (replica.partition or replica.sbatch)
        is_like_head = job.gpu_type == head.gpu_type and not may_go_elsewhere
        # A single size is only that of the head job's GPUs. A mapping has one for each type.
        if not is_like_head and not isinstance(head.gpu_memory_gb, dict):
            return None
        return int(job.gpu_gb * GIB) if job.gpu_gb else None


def asked_memory(compute: ComputeConfig) -> int | None:
    """Return the memory that a job asks SLURM for on each node. `compute.sbatch` beats our own option."""
    cpus = compute.cpus_per_gpu * compute.ranks_per_node
    for option, times in [("mem_per_gpu", compute.ranks_per_node), ("mem_per_cpu", cpus), ("mem", 1)]:
        match = re.fullmatch(r"(\d+)([KMGT]?)B?", str(compute.sbatch.get(option)).upper())
        if match:
            size = times * int(match[1]) * SLURM_UNITS[match[2]]
            return size or None  # To SLURM, 0 means all that the node has.

    if "mem" in compute.sbatch:  # It is switched off or in a form that we cannot read.
        return None
    return compute.memory_gb_per_gpu * compute.ranks_per_node * GIB


def local_gpu_memory() -> int | None:
    """Return the memory of this machine's largest GPU, without starting CUDA."""
    if torch_is_for_amd():
        facts = NodeFacts()
        if all(os.environ.get(name) not in NO_GPUS for name in (CUDA, HIP, ROCR)):
            note_amd_gpus(facts)
        return max(facts.gpu_bytes, default=None)

    if not shutil.which("nvidia-smi") or os.environ.get(CUDA) in NO_GPUS:
        return None

    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=NVIDIA_SMI_SECONDS
        )
        return max(int(mebibytes) for mebibytes in result.stdout.split()) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def room_on_disk(config: Config, directory: RunDirectory) -> int | None:
    """Return what the run directory may grow to: the free space, and what it holds already."""
    scratch = config.compute.scratch
    if scratch and not config.run.dir and not os.path.isdir(expand_path(scratch)):  # noqa: PTH112 - never raises
        return None  # This is not the cluster.

    # The directory may not exist yet. Its nearest parent that does is on the same disk.
    for folder in [directory.path, *directory.path.parents]:
        with suppress(OSError):
            usage = shutil.disk_usage(folder)
            # Some network disks report no size at all.
            return usage.free + _already_written(directory) if usage.total else None
    return None


def _already_written(directory: RunDirectory) -> int:
    """Return the size of the files that the estimate counts, and that an earlier launch has written."""
    size = 0
    for folder in [directory.checkpoints, directory.final, directory.path / "episodes", directory.live]:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(OSError):  # A job that is still running may delete it.
                    size += Path(parent, name).lstat().st_size
    return size

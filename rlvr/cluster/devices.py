"""Tell AMD's GPUs from NVIDIA's, and set the variables that choose which of them a process sees.

NVIDIA has one such variable. AMD has two layers: `ROCR_VISIBLE_DEVICES` picks GPUs from the machine, and
`HIP_VISIBLE_DEVICES`, or else `CUDA_VISIBLE_DEVICES`, then counts from 0 among those. So with all three set
to "2,3", as SLURM leaves them by default, no GPU is visible.
"""

import os
from pathlib import Path

from rlvr.cluster.node_facts import NodeFacts, note_torch

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
OPENCL = "GPU_DEVICE_ORDINAL"
"""SLURM sets this one too. It is in the same layer as HIP's."""
GPU_VARIABLES = (CUDA, HIP, ROCR, OPENCL)

AMD_DEVICE = Path("/dev/kfd")
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def torch_is_for_amd() -> bool:
    """Tell whether this Python's torch is a ROCm build, without importing it."""
    facts = NodeFacts()
    note_torch(facts)
    return facts.torch_hip is not None


def on_amd() -> bool:
    """Tell whether this machine's GPUs are AMD's."""
    if not AMD_DEVICE.exists():
        return False
    # A machine with both drivers often has NVIDIA's cards, and graphics in AMD's processor.
    return not NVIDIA_DEVICE.exists() or torch_is_for_amd()


def reconcile_visible_gpus() -> None:
    """Make the variables that a job got from SLURM agree, so that it sees exactly its own GPUs."""
    if not on_amd():
        os.environ.pop(ROCR, None)  # It means nothing here, and some libraries refuse it beside CUDA's.
        return

    # ROCR's list stays, since without cgroups it alone keeps the job off other users' GPUs.
    allocation = os.environ.get(ROCR)
    for name in (HIP, CUDA, OPENCL):
        if allocation and os.environ.get(name) == allocation:
            del os.environ[name]
    os.environ.update(visible_gpu_variables(None))


def visible_gpu_variables(gpus: range | None) -> dict[str, str]:
    """Return the variables with which a new process sees some of the GPUs that this one sees.

    Args:
        gpus: Their numbers, as torch counts them in this process. None stands for all of them.
    """
    # On AMD both are set alike. vLLM refuses them if they differ, and torch may read only HIP's.
    names = (HIP, CUDA) if on_amd() else (CUDA,)
    chosen = [os.environ[name] for name in names if os.environ.get(name)]
    visible = chosen[0].split(",") if chosen else []

    if gpus is not None:
        visible = visible or [str(index) for index in range(gpus.stop)]
        visible = visible[gpus.start : gpus.stop]
    return dict.fromkeys(names, ",".join(visible)) if visible else {}

"""Judge the facts of a node: can torch use its GPUs, and will the fast paths be on?

Each check returns what it found. It raises `RunError` if a run would fail, `SlowerError` if a run would work
but lose speed, and `DoubtError` if only a run can tell.
"""

from collections import Counter

from rlvr.cluster.node_facts import NodeFacts
from rlvr.errors import RunError

OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
"""For each major version of CUDA, the oldest Linux driver that runs it."""
OLDEST_CAPABILITY = {13: (7, 5)}
"""CUDA 13 dropped the GPUs before Turing, such as the V100."""
AMD_SLEEPERS = ("gfx94", "gfx95")
"""The starts of the architectures of the MI300 and MI350 series. By vLLM's source, no others can sleep."""
WITHOUT_SLEEP = (
    "Give vLLM GPUs of its own, with rollout.colocate=false rollout.replicas=1, and judge.replicas=1 for a "
    "judge; or set rollout.engine=embedded."
)
AMD_INSTALL = "Install the ROCm builds as docs/gpus.md describes"
SOLD_OVER_USABLE = 1.15
"""A card that is sold with 48 GB shows about 45 GiB."""


class SlowerError(RunError):
    """A run would work on this node, but more slowly than it could."""


class DoubtError(RunError):
    """A run may or may not work on this node."""


def _major(version: str) -> int:
    """Return the number before a version's first dot."""
    return int(version.partition(".")[0])


def driver_needed(facts: NodeFacts) -> str:
    """Say which driver this torch needs."""
    if facts.torch_hip:
        return f"torch {facts.torch} is built for ROCm, which needs AMD's GPUs and their amdgpu driver"
    if not facts.torch_cuda:
        return f"torch {facts.torch} is built without CUDA"
    oldest = OLDEST_DRIVER.get(_major(facts.torch_cuda))
    driver = f"driver {oldest} or later" if oldest else "a driver for that version"
    return f"torch {facts.torch} is built for CUDA {facts.torch_cuda}, which needs {driver}"


def check_driver(facts: NodeFacts) -> str:
    """Check that there are GPUs, and that they and their driver are new enough for torch's CUDA."""
    if facts.amd_gpus:
        return _check_amd_driver(facts)
    if facts.torch_hip:
        raise RunError(
            f"{driver_needed(facts)}, but the kernel lists no such GPU. "
            "Choose a node that has one, use an environment with a CUDA build, or set device=cpu."
        )
    if facts.driver_error:
        raise RunError(f"nvidia-smi fails ({facts.driver_error}). Have the driver mended, or set device=cpu.")
    if not facts.driver:
        raise RunError("nvidia-smi shows no GPU. Install the driver, or set device=cpu.")

    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(facts.gpus).items())
    found = f"{gpus} with driver {facts.driver}"
    if not facts.torch:
        raise RunError(f"{found}, but this Python lacks torch. Run `uv sync`, or rebuild the image.")
    if not facts.torch_cuda:
        raise RunError(f"{found}, but {driver_needed(facts)}. Install a CUDA build, or set device=cpu.")

    cuda = _major(facts.torch_cuda)
    for capability in facts.capabilities:
        numbers = tuple(int(part) for part in capability.split("."))
        if numbers < OLDEST_CAPABILITY.get(cuda, (0, 0)):
            raise RunError(
                f"{found}, but torch's CUDA {facts.torch_cuda} has dropped compute capability {capability}. "
                f"Choose a newer compute.gpu_type, or install a torch built for CUDA {cuda - 1}."
            )

    if cuda in OLDEST_DRIVER and _major(facts.driver) >= OLDEST_DRIVER[cuda]:
        return f"{found}; {driver_needed(facts)}"
    if facts.libcuda and _major(facts.libcuda) >= cuda:  # cuda-compat makes up for an old driver.
        return f"{found} and a libcuda for CUDA {facts.libcuda}, which serves torch's CUDA {facts.torch_cuda}"
    raise RunError(
        f"{found}, but {driver_needed(facts)}. Ask for a newer driver. Until then, on a data-centre GPU, "
        f"put NVIDIA's cuda-compat libraries for CUDA {facts.torch_cuda} first in LD_LIBRARY_PATH "
        "(VLLM_ENABLE_CUDA_COMPATIBILITY=1 does that for vLLM alone); on any GPU, "
        "install torch and vLLM built for an older CUDA. docs/gpus.md has the steps."
    )


def _check_amd_driver(facts: NodeFacts) -> str:
    """Check that torch is built for AMD's GPUs, and that this user may use them."""
    found = ", ".join(f"{count} x AMD {name}" for name, count in Counter(facts.amd_gpus).items())
    if not facts.torch:
        raise RunError(f"{found}, but this Python lacks torch. {AMD_INSTALL}.")
    if not facts.torch_hip:
        raise RunError(
            f"{found}, but torch {facts.torch} is no ROCm build. {AMD_INSTALL}, or set device=cpu."
        )
    if not facts.amd_access:
        raise RunError(
            f"{found}, but you cannot open /dev/kfd. Ask to join its group, which is `render` or `video`. "
            "A container needs --rocm."
        )
    return f"{found}; torch {facts.torch} is built for ROCm"


def check_amd_vllm(facts: NodeFacts, *, sleeps: bool) -> str:
    """Check that vLLM can use AMD's GPUs. `sleeps` tells whether it takes turns with the trainer on them."""
    if not facts.vllm_rocm:
        raise RunError(f"this is no ROCm build. {AMD_INSTALL}, or set rollout.engine=embedded.")
    if not facts.amdsmi:
        raise RunError("it finds AMD's GPUs through the package amdsmi, which is missing. Install it.")

    sleepless = sorted({name for name in facts.amd_gpus if not name.startswith(AMD_SLEEPERS)})
    if sleeps and sleepless:
        raise DoubtError(f"its sleep mode is not known to work on {', '.join(sleepless)}. {WITHOUT_SLEEP}")
    return "it is built for ROCm"


def check_gpu_memory(facts: NodeFacts, stated_gb: float | None) -> str:
    """Compare the smallest GPU's memory with what the preset states, on which the check of fit relies."""
    gib = min(facts.gpu_bytes) / 2**30
    found = f"{gib:.0f} GiB"
    if stated_gb is None:
        return f"{found}; set compute.gpu_memory_gb={gib:.0f} in the preset, to have launches checked for fit"
    if not stated_gb / SOLD_OVER_USABLE <= gib <= stated_gb * SOLD_OVER_USABLE:
        raise DoubtError(f"{found}, but compute.gpu_memory_gb says {stated_gb:g}. Correct the preset.")
    return f"{found}, which agrees with the preset"


def check_compiler(facts: NodeFacts, *, required: bool) -> str:
    """Check that Triton can build its launchers.

    Args:
        facts: What the node has.
        required: Whether the run fails without Triton, as vLLM and `train.compile` do. FlexAttention alone
            has a slower fallback.
    """
    if not facts.compiler_error:
        return f"{facts.compiler} builds Python extensions, as Triton needs"

    message = (
        f"Triton needs a C compiler and Python's headers, but {facts.compiler_error}. "
        "Load a compiler in compute.setup (`module load gcc`), or set CC. "
        "For Python.h, install python3-dev or use a Python from uv."
    )
    if required:
        raise RunError(message)
    raise SlowerError(message)


def check_nvcc(facts: NodeFacts) -> str:
    """Check that SGLang could build the kernels that it compiles on first use."""
    if facts.nvcc:
        return "it builds SGLang's kernels on first use"
    raise DoubtError(
        "there is none, and SGLang compiles some kernels on first use. "
        "Put it on the PATH in compute.setup (`module load cuda`), or set CUDA_HOME."
    )


def check_flashinfer(facts: NodeFacts) -> str:
    """Check that vLLM would keep FlashInfer's kernels on."""
    if facts.flashinfer_cubin:
        return "its kernels come from flashinfer-cubin"
    if facts.nvcc and facts.ninja:
        return "nvcc builds its kernels on first use"
    missing = "ninja" if facts.nvcc else "nvcc"
    raise SlowerError(
        f"vLLM will turn it off, for there is neither flashinfer-cubin nor {missing}. "
        "Run `vllm download-kernels` where there is a network, "
        "or put nvcc and ninja on the PATH in compute.setup."
    )


def check_network(facts: NodeFacts, nodes: int) -> str:
    """Name the transport that NCCL would choose between nodes. TCP matters only to a job with several."""
    chosen = facts.nccl_settings.get("NCCL_NET", "IB")
    if chosen.lower() not in ("ib", "socket"):
        return f"the plugin that NCCL_NET={chosen} names"

    verbs_devices = facts.verbs_devices or []
    usable = [name for name in verbs_devices if name in facts.rdma_hardware]
    hardware = ", ".join(facts.rdma_hardware)
    if chosen.lower() == "socket":
        reason = f"NCCL_NET={chosen} asks for it"
    elif facts.nccl_settings.get("NCCL_IB_DISABLE", "0") != "0":
        reason = "NCCL_IB_DISABLE is set"
    elif usable:
        return f"InfiniBand or RoCE, through libibverbs on {', '.join(usable)}"
    elif not hardware:
        reason = "the node has no active InfiniBand or RoCE device"
    elif facts.verbs_devices is None:
        reason = f"the node has {hardware}, but libibverbs.so.1 is missing. Install it, or rebuild the image"
    else:
        reason = f"libibverbs has no provider for {hardware}. Install ibverbs-providers, or rebuild the image"

    if nodes > 1:
        raise SlowerError(f"TCP, which slows every update of sharded ranks: {reason}.")
    return f"TCP, though this job has only one node: {reason}"

"""Choose the device and the compute type, compile for them, and recognise when their memory runs out."""

import importlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from rlvr.errors import TransientError, first_line

MEND_GPU = (
    "Check that `nvidia-smi` works there and that its driver is new enough for torch's CUDA version; "
    "AMD's GPUs need a ROCm build of torch. `rlvr doctor` checks both; see docs/gpus.md. "
    "device=cpu trains without a GPU."
)
HOST_OUT_OF_MEMORY = re.compile("can't allocate memory|Cannot allocate memory")  # from malloc, and from mmap
LIBRARY_OUT_OF_MEMORY = re.compile(
    r"(CU|HIP)[A-Z]+_STATUS_\w*ALLOC\w*_FAILED|(CUDA|NCCL|HIP).*out of memory|rocblas_status_memory_error",
    re.DOTALL,
)
RECOMPILE_LIMIT = 64
"""The most variants of a compiled function. Past torch's own limit of 8, it would run uncompiled."""


@dataclass(frozen=True)
class Hardware:
    """The device to compute on, and the type to compute in. Master weights are fp32 whatever the type."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        """Resolve the `device` and `precision` keys: a GPU if there is one, bf16 where it is fast."""
        if device == "cuda" and not torch.cuda.is_available():
            raise TransientError(f"This run is meant for a GPU, but torch cannot use one. {MEND_GPU}")

        if device != "cpu" and torch.cuda.is_available():
            chosen = torch.device("cuda", torch.cuda.current_device())
            has_fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            chosen = torch.device("cpu")
            features = torch.cpu.get_capabilities()
            has_fast_bf16 = bool(features.get("avx512_bf16") or features.get("amx_bf16"))

        use_bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16)
        return cls(chosen, torch.bfloat16 if use_bf16 else torch.float32)

    def check(self) -> None:
        """Run a tiny computation on the device, since torch may list a GPU that it cannot use."""
        try:
            torch.ones(1, device=self.device).add(1).item()
        except (RuntimeError, AssertionError) as error:
            raise TransientError(
                f"torch cannot use {self.device} ({first_line(error)}). {MEND_GPU}"
            ) from error

    def autocast(self) -> torch.autocast:
        """Return a context in which fp32 weights compute in the compute type."""
        _autocast_experts()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def __str__(self) -> str:
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return f"{self.device.type} in {precision}"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function in `torch.compile`, with dynamic shapes so that a new length is not compiled anew."""
    options: Any = {"dynamic": True}
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        options["recompile_limit"] = RECOMPILE_LIMIT
    else:  # An older torch has only the global setting.
        importlib.import_module("torch._dynamo").config.recompile_limit = RECOMPILE_LIMIT
    return torch.compile(function, **options)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed, on a GPU or on the host."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return bool(HOST_OUT_OF_MEMORY.search(str(error))) or is_library_out_of_memory(error)


def is_library_out_of_memory(error: BaseException) -> bool:
    """Tell whether CUDA, cuBLAS or NCCL, or AMD's counterpart of one, ran out of memory itself.

    torch's allocator fails cleanly. These may leave a handle or a communicator half made, so the process
    should start again rather than go on.
    """
    if isinstance(error, torch.OutOfMemoryError):
        return False
    return bool(LIBRARY_OUT_OF_MEMORY.search(str(error)))


@cache
def _autocast_experts() -> None:
    """Extend autocast to the grouped matmul of a mixture of experts, which torch leaves in fp32.

    FSDP2 casts every weight to bf16. Without this, a single rank would get other results than several do,
    and be far slower.
    """
    import transformers.integrations.moe  # noqa: F401 - it defines the fallback for older GPUs

    for operator in ("aten::_grouped_mm", "transformers::grouped_mm_fallback"):
        for device in ("cpu", "cuda"):
            dispatch_key = f"Autocast{device.upper()}"
            if not torch._C._dispatch_has_kernel_for_dispatch_key(operator, dispatch_key):
                torch.library.register_autocast(operator, device, torch.bfloat16)

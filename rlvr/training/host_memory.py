"""How much host memory is free, and pinned buffers of an exact size."""

import logging
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from rlvr.errors import RunError, first_line

log = logging.getLogger(__name__)

ALIGNMENT = 256
"""Every buffer starts at a multiple of so many bytes."""
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Return the memory that this process can still take. A SLURM job's limit is not the node's."""
    on_node = psutil.virtual_memory().available
    return max(0, min([on_node, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """Yield what is left under the limit of each control group around this process, in either version."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        # SLURM may put the limit on the job, some levels above the step that this process is in.
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # This level is hidden, or its limit is "max".
                if not controllers:  # version 2
                    yield _room(CGROUPS / group, "memory.max", "memory.current", stat_prefix="")
                elif "memory" in controllers.split(","):  # version 1
                    folder = CGROUPS / "memory" / group
                    yield _room(
                        folder, "memory.limit_in_bytes", "memory.usage_in_bytes", stat_prefix="total_"
                    )


def _room(group: Path, limit_file: str, usage_file: str, stat_prefix: str) -> int:
    """Return the bytes that are left under one control group's limit."""
    limit = int((group / limit_file).read_text())
    usage = int((group / usage_file).read_text())

    # Cached files count as used, but the kernel drops them when the memory is needed.
    lines = (group / "memory.stat").read_text().splitlines()
    stats = dict(line.split() for line in lines)
    cached = int(stats[f"{stat_prefix}active_file"]) + int(stats[f"{stat_prefix}inactive_file"])
    return limit - usage + cached


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return (size + multiple - 1) // multiple * multiple


class HostBuffers:
    """One buffer in host memory for each of some tensors. For tensors on a GPU the buffers are pinned.

    torch's pinned allocator rounds every size up to a power of two, which can nearly double the memory.
    These buffers are parts of one plain block, which is then registered with CUDA.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sizes = [round_up(tensor.nbytes, ALIGNMENT) for tensor in tensors]
        block = _allocate(max(sum(sizes), ALIGNMENT))  # A mapping cannot be empty.

        self.buffers: list[Tensor] = []
        offset = 0
        for tensor, size in zip(tensors, sizes, strict=True):
            # Each has a storage of its own, since `torch.save` writes a view's whole storage.
            if size:
                flat = torch.frombuffer(block, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
            else:  # torch.frombuffer refuses an empty tensor.
                flat = torch.empty(0, dtype=tensor.dtype)
            self.buffers.append(flat.view(tensor.shape))
            offset += size

        if any(tensor.is_cuda for tensor in tensors):
            pin(torch.frombuffer(block, dtype=torch.uint8), self)


def _allocate(size: int) -> mmap.mmap:
    """Return whole pages, which go back to the system as soon as they are dropped."""
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise RunError(
            f"The host has no room for {size / 2**30:.1f} GiB of the trainer's state ({first_line(error)}). "
            "Raise compute.memory_gb_per_gpu, or set train.lora.rank=16."
        ) from error
    # Huge pages are faster to touch and to pin, where the system has them.
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def pin(block: Tensor, owner: object) -> None:
    """Lock a block's pages for as long as `owner` lives, so that the GPU can copy them directly.

    If that fails, copies still work, but more slowly.
    """
    runtime: Any = torch.cuda.cudart()
    error = int(runtime.cudaHostRegister(block.data_ptr(), block.nbytes, 0))
    if error:
        # CUDA reports the failure once more, at the next kernel. This one takes that in place of a real one.
        with suppress(RuntimeError, AssertionError):
            torch.ones(1, device="cuda")
        log.warning(
            f"Cannot pin {block.nbytes / 2**30:.1f} GiB of host memory (CUDA error {error}), "
            "so copies to and from the GPU are slower. Check `ulimit -l` and the job's memory."
        )
        return
    # The finalizer holds the block, which must outlive its registration. At exit CUDA may be gone.
    finalizer = weakref.finalize(owner, lambda: runtime.cudaHostUnregister(block.data_ptr()))
    finalizer.atexit = False

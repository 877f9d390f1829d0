"""The few things that differ between one process and many FSDP2 ranks."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlvr.training.hardware import Hardware
from rlvr.training.models import decoder_layers
from rlvr.training.scorer import Scorer

T = TypeVar("T")

DISK_TIMEOUT = timedelta(hours=1)
"""How long a rank waits for others that read or write a model."""


class Ranks:
    """This process's place in the default process group. Without one, it is rank 0 of 1."""

    def __init__(self, hardware: Hardware, *, cpu_offload: bool) -> None:
        self.hardware, self.cpu_offload = hardware, cpu_offload
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.sharded = self.size > 1 or cpu_offload

    def place(self, scorer: Scorer) -> Scorer:
        """Move a model to the device; with several ranks, shard it layer by layer."""
        scorer.device = self.hardware.device
        if not self.sharded:
            return scorer.to(self.hardware.device)
        mesh = init_device_mesh(self.hardware.device.type, (self.size,))
        precision = MixedPrecisionPolicy(self.hardware.dtype, torch.float32, cast_forward_inputs=False)
        pinned = self.hardware.device.type == "cuda"
        offload = CPUOffloadPolicy(pinned) if self.cpu_offload else OffloadPolicy()
        for module in [*reversed(decoder_layers(scorer.model)), scorer]:
            # The root reshards too, or a forward pass without a backward one would leave stale weights.
            fully_shard(
                module, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=True
            )
        return scorer

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def total(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


def whole(tensor: Tensor) -> Tensor:
    """Assemble a sharded tensor. Every rank must call this, in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, sharing its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

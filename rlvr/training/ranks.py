"""This process's place among the trainer's ranks, and the collectives between them.

With a single process, the collectives do nothing, so the rest of the trainer has one path for both.
"""

import socket
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.mesh import Mesh, mesh_of

T = TypeVar("T")

DISK_TIMEOUT = timedelta(hours=1)
"""How long a rank waits for others that read or write a model."""


class Ranks:
    """This process's place in the default process group. Without one, it is rank 0 of 1.

    Work is dealt out to data ranks. The `context * tensor` ranks that make up one of those get the same
    micro-batches, and all of them end up with the same scores and the same loss. `mesh.py` has a picture.
    """

    def __init__(self, hardware: Hardware, train: TrainConfig) -> None:
        self.hardware = hardware
        self.parallel = train.parallel
        self.cpu_offload = train.cpu_offload
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.sharded = self.size > 1 or train.always_sharded
        """Whether models are sharded. With `train.cpu_offload` or DeepSpeed, even a single rank's are."""

        ranks_per_batch = self.parallel.context * self.parallel.tensor
        if not self.parallel.allows(self.size):
            raise RunError(
                f"train.parallel ({self.parallel}) does not divide the trainer's {self.size} ranks. "
                f"Give it a multiple of {self.parallel.fewest_ranks}."
            )
        self.data_size = self.size // ranks_per_batch
        self.data_rank, place_in_batch = divmod(self.rank, ranks_per_batch)
        self.context_size = self.parallel.context
        self.context_rank = place_in_batch // self.parallel.tensor
        self._speaks_for_data_rank = place_in_batch == 0

    @property
    def mesh(self) -> Mesh:
        """The device mesh, if models are sharded. The first use in a process is a collective."""
        return mesh_of(self.hardware.device.type, self.parallel)

    @property
    def context_group(self) -> Any:
        """The process group of the ranks that split a micro-batch's tokens, or None if they are not split."""
        return self.mesh.context_group if self.context_size > 1 else None

    def sum_over_data(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the data ranks, in place, and return it. Every rank gets the very same sum."""
        if not self._speaks_for_data_rank:
            tensor.zero_()
        return self.all_reduce(tensor)

    def gather_over_data(self, value: T) -> list[T]:
        """Return every data rank's value, by data rank. It may be anything that can be pickled."""
        values: list[Any] = self.all_gather(value if self._speaks_for_data_rank else None)
        return values[:: self.size // self.data_size]

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, by rank. It may be anything that can be pickled."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    @cached_property
    def on_this_node(self) -> int:
        """How many ranks share this one's host memory. The first use is a collective."""
        hostname = socket.gethostname()
        return self.all_gather(hostname).count(hostname)

    @cached_property
    def background_group(self) -> Any:
        """The group for the thread that writes checkpoints. The first use is a collective.

        Collectives are matched by their order, so two threads cannot share a group.
        """
        return self._new_disk_group()

    def wait_for_disks(self) -> None:
        """Wait for the other ranks, whose disks may take longer than an update's collectives may."""
        if self.size > 1:
            dist.all_reduce(torch.zeros(1), group=self._waiting_group)

    @cached_property
    def _waiting_group(self) -> Any:
        """The group of `wait_for_disks`. The first use is a collective."""
        return self._new_disk_group()

    def _new_disk_group(self) -> Any:
        """Make a process group on the host that waits as long as a disk may take. One rank needs none."""
        if self.size == 1:
            return None
        return dist.new_group(backend="gloo", timeout=DISK_TIMEOUT)


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the whole of a tensor that may be sharded. Every rank must call this, in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, sharing its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

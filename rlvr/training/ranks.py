"""All that differs between one process and many FSDP2 ranks: sharding a model, and the collectives.

With a single process, the collectives do nothing, so the rest of the trainer has one path for both.
"""

import logging
import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlvr.models.deferred import DeferredWeights, placeholder
from rlvr.models.hardware import Hardware
from rlvr.models.loading import decoder_layers
from rlvr.training.scorer import Scorer

log = logging.getLogger(__name__)
T = TypeVar("T")

DISK_TIMEOUT = timedelta(hours=1)
"""How long a rank waits for others that read or write a model."""


class Ranks:
    """This process's place in the default process group. Without one, it is rank 0 of 1.

    A model comes to the ranks in two steps, between which it can be given adapters: `reading`, then `place`.
    Each rank reads only its own rows of each weight from the disk, so none needs room for the whole model.
    """

    def __init__(self, hardware: Hardware, *, cpu_offload: bool) -> None:
        self.hardware = hardware
        self.cpu_offload = cpu_offload
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.sharded = self.size > 1 or cpu_offload
        """Whether models go through FSDP2. A single rank uses it too, for `train.cpu_offload`."""
        self._shards: dict[nn.Parameter, Tensor] = {}
        """This rank's rows of the weights that have been read, and not yet placed."""

    @contextmanager
    def reading(self, model: Any, deferred: DeferredWeights) -> Iterator[None]:
        """Read this rank's part of a model. Inside the block, the model can run the start-up probes.

        A sharded model then gathers each layer as it computes. FSDP2 could do so too, but it would compute in
        bf16, which hides small errors, and it does not survive a probe that raises.
        """
        device = self.hardware.device
        if not self.sharded:
            for weight in deferred.unread:
                weight.data = deferred.read(weight, device)
            model.to(device)
            yield
            return
        if deferred.why_whole:
            log.warning(f"Every rank loads the whole model into host memory, because {deferred.why_whole}.")
            yield
            return

        shard_device = torch.device("cpu") if self.cpu_offload else device
        for weight in deferred.unread:
            self._shards[weight] = deferred.read(weight, shard_device, self._rows(weight))
        self._release(model.parameters())
        model.to(device)  # The placeholders are there already, so this moves only the buffers.
        with self._gathering_layers(model):
            yield

    @contextmanager
    def _gathering_layers(self, model: Any) -> Iterator[None]:
        """Let a model run on shards: each layer is whole while it computes, and the rest of it throughout."""

        def before_layer(layer: nn.Module, *_: Any) -> None:
            self._assemble(layer.parameters())

        def after_layer(layer: nn.Module, *_: Any) -> None:
            self._release(layer.parameters())

        layers = decoder_layers(model)
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        with ExitStack() as stack:
            stack.callback(self._release, list(model.parameters()))
            self._assemble(weight for weight in model.parameters() if weight not in in_layers)
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(before_layer))
                stack.enter_context(layer.register_forward_hook(after_layer))
            yield

    def place(self, scorer: Scorer) -> Scorer:
        """Move a model to the device, or shard it layer by layer with FSDP2. Return the same model."""
        device = self.hardware.device
        scorer.device = device
        if not self.sharded:
            return scorer.to(device)

        mesh = init_device_mesh(device.type, (self.size,))
        precision = MixedPrecisionPolicy(
            param_dtype=self.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        offload = OffloadPolicy()
        if self.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=device.type == "cuda")

        # The root comes last, and takes the weights that are in no layer: the embeddings and the head.
        for module in [*reversed(decoder_layers(scorer.model)), scorer]:
            self._fill_own_rows(module.parameters())
            # The root reshards too, or a forward pass without a backward one would leave stale weights.
            fully_shard(
                module, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=True
            )
        return scorer

    def _rows_per_rank(self, weight: Tensor) -> int:
        """Return the rows of a full shard. As in `torch.chunk`, the last ranks get fewer, or none."""
        return math.ceil(len(weight) / self.size)

    def _rows(self, weight: Tensor) -> slice:
        """Return this rank's rows of a weight."""
        count = self._rows_per_rank(weight)
        start = min(self.rank * count, len(weight))
        stop = min(start + count, len(weight))
        return slice(start, stop)

    def _assemble(self, weights: Iterable[nn.Parameter]) -> None:
        """Give weights their whole values, by gathering every rank's rows."""
        for weight in weights:
            if weight not in self._shards:
                continue
            # An all-gather takes parts of one size, so those of the last ranks are padded.
            shape = (self.size, self._rows_per_rank(weight), *weight.shape[1:])
            padded = torch.empty(shape, dtype=weight.dtype, device=self.hardware.device)
            shard = self._shards[weight]
            padded[self.rank, : len(shard)] = shard
            if self.size > 1:
                dist.all_gather(list(padded), padded[self.rank].clone())
            weight.data = padded.flatten(0, 1)[: len(weight)]

    def _release(self, weights: Iterable[nn.Parameter]) -> None:
        """Leave placeholders on the device in place of whole weights."""
        for weight in weights:
            if weight in self._shards:
                weight.data = placeholder(weight, self.hardware.device)

    def _fill_own_rows(self, weights: Iterable[nn.Parameter]) -> None:
        """Prepare weights for `fully_shard`, which wants them whole but keeps only this rank's rows."""
        for weight in weights:
            if weight in self._shards:
                weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=self.hardware.device)
                weight.data[self._rows(weight)] = self._shards.pop(weight)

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

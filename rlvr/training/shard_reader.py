"""Read a model onto the ranks, so that each reads only its own rows of each weight from the disk.

No rank needs room for the whole model. A layer is whole only while it is probed, and while it is sharded.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlvr.models.deferred import DeferredWeights, placeholder
from rlvr.models.loading import decoder_layers
from rlvr.training.ranks import Ranks

log = logging.getLogger(__name__)


class ShardReader:
    """Keeps this rank's rows of the weights, from `reading` until `take_own_rows` or `take_whole`."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._device = ranks.hardware.device
        self._shards: dict[nn.Parameter, Tensor] = {}

    @contextmanager
    def reading(self, model: Any, deferred: DeferredWeights) -> Iterator[None]:
        """Read this rank's part of a model. Inside the block, the model can run the start-up probes.

        A sharded model then gathers each layer as it computes. FSDP2 could do so too, but it would compute in
        bf16, which hides small errors, and it does not survive a probe that raises.
        """
        device = self._device
        if not self._ranks.sharded:
            for weight in deferred.unread:
                weight.data = deferred.read(weight, device)
            model.to(device)
            yield
            return
        if deferred.why_whole:
            log.warning(f"Every rank loads the whole model into host memory, because {deferred.why_whole}.")
            yield
            return

        shard_device = torch.device("cpu") if self._ranks.cpu_offload else device
        for weight in deferred.unread:
            self._shards[weight] = deferred.read(weight, shard_device, self._rows(weight))
        deferred.unread.clear()  # Or it would keep each layer's whole weights alive once they are sharded.
        self._release(model.parameters())
        model.to(device)  # The placeholders are there already, so this moves only the buffers.
        with self._gathering_layers(model):
            yield

    @contextmanager
    def _gathering_layers(self, model: Any) -> Iterator[None]:
        """Let a model run on shards: each layer is whole while it computes, and the rest of it throughout."""

        def before_layer(layer: nn.Module, *_: Any) -> None:
            self.assemble(layer.parameters())

        def after_layer(layer: nn.Module, *_: Any) -> None:
            self._release(layer.parameters())

        layers = decoder_layers(model)
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        with ExitStack() as stack:
            stack.callback(self._release, list(model.parameters()))
            self.assemble(weight for weight in model.parameters() if weight not in in_layers)
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(before_layer))
                stack.enter_context(layer.register_forward_hook(after_layer))
            yield

    def _rows_per_rank(self, weight: Tensor) -> int:
        """Return the rows of a full shard. As in `torch.chunk`, the last ranks get fewer, or none."""
        return math.ceil(len(weight) / self._ranks.size)

    def _rows(self, weight: Tensor) -> slice:
        """Return this rank's rows of a weight."""
        count = self._rows_per_rank(weight)
        start = min(self._ranks.rank * count, len(weight))
        stop = min(start + count, len(weight))
        return slice(start, stop)

    def assemble(self, weights: Iterable[nn.Parameter]) -> None:
        """Give weights their whole values, by gathering every rank's rows."""
        for weight in weights:
            if weight not in self._shards:
                continue
            # An all-gather takes parts of one size, so those of the last ranks are padded.
            shape = (self._ranks.size, self._rows_per_rank(weight), *weight.shape[1:])
            padded = torch.empty(shape, dtype=weight.dtype, device=self._device)
            shard = self._shards[weight]
            padded[self._ranks.rank, : len(shard)] = shard
            if self._ranks.size > 1:
                dist.all_gather(list(padded), padded[self._ranks.rank].clone())
            weight.data = padded.flatten(0, 1)[: len(weight)]

    def _release(self, weights: Iterable[nn.Parameter]) -> None:
        """Leave placeholders on the device in place of whole weights."""
        for weight in weights:
            if weight in self._shards:
                weight.data = placeholder(weight, self._device)

    def take_own_rows(self, weights: Iterable[nn.Parameter]) -> None:
        """Prepare weights for `fully_shard`, which wants them whole but keeps only this rank's rows."""
        for weight in weights:
            if weight in self._shards:
                weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
                weight.data[self._rows(weight)] = self._shards.pop(weight)

    def take_whole(self, weights: Iterable[nn.Parameter]) -> None:
        """Make weights whole for good, for a back end or a layout that does not keep them by these rows."""
        weights = list(weights)
        self.assemble(weights)
        for weight in weights:
            self._shards.pop(weight, None)

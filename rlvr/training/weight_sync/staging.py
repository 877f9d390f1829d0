"""The policy's weights in host memory: whole, in the compute type, and under their names in a checkpoint.

The copy lets the trainer leave the GPU before a server wakes, so the two never need room at once. It also
outlasts the sync, so a server that is replaced in the middle of a rollout does not need the GPU's copy.
With LoRA, only the adapter is copied.
"""

import copy
import mmap
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlvr.models.loading import copy_processor, stored_dtype, untied_state
from rlvr.training.host_memory import pin, round_up
from rlvr.training.learner import Learner
from rlvr.training.weight_sync.manifest import (
    ADAPTER_FILE,
    WEIGHTS_FILE,
    Entry,
    Manifest,
    checksum,
    dtype_name,
    in_threads,
)
from rlvr.training.weight_sync.shared_memory import SharedMemory

ALIGNMENT = 64
"""Every tensor starts at a multiple of so many bytes."""
LAYER_PREFIX = re.compile(r".*?\.\d+\.")
"""Matches a name up to its layer's number, such as `model.layers.7.`."""


class StagedWeights:
    """One rank's part in staging. Every rank makes one, and calls `refresh` at the same time.

    Args:
        learner: The policy.
        holds: Whether this rank keeps the copy. The others only send their shards.
        shared: Whether servers on this node may map the copy.
    """

    def __init__(self, learner: Learner, *, holds: bool, shared: bool) -> None:
        self._learner = learner
        self._backend = learner.backend
        self._model: Any = learner.scorer.model
        self._adapter: Any = learner.adapter
        self._dtype = learner.hardware.dtype
        self.file_name = ADAPTER_FILE if self._adapter else WEIGHTS_FILE
        """What the tensors' file is called in a folder."""
        self._memory: SharedMemory | None = None
        self.manifest = Manifest(-1, [])
        self.tensors: dict[str, Tensor] = {}
        """Views of the copy. They change at each `refresh`."""
        if holds:
            self._allocate(shared)

    @property
    def address(self) -> str | None:
        """Where servers find the copy, if this rank shares one."""
        return self._memory.address if self._memory else None

    @torch.no_grad()
    def refresh(self, version: int) -> None:
        """Copy the present weights, as this version. No more than one layer is ever whole on the device."""
        device = self._learner.hardware.device
        if self._memory:
            self._memory.description = b""  # A server must not take half of each version.
        for layer in self._layers():
            if self._learner.ranks.sharded:
                layer = {
                    name: self._backend.gather(tensor, self._served_type(name, tensor))
                    for name, tensor in layer.items()
                }
            if self.tensors:
                for name, tensor in self._as_saved(layer).items():
                    # Only a non-blocking copy casts on the GPU, rather than on the host.
                    self.tensors[name].copy_(tensor, non_blocking=True)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

        def with_checksum(entry: Entry) -> Entry:
            return replace(entry, checksum=checksum(self.tensors[entry.name]))

        self.manifest = Manifest(version, in_threads(with_checksum, self.manifest.entries))
        if self._memory:
            self._memory.description = self.manifest.dumps()

    def save_config(self, folder: Path) -> None:
        """Write the model's or the adapter's config, as `save_pretrained` would."""
        if self._adapter:
            self._adapter.active_peft_config.save_pretrained(folder)
            return
        config = copy.deepcopy(self._model.config)
        # FSDP2 gives a sharded module a class of its own, which vLLM would not know.
        config.architectures = [type(self._model).__name__.removeprefix("FSDP")]
        config.dtype = dtype_name(self._dtype)
        config.save_pretrained(folder)
        copy_processor(self._learner.spec.model, folder)

    def close(self) -> None:
        """Stop lending the memory. It goes back to the system with this object."""
        if self._memory:
            self._memory.close()
        self._memory = None
        self.tensors = {}

    def _layers(self) -> list[dict[str, Tensor]]:
        """Group the model's tensors by layer. Those that a checkpoint fuses or splits share one."""
        if self._adapter:  # It is small enough to be one group.
            state = untied_state(self._adapter)
            return [{name: tensor for name, tensor in state.items() if "lora_" in name}]

        layers = defaultdict[str, dict[str, Tensor]](dict)
        for name, tensor in untied_state(self._model).items():
            layers[_layer_of(name)][name] = tensor
        return list(layers.values())

    def _as_saved(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename, split and fuse a group's tensors as `save_pretrained` does. That is what vLLM loads."""
        if not self._adapter:
            return revert_weight_conversion(self._model, tensors)
        import peft

        return peft.get_peft_model_state_dict(self._adapter, tensors, save_embedding_layers=False)

    def _served_type(self, name: str, tensor: Tensor) -> torch.dtype:
        """Return the type in which the servers get a tensor."""
        return stored_dtype(self._model, name, tensor, self._dtype)

    def _allocate(self, shared: bool) -> None:
        """Make the buffer, once for the whole run: the first touch of memory costs more than a copy."""
        entries = []
        size = 0
        for layer in self._layers():
            # Tensors without data show the checkpoint's names and shapes, such as one for each expert.
            blank = {
                name: torch.empty(
                    self._backend.shape_of(tensor), dtype=self._served_type(name, tensor), device="meta"
                )
                for name, tensor in layer.items()
            }
            for name, tensor in self._as_saved(blank).items():
                entries.append(Entry(name, dtype_name(tensor.dtype), list(tensor.shape), size))
                size += round_up(tensor.nbytes, ALIGNMENT)

        if shared:
            self._memory = SharedMemory(size)
            buffer = self._memory.buffer
        else:
            buffer = mmap.mmap(-1, size)
        self.manifest = Manifest(-1, entries)
        self.tensors = {entry.name: entry.view(buffer) for entry in entries}
        if self._learner.hardware.device.type == "cuda":
            pin(torch.frombuffer(buffer, dtype=torch.uint8), self)


def _layer_of(name: str) -> str:
    """Return the name of a tensor's layer; or of its module, if it is in no layer."""
    match = LAYER_PREFIX.match(name)
    if match:
        return match[0]
    module, _, _ = name.rpartition(".")
    return module

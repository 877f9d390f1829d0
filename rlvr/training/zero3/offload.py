"""Move ZeRO-3's state between the GPU and pinned host buffers, so that an engine can have the GPU.

DeepSpeed's own `offload_states` needs its compiled FusedAdam, and takes no frozen model. This leaves
DeepSpeed's tensors as they are, and frees the memory under them, as FSDP2 does with a gathered layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlvr.training.offload import Offload


class PartitionOffload(Offload):
    """Moves partitions. Offloaded, those in `trained` and `frozen` are ordinary tensors on the CPU.

    Args:
        trained: Views of what training changes. DeepSpeed must not hold these very objects.
        frozen: Such views of the frozen weights.
        scratch: Tensors whose values need not be kept. They come back as zeros.
        device: Where they all are.
    """

    def __init__(
        self,
        trained: Sequence[Tensor],
        frozen: Sequence[Tensor],
        scratch: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        super().__init__([], None, device)
        self._trained_views = list(trained)
        self._frozen_views = list(frozen)
        self._on_device = {view: view.detach() for view in [*trained, *frozen]}

        # Many views share one flat buffer.
        storages = [tensor.untyped_storage() for tensor in [*trained, *frozen, *scratch]]
        self._storage_sizes = {storage: storage.nbytes() for storage in storages}

    def _trained(self) -> list[Tensor]:
        """List the master weights and Adam's moments."""
        return self._trained_views

    def _frozen(self) -> list[Tensor]:
        """List the other weights."""
        return self._frozen_views

    def _replace(self, copies: dict[Tensor, Tensor], device: torch.device) -> None:
        """Point every view at its finished copy on the host, and free the device's memory."""
        for view, copy in copies.items():
            view.data = copy
        for storage in self._storage_sizes:
            storage.resize_(0)

    def to_device(self) -> None:
        """Bring everything back. If the GPU's memory runs out, the state stays on the host."""
        if not self.offloaded:
            return
        for storage, size in self._storage_sizes.items():
            storage.resize_(size)
            storage.fill_(0)  # pyright: ignore[reportAttributeAccessIssue] - torch's stubs lack it
        for view, on_device in self._on_device.items():
            on_device.copy_(view, non_blocking=True)
        self._wait()

        for view, on_device in self._on_device.items():
            view.data = on_device
        self.offloaded = False

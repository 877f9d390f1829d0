"""Move a trainer's state between the GPU and pinned host buffers, so that an engine can have the GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlvr.training.host_memory import HostBuffers
from rlvr.training.ranks import local_shard


class Offload:
    """Moves models and their optimizer's state. Offloaded, they are ordinary tensors on the CPU.

    The buffers are made on first use and kept. All copies of a move are queued, and waited for once.
    """

    def __init__(self, models: Sequence[nn.Module], optimizer: Any, device: torch.device) -> None:
        self._models = models
        self._optimizer = optimizer
        self._device = device
        self.offloaded = False
        self._trained_buffers: HostBuffers | None = None
        self._frozen_buffers: HostBuffers | None = None

    @property
    def bytes_to_allocate(self) -> int:
        """The host memory that `copy_trained` would add."""
        if self._trained_buffers:
            return 0
        return sum(local_shard(tensor).nbytes for tensor in self._trained())

    def to_host(self) -> None:
        """Move everything to the host. This overwrites the buffers that `copy_trained` has lent."""
        if self.offloaded:
            return
        frozen = self._frozen()
        if self._frozen_buffers is None:  # Frozen weights never change, so they are copied only once.
            self._frozen_buffers = HostBuffers([local_shard(tensor) for tensor in frozen])
            self._queue_copies(frozen, self._frozen_buffers)
        frozen_copies = dict(zip(frozen, self._frozen_buffers.buffers, strict=True))

        copies = self.copy_trained() | frozen_copies  # That waits for the frozen weights' copies too.
        self._replace(copies, torch.device("cpu"))
        self.offloaded = True

    @torch.no_grad()
    def to_device(self) -> None:
        """Bring everything back. If the GPU's memory runs out, it all stays on the host."""
        if not self.offloaded:
            return
        copies = {
            tensor: local_shard(tensor).to(self._device, non_blocking=True, copy=True)
            for tensor in self._trained() + self._frozen()
        }
        self._wait()
        self._replace(copies, self._device)
        self.offloaded = False

    def copy_trained(self) -> dict[Tensor, Tensor]:
        """Copy this rank's part of what training changes to the host. Return each tensor's buffer."""
        trained = self._trained()
        if self._trained_buffers is None:
            self._trained_buffers = HostBuffers([local_shard(tensor) for tensor in trained])
        self._queue_copies(trained, self._trained_buffers)
        self._wait()
        return dict(zip(trained, self._trained_buffers.buffers, strict=True))

    def drop_idle_buffers(self) -> None:
        """Give back the buffers of `copy_trained`, unless the state is in them."""
        if not self.offloaded:
            self._trained_buffers = None

    def _trained(self) -> list[Tensor]:
        """List each trained weight, and its state in the optimizer."""
        tensors = []
        for weight, state in self._optimizer.state.items():
            tensors.append(weight)
            tensors.extend(state.values())
        return tensors

    def _frozen(self) -> list[Tensor]:
        """List the other weights: the reference's, the teacher's, and the base under adapters."""
        return [weight for model in self._models for weight in model.parameters() if not weight.requires_grad]

    @torch.no_grad()
    def _queue_copies(self, tensors: list[Tensor], host: HostBuffers) -> None:
        """Start copying this rank's part of each tensor into its buffer."""
        for tensor, buffer in zip(tensors, host.buffers, strict=True):
            buffer.copy_(local_shard(tensor), non_blocking=True)

    def _wait(self) -> None:
        """Wait for the queued copies."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _replace(self, copies: dict[Tensor, Tensor], device: torch.device) -> None:
        """Point every tensor at its finished copy on `device`."""

        def moved(tensor: Tensor) -> Tensor:
            if tensor not in copies:  # A module's buffer, such as rotary frequencies. Those are small.
                return tensor.to(device)
            if isinstance(tensor, DTensor):  # `from_local` would send the copy back to the mesh's device.
                # torch's stubs lack this constructor's arguments.
                return DTensor(copies[tensor], tensor._spec, requires_grad=False)  # pyright: ignore[reportCallIssue]
            return copies[tensor]

        # `_apply` is what `Module.to` calls. Weights keep their identity, and FSDP2 updates its own views.
        for model in self._models:
            model._apply(moved)
        for state in self._optimizer.state.values():
            state.update({name: moved(tensor) for name, tensor in state.items()})

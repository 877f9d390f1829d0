"""The adapter between a `Learner` and DeepSpeed's ZeRO-3.

A rank holds a partition of each weight in the compute type, which is what the layers gather. For a trained
weight it also holds partitions of the fp32 master weight, of its gradient and of Adam's two moments.
`train.cpu_offload` is DeepSpeed's optimizer offload: those four then stay on the host.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlvr.errors import RunError
from rlvr.models.loading import decoder_layers, trained_weights
from rlvr.training.backend import Backend
from rlvr.training.checkpointer import Checkpointer
from rlvr.training.config import TrainConfig
from rlvr.training.ranks import Ranks
from rlvr.training.scorer import Scorer
from rlvr.training.storage import load_state
from rlvr.training.zero3.engine import partition, start_engine
from rlvr.training.zero3.offload import PartitionOffload
from rlvr.training.zero3.partitions import Partition

MOMENTS = ("exp_avg", "exp_avg_sq")


class Zero3Backend(Backend):
    """`train.backend=deepspeed`.

    DeepSpeed empties the model's parameters between uses, and gives each some attributes: `ds_shape` is its
    real shape, and `ds_tensor` this rank's partition in the compute type.
    """

    def __init__(self, train: TrainConfig, ranks: Ranks) -> None:
        super().__init__(train, ranks)
        self._starting_values: dict[Tensor, Tensor] = {}
        """This rank's partition of each trained weight in fp32, from `place` until `prepare`."""

    def place(self, scorer: Scorer) -> Scorer:
        """Partition a model layer by layer. Return the same model."""
        # The root comes last, and takes the weights that are in no layer: the embeddings and the head.
        for module in [*decoder_layers(scorer.model), scorer]:
            weights = [weight for weight in module.parameters() if not hasattr(weight, "ds_tensor")]
            self.reader.take_whole(weights)
            for weight in weights:
                if weight.requires_grad:
                    self._starting_values[weight] = self._own_range(weight)
                if weight.is_floating_point():
                    weight.data = weight.data.to(self.hardware.dtype)
            partition(module, self.hardware)
        return scorer.to(self.hardware.device)  # Only its buffers may still be elsewhere.

    def _own_range(self, weight: Tensor) -> Tensor:
        """Copy this rank's range of a whole weight, without padding, to where the master weights will be."""
        length = math.ceil(weight.numel() / self.ranks.size)
        start = self.ranks.rank * length
        device = "cpu" if self.train.cpu_offload else self.hardware.device
        return weight.detach().flatten()[start : start + length].to(device, copy=True)

    def prepare(self, trained: Scorer, frozen: Sequence[Scorer]) -> None:
        """Start an engine for each model, and make the means to offload and to save the state."""
        train = self.train
        if not trained.tree and not trained.packed_rows:
            # A layer's gradients are reduced after each of its calls, and such a model makes several.
            raise RunError(
                "DeepSpeed cannot train a model whose rows cannot be packed. Set train.backend=fsdp2."
            )
        self.weights: dict[str, Any] = trained_weights(trained.model)

        beta1, beta2 = train.betas
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), train.lr, (beta1, beta2), weight_decay=train.weight_decay, fused=True
        )
        self._engine = start_engine(trained, train, self.hardware, self.optimizer)
        self._frozen_engines = [start_engine(scorer, train, self.hardware, None) for scorer in frozen]

        self._masters = self._partitions(self._engine.optimizer.fp32_partitioned_groups_flat)
        # DeepSpeed has made them from the weights in the compute type, which may have been rounded.
        for weight, master in self._masters.items():
            values = self._starting_values.pop(weight)
            master[: len(values)] = values
        self._moments = self._make_moments()

        self.on_gpu = self.hardware.device.type == "cuda"
        self._offload = self._make_offload([trained, *frozen])
        self.checkpointer = Checkpointer(self.ranks, self._offload)

    def _partitions(self, buffers: Sequence[Tensor]) -> dict[Tensor, Partition]:
        """Return each trained weight's part of flat buffers, one for each of the optimizer's groups."""
        zero = self._engine.optimizer
        partitions = {}
        for weight in self.weights.values():
            group, start, length = zero.grad_position[zero.get_param_id(weight)]
            values = buffers[group].detach()[start : start + length]
            partitions[weight] = Partition.of(values, weight.ds_shape, self.ranks.rank)
        return partitions

    def _make_moments(self) -> dict[str, dict[Tensor, Partition]]:
        """Make AdamW's state. torch would in the first step, and until then there would be none to save."""
        groups = self._engine.optimizer.fp32_partitioned_groups_flat
        state = self.optimizer.state
        for group in groups:
            state[group] = {moment: torch.zeros_like(group) for moment in MOMENTS}
            state[group]["step"] = torch.zeros((), device=group.device)
        return {moment: self._partitions([state[group][moment] for group in groups]) for moment in MOMENTS}

    def _make_offload(self, models: Sequence[nn.Module]) -> PartitionOffload:
        """Sort what is on the device by how it is offloaded."""
        weights: list[Any] = [weight for model in models for weight in model.parameters()]
        frozen = [weight.ds_tensor.detach() for weight in weights if not weight.requires_grad]
        scratch = [weight.ds_tensor for weight in self.weights.values()]  # They follow from the masters.

        trained = []
        if not self.train.cpu_offload:
            for partitions in (self._masters, *self._moments.values()):
                trained += partitions.values()
            scratch.append(self._engine.optimizer.grad_partitions_flat_buffer)
        return PartitionOffload(trained, frozen, scratch, self.hardware.device)

    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch to the gradient."""
        # DeepSpeed averages gradients over all ranks, but theirs are parts of a sum.
        self._engine.backward(loss * self.ranks.size)

    def step(self, lr: float, loss: Tensor) -> float:
        """Clip the gradient, take an optimizer step and clear the gradient. See `Learner.step`."""
        if not math.isfinite(loss.item()):
            self.zero_grad()
            return math.nan

        # This ends every backward pass. There has been none if no sample had a signal, yet Adam must move.
        self._engine.allreduce_gradients()
        self.optimizer.param_groups[0]["lr"] = lr
        if self.train.cpu_offload:
            self.checkpointer.release()  # Offloaded or not, a checkpoint reads the live tensors.
        self.checkpointer.before_step()

        self._engine.step()
        if not self._engine.was_step_applied():  # The gradient was not finite.
            return math.nan
        return float(self._engine.get_global_grad_norm())

    def zero_grad(self) -> None:
        """Drop the gradient that has been added up since the last step."""
        self._engine.optimizer.zero_grad()

    def weight_size(self) -> float:
        """Return the root mean square of the trained weights, over all ranks."""
        partitions = [master.detach() for master in self._masters.values()]
        squared_norm = torch.nn.utils.get_total_norm(partitions).square().to(self.hardware.device)
        count = sum(weight.ds_numel for weight in self.weights.values())
        return math.sqrt(self.ranks.all_reduce(squared_norm).item() / count)

    def shape_of(self, tensor: Tensor) -> torch.Size:
        """Return the whole shape of a weight or a buffer of the trained model."""
        return getattr(tensor, "ds_shape", tensor.shape)

    def gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the whole of a trained weight, from its masters, or of a buffer."""
        if not isinstance(tensor, nn.Parameter):
            return tensor.to(dtype)

        master = self._masters[tensor]
        own = master.detach().to(self.hardware.device).to(dtype)  # Casting first halves what the ranks send.
        padded = own.new_empty(self.ranks.size, len(own))
        dist.all_gather(list(padded), own)
        return padded.flatten()[: master.whole_shape.numel()].view(master.whole_shape)

    def offload(self) -> None:
        """Move all the state to pinned host memory, and hand the GPU's memory back."""
        if self.on_gpu and not self._offload.offloaded:
            if not self.train.cpu_offload:
                # A checkpoint may be reading the buffers that this overwrites, or the memory that it frees.
                self.checkpointer.release()
            self._drop_gathered_weights()
            self._offload.to_host()
        torch.cuda.empty_cache()

    def onload(self) -> None:
        """Bring the state back to the GPU, if it is offloaded."""
        if self._offload.offloaded:
            self._offload.to_device()
            self._copy_from_masters()

    def _drop_gathered_weights(self) -> None:
        """Free the layers that an engine has gathered ahead, for a backward pass that never came."""
        for engine in [self._engine, *self._frozen_engines]:
            engine.optimizer.empty_partition_cache()

    def _copy_from_masters(self) -> None:
        """Set the weights in the compute type, as an optimizer step does."""
        for weight in self.weights.values():
            weight.ds_tensor.copy_(self._masters[weight].detach().to(self.hardware.device))

    def free_host_memory(self) -> None:
        """Give back the buffers of checkpoints and offloads, unless the state is in them."""
        self._offload.drop_idle_buffers()

    def _state(self, step: Tensor) -> dict[str, Any]:
        """Return the live tensors of a checkpoint, under the names that FSDP2's have."""
        optimizer = {}
        for name, weight in self.weights.items():
            optimizer[name] = {"step": step} | {moment: self._moments[moment][weight] for moment in MOMENTS}
        return {
            "model": {name: self._masters[weight] for name, weight in self.weights.items()},
            "optimizer": optimizer,
            "random": torch.get_rng_state(),
        }

    def _step_counts(self) -> list[Tensor]:
        """Return AdamW's count of steps for each group. They are all equal."""
        return [state["step"] for state in self.optimizer.state.values()]

    def stage_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Start writing the present state while training goes on. Return a function that waits for that."""
        state = self._state(step=self._step_counts()[0].to("cpu", copy=True))
        return self.checkpointer.stage(state, folder, on_gpu=self.on_gpu and not self.train.cpu_offload)

    def take_checkpoint_wait(self) -> float:
        """Return the seconds that training has waited for checkpoints since the last call."""
        return self.checkpointer.take_wait()

    def restore(self, folder: Path) -> None:
        """Load a checkpoint that any number of ranks wrote, with either back end."""
        self.checkpointer.release()  # A checkpoint may still be reading the tensors that this overwrites.
        self.onload()
        step = torch.zeros(())
        state = self._state(step)
        load_state(state, folder)

        for count in self._step_counts():
            count.copy_(step)
        self._drop_gathered_weights()
        self._copy_from_masters()
        torch.set_rng_state(state["random"])

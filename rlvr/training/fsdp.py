"""The default back end: torch's AdamW, on one device or on models that FSDP2 shards among the ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlvr.models.loading import decoder_layers, trained_weights
from rlvr.training.backend import Backend
from rlvr.training.checkpointer import Checkpointer
from rlvr.training.model_parallel import ModelSplitter, is_experts
from rlvr.training.offload import Offload
from rlvr.training.ranks import full_tensor, local_shard
from rlvr.training.scorer import Scorer
from rlvr.training.storage import load_state


class FsdpBackend(Backend):
    """`train.backend=fsdp2`. A single rank needs FSDP2 itself only for `train.cpu_offload`."""

    def place(self, scorer: Scorer) -> Scorer:
        """Move a model to the device, or shard it layer by layer with FSDP2. Return the same model."""
        device = self.hardware.device
        if not self.ranks.sharded:
            return scorer.to(device)

        mesh = self.ranks.mesh
        splitter = ModelSplitter(scorer.model, self.train.parallel, mesh) if mesh.matrices else None
        precision = MixedPrecisionPolicy(
            param_dtype=self.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        offload = OffloadPolicy()
        if self.ranks.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=device.type == "cuda")

        # The root comes last, and takes the weights that are in no layer: the embeddings and the head.
        for module in [*reversed(decoder_layers(scorer.model)), scorer]:
            if splitter:
                self.reader.take_whole(module.parameters())
                splitter.split(module)
            else:
                self.reader.take_own_rows(module.parameters())
            fully_shard(
                module,
                mesh=mesh.everyone,
                shard_placement_fn=splitter.sharding_of if splitter else None,
                mp_policy=precision,
                offload_policy=offload,
                # The root reshards too, or a forward pass without a backward one would leave stale weights.
                reshard_after_forward=True,
            )
        return scorer

    def prepare(self, trained: Scorer, frozen: Sequence[Scorer]) -> None:
        """Make the optimizer, and the means to offload and to save its state."""
        self.weights = trained_weights(trained.model)
        self.optimizer = self._make_optimizer()
        self.state_on_gpu = self.hardware.device.type == "cuda" and not self.train.cpu_offload
        """Whether the weights and the optimizer's state are on a GPU, unless `offload` has moved them."""
        self._offload = Offload([trained, *frozen], self.optimizer, self.hardware.device)
        self.checkpointer = Checkpointer(self.ranks, self._offload)

    def _make_optimizer(self) -> torch.optim.AdamW:
        """Make AdamW, with its state in place."""
        train = self.train
        beta1, beta2 = train.betas
        # One call of the fused kernel takes only weights that lie on the same mesh.
        by_mesh = defaultdict(list)
        for weight in self.weights.values():
            by_mesh[getattr(weight, "device_mesh", None)].append(weight)
        groups = [{"params": weights} for weights in by_mesh.values()]
        optimizer = torch.optim.AdamW(
            groups, train.lr, (beta1, beta2), weight_decay=train.weight_decay, fused=True
        )

        # torch would make the state in the first step. Before that, there would be none to save or to fill.
        for weight in self.weights.values():
            optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        return optimizer

    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch to the gradient."""
        # FSDP2 averages gradients, but those of the data ranks and the context ranks are parts of a sum.
        parts = self.ranks.data_size * self.ranks.context_size
        (loss * parts).backward()

    def step(self, lr: float, loss: Tensor) -> float:
        """Clip the gradient, take an optimizer step and clear the gradient. See `Learner.step`."""
        gradients = self._finish_gradients()
        grad_norm = self._norm(gradients)
        if not math.isfinite(grad_norm + loss.item()):
            self.optimizer.zero_grad()
            return math.nan

        max_norm = self.train.max_grad_norm
        if max_norm is not None and grad_norm > max_norm:
            for gradient in gradients:
                local_shard(gradient).mul_(max_norm / (grad_norm + 1e-6))  # as in torch's `clip_grad_norm_`

        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.checkpointer.before_step()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return grad_norm

    def zero_grad(self) -> None:
        """Drop the gradient that has been added up since the last step."""
        self.optimizer.zero_grad()

    def weight_size(self) -> float:
        """Return the root mean square of the trained weights, over all ranks."""
        weights = [weight.detach() for weight in self.weights.values()]
        return self._norm(weights) / math.sqrt(sum(weight.numel() for weight in weights))

    def _norm(self, tensors: list[Tensor]) -> float:
        """Return the norm of all the values of some tensors, over all ranks."""
        shards = [local_shard(tensor) for tensor in tensors if not _is_replica(tensor)]
        squared_norm = torch.nn.utils.get_total_norm(shards).square().to(self.hardware.device)
        return self.ranks.all_reduce(squared_norm).sqrt().item()

    def _finish_gradients(self) -> list[Tensor]:
        """Make each trained weight's gradient that of the mini-batch, and return them all."""
        # `backward` made up for an average over size / tensor ranks, but experts' is over size / expert.
        parallel = self.train.parallel
        expert_scale = parallel.tensor / parallel.expert_ranks

        gradients = []
        for weight in self.weights.values():
            if weight.grad is None:
                # Skipped work is a gradient of zero, under which Adam still moves. With None, it would not.
                weight.grad = torch.zeros_like(weight)
            if is_experts(weight):
                local_shard(weight.grad).mul_(expert_scale)
            gradients.append(weight.grad)
        return gradients

    def gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the whole of a tensor of the trained model, in a type, on every rank."""
        tensor = tensor.detach()
        if not self.ranks.sharded:
            return tensor.to(dtype)
        # An offloaded shard is gathered on its mesh's device. Casting first halves what the ranks send.
        return full_tensor(tensor.to(self.hardware.device).to(dtype))

    def offload(self) -> None:
        """Move all the state to pinned host memory, and hand the GPU's memory back."""
        if self.state_on_gpu and not self._offload.offloaded:
            # A checkpoint may be reading the buffers that this overwrites, or the GPU memory that it frees.
            self.checkpointer.release()
            self._offload.to_host()
        torch.cuda.empty_cache()

    def onload(self) -> None:
        """Bring the state back to the GPU, if it is offloaded."""
        self._offload.to_device()

    def free_host_memory(self) -> None:
        """Give back the buffers of checkpoints and offloads, unless the state is in them."""
        self._offload.drop_idle_buffers()

    def _state(self) -> dict[str, Any]:
        """Return the live tensors of a checkpoint. Their names do not depend on the number of ranks."""
        return {
            "model": dict(self.weights),
            "optimizer": {name: self.optimizer.state[weight] for name, weight in self.weights.items()},
            "random": torch.get_rng_state(),
        }

    def stage_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Start writing the present state while training goes on. Return a function that waits for that."""
        return self.checkpointer.stage(self._state(), folder, on_gpu=self.state_on_gpu)

    def take_checkpoint_wait(self) -> float:
        """Return the seconds that training has waited for checkpoints since the last call."""
        return self.checkpointer.take_wait()

    def restore(self, folder: Path) -> None:
        """Load a checkpoint that any number of ranks wrote."""
        self.checkpointer.release()  # A checkpoint may still be reading the tensors that this overwrites.
        state = self._state()
        state["model"] = {name: weight.detach() for name, weight in self.weights.items()}
        load_state(state, folder)
        torch.set_rng_state(state["random"])


def _is_replica(tensor: Tensor) -> bool:
    """Tell whether an earlier rank has the same part of a tensor, as tensor ranks do of a few biases."""
    if not isinstance(tensor, DTensor):
        return False
    mesh = tensor.device_mesh
    return any(
        placement.is_replicate() and mesh.get_local_rank(dim) > 0
        for dim, placement in enumerate(tensor.placements)
    )

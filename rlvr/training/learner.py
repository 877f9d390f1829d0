"""A trained model with its optimizer and its frozen reference, and their way to and from the disk."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlvr.errors import RunError
from rlvr.models.deferred import DeferredWeights
from rlvr.models.fetch import Checkpoint
from rlvr.models.hardware import Hardware, compiled
from rlvr.models.loading import (
    add_lora,
    complete_export,
    decoder_layers,
    load_model,
    load_scalar_model,
    lora_off,
    stored_dtype,
    untied_state,
)
from rlvr.training.attention.flex import flex_works
from rlvr.training.checkpointer import Checkpointer
from rlvr.training.offload import Offload
from rlvr.training.ranks import Ranks, local, whole
from rlvr.training.scorer import Scorer, ValueScorer
from rlvr.training.spec import TrainerSpec
from rlvr.training.storage import load_state


class Learner:
    """Trainable weights and optimizer state are fp32; frozen weights are kept in the compute type.

    A model beside the `policy` shares its reference. With several ranks, every rank must call the same
    methods in the same order.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, policy: "Learner | None" = None) -> None:
        self.spec = spec
        self.hardware = hardware
        self.ranks = Ranks(hardware, cpu_offload=spec.train.cpu_offload)
        self._policy = policy
        lora = spec.train.lora

        torch.manual_seed(spec.seed)
        scorer = self._load(hardware.dtype if lora.rank else torch.float32)
        self.adapter = add_lora(scorer.model, lora, scalar=spec.scalar).eval() if lora.rank else None
        for layer in decoder_layers(scorer.model):
            if spec.train.compile:
                layer.forward = compiled(layer.forward)
            if spec.train.gradient_checkpointing:  # transformers' own switch needs dropout on.
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.scorer = self.ranks.place(scorer)

        self._reference = None
        if spec.algorithm.needs_reference and not lora.rank and not policy:
            # Where log-ratios are the signal, both models must round alike. FSDP2 sees to that itself.
            signal = not spec.algorithm.kl_coef or "process" in spec.algorithm.other_roles
            reference = self._load(torch.float32 if signal and not self.ranks.sharded else hardware.dtype)
            self._reference = self.ranks.place(reference.requires_grad_(False))
        scorers = [each for each in (self.scorer, self._reference) if each is not None]
        on_gpu = hardware.device.type == "cuda"
        flex = on_gpu and scorer.tree and flex_works(scorer.attention_shapes, hardware)
        for each in scorers:
            each.flex = flex

        self.weights = {name: w for name, w in self.scorer.model.named_parameters() if w.requires_grad}
        self.optimizer = self._make_optimizer()
        self.state_on_gpu = on_gpu and not spec.train.cpu_offload
        self._offload = Offload(scorers, self.optimizer, hardware.device)

        self.checkpointer = Checkpointer(self.ranks, self._offload)

    def _load(self, dtype: torch.dtype) -> Scorer:
        """Read this rank's part of the starting model, and probe its fast paths. `Ranks.place` comes next."""
        spec = self.spec
        deferred = DeferredWeights()
        model = (load_scalar_model if spec.scalar else load_model)(spec.model, dtype, deferred)
        with self.ranks.reading(model, deferred):
            return (ValueScorer if spec.scalar else Scorer)(model, spec.temperature)

    def _make_optimizer(self) -> torch.optim.AdamW:
        """Make AdamW with its state, so that there is always a state to save or to fill."""
        train = self.spec.train
        first, second = train.betas
        optimizer = torch.optim.AdamW(
            self.weights.values(), train.lr, (first, second), weight_decay=train.weight_decay, fused=True
        )
        for weight in self.weights.values():
            optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        return optimizer

    @contextmanager
    def reference(self) -> Iterator[Scorer]:
        """Lend the starting model: a frozen copy, or the policy without its adapters."""
        if self._policy:
            with self._policy.reference() as shared:
                yield shared
        elif self._reference is not None:
            yield self._reference
        else:
            with lora_off(self.scorer):
                yield self.scorer

    def step(self, lr: float, loss: Tensor) -> float:
        """Clip and apply the gradients, unless they or the loss are not finite. Return their norm, or NaN."""
        for weight in self.weights.values():
            if weight.grad is None:  # Skipped work is a gradient of zero, under which Adam still moves.
                weight.grad = torch.zeros_like(weight)
        shards = [local(weight.grad) for weight in self.weights.values() if weight.grad is not None]
        squares = torch.nn.utils.get_total_norm(shards).square().to(self.hardware.device)
        norm = self.ranks.total(squares).sqrt().item()
        finite = math.isfinite(norm + loss.item())
        limit = self.spec.train.max_grad_norm
        if finite:
            if limit is not None and norm > limit:
                for shard in shards:
                    shard.mul_(limit / (norm + 1e-6))
            self.optimizer.param_groups[0]["lr"] = lr
            self.checkpointer.before_step()
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm if finite else math.nan

    def offload(self) -> None:
        """Move all the state to pinned host memory, and hand the GPU's memory back."""
        if self.state_on_gpu and not self._offload.offloaded:
            self.checkpointer.release()  # It reads the buffers, or the GPU memory that is to be freed.
            self._offload.to_host()
        torch.cuda.empty_cache()

    def onload(self) -> None:
        """Bring the state back."""
        self._offload.to_device()

    def export(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a whole Hugging Face model folder, with weights of this type. An adapter stays in fp32."""
        self._offload.drop_idle_buffers()  # Rank 0 needs the room.
        self.snapshot(torch.float32 if self.adapter else dtype, copy=False)(folder)
        if self.ranks.rank == 0:
            complete_export(folder, self.spec.model, dtype, scalar=self.spec.scalar)

    def snapshot(self, dtype: torch.dtype, *, copy: bool = True) -> Callable[[Path], None]:
        """Gather the weights on rank 0's host. The result saves them as transformers or peft would."""
        model = self.adapter or self.scorer.model
        state = {}
        for name, tensor in untied_state(model).items():
            if self.adapter is None or "lora_" in name or "modules_to_save" in name:
                cast = tensor.to(stored_dtype(self.scorer.model, name, tensor, dtype))
                gathered = whole(cast.to(self.hardware.device) if self.ranks.sharded else cast)
                if self.ranks.rank == 0:
                    state[name] = gathered.to("cpu", copy=copy and cast is tensor)
        if self.ranks.rank:
            return lambda _: None
        options = {"save_embedding_layers": False} if self.adapter else {}
        return partial(model.save_pretrained, state_dict=state, **options)

    def _state(self) -> dict[str, Any]:
        """Return the live tensors of a checkpoint. Their names do not depend on the number of ranks."""
        return {
            "model": dict(self.weights),
            "optimizer": {name: self.optimizer.state[weight] for name, weight in self.weights.items()},
            "random": torch.get_rng_state(),
        }

    def save(self, folder: Path) -> None:
        """Write a distributed checkpoint, and wait for it."""
        self.stage_checkpoint(folder)()

    def stage_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Start writing the state as it is now. Training may go on; the result waits for the write."""
        return self.checkpointer.stage(self._state(), folder, on_gpu=self.state_on_gpu)

    def restore(self, folder: Path) -> None:
        """Load a checkpoint that any number of ranks wrote."""
        self.checkpointer.release()
        state = self._state()
        state["model"] = {name: weight.detach() for name, weight in self.weights.items()}
        load_state(state, folder)
        torch.set_rng_state(state["random"])


def publish_checkpoint(base: Path, saved: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    """Write a checkpoint's weights as an engine loads them. Its optimizer state is not read."""
    if not saved.folder.is_dir():
        raise RunError(
            f"{saved.folder.parent} is gone. Raise its run's checkpoint.keep_last, or give another."
        )
    model = load_model(base, dtype)
    adapter = add_lora(model, saved.lora) if saved.lora.rank else None
    weights = {name: w.detach() for name, w in model.named_parameters() if w.requires_grad}
    load_state({"model": weights}, saved.folder)
    (adapter or model).save_pretrained(folder, **{"save_embedding_layers": False} if adapter else {})

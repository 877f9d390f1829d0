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
from rlvr.training.attention.flex import flex_works
from rlvr.training.fetch import Checkpoint
from rlvr.training.hardware import Hardware, compiled
from rlvr.training.models import (
    add_lora,
    complete_export,
    decoder_layers,
    load_model,
    load_scalar_model,
    lora_off,
    untied_state,
)
from rlvr.training.ranks import Ranks, local, whole
from rlvr.training.scorer import Scorer, ValueScorer
from rlvr.training.spec import TrainerSpec
from rlvr.training.storage import load_state, save_state


class Learner:
    """Trainable weights and optimizer state are fp32; frozen weights are kept in the compute type.

    A model beside the `policy` shares its reference. With several ranks, every rank must call the same
    methods in the same order.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, policy: "Learner | None" = None) -> None:
        self.spec, self.hardware, lora = spec, hardware, spec.train.lora
        self.ranks = Ranks(hardware, cpu_offload=spec.train.cpu_offload)
        torch.manual_seed(spec.seed)
        scorer = self._load(hardware.dtype if lora.rank else torch.float32)
        self._adapter = add_lora(scorer.model, lora, scalar=spec.scalar).eval() if lora.rank else None
        for layer in decoder_layers(scorer.model):
            if spec.train.compile:
                layer.forward = compiled(layer.forward)
            if spec.train.gradient_checkpointing:  # transformers' own switch needs dropout on.
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.scorer, self._policy, self._reference = self.ranks.place(scorer), policy, None
        if spec.algorithm.needs_reference and not lora.rank and not policy:
            # Where log-ratios are the signal, both models must round alike. FSDP2 sees to that itself.
            signal = not spec.algorithm.kl_coef or "process" in spec.algorithm.other_roles
            reference = self._load(torch.float32 if signal and not self.ranks.sharded else hardware.dtype)
            self._reference = self.ranks.place(reference.requires_grad_(False))
        on_gpu = hardware.device.type == "cuda"
        flex = on_gpu and scorer.tree and flex_works(scorer.attention_shapes, hardware)
        for each in filter(None, [self.scorer, self._reference]):
            each.flex = flex
        self.weights = {name: w for name, w in self.scorer.model.named_parameters() if w.requires_grad}
        first, second = spec.train.betas
        self.optimizer = torch.optim.AdamW(
            self.weights.values(),
            spec.train.lr,
            (first, second),
            weight_decay=spec.train.weight_decay,
            fused=True,
        )
        for weight in self.weights.values():  # Made now, so that there is always a state to save or fill.
            self.optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def _load(self, dtype: torch.dtype) -> Scorer:
        """Load and probe the starting model: on the device if it is to fit there whole, else on the CPU."""
        spec = self.spec
        model = load_scalar_model(spec.model, dtype) if spec.scalar else load_model(spec.model, dtype)
        model = model if self.ranks.sharded else model.to(self.hardware.device)
        return (ValueScorer if spec.scalar else Scorer)(model, spec.temperature)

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
        finite, limit = math.isfinite(norm + loss.item()), self.spec.train.max_grad_norm
        if finite:
            if limit is not None and norm > limit:
                for shard in shards:
                    shard.mul_(limit / (norm + 1e-6))
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm if finite else math.nan

    def park(self) -> None:
        """Move all the state to host memory, and hand the GPU's memory back."""
        self._move(torch.device("cpu"))
        torch.cuda.empty_cache()

    def unpark(self) -> None:
        """Bring the state back."""
        self._move(self.hardware.device)

    def _move(self, device: torch.device) -> None:
        """Move the models and the optimizer state, unless FSDP2 keeps them on the host anyway."""
        if self.ranks.cpu_offload:
            return
        for scorer in filter(None, [self.scorer, self._reference]):
            scorer.to(device)
        for state in self.optimizer.state.values():
            state.update({name: tensor.to(device) for name, tensor in state.items()})

    def export(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a whole Hugging Face model folder."""
        self.snapshot(dtype, copy=False)(folder)
        if self.ranks.rank == 0:
            complete_export(folder, self.spec.model, scalar=self.spec.scalar)

    def snapshot(self, dtype: torch.dtype, *, copy: bool = True) -> Callable[[Path], None]:
        """Gather the weights on rank 0's host. The result saves them as transformers or peft would."""
        model = self._adapter or self.scorer.model
        state = {}
        for name, tensor in untied_state(model).items():
            if self._adapter is None or "lora_" in name or "modules_to_save" in name:
                cast = tensor.to(dtype) if tensor.is_floating_point() else tensor
                gathered = whole(cast.to(self.hardware.device) if self.ranks.sharded else cast)
                if self.ranks.rank == 0:
                    state[name] = gathered.to("cpu", copy=copy and cast is tensor)
        if self.ranks.rank:
            return lambda _: None
        options = {"save_embedding_layers": False} if self._adapter else {}
        return partial(model.save_pretrained, state_dict=state, **options)

    def _state(self) -> dict[str, Any]:
        """Return the live tensors of a checkpoint. Their names do not depend on the number of ranks."""
        return {
            "model": {name: weight.detach() for name, weight in self.weights.items()},
            "optimizer": {name: self.optimizer.state[weight] for name, weight in self.weights.items()},
            "random": torch.get_rng_state(),
        }

    def save(self, folder: Path) -> None:
        """Write a distributed checkpoint."""
        save_state(self._state(), folder)

    def stage_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Fix the state as it is now. The result finishes the checkpoint in a thread, beside training."""
        self.save(folder)
        return lambda: None

    def restore(self, folder: Path) -> None:
        """Load a checkpoint that any number of ranks wrote."""
        load_state(state := self._state(), folder)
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

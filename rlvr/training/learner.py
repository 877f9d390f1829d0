"""One trained model with its optimizer and the frozen models beside it: loading, stepping and saving.

Trained weights and the optimizer's state are fp32, since RL-sized updates round away in bf16. Frozen weights
are kept in the compute type.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlvr.errors import RunError
from rlvr.models.deferred import DeferredWeights
from rlvr.models.fetch import Checkpoint
from rlvr.models.hardware import Hardware, compiled
from rlvr.models.image_processor import ImageProcessor
from rlvr.models.loading import (
    add_lora,
    copy_processor,
    decoder_layers,
    freeze_tower,
    load_model,
    load_scalar_model,
    load_vision_critic,
    lora_off,
    stored_dtype,
    tower_modules,
    trained_weights,
    untied_state,
)
from rlvr.models.tower import Tower
from rlvr.training.attention.flex import flex_works
from rlvr.training.backend import Backend
from rlvr.training.export import complete_export, first_rows, merge_adapter
from rlvr.training.fsdp import FsdpBackend
from rlvr.training.ranks import Ranks
from rlvr.training.routing.routing import Routing
from rlvr.training.scorer import Scorer, ValueScorer
from rlvr.training.spec import TrainerSpec
from rlvr.training.storage import load_state
from rlvr.training.zero3.backend import Zero3Backend


class Learner:
    """The state of one trained model on this rank.

    With several ranks, every rank must call the same methods in the same order.

    Args:
        spec: What the model is built from.
        hardware: This rank's device, and the type to compute in.
        policy: For a model beside the policy, such as a critic: the policy, whose reference it shares.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, policy: "Learner | None" = None) -> None:
        self.spec = spec
        self.hardware = hardware
        self.ranks = Ranks(hardware, spec.train)
        self.backend = _make_backend(spec, self.ranks)
        self._policy = policy
        lora = spec.train.lora
        on_gpu = hardware.device.type == "cuda"

        # Every rank must start a new adapter or head from the same random values.
        torch.manual_seed(spec.seed)
        scorer = self._load(
            hardware.dtype if lora.rank else torch.float32,
            is_policy=spec.role == "policy",
            trains_tower=not spec.train.freeze_vision and not lora.rank,
        )
        self.adapter = None
        """With LoRA, peft's wrapper around `scorer.model`."""
        if lora.rank:
            self.adapter = add_lora(scorer.model, lora, scalar=spec.scalar, images=bool(spec.vision)).eval()
        self._compile(scorer)
        self._checkpoint_layers(scorer)
        self.scorer = self._place(scorer)
        scorers = [self.scorer]

        # With LoRA, the model without its adapters is the reference, so no copy is needed.
        self._reference = None
        if spec.algorithm.needs_reference and not lora.rank and not policy:
            self._reference = self._load_reference()
            scorers.append(self._reference)

        flex = on_gpu and scorer.tree and flex_works(scorer.attention_shapes, hardware)
        for each in scorers:
            each.flex = flex

        self.teacher = None
        """A frozen model in the compute type. Only the policy's learner holds it."""
        if spec.teacher and not policy:
            self.teacher = self._load_teacher(spec.teacher)
            scorers.append(self.teacher)

        self.backend.prepare(self.scorer, frozen=scorers[1:])
        self.weights = trained_weights(self.scorer.model)
        """The parameters that are trained, by name. With several ranks, they are sharded."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The back end's optimizer."""
        return self.backend.optimizer

    def _place(self, scorer: Scorer) -> Scorer:
        """Hand a model that has been read and probed to the back end. Return the same model."""
        scorer.device = self.hardware.device
        scorer.split_context(self.ranks.context_group, self.spec.train.parallel.tensor)
        return self.backend.place(scorer)

    def _load(self, dtype: torch.dtype, *, is_policy: bool = False, trains_tower: bool = False) -> Scorer:
        """Read this rank's part of the starting model, and probe its fast paths. `_place` comes next."""
        spec = self.spec
        deferred = DeferredWeights()
        if spec.scalar:
            load = load_vision_critic if spec.vision else load_scalar_model
            model = load(spec.model, dtype, deferred)
            scorer_class = ValueScorer
        else:
            model = load_model(spec.model, dtype, deferred, images=bool(spec.vision))
            scorer_class = Scorer
        tower = self._tower_of(model, spec.model, trained=trains_tower)
        with self.backend.reading(model, deferred):
            # Any other model routes by itself, and its load is not logged.
            replay = spec.train.router_replay
            routing = Routing.of(model, self.hardware.device, replay=replay) if is_policy else None
            return scorer_class(model, spec.temperature, routing=routing, tower=tower)

    def _tower_of(self, model: Any, folder: Path, *, trained: bool = False) -> Tower | None:
        """Return a model's vision tower, if the run has images. It is frozen unless it is `trained`."""
        if not self.spec.vision:
            return None
        if not trained:
            freeze_tower(model)
        return Tower(model, ImageProcessor(folder, self.spec.vision), frozen=not trained)

    def _load_reference(self) -> Scorer:
        """Load a frozen copy of the starting model."""
        algorithm = self.spec.algorithm
        # Where log-ratios are the signal, as in DPO and PRIME, both models must round alike. Autocast keeps
        # some of the policy's weights in fp32, whereas FSDP2 casts those of both models to the compute type.
        log_ratios_are_signal = not algorithm.kl_coef or "process" in algorithm.other_roles
        dtype = self.hardware.dtype
        if log_ratios_are_signal and not self.ranks.sharded:
            dtype = torch.float32

        reference = self._load(dtype)
        reference.requires_grad_(False)
        self._compile(reference)  # Fused kernels round differently from torch's own.
        return self._place(reference)

    def _load_teacher(self, folder: Path) -> Scorer:
        """Read this rank's part of the teacher. It may be of another family, so it has its own probes."""
        deferred = DeferredWeights()
        model = load_model(folder, self.hardware.dtype, deferred, images=bool(self.spec.vision))
        tower = self._tower_of(model, folder)
        with self.backend.reading(model, deferred):
            teacher = Scorer(model, temperature=1.0, tower=tower)  # vLLM can score at no other temperature.
        teacher.requires_grad_(False)
        teacher = self._place(teacher)

        on_gpu = self.hardware.device.type == "cuda"
        teacher.flex = on_gpu and teacher.tree and flex_works(teacher.attention_shapes, self.hardware)
        return teacher

    def _compile(self, scorer: Scorer) -> None:
        """Apply `train.compile` to each decoder layer and to the head's softmax."""
        if not self.spec.train.compile:
            return
        for layer in decoder_layers(scorer.model):
            layer.forward = compiled(layer.forward)
        scorer.fused_head = True

    def _checkpoint_layers(self, scorer: Scorer) -> None:
        """Apply `train.gradient_checkpointing` to each decoder layer, and to a vision tower that trains."""
        if not self.spec.train.gradient_checkpointing:
            return
        # A layer that is computed again must go through the same experts.
        options: dict[str, Any] = {"context_fn": scorer.routing.checkpoint_contexts} if scorer.routing else {}
        for layer in decoder_layers(scorer.model):
            # transformers' own switch acts only in training mode, which would turn dropout on.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, **options)

        if scorer.tower and not scorer.tower.frozen:
            for module in tower_modules(scorer.model).values():
                for block in module.modules():
                    if isinstance(block, GradientCheckpointingLayer):
                        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    @contextmanager
    def reference(self) -> Iterator[Scorer]:
        """Give the reference model for the block: a frozen copy, or the policy with its adapters off."""
        if self._policy:
            with self._policy.reference() as shared:
                yield shared
        elif self._reference is not None:
            yield self._reference
        else:
            routing = self.scorer.routing
            with lora_off(self.scorer), routing.free() if routing else nullcontext():
                yield self.scorer

    def step(self, lr: float, loss: Tensor) -> float:
        """Clip the accumulated gradient, take an optimizer step, and clear the gradient.

        Args:
            lr: The learning rate.
            loss: The mini-batch's loss, summed over the ranks, so that all of them decide alike.

        Returns:
            The gradient's norm before clipping. If that or the loss is not finite, no step is taken, and the
            result is NaN.
        """
        return self.backend.step(lr, loss)

    def weight_size(self) -> float:
        """Return the root mean square of the trained weights, over all ranks."""
        return self.backend.weight_size()

    def offload(self) -> None:
        """Move all the state to pinned host memory, and hand the GPU's memory back."""
        self.backend.offload()

    def onload(self) -> None:
        """Bring the state back to the GPU, if it is offloaded."""
        self.backend.onload()

    def export(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a whole Hugging Face model folder, with weights of this type. An adapter stays in fp32."""
        self.backend.free_host_memory()  # Rank 0 needs the room.
        state = self._gather(torch.float32 if self.adapter else dtype, copy=False)
        if self.ranks.rank != 0:
            return

        rows = first_rows(state)
        self._save_pretrained(state, folder)
        del state
        kind = {"scalar": self.spec.scalar, "images": bool(self.spec.vision)}
        if self.adapter:
            rows = merge_adapter(folder, self.spec.model, dtype, **kind)
        complete_export(folder, self.spec.model, dtype, rows, **kind)

    def snapshot(self, dtype: torch.dtype) -> Callable[[Path], None]:
        """Copy the weights in this type, and return a function that saves them. Only rank 0's does."""
        state = self._gather(dtype, copy=True)
        if self.ranks.rank != 0:
            return lambda folder: None
        return partial(self._save_pretrained, state)

    def _gather(self, dtype: torch.dtype, *, copy: bool) -> dict[str, Tensor]:
        """Gather the model's weights, or with LoRA the adapter's, in rank 0's host memory.

        Args:
            dtype: The type to store them in.
            copy: Whether the result must outlast an update. Otherwise it may share the weights' memory.
        """
        model = self.adapter or self.scorer.model
        state = {}
        for name, tensor in untied_state(model).items():
            in_adapter = "lora_" in name or "modules_to_save" in name
            if self.adapter is not None and not in_adapter:
                continue

            gathered = self.backend.gather(tensor, stored_dtype(self.scorer.model, name, tensor, dtype))
            if self.ranks.rank == 0:
                may_be_live = gathered.dtype == tensor.dtype  # A cast has made a copy already.
                state[name] = gathered.to("cpu", copy=copy and may_be_live)
        return state

    def _save_pretrained(self, state: dict[str, Tensor], folder: Path) -> None:
        """Save gathered weights as transformers or peft would."""
        if self.adapter:
            self.adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        else:
            self.scorer.model.save_pretrained(folder, state_dict=state)

    def save(self, folder: Path) -> None:
        """Write a distributed checkpoint, and wait for it."""
        wait = self.stage_checkpoint(folder)
        wait()

    def stage_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Start writing the present state while training goes on. Return a function that waits for that."""
        return self.backend.stage_checkpoint(folder)

    def restore(self, folder: Path) -> None:
        """Load a checkpoint that any number of ranks wrote."""
        self.backend.restore(folder)


def _make_backend(spec: TrainerSpec, ranks: Ranks) -> Backend:
    """Return the back end that `train.backend` names."""
    if spec.train.backend == "deepspeed":
        return Zero3Backend(spec.train, ranks)
    return FsdpBackend(spec.train, ranks)


def publish_checkpoint(
    base: Path, saved: Checkpoint, folder: Path, dtype: torch.dtype, *, images: bool = False
) -> None:
    """Write a checkpoint's weights as an engine loads them. Its optimizer state is not read.

    Args:
        base: The model from which the checkpoint's run started.
        saved: The checkpoint.
        folder: Where to write the model, or with LoRA the adapter.
        dtype: The type to load the model in.
        images: Whether the run loaded the model with its vision tower.
    """
    if not saved.folder.is_dir():
        raise RunError(
            f"{saved.folder.parent} is gone. Raise its run's checkpoint.keep_last, or give another."
        )
    model = load_model(base, dtype, images=images)
    if images and saved.freeze_vision:
        freeze_tower(model)
    adapter = add_lora(model, saved.lora, images=images) if saved.lora.rank else None

    weights = {name: weight.detach() for name, weight in trained_weights(model).items()}
    load_state({"model": weights}, saved.folder)

    if adapter:
        adapter.save_pretrained(folder, save_embedding_layers=False)
    else:
        model.save_pretrained(folder)
        copy_processor(base, folder)

"""The GPU memory of one rank in the update. All sizes are in bytes.

The state of every model is there throughout, and under every layout each rank has an equal share of it. On
top of that comes one micro-batch. `python -m benchmarks.fake_update` compares the sum with the real update on
fake tensors.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.launch.estimate.micro_batch import BUCKET_ELEMENTS, MicroBatch, Zero3MicroBatch
from rlvr.launch.estimate.trained_model import TrainedModel
from rlvr.models.config import LoraConfig
from rlvr.models.shape import Shape
from rlvr.training.config import TrainConfig
from rlvr.types import Role

GPU_OVERHEAD = 2 * 2**30
"""What a rank takes besides its tensors: the CUDA context, NCCL's buffers and kernels' workspaces."""
FP32 = 4
BF16 = 2
STATE_BYTES = 12
"""For each trained parameter: its fp32 value, and Adam's two moments."""
TOWER_TENSORS = 16
"""About so many tensors of a vision tower's width are in a block's norms and attention. fp32 counts twice."""


@dataclass(frozen=True)
class Training:
    """A trainer's models, and how they are laid out."""

    shapes: Mapping[Role, Shape]
    """The policy's, and those of the other roles that start from another model."""
    train: TrainConfig
    algorithm: AlgorithmConfig
    ranks: int
    dtype_bytes: int
    """The size of a number in the compute type."""
    teacher: Shape | None = None
    """A teacher that the ranks hold."""
    expert_imbalance: float = 1.0
    """How many times its even share of tokens the busiest rank's experts get."""

    @cached_property
    def models(self) -> dict[Role, TrainedModel]:
        """Every model that learns."""
        roles: list[Role] = ["policy", *self.algorithm.other_roles]
        policy = self.shapes["policy"]
        train = self.train
        return {
            role: TrainedModel(
                self.shapes.get(role, policy), train.lora, self.algorithm.is_scalar(role), train.freeze_vision
            )
            for role in roles
        }

    @property
    def sharded(self) -> bool:
        """Whether the back end shards the models. Otherwise autocast casts the fp32 weights."""
        return self.ranks > 1 or self.train.always_sharded

    @property
    def zero3(self) -> bool:
        """Whether the back end is DeepSpeed."""
        return self.train.backend == "deepspeed"

    def state(self) -> dict[str, int]:
        """Return what each role and each frozen model must keep between updates, over all ranks together."""
        held: dict[str, int] = {
            role: STATE_BYTES * model.trained + self.dtype_bytes * model.frozen + FP32 * model.frozen_tower
            for role, model in self.models.items()
        }

        # Under LoRA, the reference is the policy with its adapters off.
        if self.algorithm.needs_reference and not self.train.lora.rank:
            # Where log-ratios are the signal, it is kept in the type of the policy's own weights.
            is_signal = not self.algorithm.kl_coef or "process" in self.algorithm.other_roles
            dtype_bytes = FP32 if is_signal and not self.sharded else self.dtype_bytes
            held["reference"] = dtype_bytes * self.models["policy"].parameters
        if self.teacher:
            held["teacher"] = self.dtype_bytes * self.teacher.parameters()
        return held

    def gradients(self) -> int:
        """Return the size of the gradients over all ranks."""
        sizes = [FP32 * model.trained for model in self.models.values()]
        if not self.zero3:
            return max(sizes)  # The models learn one at a time.
        # DeepSpeed keeps a buffer for each model. On the host it has one to add up in, and one to step from.
        return 2 * sum(sizes) if self.train.cpu_offload else sum(sizes)

    def on_host(self) -> dict[str, int]:
        """Return the part of `state` that `train.cpu_offload` keeps on the host even in an update."""
        if not self.train.cpu_offload:
            return {}
        if self.zero3:  # It offloads the optimizer, and no weights in the compute type.
            return {role: STATE_BYTES * model.trained for role, model in self.models.items()}
        return self.state()

    def resting(self) -> dict[str, int]:
        """Return what one GPU holds between updates, unless a colocated server needs it."""
        on_host = self.on_host()
        held = {name: size - on_host.get(name, 0) for name, size in self.state().items()}
        if self.zero3:
            # DeepSpeed keeps the trained weights in the compute type too, unless those are the masters.
            if self.dtype_bytes < FP32 or self.train.cpu_offload:
                for role, model in self.models.items():
                    held[role] += self.dtype_bytes * model.trained
            if not self.train.cpu_offload:
                held["gradients"] = self.gradients()
        return {name: size // self.ranks for name, size in held.items() if size}

    def peak(self, tokens: int) -> dict[str, int]:
        """Return the parts of one GPU's peak, in micro-batches of so many tokens."""
        gradients = 0 if self.train.cpu_offload else self.gradients() // self.ranks
        moments = [self._micro_batch(model, tokens).peak() for model in self.models.values()]
        moments += [self._loading(model) for model in self.models.values()]
        if self.teacher:
            teacher = TrainedModel(self.teacher, LoraConfig(), scalar=False)
            moments.append(self._micro_batch(teacher, tokens).peak_without_gradient())
        if self.zero3 and not self.train.cpu_offload:
            # The optimizer steps from a copy of one group of the gradients at a time.
            moments.append(min(FP32 * BUCKET_ELEMENTS, gradients))
        return self.resting() | {"gradients": gradients, "activations": max(moments)}

    def vision_tower(self, tokens: int) -> int:
        """Return the most that a vision tower adds to `peak`, if so many tokens are those of images.

        Unlike the rest, this has not been held against the real update.
        """
        policy = self.models["policy"]
        tower = policy.shape.tower
        if not tower:
            return 0

        # The tower is gathered or cast as a whole, and a trained one has its whole gradient.
        weights = self.dtype_bytes * (tower.parameters + policy.trained_tower)
        if self.sharded:
            weights += FP32 * policy.trained_tower  # as it is reduced
        block = self.dtype_bytes * (TOWER_TENSORS * tower.width + 3 * tower.mlp_width)
        per_patch = block  # A frozen tower keeps nothing of a block once the next has begun.
        if policy.trained_tower:
            kept = FP32 * tower.width if self.train.gradient_checkpointing else block
            per_patch += tower.depth * kept
        return weights + tokens * tower.patches_per_token * per_patch

    def _micro_batch(self, model: TrainedModel, tokens: int) -> MicroBatch:
        """Describe one micro-batch of a model, under the run's back end."""
        kind = Zero3MicroBatch if self.zero3 else MicroBatch
        return kind(
            model, tokens, self.train, self.algorithm, self.ranks, self.dtype_bytes, self.expert_imbalance
        )

    def _loading(self, model: TrainedModel) -> int:
        """Return by how much a model's loading is over its state. No layout splits what is probed then."""
        if not self.sharded:
            return 0
        largest_layer = max(map(model.shape.layer_parameters, model.shape.layers))
        weight_bytes = self.dtype_bytes if model.frozen else FP32
        # Adam's two moments and the gradients come later.
        not_yet_there = 0 if self.train.cpu_offload else 3 * FP32 * model.trained // self.ranks
        return weight_bytes * (model.outer + model.shape.tower_parameters + largest_layer) - not_yet_there


def update_peak_bytes(
    model_config: dict[str, Any],
    train: TrainConfig,
    algorithm: AlgorithmConfig,
    *,
    ranks: int = 1,
    tokens: int | None = None,
    precision: str = "bf16",
) -> int:
    """Return the peak of one rank's tensors in an update, as `torch.cuda.max_memory_allocated` counts it.

    Args:
        model_config: The policy's config.json. Critics are taken to start from the same model.
        train: The `train` section.
        algorithm: The `algorithm` section, which decides on a reference and critics.
        ranks: The number of GPUs that share the models.
        tokens: The largest micro-batch. Left out, `train.micro_batch_tokens`.
        precision: `bf16` or `fp32`.
    """
    dtype_bytes = FP32 if precision == "fp32" else BF16
    training = Training({"policy": Shape.of(model_config)}, train, algorithm, ranks, dtype_bytes)
    tokens = tokens or train.micro_batch_tokens
    return sum(training.peak(tokens).values())

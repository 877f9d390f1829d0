"""The GPU memory of one rank in the update. All sizes are in bytes.

The state of every model is there throughout. On top of it comes the largest of a few moments in a
micro-batch. `python -m benchmarks.fake_update` compares the sum with the real update on fake tensors.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.launch.estimate.activations import Activations
from rlvr.models.config import LoraConfig
from rlvr.models.shape import Layer, Shape
from rlvr.training.config import TrainConfig
from rlvr.types import Role

GPU_OVERHEAD = 2 * 2**30
"""What a rank takes besides its tensors: the CUDA context, NCCL's buffers and kernels' workspaces."""
FP32 = 4
BF16 = 2
STATE_BYTES = 12
"""For each trained parameter: its fp32 value, and Adam's two moments."""
LOGITS_PER_CHUNK = 2**27
KEPT_CHUNKS = 4
"""Both as in the trainer's chunked head."""


@dataclass(frozen=True)
class TrainedModel:
    """The policy, a critic or a process reward model."""

    shape: Shape
    lora: LoraConfig
    scalar: bool
    """Whether it gives one number for each token, and so has no output head to speak of."""

    @property
    def parameters(self) -> int:
        """The number of parameters in the model, without adapters."""
        return self.shape.parameters(head=not self.scalar)

    @property
    def trained(self) -> int:
        """The parameters that have a gradient and an optimizer state."""
        if not self.lora.rank:
            return self.parameters
        return sum(map(self.trained_in, self.shape.layers))

    @property
    def frozen(self) -> int:
        """The parameters under the adapters."""
        return self.parameters if self.lora.rank else 0

    def trained_in(self, layer: Layer) -> int:
        """Count the trained parameters of one layer."""
        if not self.lora.rank:
            return self.shape.layer_parameters(layer)
        return self.lora.rank * sum(inputs + outputs for inputs, outputs in self.adapted(layer))

    def adapted(self, layer: Layer) -> list[tuple[int, int]]:
        """List the inputs and outputs of a layer's matrices that have an adapter."""
        if not self.lora.rank:
            return []

        wanted = {name.rpartition(".")[2] for name in self.lora.modules or []}
        if wanted and wanted <= self._matrix_names() and not layer.experts:
            return [sizes for name, sizes in layer.matrices.items() if name in wanted]

        # Under names that we do not know, any matrix may be meant, and peft adapts experts too.
        width = self.shape.width
        fused = (width, 2 * layer.expert_width)  # The gate and the other projection, with twice the rank.
        expert = [fused, fused, (layer.expert_width, width)]
        return list(layer.matrices.values()) + expert * layer.experts

    def _matrix_names(self) -> set[str]:
        """Return the names of the matrices in all layers."""
        return {name for layer in self.shape.layers for name in layer.matrices}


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

    @property
    def models(self) -> dict[Role, TrainedModel]:
        """Every model that learns."""
        roles: list[Role] = ["policy", *self.algorithm.other_roles]
        policy = self.shapes["policy"]
        return {
            role: TrainedModel(self.shapes.get(role, policy), self.train.lora, self.algorithm.is_scalar(role))
            for role in roles
        }

    @property
    def sharded(self) -> bool:
        """Whether FSDP2 holds the models. Otherwise autocast casts the fp32 weights."""
        return self.ranks > 1 or self.train.cpu_offload

    def state(self) -> dict[str, int]:
        """Return what each role and each frozen model holds between updates, over all ranks together."""
        held: dict[str, int] = {
            role: STATE_BYTES * model.trained + self.dtype_bytes * model.frozen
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
        """Return the size of the gradients over all ranks. The models learn one at a time."""
        return FP32 * max(model.trained for model in self.models.values())

    def resting(self) -> dict[str, int]:
        """Return one GPU's part of `state`."""
        if self.train.cpu_offload:
            return {}
        return {role: size // self.ranks for role, size in self.state().items()}

    def peak(self, tokens: int, longest: int) -> dict[str, int]:
        """Return the parts of one GPU's peak, in micro-batches of `tokens` with sequences up to `longest`."""
        gradients = 0 if self.train.cpu_offload else self.gradients() // self.ranks
        working = max(MicroBatch(self, model, tokens, longest).peak() for model in self.models.values())
        if self.teacher:
            teacher = TrainedModel(self.teacher, LoraConfig(), scalar=False)
            working = max(working, MicroBatch(self, teacher, tokens, longest).peak_without_gradient())
        return self.resting() | {"gradients": gradients, "activations": working}


@dataclass(frozen=True)
class MicroBatch:
    """What one micro-batch of one model adds: activations, and weights in the compute type."""

    training: Training
    model: TrainedModel
    tokens: int
    longest: int
    """The length of its longest sequence."""

    def peak(self) -> int:
        """Return the most that it holds at any moment."""
        return max(self._end_of_forward(), self._head_backward(), self._layer_backward(), self._end())

    def peak_without_gradient(self) -> int:
        """Return the most that it holds in a pass that saves nothing: one layer's work, or the head's."""
        in_head = self._final + self._softmax(backward=False)
        return max(*self._saved, in_head) + self._gathered(layers=3)

    def _end_of_forward(self) -> int:
        """Return what is held at the end of the forward pass, in the last layer or in the head."""
        # Autocast keeps its copy of each weight until the pass ends.
        casts = self._dtype_bytes * (sum(self._layers) + self._head) if self._casts else 0
        in_head = self._final + self._kept_logits + self._softmax(backward=False)
        return self._kept + max(self._recomputed, in_head) + casts + self._gathered(layers=3)

    def _head_backward(self) -> int:
        """Return what is held in the head's backward pass.

        Each chunk of logits makes a whole gradient of the head, which is then added to the sum so far.
        """
        cast = self._dtype_bytes * self._head if self._casts else 0
        in_softmax = self._softmax(backward=True) + self._head_gradient + 2 * cast
        in_sum = 3 * self._head_gradient + cast
        gathering = self._gathered(layers=0)  # The gather's buffer, before it is copied out.
        working = self._final + self._kept_logits + max(in_softmax, in_sum, gathering)
        return self._kept + self._kept_casts + working + self._gathered(layers=1)

    def _layer_backward(self) -> int:
        """Return what is held while the last layer is differentiated, and all the others still wait."""
        layers = self.model.shape.layers
        most_trained = max(self.model.trained_in(layer) for layer in layers)
        most_scratch = max(self._sizes.scratch(layer) for layer in layers)
        gradient = self._dtype_bytes * most_trained
        activations = self._recomputed + self.tokens * most_scratch

        if self.training.sharded:
            # The gradient of the layer above is still being reduced in fp32, and the head's waits to the end.
            waiting = FP32 * most_trained + self._head_gradient
            # A third layer's worth exists only between layers, while a gather's buffer is copied out.
            working = self._gathered(layers=2) + max(activations, self._dtype_bytes * max(self._layers))
        else:
            # A tied head's gradient waits for the embedding's.
            waiting = FP32 * self._head if self.model.shape.tied and not self.model.frozen else 0
            cast = self._dtype_bytes * max(self._layers) if self._casts else 0
            working = activations + max(cast, self._kept_casts)
        return self._kept + waiting + working + gradient

    def _end(self) -> int:
        """Return what is held at the end, when the embedding's and the head's gradients become fp32."""
        shape = self.model.shape
        if self.model.frozen:
            return 0
        if not self.training.sharded:
            copies = 3 if shape.tied else 1  # Tied, there are the head's, the embedding's and their sum.
            return copies * FP32 * shape.embedding
        return self._outer * (FP32 + max(self._dtype_bytes, FP32 // self.training.ranks))

    def _gathered(self, layers: int) -> int:
        """Return the whole weights that FSDP2 holds: the embedding and the head, and so many layers."""
        if not self.training.sharded:
            return 0
        return self._dtype_bytes * (self._outer + layers * max(self._layers))

    def _softmax(self, *, backward: bool) -> int:
        """Return the size of the chunk of logits in hand, with its fp32 copies."""
        chunk = min(self._logits, LOGITS_PER_CHUNK)
        if self.training.algorithm.entropy_coef:
            return 5 * FP32 * chunk

        bytes_per_logit = 2 * FP32
        if self._logits > KEPT_CHUNKS * LOGITS_PER_CHUNK:
            bytes_per_logit += self._dtype_bytes  # The chunk itself, which is not among the kept ones.
        if backward:
            bytes_per_logit += self._dtype_bytes  # Its gradient.
        return chunk * bytes_per_logit

    @property
    def _dtype_bytes(self) -> int:
        """The size of a number in the compute type."""
        return self.training.dtype_bytes

    @property
    def _casts(self) -> bool:
        """Whether autocast makes a copy of each weight."""
        return not self.training.sharded and not self.model.frozen and self._dtype_bytes < FP32

    @cached_property
    def _sizes(self) -> Activations:
        """The model's activations, in bytes for each token."""
        autocast = not self.training.sharded and self._dtype_bytes < FP32
        frozen = bool(self.model.frozen)
        return Activations(self.model.shape, self._dtype_bytes, self.longest, autocast, frozen)

    @cached_property
    def _layers(self) -> list[int]:
        """The number of parameters in each layer."""
        return [self.model.shape.layer_parameters(layer) for layer in self.model.shape.layers]

    @property
    def _outer(self) -> int:
        """The parameters of the embedding and the head, which FSDP2 gathers as one."""
        return self.model.parameters - sum(self._layers)

    @property
    def _head(self) -> int:
        """The parameters of the output head."""
        return 0 if self.model.scalar else self.model.shape.embedding

    @property
    def _head_gradient(self) -> int:
        """The size of the head's gradient in the compute type."""
        return 0 if self.model.frozen else self._dtype_bytes * self._head

    @property
    def _logits(self) -> int:
        """The number of logits, if every token was sampled."""
        return 0 if self.model.scalar else self.tokens * self.model.shape.vocabulary

    @property
    def _kept_logits(self) -> int:
        """The size of the chunks that are not computed again in the backward pass."""
        if self.training.algorithm.entropy_coef:
            return 0
        return self._dtype_bytes * min(self._logits, KEPT_CHUNKS * LOGITS_PER_CHUNK)

    @property
    def _final(self) -> int:
        """The size of the last norm's activations, and of what the head reads."""
        return self.tokens * self._sizes.final

    @cached_property
    def _saved(self) -> list[int]:
        """What each layer saves for its backward pass."""
        saved = []
        for layer in self.model.shape.layers:
            adapted = self.model.adapted(layer)
            size = self.tokens * self._sizes.saved(layer, adapted)
            if len(adapted) > len(layer.matrices):
                # peft adapts experts by making their whole weights anew, which then have whole gradients.
                size += 2 * self._dtype_bytes * self.model.shape.layer_parameters(layer)
            saved.append(size)
        return saved

    @property
    def _kept(self) -> int:
        """What all the layers hold from the forward pass to the backward pass."""
        if self.training.train.gradient_checkpointing:
            return self.tokens * len(self._layers) * self._sizes.layer_input
        return sum(self._saved)

    @property
    def _kept_casts(self) -> int:
        """Autocast's copies of weights that the layers hold from the forward pass to the backward pass."""
        if not self._casts or self.training.train.gradient_checkpointing:
            return 0
        return self._dtype_bytes * sum(self._layers)

    @property
    def _recomputed(self) -> int:
        """What one layer holds only while it is computed."""
        return max(self._saved) if self.training.train.gradient_checkpointing else 0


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
    return sum(training.peak(tokens, tokens).values())

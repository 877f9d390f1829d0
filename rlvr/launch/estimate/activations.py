"""What transformers' layers hold for each token in training, in bytes.

The small factors count tensors. `python -m benchmarks.fake_update` holds their sum against the real update.
"""

import math
from dataclasses import dataclass

from rlvr.models.shape import Layer, Shape
from rlvr.training.config import ParallelConfig

FP32 = 4
WITHOUT_QUERY_NORM = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "phi3", "granite", "gpt_oss"),
    *("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
)
"""Other families are taken to normalise their queries and keys."""
WHOLE_ATTENTION_FAMILIES = ("olmo2", "olmo3", "olmoe", "phi3")
"""Their tensor ranks each gather all the heads. Phi-3's also gather the inside of the MLP."""
RECURRENT_CHUNK_TOKENS = 64
"""A recurrent layer keeps its state after every so many tokens."""


@dataclass(frozen=True)
class Activations:
    """The activations of one model on one rank, in bytes for each token that the rank holds.

    Tensor ranks split the attention heads, the inside of the MLP, and the tokens on their way to the experts.
    Each has the whole of the residual stream, of the norms and of a recurrence.
    """

    shape: Shape
    dtype_bytes: int
    """The size of a number in the compute type."""
    autocast: bool
    """Whether the trained weights are fp32, and each of them makes its own cast of its input."""
    frozen: bool
    """Whether only adapters learn. A frozen matrix or norm does not keep its input."""
    parallel: ParallelConfig
    expert_imbalance: float
    """How many times its even share of tokens the busiest rank's experts get."""

    @property
    def layer_input(self) -> int:
        """What gradient checkpointing keeps of a layer."""
        return self._stream_bytes * self.shape.width

    @property
    def final(self) -> int:
        """The last norm, and the hidden states that the head reads."""
        return self.shape.width * (FP32 + 3 * self._stream_bytes)

    def saved(self, layer: Layer, adapted: list[tuple[int, int]]) -> int:
        """Return what a layer saves for its backward pass. `adapted` lists its matrices under LoRA."""
        mixer = self._attention(layer) + self._recurrence(layer)
        return self._norms() + mixer + self._mlp(layer) + self._adapters(layer, adapted)

    def scratch(self, layer: Layer) -> int:
        """Return the gradients and temporary copies that exist at once in a layer's backward pass."""
        width = self.shape.width
        if self.frozen and self.autocast:
            # peft casts inputs to fp32 first.
            mlp = (FP32 + self.dtype_bytes) * (layer.mlp_width + 2 * width)
        else:
            mlp = 2 * self.dtype_bytes * self._mlp_width(layer)
        experts = int(3 * self.dtype_bytes * width * self._routed(layer))
        norm = 4 * FP32 * width if self.frozen else 0
        summed = 2 * self.dtype_bytes * width if self.parallel.tensor > 1 else 0  # over the tensor ranks

        # The parts are differentiated one after another, so only the largest counts.
        return 2 * self.layer_input + summed + max(mlp, experts, norm)

    @property
    def _stream_bytes(self) -> int:
        """The size of a number in the residual stream, which has the type of the embedding."""
        return FP32 if self.autocast and not self.frozen else self.dtype_bytes

    def _norms(self) -> int:
        """Return what a layer's norms save: the input in fp32, and the output before and after the scale."""
        width = self.shape.width
        # Gemma also normalises the outputs of attention and of the MLP.
        norms = 4 if self.shape.family.startswith("gemma") else 2
        if self.frozen:
            return norms * width * FP32

        fifth_cast = self.dtype_bytes * width if self.autocast else 0  # Five matrices read two norms.
        return norms * width * (FP32 + 2 * self._stream_bytes) + fifth_cast

    def _attention(self, layer: Layer) -> int:
        """Return what attention saves: its operands and its output, and what their norms do."""
        tensor_ranks = 1 if self.shape.family in WHOLE_ATTENTION_FAMILIES else self.parallel.tensor
        query_width = layer.query_width // tensor_ranks
        key_width = layer.key_width // tensor_ranks
        # Key heads are repeated until the context ranks divide them.
        key_heads = self.shape.heads if self.shape.has_latent_attention else self.shape.key_heads
        own_key_heads = max(1, key_heads // tensor_ranks)
        repeats = math.lcm(own_key_heads, self.parallel.context) // own_key_heads

        # The output projection keeps a copy in another layout. A frozen one does not.
        outputs = 1 if self.frozen else 2
        size = self.dtype_bytes * ((1 + outputs) * query_width + 2 * repeats * key_width)

        if self.shape.family not in WITHOUT_QUERY_NORM:
            norm_bytes = FP32 if self.frozen else FP32 + self.dtype_bytes
            size += (query_width + key_width) * norm_bytes
        return size

    def _recurrence(self, layer: Layer) -> int:
        """Return what a recurrent layer saves in transformers' own code, without a fused kernel."""
        if self.shape.family == "lfm2":
            return 6 * self.dtype_bytes * layer.recurrent_width
        # The other families' recurrences work in fp32.
        return FP32 * (24 * layer.recurrent_width + layer.state // RECURRENT_CHUNK_TOKENS)

    def _mlp(self, layer: Layer) -> int:
        """Return what the MLP and the experts save: gate, activation, other projection and product."""
        tensors = 3 if self.frozen else 4  # A frozen last matrix does not keep the product.
        dense = tensors * self.dtype_bytes * self._mlp_width(layer)
        # Each expert also keeps a copy of its input and of its output.
        copies = 2
        if self.parallel.expert_ranks > 1:
            copies += 1  # The rank that sent the token keeps the output too, to weight it.
        one_expert = self.dtype_bytes * (4 * layer.expert_width + copies * self.shape.width)
        router = 2 * FP32 * layer.experts
        return dense + int(self._routed(layer) * one_expert) + router

    def _mlp_width(self, layer: Layer) -> int:
        """Return a rank's part of the inner width of the MLP."""
        return layer.mlp_width if self.shape.family == "phi3" else layer.mlp_width // self.parallel.tensor

    def _routed(self, layer: Layer) -> float:
        """Return how many rows the busiest rank's experts compute, for each token that the rank holds."""
        if self.parallel.expert_ranks == 1:
            return layer.active_experts
        return self.expert_imbalance * layer.active_experts / self.parallel.tensor

    def _adapters(self, layer: Layer, adapted: list[tuple[int, int]]) -> int:
        """Return the inputs that adapters keep. Without autocast, those that read one tensor share it."""
        inputs = sum(size for size, _ in adapted[: len(layer.matrices)])
        if self.autocast:
            return self.dtype_bytes * inputs
        distinct = 2 * self.shape.width + layer.query_width + layer.recurrent_width + layer.mlp_width
        return self.dtype_bytes * min(inputs, distinct)

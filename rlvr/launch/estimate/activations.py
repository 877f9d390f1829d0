"""What transformers' layers hold for each token in training, in bytes.

The small factors count tensors. `python -m benchmarks.fake_update` holds their sum against the real update.
"""

from dataclasses import dataclass

from rlvr.models.shape import Layer, Shape

FP32 = 4
WITHOUT_QUERY_NORM = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "phi3", "granite", "gpt_oss")
"""Other families are taken to normalise their queries and keys."""
RECURRENT_CHUNK_TOKENS = 64
"""A recurrent layer keeps its state after every so many tokens."""


@dataclass(frozen=True)
class Activations:
    """The activations of one model, in bytes for each token."""

    shape: Shape
    dtype_bytes: int
    """The size of a number in the compute type."""
    longest: int
    """The longest sequence. It matters only where attention makes a matrix of all scores."""
    autocast: bool
    """Whether the trained weights are fp32, and each of them makes its own cast of its input."""
    frozen: bool
    """Whether only adapters learn. A frozen matrix or norm does not keep its input."""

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
            mlp = 2 * self.dtype_bytes * layer.mlp_width
        experts = 3 * self.dtype_bytes * width * layer.active_experts
        norm = 4 * FP32 * width if self.frozen else 0

        # The parts are differentiated one after another, so only the largest counts.
        return 2 * self.layer_input + max(mlp, experts, norm, self._scores(layer))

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
        outputs = 1 if self.frozen else 2  # The output projection keeps a copy in another layout.
        queries_and_outputs = (1 + outputs) * layer.query_width
        keys_and_values = 2 * layer.key_width
        size = self.dtype_bytes * (queries_and_outputs + keys_and_values)

        if self.shape.family not in WITHOUT_QUERY_NORM:
            norm_bytes = FP32 if self.frozen else FP32 + self.dtype_bytes
            size += (layer.query_width + layer.key_width) * norm_bytes
        return size + 2 * self._scores(layer)

    def _scores(self, layer: Layer) -> int:
        """Return a token's row of all scores. gpt-oss has no kernel that does without them."""
        if self.shape.family != "gpt_oss" or not layer.query_width:
            return 0
        return self._stream_bytes * self.shape.heads * self.longest

    def _recurrence(self, layer: Layer) -> int:
        """Return what a recurrent layer saves in transformers' own code, without a fused kernel."""
        if self.shape.family == "lfm2":
            return 6 * self.dtype_bytes * layer.recurrent_width
        # The other families' recurrences work in fp32.
        return FP32 * (24 * layer.recurrent_width + layer.state // RECURRENT_CHUNK_TOKENS)

    def _mlp(self, layer: Layer) -> int:
        """Return what the MLP and the experts save: gate, activation, other projection and product."""
        tensors = 3 if self.frozen else 4  # A frozen last matrix does not keep the product.
        dense = tensors * self.dtype_bytes * layer.mlp_width
        # Each expert also keeps a copy of its input and of its output.
        experts = layer.active_experts * self.dtype_bytes * (4 * layer.expert_width + 2 * self.shape.width)
        router = 2 * FP32 * layer.experts
        return dense + experts + router

    def _adapters(self, layer: Layer, adapted: list[tuple[int, int]]) -> int:
        """Return the inputs that adapters keep. Without autocast, those that read one tensor share it."""
        inputs = sum(size for size, _ in adapted[: len(layer.matrices)])
        if self.autocast:
            return self.dtype_bytes * inputs
        distinct = 2 * self.shape.width + layer.query_width + layer.recurrent_width + layer.mlp_width
        return self.dtype_bytes * min(inputs, distinct)

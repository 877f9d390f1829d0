"""What one micro-batch adds to a rank's GPU memory, at the worst of a few moments. All sizes are in bytes.

Context ranks divide the tokens. Tensor and expert ranks divide the weights that a layer gathers, and with
them a part of each token's activations.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.launch.estimate.activations import FP32, Activations
from rlvr.launch.estimate.trained_model import TrainedModel
from rlvr.training.config import TrainConfig

LOGITS_PER_CHUNK = 2**27
KEPT_CHUNKS = 4
"""Both as in the trainer's chunked head."""
BUCKET_ELEMENTS = 2**27
"""As in the trainer's settings for DeepSpeed."""


@dataclass(frozen=True)
class MicroBatch:
    """What one micro-batch of one model adds: activations, and weights in the compute type."""

    model: TrainedModel
    tokens: int
    """On all the ranks that share it."""
    train: TrainConfig
    algorithm: AlgorithmConfig
    ranks: int
    dtype_bytes: int
    """The size of a number in the compute type."""
    expert_imbalance: float
    """How many times its even share of tokens the busiest rank's experts get."""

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
        casts = self.dtype_bytes * (sum(self._layers) + self._head) if self._casts else 0
        in_head = self._final + self._kept_logits + self._softmax(backward=False)
        return self._kept + max(self._recomputed, in_head) + casts + self._gathered(layers=3)

    def _head_backward(self) -> int:
        """Return what is held in the head's backward pass.

        Each chunk of logits makes a whole gradient of the head, which is then added to the sum so far.
        """
        cast = self.dtype_bytes * self._head if self._casts else 0
        in_softmax = self._softmax(backward=True) + self._head_gradient + 2 * cast
        in_sum = 3 * self._head_gradient + cast
        gathering = self._gathered(layers=0)  # The gather's buffer, before it is copied out.
        working = self._final + self._kept_logits + max(in_softmax, in_sum, gathering)
        return self._kept + self._kept_casts + working + self._gathered(layers=1)

    def _layer_backward(self) -> int:
        """Return what is held while the last layer is differentiated, and all the others still wait."""
        most_trained = max(self._trained)
        gradient = self.dtype_bytes * most_trained
        activations = self._recomputed + self._scratch

        if self._sharded:
            # The gradient of the layer above is still being reduced in fp32, and the head's waits to the end.
            waiting = FP32 * most_trained + self._head_gradient
            # A third layer's worth exists only between layers, while a gather's buffer is copied out.
            working = self._gathered(layers=2) + max(activations, self.dtype_bytes * max(self._layers))
        else:
            # A tied head's gradient waits for the embedding's.
            waiting = FP32 * self._head if self.model.shape.tied and not self.model.frozen else 0
            cast = self.dtype_bytes * max(self._layers) if self._casts else 0
            working = activations + max(cast, self._kept_casts)
        return self._kept + waiting + working + gradient

    def _end(self) -> int:
        """Return what is held at the end, when the embedding's and the head's gradients become fp32."""
        shape = self.model.shape
        if self.model.frozen:
            return 0
        if not self._sharded:
            copies = 3 if shape.tied else 1  # Tied, there are the head's, the embedding's and their sum.
            return copies * FP32 * shape.embedding
        sharding_ranks = self.ranks // self.train.parallel.tensor
        return self._outer * (FP32 + max(self.dtype_bytes, FP32 // sharding_ranks))

    def _gathered(self, layers: int) -> int:
        """Return the whole weights that are gathered: the embedding and the head, and so many layers."""
        if not self._sharded:
            return 0
        return self.dtype_bytes * (self._outer + layers * max(self._layers))

    def _softmax(self, *, backward: bool) -> int:
        """Return the size of the chunk of logits in hand, with its fp32 copies."""
        chunk = min(self._logits, LOGITS_PER_CHUNK)
        if self.algorithm.entropy_coef:
            return 5 * FP32 * chunk

        bytes_per_logit = 2 * FP32
        if self._logits > self._kept_chunks * LOGITS_PER_CHUNK:
            bytes_per_logit += self.dtype_bytes  # The chunk itself, which is not among the kept ones.
        if backward:
            bytes_per_logit += self.dtype_bytes  # Its gradient.
        return chunk * bytes_per_logit

    @property
    def _sharded(self) -> bool:
        """Whether the back end gathers the weights. Otherwise autocast casts the fp32 ones."""
        return self.ranks > 1 or self.train.always_sharded

    @property
    def _own_tokens(self) -> int:
        """The tokens that one context rank holds."""
        return math.ceil(self.tokens / self.train.parallel.context)

    @property
    def _casts(self) -> bool:
        """Whether autocast makes a copy of each weight."""
        return not self._sharded and not self.model.frozen and self.dtype_bytes < FP32

    @cached_property
    def _sizes(self) -> Activations:
        """The model's activations, in bytes for each token."""
        autocast = not self._sharded and self.dtype_bytes < FP32
        frozen = bool(self.model.frozen)
        return Activations(
            self.model.shape, self.dtype_bytes, autocast, frozen, self.train.parallel, self.expert_imbalance
        )

    @cached_property
    def _layers(self) -> list[int]:
        """The number of parameters that a rank gathers of each layer."""
        shape = self.model.shape
        parallel = self.train.parallel
        return [
            shape.layer_parameters(layer, tensor_ranks=parallel.tensor, expert_ranks=parallel.expert_ranks)
            for layer in shape.layers
        ]

    @cached_property
    def _trained(self) -> list[int]:
        """How many of those are trained. No layout splits a model that has adapters."""
        if not self.model.frozen:
            return self._layers
        return [self.model.trained_in(layer) for layer in self.model.shape.layers]

    @property
    def _outer(self) -> int:
        """A rank's parameters of the embedding and the head, which are gathered as one."""
        return self.model.outer // self.train.parallel.tensor

    @property
    def _head(self) -> int:
        """A rank's parameters of the output head."""
        return 0 if self.model.scalar else self.model.shape.embedding // self.train.parallel.tensor

    @property
    def _head_gradient(self) -> int:
        """The size of the head's gradient in the compute type."""
        return 0 if self.model.frozen else self.dtype_bytes * self._head

    @property
    def _logits(self) -> int:
        """The number of logits, if every token was sampled."""
        return 0 if self.model.scalar else self._own_tokens * self.model.shape.vocabulary

    @property
    def _kept_chunks(self) -> int:
        """How many chunks of logits are not computed again in the backward pass."""
        return 0 if self.algorithm.entropy_coef or self.train.parallel.context > 1 else KEPT_CHUNKS

    @property
    def _kept_logits(self) -> int:
        """The size of those chunks."""
        return self.dtype_bytes * min(self._logits, self._kept_chunks * LOGITS_PER_CHUNK)

    @cached_property
    def _scratch(self) -> int:
        """The most that any layer's backward pass needs besides what was saved for it."""
        return self._own_tokens * max(self._sizes.scratch(layer) for layer in self.model.shape.layers)

    @property
    def _final(self) -> int:
        """The size of the last norm's activations, and of what the head reads."""
        return self._own_tokens * self._sizes.final

    @cached_property
    def _saved(self) -> list[int]:
        """What each layer saves for its backward pass."""
        saved = []
        for layer in self.model.shape.layers:
            adapted = self.model.adapted(layer)
            size = self._own_tokens * self._sizes.saved(layer, adapted)
            if len(adapted) > len(layer.matrices):
                # peft adapts experts by making their whole weights anew, which then have whole gradients.
                size += 2 * self.dtype_bytes * self.model.shape.layer_parameters(layer)
            saved.append(size)
        return saved

    @property
    def _kept(self) -> int:
        """What all the layers hold from the forward pass to the backward pass."""
        if self.train.gradient_checkpointing:
            return self._own_tokens * len(self._layers) * self._sizes.layer_input
        return sum(self._saved)

    @property
    def _kept_casts(self) -> int:
        """Autocast's copies of weights that the layers hold from the forward pass to the backward pass."""
        if not self._casts or self.train.gradient_checkpointing:
            return 0
        return self.dtype_bytes * sum(self._layers)

    @property
    def _recomputed(self) -> int:
        """What one layer holds only while it is computed."""
        return max(self._saved) if self.train.gradient_checkpointing else 0


class Zero3MicroBatch(MicroBatch):
    """The same under DeepSpeed, which gathers the same units but reduces gradients in buckets."""

    def _layer_backward(self) -> int:
        """Return what is held while a layer is differentiated, or while its gradients are reduced."""
        most_trained = max(self._trained)
        # Gradients wait until their bucket is full, and are then cast to fp32 and joined.
        bucket = min(self.model.trained, BUCKET_ELEMENTS)
        reducing = 2 * FP32 * bucket
        if self._largest_weight > BUCKET_ELEMENTS:  # It has a bucket to itself, with nothing to join.
            reducing = max(reducing, self._reducing(self._largest_weight))

        gradients = self.dtype_bytes * (most_trained + bucket)
        working = max(self._recomputed + self._scratch, reducing, self.dtype_bytes * max(self._layers))
        return self._kept + self._gathered(layers=2) + gradients + working

    def _head_backward(self) -> int:
        """Return what is held in the head's backward pass, or soon after, when its gradient is reduced."""
        # The last layer is still there from the forward pass, and the one before it is on its way.
        in_head = super()._head_backward() + 2 * self.dtype_bytes * max(self._layers)
        if self.model.frozen or self.model.shape.tied:
            return in_head
        layer_gradient = self.dtype_bytes * max(self._trained)
        reducing = self._head_gradient + layer_gradient + self._reducing(self._head)
        return max(in_head, self._kept + self._gathered(layers=2) + reducing)

    def _end(self) -> int:
        """Return what is held at the end, when the embedding's gradient is reduced."""
        if self.model.frozen:
            return 0
        embedding = self.model.shape.embedding
        # Tied, there are the head's, the embedding's and their sum.
        copies = 3 if self.model.shape.tied else 1
        gradient = self.dtype_bytes * embedding
        return self._gathered(layers=0) + max(copies * gradient, gradient + self._reducing(embedding))

    def _reducing(self, parameters: int) -> int:
        """Return the fp32 copy in which one weight's gradient is reduced."""
        return 0 if self.dtype_bytes == FP32 else FP32 * parameters

    @property
    def _largest_weight(self) -> int:
        """The trained parameters of the largest tensor in a layer. Experts' first two matrices are one."""
        if self.model.frozen:
            return 0
        shape = self.model.shape
        matrices = [inputs * outputs for layer in shape.layers for inputs, outputs in layer.matrices.values()]
        experts = [shape.expert_parameters(layer) * 2 // 3 for layer in shape.layers]
        return max(matrices + experts)

    @property
    def _kept(self) -> int:
        """What all the layers hold from the forward pass to the backward pass."""
        if self.train.gradient_checkpointing:
            return super()._kept
        # DeepSpeed can let go of a gathered weight only if autograd has no view of it. Of experts it has.
        shape = self.model.shape
        return super()._kept + self.dtype_bytes * sum(map(shape.expert_parameters, shape.layers))

"""Tree attention with explicit masks, a block of queries at a time. It serves any device and any layer.

No mask or score matrix outlives its block, in the forward or the backward pass, so memory is linear in the
number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlvr.algorithms.tensors import on_device
from rlvr.training.packing import Tree

QUERIES_PER_CPU_BLOCK = 128
QUERIES_PER_GPU_BLOCK = 1024
MAX_SCORES = 2**27
"""With sinks or a cap, a block's scores exist as a tensor. Blocks then shrink to about so many scores."""

Block = tuple[slice, Tensor]
"""The range of a block's queries, and the ascending indices of its keys."""


@dataclass(frozen=True)
class _Scoring:
    """How one layer scores its keys. The fields are the arguments of `TreeAttention`."""

    scale: float
    window: int | None
    cap: float | None


class BlockAttention:
    """Attention over one tree, in blocks of consecutive queries, each with only the keys that it can see."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._ends = on_device(tree.ends, device)
        self._positions = on_device(tree.positions, device)
        self._blocks: dict[tuple[int, int | None], list[Block]] = {}
        """By the number of queries in a block, and the window."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        *,
        sinks: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Compute one layer's attention. The arguments and the result are those of `TreeAttention`."""
        size = QUERIES_PER_CPU_BLOCK if query.is_cpu else QUERIES_PER_GPU_BLOCK
        if window is not None:
            # In a block much longer than the window, most pairs would be computed only to be masked.
            size = min(size, max(2 * window, QUERIES_PER_CPU_BLOCK))
        if sinks is not None or cap is not None:
            ancestors = window or int(self._tree.positions.max())
            size = min(size, max(1, MAX_SCORES // (len(query) * (ancestors + size))))
        if (size, window) not in self._blocks:
            self._blocks[size, window] = self._cut(size, window)

        attend_block = partial(self._attend_block, _Scoring(scale, window, cap))
        output = _RecomputedBlocks.apply(query, key, value, sinks, self._blocks[size, window], attend_block)
        assert isinstance(output, Tensor)
        return output

    def _cut(self, size: int, window: int | None) -> list[Block]:
        """Cut the tree into blocks of `size` queries."""
        tree = self._tree
        blocks = []
        for start in range(0, len(tree.tokens), size):
            stop = start + size
            # These are the block's own tokens and its first token's ancestors. Any other token before the
            # block is on a branch that has ended.
            is_seen = tree.ends[:stop] > start
            if window is not None:
                is_seen &= tree.positions[:stop] > tree.positions[start:stop].min() - window
            blocks.append((slice(start, stop), on_device(np.flatnonzero(is_seen), self._device)))
        return blocks

    def _attend_block(
        self,
        scoring: _Scoring,
        key_indices: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Compute the attention of one block.

        Args:
            scoring: The layer's scale, window and cap.
            key_indices: [keys], the keys' indices in the tree. The last of them are the queries' too.
            query: [heads, queries, head_dim]
            key: [kv_heads, keys, head_dim]
            value: [kv_heads, keys, value_dim]
            sinks: [heads], if the layer has any.

        Returns:
            [heads, queries, value_dim]
        """
        query_indices = key_indices[-query.shape[1] :, None]  # [queries, 1]
        mask = (key_indices <= query_indices) & (query_indices < self._ends[key_indices])  # [queries, keys]
        if scoring.window is not None:
            # A window counts positions along a path. Indices would count other branches' tokens too.
            mask &= self._positions[key_indices] > self._positions[query_indices] - scoring.window

        # Each key head becomes a batch entry, whose heads are the query heads that share it. Keys and values
        # can then be expanded without a copy. All three are [kv_heads, heads_per_key, tokens, dim].
        query = query.unflatten(0, (len(key), -1))
        heads_per_key = query.shape[1]
        key = key[:, None].expand(-1, heads_per_key, -1, -1)
        value = value[:, None].expand(-1, heads_per_key, -1, -1)

        with torch.autocast("cpu", enabled=False):  # It would undo the fp32 of `_gather_block`.
            if sinks is None and scoring.cap is None:
                output = scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)
            else:
                output = _softmax_weights(query, key, mask, sinks, scoring).to(value.dtype) @ value
        return output.flatten(0, 1)


def _softmax_weights(
    query: Tensor, key: Tensor, mask: Tensor, sinks: Tensor | None, scoring: _Scoring
) -> Tensor:
    """Return the keys' weights in fp32, with the sinks and the cap that torch's fused kernels cannot apply.

    Args:
        query: [kv_heads, heads_per_key, queries, head_dim]
        key: [kv_heads, heads_per_key, keys, head_dim]
        mask: [queries, keys], true where a query sees a key.
        sinks: [heads], or None.
        scoring: The layer's scale and cap.

    Returns:
        [kv_heads, heads_per_key, queries, keys]
    """
    scores = (query @ key.mT).float() * scoring.scale
    if scoring.cap is not None:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)

    # A sink is one more column of the softmax, whose weight goes to no value.
    sink_scores = sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, scores.shape[2], 1)
    return torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1]


class _RecomputedBlocks(torch.autograd.Function):
    """Attention in blocks that saves only its inputs, and computes each block again in the backward pass.

    Plain autograd would save every block's mask and its copies of the keys and values. Together those are
    quadratic in the length of a path.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: list[Block],
        attend_block: Callable[..., Tensor],
    ) -> Tensor:
        """Return the output of all the blocks, [heads, tokens, value_dim]."""
        ctx.save_for_backward(query, key, value, sinks)
        ctx.blocks = blocks
        ctx.attend_block = attend_block

        # Stored token by token, as the layer's output projection reads it.
        heads, tokens, _ = query.shape
        output = query.new_empty(tokens, heads, value.shape[2]).transpose(0, 1)
        for queries, key_indices in blocks:
            operands = _gather_block(query[:, queries], key, value, key_indices)
            output[:, queries] = attend_block(key_indices, *operands, sinks)
            del operands  # Or two blocks' keys and values would be in memory at once.
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the queries, the keys, the values and the sinks."""
        (grad_output,) = grad_outputs
        query, key, value, sinks = ctx.saved_tensors

        # A query is in one block. A key is in many, and its sum over them would lose precision in bf16.
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)

        for queries, key_indices in ctx.blocks:
            operands = _gather_block(query[:, queries], key, value, key_indices)
            if sinks is not None:
                operands += (sinks.float(),)
            operands = [operand.detach().requires_grad_() for operand in operands]
            with torch.enable_grad():
                output = ctx.attend_block(key_indices, *operands)
            gradients = torch.autograd.grad(output, operands, grad_output[:, queries].to(output.dtype))

            grad_query[:, queries] = gradients[0]
            grad_key.index_add_(1, key_indices, gradients[1].float())
            grad_value.index_add_(1, key_indices, gradients[2].float())
            if grad_sinks is not None:
                grad_sinks += gradients[3]

        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None


def _gather_block(
    block_query: Tensor, key: Tensor, value: Tensor, key_indices: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a block's queries with the keys and values that it sees, in the type to compute in."""
    # On a CPU, attention in fp32 takes half the time of bf16.
    dtype = torch.float32 if block_query.is_cpu else block_query.dtype
    block_key = key.index_select(1, key_indices).to(dtype)
    block_value = value.index_select(1, key_indices).to(dtype)
    return block_query.to(dtype), block_key, block_value

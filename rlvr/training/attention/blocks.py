"""Tree attention with explicit masks, a block of queries at a time. It serves any device and any window.

No mask or score matrix outlives its block, in the forward or the backward pass, so memory is linear in the
number of tokens.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlvr.algorithms.tensors import on_device
from rlvr.training.packing import Tree

QUERIES_PER_CPU_BLOCK = 128
QUERIES_PER_GPU_BLOCK = 1024


class BlockAttention:
    """Attention over one tree, in blocks of consecutive queries, each with only the keys that it can see."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._ends = on_device(tree.ends, device)
        self._positions = on_device(tree.positions, device)

        self.blocks: list[tuple[slice, Tensor]] = []
        """For each block, the range of its queries, and the ascending indices of its keys."""
        block_size = QUERIES_PER_CPU_BLOCK if device.type == "cpu" else QUERIES_PER_GPU_BLOCK
        for start in range(0, len(tree.tokens), block_size):
            stop = start + block_size
            # These are the block's own tokens and its first token's ancestors. Any other token before the
            # block is on a branch that has ended.
            key_indices = np.flatnonzero(tree.ends[:stop] > start)
            self.blocks.append((slice(start, stop), on_device(key_indices, device)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Compute one layer's attention. The arguments and the result are those of `TreeAttention`."""
        output = _RecomputedBlocks.apply(query, key, value, self, scale, window)
        assert isinstance(output, Tensor)
        return output

    def attend_block(
        self, key_indices: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Compute the attention of one block.

        Args:
            key_indices: [keys], the keys' indices in the tree. The last of them are the queries' too.
            query: [heads, queries, head_dim]
            key: [kv_heads, keys, head_dim]
            value: [kv_heads, keys, value_dim]
            scale: The factor of the scores, before the softmax.
            window: The size of the sliding window, or None.

        Returns:
            [heads, queries, value_dim]
        """
        query_indices = key_indices[-query.shape[1] :, None]  # [queries, 1]
        mask = (key_indices <= query_indices) & (query_indices < self._ends[key_indices])  # [queries, keys]
        if window is not None:
            # A window counts positions along a path. Indices would count other branches' tokens too.
            mask &= self._positions[key_indices] > self._positions[query_indices] - window

        # Each key head becomes a batch entry, whose heads are the query heads that share it. Keys and values
        # can then be expanded without a copy. All three are [kv_heads, heads_per_key, tokens, dim].
        query = query.unflatten(0, (len(key), -1))
        heads_per_key = query.shape[1]
        key = key[:, None].expand(-1, heads_per_key, -1, -1)
        value = value[:, None].expand(-1, heads_per_key, -1, -1)

        with torch.autocast("cpu", enabled=False):  # It would undo the fp32 of `_gather_block`.
            return scaled_dot_product_attention(query, key, value, mask, scale=scale).flatten(0, 1)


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
        attention: BlockAttention,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Return the output of all the blocks, [heads, tokens, value_dim]."""
        ctx.save_for_backward(query, key, value)
        ctx.attention = attention
        ctx.scale = scale
        ctx.window = window

        # Stored token by token, as the layer's output projection reads it.
        heads, tokens, _ = query.shape
        output = query.new_empty(tokens, heads, value.shape[2]).transpose(0, 1)
        for queries, key_indices in attention.blocks:
            operands = _gather_block(query[:, queries], key, value, key_indices)
            output[:, queries] = attention.attend_block(key_indices, *operands, scale, window)
            del operands  # Or two blocks' keys and values would be in memory at once.
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the queries, the keys and the values."""
        (grad_output,) = grad_outputs
        query, key, value = (saved.detach() for saved in ctx.saved_tensors)

        # A query is in one block. A key is in many, and its sum over them would lose precision in bf16.
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)

        for queries, key_indices in ctx.attention.blocks:
            operands = _gather_block(query[:, queries], key, value, key_indices)
            with torch.enable_grad():
                for operand in operands:
                    operand.requires_grad_()
                output = ctx.attention.attend_block(key_indices, *operands, ctx.scale, ctx.window)
            block_grad_query, block_grad_key, block_grad_value = torch.autograd.grad(
                output, operands, grad_output[:, queries].to(output.dtype)
            )
            grad_query[:, queries] = block_grad_query
            grad_key.index_add_(1, key_indices, block_grad_key.float())
            grad_value.index_add_(1, key_indices, block_grad_value.float())

        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None, None, None


def _gather_block(
    block_query: Tensor, key: Tensor, value: Tensor, key_indices: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a block's queries with the keys and values that it sees, in the type to compute in."""
    # On a CPU, attention in fp32 takes half the time of bf16.
    dtype = torch.float32 if block_query.is_cpu else block_query.dtype
    block_key = key.index_select(1, key_indices).to(dtype)
    block_value = value.index_select(1, key_indices).to(dtype)
    return block_query.to(dtype), block_key, block_value

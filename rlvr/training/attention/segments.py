"""Tree attention on a CPU, without masks and without gathering keys.

A segment is an unbranched run of tokens. The queries that see it are its own tokens and their descendants,
which follow it directly. So one causal call of torch's flash kernel, on plain slices, serves them all.

A query gets a partial result from each segment on its path. Those are merged by their log-sum-exps, as flash
attention merges its own tiles, which gives exactly the softmax over the whole path.
"""

from typing import Any

import torch
from torch import Tensor

from rlvr.training.packing import Tree

MAX_SEGMENT_TOKENS = 256
"""Longer runs are cut, since the kernel computes a whole tile of keys even where half of it is masked."""

# The public `scaled_dot_product_attention` does not return the log-sum-exps, so its kernels are called.
_ATEN: Any = torch.ops.aten


class SegmentAttention:
    """Attention over one tree, a segment of keys at a time. It can apply neither a window nor a cap."""

    def __init__(self, tree: Tree) -> None:
        self._segments: list[tuple[slice, slice]] = []
        """For each segment, the range of the queries that see it, and its own range."""
        for run in tree.segments():
            for start in run[::MAX_SEGMENT_TOKENS]:
                # Both start at the same token, so the kernel's causal mask is the right one.
                queries = slice(start, int(tree.ends[start]))
                keys = slice(start, min(start + MAX_SEGMENT_TOKENS, run.stop))
                self._segments.append((queries, keys))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, *, sinks: Tensor | None = None
    ) -> Tensor:
        """Compute one layer's attention. The arguments and the result are those of `TreeAttention`."""
        with torch.autocast("cpu", enabled=False):  # On a CPU, attention in fp32 takes half the time of bf16.
            output = _MergedSegments.apply(query, key, value, sinks, self._segments, scale)
        assert isinstance(output, Tensor)
        return output


class _MergedSegments(torch.autograd.Function):
    """Flash attention on each segment, with the partial results merged."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        segments: list[tuple[slice, slice]],
        scale: float,
    ) -> Tensor:
        """Return the merged output, [heads, tokens, head_dim]."""
        q, k, v = _kernel_operands(query, key, value)

        # The running result over the segments so far, stored token by token as the kernel's own results are.
        _, heads, tokens, head_dim = q.shape
        output = q.new_zeros(1, tokens, heads, head_dim).transpose(1, 2)  # [1, heads, tokens, head_dim]
        logsumexp = q.new_full((1, tokens, heads), -torch.inf).transpose(1, 2)  # [1, heads, tokens]
        if sinks is not None:
            # A sink is a key that every query sees, with a fixed score and a value of zero.
            logsumexp[:] = sinks[:, None]

        for queries, keys in segments:
            segment_output, segment_logsumexp = _ATEN._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], is_causal=True, scale=scale
            )
            # The segment's share of the softmax so far is exp(new) / (exp(old) + exp(new)).
            logsumexp_so_far = logsumexp[:, :, queries]
            share = (segment_logsumexp - logsumexp_so_far).sigmoid_()
            output[:, :, queries].lerp_(segment_output, share[..., None])
            torch.logaddexp(logsumexp_so_far, segment_logsumexp, out=logsumexp_so_far)

        result = output[0].to(query.dtype)
        # The inputs are saved as they came, since the kernel's operands can be several times as large.
        ctx.save_for_backward(query, key, value, sinks, result, logsumexp)
        ctx.segments = segments
        ctx.scale = scale
        return result

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the queries, the keys, the values and the sinks.

        The kernel is given the merged output and log-sum-exps, rather than the segment's own. It then works
        with the probabilities of the whole softmax, and returns that segment's exact part of the gradient.
        """
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        q, k, v = _kernel_operands(query, key, value)
        grad_output = grad_outputs[0].float()[None]
        output = output.float()[None]

        # A query sums its gradient over all the segments that it sees. A key is in only one.
        grad_q = torch.zeros_like(q)
        grad_k = torch.empty_like(k)
        grad_v = torch.empty_like(v)
        for queries, keys in ctx.segments:
            segment_grad_q, grad_k[:, :, keys], grad_v[:, :, keys] = (
                _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
                    grad_output[:, :, queries],
                    q[:, :, queries],
                    k[:, :, keys],
                    v[:, :, keys],
                    output[:, :, queries],
                    logsumexp[:, :, queries],
                    dropout_p=0.0,
                    is_causal=True,
                    scale=ctx.scale,
                )
            )
            grad_q[:, :, queries] += segment_grad_q

        grad_query = grad_q[0].to(query.dtype)
        grad_key = _sum_repeated_heads(grad_k[0], len(key)).to(key.dtype)
        grad_value = _sum_repeated_heads(grad_v[0], len(value)).to(value.dtype)

        grad_sinks = None
        if sinks is not None:
            # Raising a sink shrinks each output, by the sink's share of that query's softmax.
            share = (sinks[:, None] - logsumexp[0]).exp()  # [heads, tokens]
            grad_sinks = -(share * (grad_output * output)[0].sum(-1)).sum(-1).to(sinks.dtype)
        return grad_query, grad_key, grad_value, grad_sinks, None, None


def _kernel_operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the operands as the kernel takes them: in fp32, and each [1, heads, tokens, head_dim]."""
    # The backward kernel has one thread for each key head, so every query head gets a key head of its own.
    heads_per_key = len(query) // len(key)
    k = key.float().repeat_interleave(heads_per_key, 0)
    v = value.float().repeat_interleave(heads_per_key, 0)

    q = query.float()
    if query.stride(-1) != 1:  # The kernel takes the last dimension to be contiguous.
        q = q.contiguous()
    return q[None], k[None], v[None]


def _sum_repeated_heads(gradient: Tensor, kv_heads: int) -> Tensor:
    """Turn the gradient of repeated keys or values, [heads, tokens, dim], into [kv_heads, tokens, dim]."""
    return gradient.unflatten(0, (kv_heads, -1)).sum(1)

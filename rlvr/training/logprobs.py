"""From logits to the log-probabilities of the sampled tokens.

Logits are [tokens, vocabulary], the largest tensors of an update. Plain autograd would save their log-softmax
in fp32. This saves only the logits in their own type, and computes one softmax in each pass. Fused by
`torch.compile`, it makes no fp32 copy of them at all.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rlvr.models.hardware import compiled

CACHED_LOGITS = 2**20
"""A CPU works through so many logits at a time, which then stay in its cache."""
MIN_ROWS_PER_PIECE = 8


def logprobs_from_logits(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    *,
    entropy: bool = False,
    others: Tensor | None = None,
    fused: bool = False,
) -> Tensor:
    """Return the log-probabilities of the target tokens at a temperature, in fp32.

    Args:
        logits: [tokens, vocabulary], in any floating type.
        targets: [tokens], the ids of the sampled tokens.
        temperature: What the logits are divided by, as they were in sampling.
        entropy: Whether to return the entropy of each token's whole distribution too.
        others: [tokens, k], the ids of more tokens whose log-probabilities to return.
        fused: Whether to use compiled kernels.

    Returns:
        [tokens]. With `entropy` or `others`, that is the first of several rows: the entropies come next, and
        then k rows for `others`. Unless they are fused, those take plain autograd, and more memory.
    """
    targets = targets[:, None]
    if fused:
        # As a tensor, the factor is an input of the kernel, which then serves any temperature.
        factor = logits.new_full((), 1 / temperature, dtype=torch.float32)
        return _fused_kernel()(logits, targets, factor, entropy, others)

    if entropy or others is not None:
        all_logprobs = _scaled(logits, temperature).log_softmax(-1)
        columns = [all_logprobs.gather(-1, targets)]
        if entropy:
            columns.append(-(all_logprobs.exp() * all_logprobs).sum(-1, keepdim=True))
        if others is not None:
            columns.append(all_logprobs.gather(-1, others))
        return torch.cat(columns, -1).T

    # The gradient and the values are made apart, and the gradient's node comes first. When activation
    # checkpointing runs this again, it stops at the last tensor that is saved, and so skips the softmax.
    zeros_with_gradient = _LogprobGradient.apply(logits, targets, temperature)
    assert isinstance(zeros_with_gradient, Tensor)
    with torch.no_grad():
        values = [
            _scaled(piece, temperature).log_softmax(-1).gather(-1, piece_targets)
            for piece, piece_targets in _split_rows(logits, targets)
        ]
    return zeros_with_gradient + torch.cat(values)[:, 0]


def top_k_from_logits(logits: Tensor, k: int, temperature: float) -> Tensor:
    """Return [2k, tokens] in fp32: the ids of the k likeliest tokens, and then their log-probabilities.

    fp32 holds any id exactly, so both can travel between ranks as one tensor.
    """
    logprobs, ids = _scaled(logits, temperature).log_softmax(-1).topk(k)
    return torch.cat([ids.float(), logprobs], -1).T


@cache
def _fused_kernel() -> Callable[..., Tensor]:
    """Return `_fusable_logprobs`, compiled."""
    return compiled(_fusable_logprobs)


def _fusable_logprobs(
    logits: Tensor, targets: Tensor, factor: Tensor, entropy: bool, others: Tensor | None
) -> Tensor:
    """Compute `logprobs_from_logits` so that the compiler need store nothing but the logits' gradient."""
    torch._dynamo.mark_static(logits, 1)  # Knowing the vocabulary, the kernel can read many logits at once.
    scaled = logits.float() * factor
    logsumexp = scaled.logsumexp(-1, keepdim=True)

    # The gradient of a `gather` would be another tensor of the logits' size.
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    columns = [scaled.where(is_target, 0).sum(-1, keepdim=True) - logsumexp]
    if entropy:
        all_logprobs = scaled - logsumexp
        columns.append(-(all_logprobs.exp() * all_logprobs).sum(-1, keepdim=True))
    if others is not None:
        columns.append(logits.gather(-1, others).float() * factor - logsumexp)
    return columns[0][:, 0] if len(columns) == 1 else torch.cat(columns, -1).T


class _LogprobGradient(torch.autograd.Function):
    """Zeros that have the gradient of the targets' log-probabilities."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return [tokens] zeros, for logits of [tokens, vocabulary] and targets of [tokens, 1]."""
        ctx.save_for_backward(logits, targets)
        ctx.temperature = temperature
        return logits.new_zeros(len(logits), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the logits' gradient: (one_hot(target) - softmax) / temperature, times the output's."""
        logits, targets = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)

        # The sign is in this factor, so that the one-hot row can be subtracted from the softmax in place.
        factors = grad_outputs[0][:, None] / -ctx.temperature  # [tokens, 1]
        for piece, piece_targets, factor, grad_piece in _split_rows(logits, targets, factors, grad_logits):
            probabilities = _scaled(piece, ctx.temperature).softmax(-1)
            probabilities.scatter_add_(-1, piece_targets, torch.full_like(factor, -1))
            torch.mul(probabilities, factor, out=grad_piece)
        return grad_logits, None, None


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    """Divide logits by the temperature, in fp32."""
    if temperature == 1:
        return logits.float()
    return logits.float() / temperature


def _split_rows(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split logits, and other tensors with a row for each token, into pieces that fit a CPU's cache."""
    rows = len(logits)  # A GPU takes them all at once.
    if logits.is_cpu:
        rows = max(MIN_ROWS_PER_PIECE, CACHED_LOGITS // logits.shape[1])
    pieces = [tensor.split(rows) for tensor in (logits, *others)]
    return zip(*pieces, strict=True)

"""From logits to the log-probabilities of chosen tokens."""

from typing import Any

import torch
from torch import Tensor

CACHED_LOGITS = 2**20
"""A CPU works through so many at a time, which then stay in its cache."""


def pick(logits: Tensor, targets: Tensor, temperature: float, *, entropy: bool = False) -> Tensor:
    """Return the targets' log-probabilities at a temperature, and with `entropy` a second row of that."""
    targets = targets[:, None]
    if entropy:
        logprobs = _scaled(logits, temperature).log_softmax(-1)
        return torch.stack([logprobs.gather(-1, targets)[:, 0], -(logprobs.exp() * logprobs).sum(-1)])

    # The gradient's node comes before the values. When a checkpoint computes this again, it stops at the
    # last tensor that is saved, and so never repeats the softmax.
    zeros = _LogprobGradient.apply(logits, targets, temperature)
    assert isinstance(zeros, Tensor)
    with torch.no_grad():
        parts = [_scaled(x, temperature).log_softmax(-1).gather(-1, t) for x, t in _rows(logits, targets)]
    return zeros + torch.cat(parts)[:, 0]


class _LogprobGradient(torch.autograd.Function):
    """Zeros that have the gradient of the targets' log-probabilities.

    It keeps the logits in their own type, and nothing else of their size.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return a zero for each row."""
        ctx.save_for_backward(logits, targets)
        ctx.temperature = temperature
        return logits.new_zeros(len(logits), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient is the target's one-hot row minus the probabilities."""
        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        above = outputs[0][:, None] / -ctx.temperature
        for x, target, scale, result in _rows(logits, targets, above, gradient):
            shares = _scaled(x, ctx.temperature).softmax(-1)
            torch.mul(shares.scatter_add_(-1, target, torch.full_like(scale, -1)), scale, out=result)
        return gradient, None, None


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    """Apply the temperature, in fp32."""
    return logits.float() if temperature == 1 else logits.float() / temperature


def _rows(logits: Tensor, *others: Tensor) -> Any:
    """Split tensors alike."""
    size = max(8, CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    return zip(*(tensor.split(size) for tensor in (logits, *others)), strict=True)

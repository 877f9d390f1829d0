"""The KL divergence between the policy and a target that is known only at its k likeliest tokens.

Both distributions are reduced to k + 1 outcomes: each of those tokens, and all the others together. That is
still a KL divergence, so it is never negative, and it is the exact one if k is the whole vocabulary.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.tensors import on_device
from rlvr.types import Sample

MIN_REST = 1e-6
"""The least probability of all the other tokens together. Below it, 1 minus a sum in fp32 is only noise."""


def target_ids(samples: Sequence[Sample]) -> np.ndarray | None:
    """Return the [sampled tokens, k] ids at which the samples have a target, or None if none has one."""
    if not any(sample.kl_target for sample in samples):
        return None
    return _stacked(samples, "ids", padding=np.int64(0))


def target_kl(samples: Sequence[Sample], logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Compare the policy with the samples' targets. A sample without one has a KL of 0.

    Args:
        samples: A micro-batch.
        logprobs: [sampled tokens, k], the policy's log-probabilities of `target_ids(samples)`.

    Returns:
        Each token's KL, and its coefficient in the loss. Both are [sampled tokens].
    """
    device = logprobs.device
    targets = [sample.kl_target for sample in samples]
    lengths = [len(sample.sampled_ids) for sample in samples]
    coefficients = np.repeat([target.coef if target else 0.0 for target in targets], lengths)
    is_reverse = np.repeat([bool(target and target.reverse) for target in targets], lengths)

    target_logprobs = on_device(_stacked(samples, "logprobs", padding=np.float32(-np.inf)), device)
    is_known = target_logprobs.isfinite()
    policy = _with_rest(logprobs, is_known)
    target = _with_rest(target_logprobs, is_known)

    reverse_kl = (policy.exp() * (policy - target)).sum(-1)
    forward_kl = (target.exp() * (target - policy)).sum(-1)
    kl = torch.where(on_device(is_reverse, device), reverse_kl, forward_kl)
    return kl, on_device(coefficients.astype(np.float32), device)


def _with_rest(logprobs: Tensor, is_known: Tensor) -> Tensor:
    """Add a last column to [tokens, k] log-probabilities, for all the other tokens together.

    An entry that is not known becomes 0 in both distributions, so it adds nothing to either sum.
    """
    known_mass = torch.where(is_known, logprobs.exp(), 0).sum(-1, keepdim=True)
    rest = (1 - known_mass).clamp(min=MIN_REST)
    return torch.cat([torch.where(is_known, logprobs, 0), rest.log()], -1)


def _stacked(samples: Sequence[Sample], field: str, padding: np.generic) -> np.ndarray:
    """Join one field of the samples' targets into [sampled tokens, k], for the largest k among them."""
    k = max(sample.kl_target.ids.shape[1] for sample in samples if sample.kl_target)
    parts = []
    for sample in samples:
        part = np.full((len(sample.sampled_ids), k), padding)
        if sample.kl_target:
            values = getattr(sample.kl_target, field)
            part[:, : values.shape[1]] = values
        parts.append(part)
    return np.concatenate(parts)

"""The loss of each token, and each token's share of the total."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from rlvr.algorithms.config import Aggregation, AlgorithmConfig
from rlvr.types import Sample


def token_weights(samples: Sequence[Sample], aggregation: Aggregation) -> dict[Sample, float]:
    """Return the weight of each sample's tokens in the loss of one whole mini-batch.

    The loss is then a plain weighted sum, which no split into micro-batches or ranks can change.
    """
    lengths: Counter[tuple[int, int]] = Counter()
    for sample in samples:
        lengths[sample.group, sample.episode] += len(sample.sampled_ids)
    if aggregation == "token_mean":
        total = lengths.total()
        return dict.fromkeys(samples, 1 / total)
    return {sample: 1 / (len(lengths) * lengths[sample.group, sample.episode]) for sample in samples}


def _ratio(logprobs: Tensor, other: Tensor) -> Tensor:
    """Divide probabilities without overflow."""
    return (logprobs - other).clamp(-20, 20).exp()


def clipped_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped loss for each token, and which tokens were clipped."""
    ratio = _ratio(logprobs, old)
    plain = -advantages * ratio
    loss = torch.maximum(plain, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * config.dual_clip), loss)
    return loss, loss != plain


def mismatch_weights(old: Tensor, sampler: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return importance weights for tokens that the sampler drew with slightly other probabilities."""
    weights = _ratio(old, sampler)
    if config.mismatch == "truncate":
        return weights.clamp(max=config.mismatch_max)
    if config.mismatch == "mask":
        return weights * (weights <= config.mismatch_max)
    return torch.ones_like(weights)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Estimate each token's KL divergence from the reference with k3, capped at 10."""
    difference = (reference - logprobs).clamp(-20, 20)
    return (difference.expm1() - difference).clamp(max=10)

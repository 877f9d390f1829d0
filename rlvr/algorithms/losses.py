"""The loss of each token, and each token's share of the total."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlvr.algorithms.config import Aggregation, AlgorithmConfig, KlEstimator
from rlvr.errors import RunError, first_line
from rlvr.types import Sample
from rlvr.utils.settings import load_target

Loss = Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], tuple[Tensor, Tensor]]
"""From log-probabilities, the old ones and advantages, to each token's loss and whether it was clipped."""


def token_weights(samples: Sequence[Sample], aggregation: Aggregation, limit: int = 1) -> dict[Sample, float]:
    """Return the weight of each sample's tokens in the loss of one whole mini-batch.

    The loss is then a plain weighted sum, which no split into micro-batches or ranks can change.
    """
    lengths: Counter[tuple[int, int]] = Counter()
    for sample in samples:
        lengths[sample.group, sample.episode] += len(sample.sampled_ids)
    if aggregation == "sequence_mean":
        return {sample: 1 / (len(lengths) * lengths[sample.group, sample.episode]) for sample in samples}
    totals = {"token_mean": lengths.total(), "sequence_sum": len(lengths), "constant": len(lengths) * limit}
    return dict.fromkeys(samples, 1 / totals[aggregation])


def _ratio(logprobs: Tensor, other: Tensor) -> Tensor:
    """Divide probabilities without overflow."""
    return (logprobs - other).clamp(-20, 20).exp()


def _clipped(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    """Take the worse of the loss with and without the clip."""
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return torch.maximum(-advantages * ratio, -advantages * bounded)


def ppo(logprobs: Tensor, old: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Clip each token's ratio."""
    loss = _clipped(ratio := _ratio(logprobs, old), advantages, config)
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * config.dual_clip), loss)
    return loss, loss != -advantages * ratio


def gspo(logprobs: Tensor, old: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Clip the geometric mean of one episode's ratios."""
    ratio = ((logprobs - old).mean().detach() + (logprobs - logprobs.detach())).clamp(max=10).exp()
    return (loss := _clipped(ratio, advantages, config)), loss != -advantages * ratio


def cispo(
    logprobs: Tensor, old: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Weigh each token by its clipped ratio, so that a clipped one keeps a gradient."""
    weight = (ratio := _ratio(logprobs.detach(), old)).clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weight * advantages * logprobs, (weight != ratio) & (advantages != 0)


def topr(logprobs: Tensor, old: Tensor, advantages: Tensor, _: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Imitate successes, and push a failure down only as far as it is still likely."""
    ratio = _ratio(logprobs.detach(), old)
    weight = torch.where(advantages > 0, 1.0, ratio.clamp(max=1))
    return -weight * advantages * logprobs, (advantages < 0) & (ratio > 1)


def likelihood(
    logprobs: Tensor, old: Tensor, advantages: Tensor, _: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Weigh the log-likelihood by the advantage."""
    return -advantages * logprobs, torch.zeros_like(old, dtype=torch.bool)


TOKENWISE: dict[str, Loss] = {loss.__name__: loss for loss in (ppo, cispo, topr, likelihood)}
"""Any other loss is called with one whole episode at a time."""


def load_loss(config: AlgorithmConfig, template: str) -> Loss:
    """Return the loss that the config names."""
    if builtin := (TOKENWISE | {"gspo": gspo}).get(config.loss["_target_"]):
        return builtin
    own = load_target("algorithm.loss", config.loss, template, "logprobs", "old_logprobs", "advantages")

    def loss(logprobs: Tensor, old: Tensor, advantages: Tensor, _: AlgorithmConfig) -> tuple[Tensor, Tensor]:
        try:
            if (losses := own(logprobs, old, advantages)).shape != old.shape or not losses.requires_grad:
                raise ValueError("its result has another shape, or no gradient")
        except (ValueError, TypeError, AttributeError, NameError) as error:
            raise RunError(
                f"algorithm.loss failed ({first_line(error)}). It must return a loss for each token."
            ) from error
        return losses, torch.zeros_like(old, dtype=torch.bool)

    return loss


def mismatch_weights(old: Tensor, sampler: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return importance weights for tokens that the sampler drew with slightly other probabilities."""
    weights, whole = _ratio(old, sampler), config.mismatch_level == "sequence"
    if config.mismatch == "truncate":
        weights = _ratio(old.sum(), sampler.sum()).expand_as(old) if whole else weights
        return weights.clamp(config.mismatch_min, config.mismatch_max)
    if config.mismatch == "mask":
        tested = _ratio(old.mean(), sampler.mean()) if whole else weights
        return weights * ((config.mismatch_min <= tested) & (tested <= config.mismatch_max))
    return torch.ones_like(weights)


def kl_divergence(logprobs: Tensor, reference: Tensor, kind: KlEstimator = "k3") -> Tensor:
    """Estimate each token's KL divergence from the reference. k3 is capped at 10."""
    difference = logprobs - reference
    if kind.endswith("+"):
        value, k2 = kl_divergence(logprobs, reference, "k1" if kind == "k1+" else "k3"), difference**2 / 2
        return value.detach() + (k2 - k2.detach())
    if kind == "k3":
        difference = difference.clamp(-20, 20)
        return ((-difference).expm1() + difference).clamp(max=10)
    return difference if kind == "k1" else difference.abs() if kind == "abs" else difference**2 / 2

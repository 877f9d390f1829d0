"""The policy's loss for each token, and each token's weight in the total.

No function here sums a loss over tokens; `objective` does that. Tensors are [tokens], and only `logprobs`
carries a gradient. docs/algorithms.md has the formulas.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlvr.algorithms.config import Aggregation, AlgorithmConfig, KlEstimator
from rlvr.errors import RunError, first_line
from rlvr.types import Sample
from rlvr.utils.settings import load_target

Loss = Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], tuple[Tensor, Tensor]]
"""(logprobs, old_logprobs, advantages, config) -> (each token's loss, whether the token was clipped).

`old_logprobs` are the trainer's own, from before the step's first optimizer step.
"""

# These bounds keep `exp` from overflowing. The values are verl's.
MAX_LOG_RATIO = 20
MAX_GSPO_LOG_RATIO = 10
MAX_K3 = 10


def token_weights(
    samples: Sequence[Sample], aggregation: Aggregation, max_episode_tokens: int = 1
) -> dict[Sample, float]:
    """Return the weight that each of a sample's tokens has in the loss of a mini-batch.

    The loss is then a plain weighted sum, which no split into micro-batches or ranks can change.

    Args:
        samples: The whole mini-batch, with the samples that will be skipped for lack of signal.
        aggregation: How to average. A sequence is an episode, which may have several samples.
        max_episode_tokens: The fixed length by which the aggregation `constant` divides.
    """
    episode_tokens: Counter[tuple[int, int]] = Counter()
    for sample in samples:
        episode_tokens[sample.group, sample.episode] += len(sample.sampled_ids)
    episodes = len(episode_tokens)

    if aggregation == "sequence_mean":
        return {sample: 1 / (episodes * episode_tokens[sample.group, sample.episode]) for sample in samples}

    denominators = {
        "token_mean": episode_tokens.total(),
        "sequence_sum": episodes,
        "constant": episodes * max_episode_tokens,
    }
    return dict.fromkeys(samples, 1 / denominators[aggregation])


def _ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Divide one probability by another, given their logarithms."""
    return (logprobs - other_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return PPO's loss: the worse of those with the ratio as it is and with the ratio clipped."""
    clipped_ratio = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return torch.maximum(-advantages * ratio, -advantages * clipped_ratio)


def ppo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Compute PPO's `Loss`, which clips each token's own ratio."""
    ratio = _ratio(logprobs, old_logprobs)
    loss = _clipped_surrogate(ratio, advantages, config)

    if config.dual_clip is not None:
        # Under a negative advantage, PPO's own clip lets the loss grow with the ratio without bound.
        capped = torch.minimum(loss, -advantages * config.dual_clip)
        loss = torch.where(advantages < 0, capped, loss)

    clipped = loss != -advantages * ratio
    return loss, clipped


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Compute GSPO's `Loss` on one whole episode, which clips the geometric mean of the tokens' ratios."""
    episode_log_ratio = (logprobs - old_logprobs).mean().detach()
    # Every token takes the episode's value but keeps its own gradient, so advantages may differ by token.
    log_ratio = episode_log_ratio + (logprobs - logprobs.detach())
    ratio = log_ratio.clamp(max=MAX_GSPO_LOG_RATIO).exp()

    loss = _clipped_surrogate(ratio, advantages, config)
    clipped = loss != -advantages * ratio
    return loss, clipped


def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Compute CISPO's `Loss`, in which the clipped ratio is only a weight, so no token loses its gradient."""
    ratio = _ratio(logprobs.detach(), old_logprobs)
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)

    loss = -weight * advantages * logprobs
    # Tokens without an advantage are often skipped. If they counted, skipping would change `clip_share`.
    clipped = (weight != ratio) & (advantages != 0)
    return loss, clipped


def topr(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, _: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Compute TOPR's `Loss`: imitate successes, and push a failure down only as far as it is still likely."""
    ratio = _ratio(logprobs.detach(), old_logprobs)
    weight = torch.where(advantages > 0, 1.0, ratio.clamp(max=1))

    loss = -weight * advantages * logprobs
    clipped = (advantages < 0) & (ratio > 1)
    return loss, clipped


def likelihood(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, _: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Compute the `Loss` of REINFORCE and SFT: the negative log-likelihood, weighted by the advantage."""
    return -advantages * logprobs, _none_clipped(old_logprobs)


def _none_clipped(logprobs: Tensor) -> Tensor:
    """Return False for each token."""
    return torch.zeros_like(logprobs, dtype=torch.bool)


TOKENWISE_LOSSES: dict[str, Loss] = {"ppo": ppo, "cispo": cispo, "topr": topr, "likelihood": likelihood}
"""The losses that treat each token by itself. Any other is called with one whole episode at a time."""
BUILTIN_LOSSES: dict[str, Loss] = TOKENWISE_LOSSES | {"gspo": gspo}


def load_loss(config: AlgorithmConfig, template: str) -> Loss:
    """Return the loss that `algorithm.loss` names: a built-in one, or the user's function.

    Args:
        config: The `algorithm` section.
        template: The template's package, in which a relative import path starts.
    """
    name = config.loss["_target_"]
    if name in BUILTIN_LOSSES:
        return BUILTIN_LOSSES[name]

    user_loss = load_target("algorithm.loss", config.loss, template, "logprobs", "old_logprobs", "advantages")

    def checked_loss(
        logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, _: AlgorithmConfig
    ) -> tuple[Tensor, Tensor]:
        try:
            loss = user_loss(logprobs, old_logprobs, advantages)
            if loss.shape != old_logprobs.shape or not loss.requires_grad:
                raise ValueError("its result has another shape, or no gradient")
        except (ValueError, TypeError, AttributeError, NameError) as error:
            raise RunError(
                f"algorithm.loss failed ({first_line(error)}). It must return a loss for each token."
            ) from error
        return loss, _none_clipped(old_logprobs)

    return checked_loss


def mismatch_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return importance weights that correct for the sampler's probabilities differing from the trainer's.

    They differ through rounding, and because the sampler's weights may be stale.

    Args:
        old_logprobs: [tokens], the trainer's. With `mismatch_level=sequence`, they are one whole episode's.
        sampler_logprobs: [tokens], those that the engine reported.
        config: Its `mismatch` keys say what becomes of a weight outside the bounds.

    Returns:
        [tokens]
    """
    weights = _ratio(old_logprobs, sampler_logprobs)
    by_sequence = config.mismatch_level == "sequence"

    if config.mismatch == "truncate":
        if by_sequence:
            product = _ratio(old_logprobs.sum(), sampler_logprobs.sum())
            weights = product.expand_as(old_logprobs)
        return weights.clamp(config.mismatch_min, config.mismatch_max)

    if config.mismatch == "mask":
        tested = weights
        if by_sequence:
            tested = _ratio(old_logprobs.mean(), sampler_logprobs.mean())  # the geometric mean
        within_bounds = (config.mismatch_min <= tested) & (tested <= config.mismatch_max)
        return weights * within_bounds

    return torch.ones_like(weights)


def kl_divergence(logprobs: Tensor, reference: Tensor, kind: KlEstimator = "k3") -> Tensor:
    """Estimate the KL divergence from the reference at each token.

    Args:
        logprobs: [tokens], the model's log-probabilities of the sampled tokens.
        reference: [tokens], the reference's.
        kind: With d = logprobs - reference, `k1` is d, `abs` is |d|, `k2` is d² / 2, and `k3` is
            exp(-d) + d - 1, up to `MAX_K3`. `k1+` and `k3+` have those values, and the gradient of `k2`.

    Returns:
        [tokens]
    """
    log_ratio = logprobs - reference
    if kind == "k1":
        return log_ratio
    if kind == "abs":
        return log_ratio.abs()
    if kind == "k3":
        log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return ((-log_ratio).expm1() + log_ratio).clamp(max=MAX_K3)

    k2 = log_ratio**2 / 2
    if kind == "k2":
        return k2

    # k1 and k3 estimate the KL's value without bias, but only k2 has its gradient in expectation.
    value = kl_divergence(logprobs, reference, "k1" if kind == "k1+" else "k3")
    return value.detach() + (k2 - k2.detach())

"""Objectives: from a model's outputs on one micro-batch to that micro-batch's part of the loss.

An objective first sees a whole mini-batch, and gives each sample a weight. The loss is then a weighted sum.
So the micro-batches' parts add up to the same total, however the mini-batch is split among them and among
the ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.distillation import target_kl
from rlvr.algorithms.losses import TOKENWISE_LOSSES, kl_divergence, load_loss, mismatch_weights, token_weights
from rlvr.algorithms.tensors import on_device
from rlvr.tokens import TokenArray
from rlvr.types import Sample

LogRatios = Callable[[list[Sample]], list[Tensor]]
"""Returns each sample's [sampled tokens] log-probabilities minus the reference's, without a gradient."""


@dataclass
class FixedLogprobs:
    """The log-probabilities that stay fixed throughout an update, as [sampled tokens] for each sample."""

    old: dict[Sample, Tensor] = field(default_factory=dict)
    """The trained model's, from before the update's first optimizer step."""
    reference: dict[Sample, Tensor] = field(default_factory=dict)
    """The reference model's."""


def episode_of(sample: Sample) -> tuple[int, int]:
    """Return the key of a sample's episode, which is unique within a step."""
    return sample.group, sample.episode


class Objective(ABC):
    """What a model is trained to minimise, and what the trainer must compute for that."""

    terms: tuple[str, ...] = ("loss",)
    """The names of the values that a call returns. The first is the loss, and the others are metrics."""
    unit: Callable[[Sample], Hashable] | None = None
    """Samples to which this gives the same key are a unit. They come in one micro-batch, side by side."""
    needs_reference = False
    """Whether it reads `FixedLogprobs.reference`."""
    needs_old = False
    """Whether `FixedLogprobs.old` must be from before the first optimizer step, in every mini-batch."""
    needs_entropy = False
    """Whether it reads each token's entropy."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config

    def with_signal(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples to compute. The others have a gradient of zero for certain, and are skipped."""
        return list(samples)

    @abstractmethod
    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Return each sample's weight in the loss. This comes before any call on a part of the mini-batch.

        Args:
            batch: The whole mini-batch, over all ranks.
            log_ratios: Runs the model and the reference on any samples, for an objective that needs that.
        """

    @abstractmethod
    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], fixed: FixedLogprobs
    ) -> Tensor:
        """Return a micro-batch's part of each of the `terms`.

        Args:
            samples: The micro-batch.
            scores: [1, sampled tokens], the model's log-probabilities or values, one sample after another.
                With `needs_entropy`, a second row has the entropies. If any sample has a `kl_target`,
                k more rows have the log-probabilities of the target's tokens.
            weights: The result of `weigh`.
            fixed: The old and the reference's log-probabilities.

        Returns:
            [terms]
        """


def _per_token_inputs(samples: Sequence[Sample], weights: dict[Sample, float], like: Tensor) -> Tensor:
    """Bring the samples' own numbers to the device and type of `like`, in a single copy.

    Returns:
        [3, sampled tokens]: the weights, the samples' `advantages` and their `logprobs`.
    """
    lengths = [len(sample.sampled_ids) for sample in samples]
    rows = [
        np.repeat([weights[sample] for sample in samples], lengths),
        np.concatenate([np.asarray(sample.advantages) for sample in samples]),
        np.concatenate([np.asarray(sample.logprobs) for sample in samples]),
    ]
    return on_device(np.stack(rows, dtype=np.float32), like.device, like.dtype)


def _without_mismatch_in_demonstrations(
    samples: Sequence[Sample], sampler_logprobs: Tensor, old_logprobs: Tensor
) -> Tensor:
    """Return the sampler's log-probabilities, with the trainer's own for tokens that nobody sampled."""
    if all(sample.was_sampled for sample in samples):
        return sampler_logprobs
    lengths = [len(sample.sampled_ids) for sample in samples]
    was_sampled = np.repeat([sample.was_sampled for sample in samples], lengths)
    return torch.where(on_device(was_sampled, old_logprobs.device), sampler_logprobs, old_logprobs)


class PolicyObjective(Objective):
    """The policy's loss on episodes or demonstrations, with any KL penalty and entropy bonus.

    Args:
        config: The `algorithm` section.
        template: The template's package, in which a user's own loss is found.
        max_episode_tokens: The fixed length by which the aggregation `constant` divides.
    """

    def __init__(self, config: AlgorithmConfig, template: str = "", max_episode_tokens: int = 1) -> None:
        super().__init__(config)
        self._loss = load_loss(config, template)
        self._max_episode_tokens = max_episode_tokens
        self._mini_batch_tokens = 0

        if self._loss not in TOKENWISE_LOSSES.values() or config.mismatch_level == "sequence":
            self.unit = episode_of
        self.needs_reference = bool(config.kl_coef) and config.kl_in == "loss"
        self.needs_old = config.source == "rollouts"
        self.needs_entropy = bool(config.entropy_coef)

        self.terms = ("loss", "clip_share", "target_kl")
        if self.needs_reference:
            self.terms += ("kl",)

    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Weigh tokens as `algorithm.aggregation` says, and count the mini-batch's tokens for the metrics."""
        self._mini_batch_tokens = sum(len(sample.sampled_ids) for sample in batch)
        return token_weights(batch, self._config.aggregation, self._max_episode_tokens)

    def with_signal(self, samples: Sequence[Sample]) -> list[Sample]:
        """Leave out the units whose advantages are all zero, if the loss then has no gradient on them."""
        # The KL and the entropy have a gradient without an advantage, and a user's own loss may.
        is_user_loss = "." in self._config.loss["_target_"]
        if self.needs_reference or self.needs_entropy or is_user_loss:
            return list(samples)

        unit_of = self.unit or id
        kept = {
            unit_of(sample)
            for sample in samples
            if sample.kl_target or TokenArray.of(sample.advantages).any()
        }
        return [sample for sample in samples if unit_of(sample) in kept]

    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], fixed: FixedLogprobs
    ) -> Tensor:
        """Return a micro-batch's part of the loss, `clip_share`, `target_kl`, and `kl` if that is in it."""
        config = self._config
        logprobs = scores[0]
        old_logprobs = torch.cat([fixed.old[sample] for sample in samples])
        loss_weights, advantages, sampler_logprobs = _per_token_inputs(samples, weights, scores)
        sampler_logprobs = _without_mismatch_in_demonstrations(samples, sampler_logprobs, old_logprobs)

        loss, clipped = self._policy_loss(samples, logprobs, old_logprobs, advantages, sampler_logprobs)
        # The metrics are plain means over tokens. Under most aggregations, the loss's weights would not be.
        metrics = [clipped.sum() / self._mini_batch_tokens]

        if any(sample.kl_target for sample in samples):
            first_target_row = 2 if self.needs_entropy else 1
            divergence, coefficients = target_kl(samples, scores[first_target_row:].T)
            loss = loss + coefficients * divergence
            metrics.append(divergence.sum() / self._mini_batch_tokens)
        else:
            metrics.append(loss.new_zeros(()))
        if self.needs_reference:
            reference_logprobs = torch.cat([fixed.reference[sample] for sample in samples])
            kl = kl_divergence(logprobs, reference_logprobs, config.kl_kind)
            loss = loss + config.kl_coef * kl
            metrics.append(kl.sum() / self._mini_batch_tokens)
        if self.needs_entropy:
            entropies = scores[1]
            loss = loss - config.entropy_coef * entropies

        return torch.stack([(loss_weights * loss).sum(), *metrics])

    def _policy_loss(
        self,
        samples: Sequence[Sample],
        logprobs: Tensor,
        old_logprobs: Tensor,
        advantages: Tensor,
        sampler_logprobs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Apply `algorithm.loss` and the mismatch weights to each unit. All tensors are [sampled tokens].

        Returns:
            Each token's loss, and whether it was clipped.
        """
        lengths = self._unit_lengths(samples)
        units = zip(
            logprobs.split(lengths),
            old_logprobs.split(lengths),
            advantages.split(lengths),
            sampler_logprobs.split(lengths),
            strict=True,
        )

        losses = []
        clipped = []
        for unit_logprobs, unit_old, unit_advantages, unit_sampler in units:
            unit_loss, unit_clipped = self._loss(unit_logprobs, unit_old, unit_advantages, self._config)
            losses.append(unit_loss * mismatch_weights(unit_old, unit_sampler, self._config))
            clipped.append(unit_clipped)
        return torch.cat(losses), torch.cat(clipped)

    def _unit_lengths(self, samples: Sequence[Sample]) -> list[int]:
        """Return the sampled tokens of each unit. Without units, the loss takes the micro-batch at once."""
        if self.unit is None:
            return [sum(len(sample.sampled_ids) for sample in samples)]
        return [sum(len(sample.sampled_ids) for sample in unit) for _, unit in groupby(samples, self.unit)]


class ValueObjective(Objective):
    """A critic's loss in PPO: the clipped squared error of its values, as the mean over tokens."""

    terms = ("loss", "clip_share")

    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Weigh all tokens alike."""
        return token_weights(batch, "token_mean")

    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], fixed: FixedLogprobs
    ) -> Tensor:
        """Return a micro-batch's part of the loss and of `clip_share`."""
        values = scores[0]
        # A critic's samples have the targets as their `advantages`, and its old values as their `logprobs`.
        loss_weights, targets, old_values = _per_token_inputs(samples, weights, scores)

        value_clip = self._config.critic.value_clip
        clipped_values = values.clamp(old_values - value_clip, old_values + value_clip)
        error = (values - targets).square()
        clipped_error = (clipped_values - targets).square()

        loss = torch.maximum(error, clipped_error) / 2
        clipped = clipped_error > error
        return (torch.stack([loss, clipped]) * loss_weights).sum(1)

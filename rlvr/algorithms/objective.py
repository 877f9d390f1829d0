"""All the terms of one micro-batch's loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.losses import TOKENWISE, kl_divergence, load_loss, mismatch_weights, token_weights
from rlvr.algorithms.tensors import on_device
from rlvr.types import Sample

LogRatios = Callable[[list[Sample]], list[Tensor]]
"""Returns the log-probabilities of samples minus the reference's, without a gradient."""


@dataclass
class Known:
    """Each sample's log-probabilities before this step's first update, and under the reference."""

    old: dict[Sample, Tensor] = field(default_factory=dict)
    reference: dict[Sample, Tensor] = field(default_factory=dict)


def episode_of(sample: Sample) -> tuple[int, int]:
    """Name a sample's episode."""
    return sample.group, sample.episode


class Objective(ABC):
    """A loss that is a weighted sum, so that no split into micro-batches or ranks can change it."""

    terms: tuple[str, ...] = ("loss",)
    unit: Callable[[Sample], Hashable] | None = None
    """Samples with the same unit must come in one micro-batch, side by side."""
    needs_reference = needs_old = needs_entropy = False

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config

    def with_signal(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples of the units whose gradient is not zero for certain."""
        return list(samples)

    @abstractmethod
    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Look at a whole mini-batch before any of its parts, and return the weights of its samples."""

    @abstractmethod
    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], known: Known
    ) -> Tensor:
        """Return a micro-batch's part of each term. `scores` has the model's output, and any entropies."""


def per_token(samples: Sequence[Sample], weights: dict[Sample, float], like: Tensor) -> Tensor:
    """Return three rows: the weights, the advantages and the log-probabilities of the samples' tokens."""
    lengths = [len(sample.sampled_ids) for sample in samples]
    rows = [
        np.repeat([weights[sample] for sample in samples], lengths),
        np.concatenate([np.asarray(sample.advantages) for sample in samples]),
        np.concatenate([np.asarray(sample.logprobs) for sample in samples]),
    ]
    return on_device(np.stack(rows, dtype=np.float32), like.device, like.dtype)


class ValueObjective(Objective):
    """A critic's clipped squared error, as the mean over tokens."""

    terms = ("loss", "clip_share")

    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Weigh all tokens alike."""
        return token_weights(batch, "token_mean")

    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], known: Known
    ) -> Tensor:
        """Take the worse of the errors with and without the clip."""
        values, (weight, targets, old) = scores[0], per_token(samples, weights, scores)
        reach = self._config.critic.value_clip
        plain, clipped = ((x - targets).square() for x in (values, values.clamp(old - reach, old + reach)))
        return (torch.stack([torch.maximum(plain, clipped) / 2, clipped > plain]) * weight).sum(1)


class PolicyObjective(Objective):
    """The policy's loss on episodes or demonstrations. `limit` is what the aggregation `constant` uses."""

    def __init__(self, config: AlgorithmConfig, template: str = "", limit: int = 1) -> None:
        super().__init__(config)
        self._loss, self._limit = load_loss(config, template), limit
        whole = self._loss not in TOKENWISE.values() or config.mismatch_level == "sequence"
        self.unit = episode_of if whole else None
        self.needs_reference = bool(config.kl_coef) and config.kl_in == "loss"
        self.needs_old, self.needs_entropy = config.source == "rollouts", bool(config.entropy_coef)
        self.terms = ("loss", "clip_share", "kl")[: 2 + self.needs_reference]
        self._batch_tokens = 0

    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Weigh by `algorithm.aggregation`, and count the mini-batch's tokens for the metrics."""
        self._batch_tokens = sum(len(sample.sampled_ids) for sample in batch)
        return token_weights(batch, self._config.aggregation, self._limit)

    def with_signal(self, samples: Sequence[Sample]) -> list[Sample]:
        """Leave out the units without an advantage, unless another term sees them."""
        if self.needs_reference or self._config.entropy_coef or "." in self._config.loss["_target_"]:
            return list(samples)
        unit = self.unit or id
        live = {unit(sample) for sample in samples if np.asarray(sample.advantages).any()}
        return [sample for sample in samples if unit(sample) in live]

    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], known: Known
    ) -> Tensor:
        """Add the KL and the entropy bonus to the loss of each unit."""
        config, logprobs = self._config, scores[0]
        old = torch.cat([known.old[sample] for sample in samples])
        weight, advantages, sampler = per_token(samples, weights, scores)

        units = groupby(samples, self.unit or (lambda _: 0))
        sizes, losses, clips = [sum(len(s.sampled_ids) for s in unit) for _, unit in units], [], []
        for new, before, gain, drawn in zip(
            *(x.split(sizes) for x in (logprobs, old, advantages, sampler)), strict=True
        ):
            loss, clipped = self._loss(new, before, gain, config)
            losses.append(loss * mismatch_weights(before, drawn, config))
            clips.append(clipped)
        loss, kl = torch.cat(losses), torch.zeros_like(old)
        if self.needs_reference:
            kl = kl_divergence(logprobs, torch.cat([known.reference[s] for s in samples]), config.kl_kind)
            loss = loss + config.kl_coef * kl
        if config.entropy_coef:
            loss = loss - config.entropy_coef * scores[1]
        # The metrics are plain means over tokens. Under most aggregations, the loss's weights would not be.
        clip_share = torch.cat(clips).sum() / self._batch_tokens
        mean_kl = kl.sum() / self._batch_tokens
        return torch.stack([(weight * loss).sum(), clip_share, mean_kl][: len(self.terms)])

"""One step's update.

Mini-batches and loss weights are fixed first, from all samples. Only then is work without signal
skipped and the rest packed and shared out, so none of those three can change the gradient.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from rlvr.algorithms.losses import clipped_loss, kl_divergence, mismatch_weights, token_weights
from rlvr.errors import BudgetError, RunError
from rlvr.training.hardware import is_out_of_memory
from rlvr.training.packing import path_of, share_out
from rlvr.training.policy import Policy
from rlvr.training.scorer import Scorer
from rlvr.types import Metrics, Progress, Sample

log = logging.getLogger(__name__)
T = TypeVar("T")

FILLER = Sample([0], [0], [0.0], [0.0], group=-1, episode=-1)
"""What a rank without work computes, with a weight of 0: FSDP2 needs every rank in every pass."""
MAX_NON_FINITE = 5
TOKEN_COUNTS = ("trained_tokens", "tokens_saved_by_packing")
SAVE_MEMORY = (
    "Lower train.micro_batch_tokens, rollout.max_new_tokens or rollout.max_prompt_tokens, "
    "or set train.gradient_checkpointing=true or train.lora.rank=16."
)


@dataclass
class _Logprobs:
    """Each sample's log-probabilities before this step's first update, and under the reference."""

    old: dict[Sample, Tensor] = field(default_factory=dict)
    reference: dict[Sample, Tensor] = field(default_factory=dict)


def split_mini_batches(samples: Sequence[Sample], number: int) -> list[list[Sample]]:
    """Deal whole groups into at most `number` mini-batches."""
    places = {group: place % number for place, group in enumerate(sorted({s.group for s in samples}))}
    batches = defaultdict(list)
    for sample in samples:
        batches[places[sample.group]].append(sample)
    return [batches[place] for place in sorted(batches)]


class Updater:
    """Updates a policy. Every rank is given all of a step's samples, and computes its share."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.train, self.algorithm = policy.spec.train, policy.spec.algorithm
        self.budget = self.train.micro_batch_tokens
        self._non_finite = self._packed_tokens = 0

    def update(self, samples: Sequence[Sample], step: int, progress: Progress = lambda *_: None) -> Metrics:
        """Take the optimizer steps of one rollout, and return their mean metrics."""
        batches = split_mini_batches(samples, self.train.mini_batches) * self.train.epochs
        known = _Logprobs()
        # The first mini-batch sees the old weights anyway, and needs no pass of its own.
        later = self._with_signal(list(dict.fromkeys(sample for batch in batches[1:] for sample in batch)))
        if samples and not self._with_signal(samples):
            later = [min(samples, key=lambda sample: len(path_of(sample)))]  # to measure logprob_gap
        known.old = self._score(self.policy.scorer, later)
        if self.algorithm.kl_coef:
            with self.policy.reference() as reference:
                known.reference = self._score(reference, samples)
        lr = self.train.lr_at(step)
        steps = [
            self._optimize(batch, known, lr, lambda done, of, i=i: progress(i * of + done, len(batches) * of))
            for i, batch in enumerate(batches)
        ]
        applied = [metrics for metrics in steps if not math.isnan(metrics["grad_norm"])]
        means = {name: fmean(metrics[name] for metrics in applied) for name in applied[0]} if applied else {}
        summary = {
            "lr": lr,
            "logprob_gap": self._gap(samples, known),
            "skipped_updates": len(steps) - len(applied),
        }
        summary |= {name: sum(metrics[name] for metrics in steps) for name in TOKEN_COUNTS}
        return {"loss": 0.0} | means | summary

    def _with_signal(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples whose gradient is not zero for certain."""
        return [sample for sample in samples if self.algorithm.kl_coef or any(sample.advantages)]

    def _optimize(self, batch: list[Sample], known: _Logprobs, lr: float, progress: Progress) -> Metrics:
        """Take one optimizer step."""
        weights, live = token_weights(batch, self.algorithm.aggregation), self._with_signal(batch)

        def accumulate() -> Tensor:
            totals = torch.zeros(3, device=self.policy.hardware.device)
            for samples in self._micro_batches(live, progress):
                totals += self._backward(samples, weights, known)
            return self.policy.ranks.total(totals)

        totals = self._within_memory(accumulate, live)
        norm = self.policy.step(lr, totals[0])
        self._non_finite = self._non_finite + 1 if math.isnan(norm) else 0
        if self._non_finite >= MAX_NON_FINITE:
            raise RunError(
                f"The loss or gradient was not finite {MAX_NON_FINITE} times in a row; none was applied. "
                "Lower train.lr, or set precision=fp32."
            )
        if self._non_finite:
            log.warning("The loss or gradient was not finite, so this update was skipped.")
        loss, clip_share, kl = totals.tolist()
        saved = sum(len(path_of(sample)) for sample in live) - self._packed_tokens
        metrics = {"loss": loss, "grad_norm": norm, "clip_share": clip_share}
        metrics |= dict(zip(TOKEN_COUNTS, (self._packed_tokens, saved), strict=True))
        return metrics | ({"kl": kl} if known.reference else {})

    def _backward(self, samples: list[Sample], weights: dict[Sample, float], known: _Logprobs) -> Tensor:
        """Add one micro-batch to the gradient. Return its part of the loss, the clip share and the KL."""
        with self.policy.hardware.autocast():
            logprobs = self.policy.scorer(samples or [FILLER])
        if not samples:
            (logprobs.sum() * 0).backward()
            return logprobs.new_zeros(3)
        for sample, values in _by_sample(samples, logprobs.detach()).items():
            known.old.setdefault(sample, values)
        old = torch.cat([known.old[sample] for sample in samples])
        weight = logprobs.new_tensor([weights[sample] for sample in samples for _ in sample.sampled_ids])
        advantages = logprobs.new_tensor([value for sample in samples for value in sample.advantages])
        sampler = logprobs.new_tensor([value for sample in samples for value in sample.logprobs])

        losses, clipped = clipped_loss(logprobs, old, advantages, self.algorithm)
        losses = losses * mismatch_weights(old, sampler, self.algorithm)
        kl = torch.zeros_like(losses)
        if known.reference:
            kl = kl_divergence(logprobs, torch.cat([known.reference[sample] for sample in samples]))
        loss = (weight * (losses + self.algorithm.kl_coef * kl)).sum()
        (loss * self.policy.ranks.size).backward()  # FSDP2 averages over ranks; the weights want a sum.
        return torch.stack([loss, (weight * clipped).sum(), (weight * kl).sum()]).detach()

    def _score(self, scorer: Scorer, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """Return log-probabilities without a gradient, for all the samples on every rank."""
        places = {sample: place for place, sample in enumerate(samples)}

        def score_share() -> dict[int, Tensor]:
            share = {}
            for batch in self._micro_batches(samples):
                with torch.no_grad(), self.policy.hardware.autocast():
                    logprobs = scorer(batch or [FILLER]).cpu()
                if batch:
                    share |= {
                        places[sample]: values for sample, values in _by_sample(batch, logprobs).items()
                    }
            return share

        shares = self.policy.ranks.gather(self._within_memory(score_share, samples))
        device = self.policy.hardware.device
        return {samples[place]: values.to(device) for share in shares for place, values in share.items()}

    def _micro_batches(
        self, samples: Sequence[Sample], progress: Progress = lambda *_: None
    ) -> Iterator[list[Sample]]:
        """Yield this rank's samples for each round; in the last round it may have none."""
        ranks = self.policy.ranks
        rounds = share_out(samples, self.budget, ranks.size, tree=self.policy.scorer.tree)
        self._packed_tokens = sum(batch.tokens for batches in rounds for batch in batches)
        for done, batches in enumerate(rounds):
            progress(done, len(rounds))
            yield batches[ranks.rank].samples if ranks.rank < len(batches) else []

    def _within_memory(self, work: Callable[[], T], samples: Sequence[Sample]) -> T:
        """Run `work`, with half the token budget each time that memory runs out.

        A sharded rank cannot do so in place, for the others are waiting in a collective: the driver must.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rounds = share_out(samples, self.budget, self.policy.ranks.size, tree=self.policy.scorer.tree)
                largest = min(self.budget, rounds[0][0].tokens) if rounds else 0
                if largest <= max(map(len, map(path_of, samples)), default=0):
                    raise RunError(f"Out of memory in the update. {SAVE_MEMORY}") from None
            self.budget = largest // 2
            if self.policy.ranks.sharded:
                raise BudgetError(self.budget)
            log.warning(
                f"Out of memory in the update: trying again with train.micro_batch_tokens={self.budget}."
            )
            self.policy.optimizer.zero_grad()
            torch.cuda.empty_cache()

    def _gap(self, samples: Sequence[Sample], known: _Logprobs) -> float:
        """Return the mean absolute difference between sampler and trainer, over the tokens computed."""
        mine = {
            place: (known.old[sample].cpu() - torch.tensor(sample.logprobs)).abs()
            for place, sample in enumerate(samples)
            if sample in known.old
        }
        gaps = {place: gap for share in self.policy.ranks.gather(mine) for place, gap in share.items()}
        return torch.cat(list(gaps.values())).mean().item() if gaps else 0.0


def _by_sample(samples: Sequence[Sample], values: Tensor) -> dict[Sample, Tensor]:
    """Split the values of consecutive samples."""
    return dict(zip(samples, values.split([len(sample.sampled_ids) for sample in samples]), strict=True))

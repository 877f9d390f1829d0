"""One step's update.

Mini-batches and loss weights are fixed first, from all samples. Only then is work without signal
skipped and the rest packed and shared out, so none of those three can change the gradient.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import KlEstimator
from rlvr.algorithms.losses import kl_divergence
from rlvr.algorithms.objective import Known, Objective, PolicyObjective, ValueObjective
from rlvr.algorithms.preferences import Dpo, Kto, Outcomes, Ranking
from rlvr.algorithms.tensors import on_device
from rlvr.errors import RunError
from rlvr.training.gap import refuse_gap
from rlvr.training.learner import Learner
from rlvr.training.packing import path_length
from rlvr.training.passes import FILLER, Passes, by_sample
from rlvr.training.spec import TrainerSpec
from rlvr.types import Metrics, Progress, Sample

log = logging.getLogger(__name__)

MAX_NON_FINITE = 5
GAP_SAMPLES = 256
"""Compared at a time, so that no copy of a whole step's log-probabilities is made."""
TOKEN_COUNTS = ("trained_tokens", "tokens_saved_by_packing")


def split_mini_batches(samples: Sequence[Sample], number: int) -> list[list[Sample]]:
    """Deal whole groups into at most `number` mini-batches."""
    places = {group: place % number for place, group in enumerate(sorted({s.group for s in samples}))}
    batches = defaultdict(list)
    for sample in samples:
        batches[places[sample.group]].append(sample)
    return [batches[place] for place in sorted(batches)]


def _on_host(values: list[Tensor]) -> list[np.ndarray]:
    """Fetch tensors from the device, all at once."""
    parts = torch.cat(values).cpu().double().split([len(part) for part in values]) if values else []
    return [part.numpy() for part in parts]


def make_objective(spec: TrainerSpec) -> Objective:
    """Return the loss of a role."""
    config = spec.algorithm
    if spec.role != "policy":
        return ValueObjective(config) if spec.scalar else Outcomes(config)
    if config.source == "preferences":
        return (Ranking if spec.scalar else Kto if config.form == "labels" else Dpo)(config)
    return PolicyObjective(config, spec.template, spec.max_episode_tokens)


class Updater:
    """Updates one model, whatever its role."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.passes, self._non_finite = learner, Passes(learner), 0
        self.train, self._objective = learner.spec.train, make_objective(learner.spec)

    def update(
        self,
        samples: Sequence[Sample],
        step: int,
        progress: Progress = lambda *_: None,
        max_gap: float = math.inf,
    ) -> Metrics:
        """Take the optimizer steps of one rollout, and return their mean metrics.

        If the `logprob_gap` is over `max_gap`, a `RunError` is raised before any weight has changed.
        """
        batches = split_mini_batches(samples, self.train.mini_batches) * self.train.epochs
        known = self._known(samples)
        if self._objective.needs_old:
            known.old = self.passes.score(self.learner.scorer, self._scored_first(samples, batches))
        on_every_rank = set(known.old)
        lr = self.train.lr_at(step)
        summary = {"lr": lr} | ({"logprob_gap": 0.0} if self._objective.needs_old else {})

        def check_gap() -> None:
            summary["logprob_gap"] = self._gap(known, on_every_rank)
            refuse_gap(summary["logprob_gap"], max_gap)

        steps = []
        for number, batch in enumerate(batches):

            def overall(done: int, total: int, number: int = number) -> None:
                progress(number * total + done, len(batches) * total)

            # After the first mini-batch's passes, every token has its log-probability under the old weights.
            before_step = check_gap if number == 0 and self._objective.needs_old else lambda: None
            steps.append(self._optimize(batch, known, lr, overall, before_step))

        applied = [metrics for metrics in steps if not math.isnan(metrics["grad_norm"])]
        means = {name: fmean(metrics[name] for metrics in applied) for name in applied[0]} if applied else {}
        summary["skipped_updates"] = len(steps) - len(applied)
        summary |= {name: sum(metrics[name] for metrics in steps) for name in TOKEN_COUNTS}
        return {"loss": 0.0} | means | summary

    def _scored_first(self, samples: Sequence[Sample], batches: list[list[Sample]]) -> list[Sample]:
        """Return the samples that need a pass of their own under the old weights."""
        with_signal = self._objective.with_signal
        if samples and not with_signal(samples):
            return [min(samples, key=path_length)]  # Nothing is trained, but `logprob_gap` is still measured.
        # The first mini-batch sees the old weights anyway.
        return with_signal(list(dict.fromkeys(sample for batch in batches[1:] for sample in batch)))

    def scores(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return the log-probabilities of each sample's tokens, or their values."""
        scored = self.passes.score(self.learner.scorer, samples)
        return _on_host([scored[sample] for sample in samples])

    def reference_scores(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return the reference's log-probabilities of each sample's tokens."""
        with self.learner.reference() as reference:
            scored = self.passes.score(reference, samples)
        return _on_host([scored[sample] for sample in samples])

    def divergences(self, samples: Sequence[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Return the KL from the reference of each sample's tokens."""
        return _on_host(self._divergences(samples, kind))

    def assess(self, samples: Sequence[Sample]) -> Metrics:
        """Return the terms of the loss, and change nothing."""
        weights, known = self._objective.weigh(samples, self._divergences), self._known(samples)
        known.old = self.passes.score(self.learner.scorer, samples)
        terms = self._objective(samples, torch.cat([known.old[s] for s in samples])[None], weights, known)
        return dict(zip(self._objective.terms, terms.tolist(), strict=True))

    def _known(self, samples: Sequence[Sample]) -> Known:
        """Ask the reference, if the loss needs it."""
        if not self._objective.needs_reference:
            return Known()
        with self.learner.reference() as reference:
            return Known(reference=self.passes.score(reference, samples))

    def _divergences(self, samples: Sequence[Sample], kind: KlEstimator = "k1") -> list[Tensor]:
        """Compare the model with the reference."""
        own = self.passes.score(self.learner.scorer, samples)
        with self.learner.reference() as reference:
            frozen = self.passes.score(reference, samples)
        return [kl_divergence(own[sample], frozen[sample], kind) for sample in samples]

    def _optimize(
        self,
        batch: list[Sample],
        known: Known,
        lr: float,
        progress: Progress,
        before_step: Callable[[], None],
    ) -> Metrics:
        """Take one optimizer step. `before_step` may still refuse it, by raising."""
        weights, terms = self._objective.weigh(batch, self._divergences), self._objective.terms
        live = self._objective.with_signal(batch)

        def accumulate() -> Tensor:
            totals = torch.zeros(len(terms), device=self.learner.hardware.device)
            for samples in self.passes.micro_batches(live, self._objective.unit, progress):
                totals += self._backward(samples, weights, known)
            return self.learner.ranks.total(totals)

        totals = self.passes.within_memory(accumulate, live)
        before_step()
        norm = self.learner.step(lr, totals[0])
        self._non_finite = self._non_finite + 1 if math.isnan(norm) else 0
        if self._non_finite >= MAX_NON_FINITE:
            section = "train" if self.learner.spec.role == "policy" else "algorithm.critic"
            raise RunError(
                f"The loss or gradient was not finite {MAX_NON_FINITE} times in a row; none was applied. "
                f"Lower {section}.lr, or set precision=fp32."
            )
        if self._non_finite:
            log.warning("The loss or gradient was not finite, so this update was skipped.")
        metrics = dict(zip(terms, totals.tolist(), strict=True)) | {"grad_norm": norm}
        saved = sum(map(path_length, live)) - self.passes.packed_tokens
        return metrics | dict(zip(TOKEN_COUNTS, (self.passes.packed_tokens, saved), strict=True))

    def _backward(self, samples: list[Sample], weights: dict[Sample, float], known: Known) -> Tensor:
        """Add one micro-batch to the gradient, and return its part of each term."""
        entropy = self._objective.needs_entropy
        with self.learner.hardware.autocast():
            scores = torch.atleast_2d(self.learner.scorer(samples or [FILLER], entropy=entropy))
        if not samples:
            (scores.sum() * 0).backward()
            return scores.new_zeros(len(self._objective.terms))
        for sample, values in by_sample(samples, scores[0].detach()).items():
            known.old.setdefault(sample, values)
        terms = self._objective(samples, scores, weights, known)
        (terms[0] * self.learner.ranks.size).backward()  # FSDP2 averages over ranks; the weights want a sum.
        return terms.detach()

    def _gap(self, known: Known, on_every_rank: set[Sample]) -> float:
        """Return the mean absolute difference between sampler and trainer, over the tokens computed."""
        ranks = self.learner.ranks
        device = self.learner.hardware.device
        own = [sample for sample in known.old if ranks.rank == 0 or sample not in on_every_rank]
        totals = torch.zeros(2, dtype=torch.float64, device=device)  # the sum, and the number of tokens
        for start in range(0, len(own), GAP_SAMPLES):
            chunk = own[start : start + GAP_SAMPLES]
            sampler = np.concatenate([np.asarray(sample.logprobs) for sample in chunk], dtype=np.float32)
            trainer = torch.cat([known.old[sample] for sample in chunk])
            totals[0] += (trainer - on_device(sampler, device)).abs().sum()
            totals[1] += len(sampler)
        difference, tokens = ranks.total(totals).tolist()
        return difference / max(1, tokens)

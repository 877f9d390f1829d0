"""One step's update of one model: its mini-batches, their gradients and the optimizer steps.

Mini-batches and loss weights are fixed first, from all the samples. Only then are samples without signal
skipped, and the rest packed and dealt out to the ranks. So none of those three can change the gradient.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import KlEstimator
from rlvr.algorithms.losses import kl_divergence
from rlvr.algorithms.objective import FixedLogprobs, Objective, PolicyObjective, ValueObjective
from rlvr.algorithms.preferences import Dpo, Kto, Outcomes, Ranking
from rlvr.algorithms.tensors import on_device
from rlvr.errors import DivergedError
from rlvr.training.gap import check_gap
from rlvr.training.learner import Learner
from rlvr.training.packing import path_length
from rlvr.training.passes import DUMMY_SAMPLE, Passes, ignore_progress, split_by_sample
from rlvr.training.spec import TrainerSpec
from rlvr.types import Metrics, ModelName, Progress, Sample

log = logging.getLogger(__name__)

MAX_NON_FINITE = 5
"""The run stops when so many optimizer steps in a row have had a loss or gradient that is not finite."""
MAX_WEIGHT_SIZE = 5.0
"""Trained weights whose root mean square is over this are ruined. A working model's is well under 1."""
GAP_SAMPLES = 256
"""The `logprob_gap` takes so many samples at a time, so that a step's log-probabilities are never copied."""
TOP_K_VALUES = 2**25
"""The most tokens times k that one call of the model finds a top-k for. That is 256 MB."""
TOKEN_COUNTS = ("trained_tokens", "tokens_saved_by_packing")
"""The metrics that are summed over an update's optimizer steps. The others are averaged."""


class Updater:
    """Trains and scores with one model, whatever its role. Every rank calls it with the same samples."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.passes = Passes(learner)
        self._config = learner.spec.train
        self._objective = make_objective(learner.spec)
        self._non_finite_in_a_row = 0
        self._lr_key = "train.lr" if learner.spec.role == "policy" else "algorithm.critic.lr"

    def update(
        self,
        samples: Sequence[Sample],
        step: int,
        progress: Progress = ignore_progress,
        max_gap: float = math.inf,
    ) -> Metrics:
        """Take one optimizer step for each mini-batch of each epoch.

        Args:
            samples: All the samples of the step, with their advantages.
            step: The step's number, counted from 1, which sets the learning rate.
            progress: Told how far the update is, before each micro-batch.
            max_gap: The largest `logprob_gap` to train on.

        Returns:
            The metrics. The terms of the loss and `grad_norm` are means over the optimizer steps.

        Raises:
            GapError: The `logprob_gap` is over `max_gap`. No weight has changed.
            DivergedError: The weights are ruined, or too many optimizer steps were not finite.
        """
        mini_batches = split_mini_batches(samples, self._config.mini_batches) * self._config.epochs
        lr = self._config.lr_at(step)
        summary = {"lr": lr}

        fixed = FixedLogprobs(reference=self._reference_logprobs(samples))
        if self._objective.needs_old:
            fixed.old = self.passes.score(self.learner.scorer, self._to_score_first(samples, mini_batches))
            summary["logprob_gap"] = 0.0
        on_every_rank = set(fixed.old)  # What `_backward` adds later is only on the rank that computed it.

        step_metrics = []
        for number, mini_batch in enumerate(mini_batches):
            mini_batch_progress = _part_of(progress, number, len(mini_batches))
            terms, token_counts = self._accumulate_gradients(mini_batch, fixed, mini_batch_progress)

            # Only now are all the old log-probabilities known, and still no weight has changed.
            if number == 0 and self._objective.needs_old:
                summary["logprob_gap"] = self._logprob_gap(fixed.old, on_every_rank)
                check_gap(summary["logprob_gap"], max_gap)

            grad_norm = self._optimizer_step(lr, loss=terms[0])
            step_metrics.append(self._name_terms(terms) | {"grad_norm": grad_norm} | token_counts)

        self._check_weights()
        metrics = _combine_metrics(step_metrics, summary)
        if not any(sample.kl_target for sample in samples):
            metrics.pop("target_kl", None)
        if self.learner.scorer.routing:
            metrics |= self.learner.scorer.routing.finish_update(samples, self.learner.ranks.all_reduce)
        return metrics

    def scores(self, samples: Sequence[Sample], model: ModelName = "policy") -> list[np.ndarray]:
        """Return each sample's [sampled tokens] log-probabilities, or a critic's values.

        Args:
            samples: What to score.
            model: `reference` or `teacher`. Any other name stands for this updater's own model.
        """
        return _to_numpy(self._outputs(samples, model))

    def entropies(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return the [sampled tokens] entropies of the distributions at each sample's tokens."""
        return _to_numpy([rows[1] for rows in self._outputs(samples, "policy", entropy=True)])

    def top_k(self, samples: Sequence[Sample], model: ModelName, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the log-probabilities of the likeliest tokens, each [all sampled tokens, k]."""
        # Every rank's GPU gets all that one pass returns, which for a whole step could be tens of gigabytes.
        longest = max(len(sample.sampled_ids) for sample in samples)
        samples_at_once = max(1, TOP_K_VALUES // (k * longest))

        ids = [np.zeros((0, k), np.int32)]
        logprobs = [np.zeros((0, k), np.float32)]
        for start in range(0, len(samples), samples_at_once):
            outputs = self._outputs(samples[start : start + samples_at_once], model, top_k=k)
            if self.learner.ranks.rank == 0:  # Only its result reaches the driver.
                columns = torch.cat(outputs, -1).T.cpu().numpy()
                ids.append(columns[:, :k].astype(np.int32))
                logprobs.append(columns[:, k:].copy())
        return np.concatenate(ids), np.concatenate(logprobs)

    def divergences(self, samples: Sequence[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Return each sample's [sampled tokens] estimates of the KL divergence from the reference."""
        return _to_numpy(self._kl_from_reference(samples, kind))

    def assess(self, samples: Sequence[Sample]) -> Metrics:
        """Return the terms of the loss on samples, taken as one mini-batch, without training on them."""
        weights = self._objective.weigh(samples, self._kl_from_reference)
        fixed = FixedLogprobs(reference=self._reference_logprobs(samples))
        fixed.old = self.passes.score(self.learner.scorer, samples)

        scores = torch.cat([fixed.old[sample] for sample in samples])[None]  # [1, sampled tokens]
        return self._name_terms(self._objective(samples, scores, weights, fixed))

    def _outputs(self, samples: Sequence[Sample], model: ModelName, **options: Any) -> list[Tensor]:
        """Run one of the learner's models without a gradient, and return each sample's output."""
        own = self.learner.teacher if model == "teacher" else self.learner.scorer
        with self.learner.reference() if model == "reference" else nullcontext(own) as scorer:
            assert scorer
            outputs = self.passes.score(scorer, samples, **options)
        return [outputs[sample] for sample in samples]

    def _to_score_first(self, samples: Sequence[Sample], mini_batches: list[list[Sample]]) -> list[Sample]:
        """Return the samples whose old log-probabilities need a forward pass of their own."""
        if samples and not self._objective.with_signal(samples):
            # Nothing will be trained on, but the cheapest sample still measures the `logprob_gap`.
            return [min(samples, key=path_length)]

        # The first mini-batch runs under the old weights anyway. So with only one, no pass is added.
        later = [sample for mini_batch in mini_batches[1:] for sample in mini_batch]
        without_repeats = list(dict.fromkeys(later))  # Each epoch has the same samples.
        return self._objective.with_signal(without_repeats)

    def _reference_logprobs(self, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """Return the samples' log-probabilities under the reference, or nothing if the loss needs none."""
        if not self._objective.needs_reference:
            return {}
        with self.learner.reference() as reference:
            return self.passes.score(reference, samples)

    def _kl_from_reference(self, samples: Sequence[Sample], kind: KlEstimator = "k1") -> list[Tensor]:
        """Return each sample's per-token KL estimates, without a gradient. k1 is the plain log-ratio."""
        logprobs = self.passes.score(self.learner.scorer, samples)
        with self.learner.reference() as reference:
            reference_logprobs = self.passes.score(reference, samples)
        return [kl_divergence(logprobs[sample], reference_logprobs[sample], kind) for sample in samples]

    def _accumulate_gradients(
        self, mini_batch: list[Sample], fixed: FixedLogprobs, progress: Progress
    ) -> tuple[Tensor, Metrics]:
        """Run the forward and backward passes of one mini-batch.

        Returns:
            The loss and the objective's other terms, [terms], summed over the ranks; and the `TOKEN_COUNTS`.
        """
        # The weights come first, so that skipped samples still count in the loss's denominator.
        weights = self._objective.weigh(mini_batch, self._kl_from_reference)
        samples = self._objective.with_signal(mini_batch)

        def accumulate() -> Tensor:
            # The sum stays on the device, since reading it would wait for the GPU in every micro-batch.
            terms = torch.zeros(len(self._objective.terms), device=self.learner.hardware.device)
            for micro_batch in self.passes.micro_batches(samples, self._objective.unit, progress):
                terms += self._backward(micro_batch, weights, fixed)
            return self.learner.ranks.sum_over_data(terms)

        terms = self.passes.retry_out_of_memory(accumulate, samples)

        packed_tokens = self.passes.packed_tokens
        unpacked_tokens = sum(map(path_length, samples))
        token_counts: Metrics = {
            "trained_tokens": packed_tokens,
            "tokens_saved_by_packing": unpacked_tokens - packed_tokens,
        }
        return terms, token_counts

    def _backward(self, samples: list[Sample], weights: dict[Sample, float], fixed: FixedLogprobs) -> Tensor:
        """Add one micro-batch to the gradient, and return its part of each of the objective's [terms]."""
        routing = self.learner.scorer.routing
        with self.learner.hardware.autocast(), routing.counting() if routing and samples else nullcontext():
            scores = self.learner.scorer(samples or [DUMMY_SAMPLE], entropy=self._objective.needs_entropy)
            scores = torch.atleast_2d(scores)  # [rows, sampled tokens], as the objective takes them

        if not samples:
            # This rank has no work in this round, but the others wait for it in FSDP2's backward pass too.
            self.learner.backend.backward(scores.sum() * 0)
            return scores.new_zeros(len(self._objective.terms))

        # A sample that was not scored first is in the first mini-batch, so these are its old values.
        for sample, logprobs in split_by_sample(samples, scores[0].detach()).items():
            fixed.old.setdefault(sample, logprobs)

        terms = self._objective(samples, scores, weights, fixed)
        self.learner.backend.backward(terms[0])
        return terms.detach()

    def _optimizer_step(self, lr: float, loss: Tensor) -> float:
        """Apply the accumulated gradient and return its norm, or skip one that is not finite and return NaN.

        A mini-batch without any signal takes its step too, so that skipping its samples changes nothing.
        """
        grad_norm = self.learner.step(lr, loss)
        if not math.isnan(grad_norm):
            self._non_finite_in_a_row = 0
            return grad_norm

        self._non_finite_in_a_row += 1
        if self._non_finite_in_a_row >= MAX_NON_FINITE:
            raise DivergedError(
                f"The loss or gradient was not finite {MAX_NON_FINITE} times in a row; none was applied. "
                f"Lower {self._lr_key}, or set precision=fp32."
            )
        log.warning("The loss or gradient was not finite, so this update was skipped.")
        return grad_norm

    def _check_weights(self) -> None:
        """Refuse weights that have blown up.

        The update that ruins a model has a finite loss and gradient. By the next one, which may show the
        damage, these weights would have been saved or exported.
        """
        size = self.learner.weight_size()
        if not size <= MAX_WEIGHT_SIZE:  # NaN fails too.
            raise DivergedError(
                f"Training has diverged: an update took the weights' root mean square to {size:.3g}. "
                f"Lower {self._lr_key}."
            )

    def _logprob_gap(self, old_logprobs: dict[Sample, Tensor], on_every_rank: set[Sample]) -> float:
        """Return the mean absolute difference between the sampler's and the trainer's log-probabilities.

        Args:
            old_logprobs: The trainer's, for the samples that this rank has them for.
            on_every_rank: The samples that all ranks have. Only the first data rank counts them.
        """
        ranks = self.learner.ranks
        device = self.learner.hardware.device
        samples = [sample for sample in old_logprobs if ranks.data_rank == 0 or sample not in on_every_rank]
        samples = [sample for sample in samples if sample.was_sampled]

        totals = torch.zeros(2, dtype=torch.float64, device=device)  # the sum, and the number of tokens
        for start in range(0, len(samples), GAP_SAMPLES):
            chunk = samples[start : start + GAP_SAMPLES]
            sampler = np.concatenate([np.asarray(sample.logprobs) for sample in chunk], dtype=np.float32)
            trainer = torch.cat([old_logprobs[sample] for sample in chunk])
            totals[0] += (trainer - on_device(sampler, device)).abs().sum()
            totals[1] += len(sampler)

        difference, tokens = ranks.sum_over_data(totals).tolist()
        return difference / max(1, tokens)

    def _name_terms(self, terms: Tensor) -> Metrics:
        """Turn the objective's [terms] into metrics."""
        return dict(zip(self._objective.terms, terms.tolist(), strict=True))


def make_objective(spec: TrainerSpec) -> Objective:
    """Return the objective on which the model that `spec` describes is trained."""
    config = spec.algorithm
    if spec.role != "policy":
        if spec.scalar:
            return ValueObjective(config)  # a critic
        return Outcomes(config)  # PRIME's process reward model

    if config.source != "preferences":
        return PolicyObjective(config, spec.template, spec.max_episode_tokens)
    if spec.scalar:
        return Ranking(config)  # a reward or cost model
    if config.form == "labels":
        return Kto(config)
    return Dpo(config)


def split_mini_batches(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Deal whole groups, in turn, into `count` mini-batches; or into fewer, if there are fewer groups."""
    groups = sorted({sample.group for sample in samples})
    mini_batch_of = {group: place % count for place, group in enumerate(groups)}

    mini_batches = defaultdict(list)
    for sample in samples:
        mini_batches[mini_batch_of[sample.group]].append(sample)
    return [mini_batches[number] for number in sorted(mini_batches)]


def _part_of(progress: Progress, part: int, parts: int) -> Progress:
    """Return a callback for one of some equal parts of a job, which reports the progress of the whole."""

    def report(done: int, total: int) -> None:
        progress(part * total + done, parts * total)

    return report


def _combine_metrics(step_metrics: list[Metrics], summary: Metrics) -> Metrics:
    """Combine the metrics of an update's optimizer steps with the `summary` of the update as a whole."""
    # An update without samples has a loss of 0. One whose every step was skipped has none.
    combined = {"loss": math.nan if step_metrics else 0.0}

    applied = [metrics for metrics in step_metrics if not math.isnan(metrics["grad_norm"])]
    if applied:
        for name in applied[0]:
            combined[name] = fmean(metrics[name] for metrics in applied)

    combined |= summary
    combined["skipped_updates"] = len(step_metrics) - len(applied)
    for name in TOKEN_COUNTS:
        combined[name] = sum(metrics[name] for metrics in step_metrics)
    return combined


def _to_numpy(tensors: list[Tensor]) -> list[np.ndarray]:
    """Fetch one-dimensional tensors from the device in a single copy, as arrays of float64."""
    if not tensors:
        return []
    joined = torch.cat(tensors).cpu().double()
    lengths = [len(tensor) for tensor in tensors]
    return [part.numpy() for part in joined.split(lengths)]

"""The objectives on whole answers: DPO, IPO, KTO, reward and cost models, and PRIME's reward model.

An answer is an episode, and its label, 1 or -1, is in its samples' `advantages`. A pair is a group, whose
episode 0 is the one that should score higher.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.objective import FixedLogprobs, LogRatios, Objective, episode_of
from rlvr.algorithms.tensors import on_device
from rlvr.types import Sample

TIE_MARGIN = 1e-4
"""Smaller margins count as ties, so that rounding does not decide the accuracy of an untrained model."""


def _group_of(sample: Sample) -> int:
    """Return the key of a sample's pair."""
    return sample.group


class AnswerObjective(Objective):
    """An objective that gives each answer one score, and takes the mean loss over answers or over pairs.

    Args:
        config: The `algorithm` section.
        pairs: Whether a unit of the loss is a pair, rather than a single answer.
        reference: Whether an answer's score is its log-ratio to the reference. Otherwise it is the sum of the
            model's own outputs.
    """

    terms = ("loss", "accuracy", "margin")

    def __init__(self, config: AlgorithmConfig, *, pairs: bool, reference: bool) -> None:
        super().__init__(config)
        self.unit = _group_of if pairs else episode_of
        self.needs_reference = reference

    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Weigh all units alike."""
        assert self.unit
        units = {self.unit(sample) for sample in batch}
        return dict.fromkeys(batch, 1 / len(units))

    def __call__(
        self, samples: Sequence[Sample], scores: Tensor, weights: dict[Sample, float], fixed: FixedLogprobs
    ) -> Tensor:
        """Return a micro-batch's part of the loss, of `accuracy` and of the mean `margin`."""
        answer_scores, lengths, labels = self._score_answers(samples, scores[0], fixed)
        losses, margins = self._losses_and_margins(answer_scores, lengths, labels)

        # A unit counts as 1 if the model has it right, 0 if wrong, and a half if it is a tie.
        signs = (margins.sign() * (margins.abs() > TIE_MARGIN)).detach()
        accuracies = (signs + 1) / 2

        unit_weight = weights[samples[0]]  # It is the same for all.
        return torch.stack([losses, accuracies, margins]).sum(1) * unit_weight

    def _score_answers(
        self, samples: Sequence[Sample], outputs: Tensor, fixed: FixedLogprobs
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sum the model's [sampled tokens] outputs over each answer, which may have several samples.

        Returns:
            The answers' scores, their numbers of tokens and their labels, each [answers].
        """
        parts = defaultdict[tuple[int, int], list[Tensor]](list)
        label_of = {}
        sample_outputs = outputs.split([len(sample.sampled_ids) for sample in samples])
        for sample, values in zip(samples, sample_outputs, strict=True):
            if self.needs_reference:
                values = values - fixed.reference[sample]
            parts[episode_of(sample)].append(values)
            label_of[episode_of(sample)] = sample.advantages[0]

        # Packing has ordered the samples by their tokens. This puts each pair's better answer first again.
        episodes = sorted(parts)
        answers = [torch.cat(parts[episode]) for episode in episodes]
        answer_scores = torch.stack([answer.sum() for answer in answers])

        rows = [[len(answer) for answer in answers], [label_of[episode] for episode in episodes]]
        lengths, labels = on_device(rows, outputs.device, outputs.dtype)
        return answer_scores, lengths, labels

    @abstractmethod
    def _losses_and_margins(self, scores: Tensor, lengths: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each unit's loss, and by how much the model has it the right way round.

        Args:
            scores: [answers]. With pairs, the better and the worse answer alternate.
            lengths: [answers], their numbers of sampled tokens.
            labels: [answers], each 1 or -1.

        Returns:
            Two tensors of [units].
        """


class Dpo(AnswerObjective):
    """DPO and IPO, which raise the chosen answer's log-ratio to the reference above the rejected one's."""

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(config, pairs=True, reference=True)

    def _losses_and_margins(self, scores: Tensor, lengths: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Compare the log-ratios of each pair's answers."""
        beta = self._config.beta
        if self._config.loss["_target_"] == "ipo":
            means = scores / lengths  # As in TRL, IPO takes the mean over tokens.
            differences = means[::2] - means[1::2]
            losses = (differences - 1 / (2 * beta)).square()
            return losses, beta * differences

        smoothing = self._config.label_smoothing
        margins = beta * (scores[::2] - scores[1::2])
        losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        return losses, margins


class Ranking(AnswerObjective):
    """The Bradley-Terry loss of a reward model or a cost model.

    A cost model also learns to score unsafe answers above 0 and safe ones below, as in Safe RLHF.
    """

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(config, pairs=True, reference=False)

    def _losses_and_margins(self, scores: Tensor, lengths: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Compare the scores of each pair's answers."""
        config = self._config
        higher, lower = scores.view(-1, 2).T
        margins = higher - lower

        # Differences alone leave the scores free to drift together, which the second term penalises.
        losses = -logsigmoid(margins - config.margin) + config.centering * (higher + lower).square()
        if config.loss["_target_"] == "cost":
            losses = losses - logsigmoid(labels * scores).view(-1, 2).sum(1)
        return losses, margins


class Kto(AnswerObjective):
    """KTO, which needs no pairs: it pushes good answers' log-ratios above a baseline, and bad ones' below."""

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(config, pairs=False, reference=True)

    def weigh(self, batch: Sequence[Sample], log_ratios: LogRatios) -> dict[Sample, float]:
        """Weigh all answers alike, and fix the baseline, which is an estimate of the KL from the reference.

        The estimate is the mean log-ratio of answers under other answers' prompts. It is taken over the whole
        mini-batch, so that it does not depend on the micro-batches.
        """
        last_sample_of = {episode_of(sample): sample for sample in batch}
        answers = list(last_sample_of.values())

        mismatched = []
        for index, answer in enumerate(answers):
            previous = answers[index - 1]  # The first prompt gets the last answer.
            mismatched.append(replace(previous, prompt_ids=answer.prompt_ids, images=answer.images))

        mean_log_ratio = torch.cat(log_ratios(mismatched)).sum() / len(answers)
        self._baseline = mean_log_ratio.clamp(min=0)  # A KL is never negative, though its estimate can be.
        return super().weigh(batch, log_ratios)

    def _losses_and_margins(self, scores: Tensor, lengths: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Compare each answer's log-ratio with the baseline."""
        config = self._config
        margins = config.beta * labels * (scores - self._baseline)
        label_weights = torch.where(labels > 0, config.good_weight, config.bad_weight)
        return label_weights * (-margins).sigmoid(), margins


class Outcomes(AnswerObjective):
    """The loss of PRIME's reward model: an episode's scaled log-ratio is the logit of its being right."""

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(config, pairs=False, reference=True)

    def _losses_and_margins(self, scores: Tensor, lengths: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Take the binary cross-entropy of each episode's outcome."""
        margins = self._config.beta * labels * scores
        return -logsigmoid(margins), margins

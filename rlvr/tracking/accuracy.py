"""The metrics of an evaluation. Episodes without a score are counted apart, and not as wrong."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, variance

from rlvr.rewards.verifiers.answers import boxes, stated
from rlvr.tracking.metrics import part_means, sampled_tokens
from rlvr.types import Episode, Group, Metrics

Z = 1.959964
"""The standard normal quantile for a two-sided 95% interval."""


def eval_metrics(groups: Sequence[Group]) -> Metrics:
    """Return the accuracy with its interval, and for several samples, what choosing among them gives."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores = [episode.score for episode in episodes if episode.score]
    scored_groups = [_scored(group) for group in groups if _scored(group)]
    results = [[_is_correct(episode) for episode in scored] for scored in scored_groups]

    low, high = interval(results)
    metrics = {
        "eval_accuracy": _mean_or_zero([bool(score.correct) for score in scores]),
        "eval_accuracy_low": low,
        "eval_accuracy_high": high,
        "eval_reward": _mean_or_zero([score.reward for score in scores]),
        "eval_episodes": len(scores),
        "eval_unscored_episodes": len(episodes) - len(scores),
        "eval_truncated_share": _mean_or_zero([episode.outcome == "truncated" for episode in episodes]),
    }

    lengths = [sampled_tokens(episode) for episode in episodes if episode.calls]
    if lengths:  # `rlvr eval` keeps no calls in memory.
        metrics["eval_response_length"] = fmean(lengths)

    samples = len(groups[0].episodes) if scored_groups else 0
    if samples > 1:
        powers_of_two = {2**power for power in range(samples.bit_length())}
        for k in sorted(powers_of_two | {samples}):
            # A task with unscored episodes may have fewer than k results.
            chances = [pass_at(min(k, len(task)), len(task), sum(task)) for task in results]
            metrics[f"eval_pass@{k}"] = fmean(chances)
        metrics[f"eval_majority@{samples}"] = fmean(map(_majority_accuracy, scored_groups))
        if any("best_by" in score.parts for score in scores):
            metrics[f"eval_best@{samples}"] = fmean(map(_best_of_n_accuracy, scored_groups))
    return metrics | part_means("eval_reward", episodes)


def pass_rate(group: Group) -> float | None:
    """Return the share of a group's scored episodes that are right, or None if none has a score."""
    scored = _scored(group)
    return fmean(map(_is_correct, scored)) if scored else None


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, have a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def interval(results: Sequence[Sequence[bool]]) -> tuple[float, float]:
    """Return Wilson's 95% interval for the accuracy, given whether each sample of each task was right."""
    if not results:
        return 0.0, 1.0
    accuracy = sum(map(sum, results)) / sum(map(len, results))
    n = _effective_sample_size(results, accuracy)

    middle = accuracy + Z**2 / (2 * n)
    half_width = Z * math.sqrt(accuracy * (1 - accuracy) / n + Z**2 / (4 * n**2))
    scale = 1 + Z**2 / n
    low = (middle - half_width) / scale
    high = (middle + half_width) / scale
    return max(0.0, low), min(1.0, high)


def _effective_sample_size(results: Sequence[Sequence[bool]], accuracy: float) -> float:
    """Return how many independent samples the results are worth: from one for each task to all of them.

    The samples of a task are correlated, so they count for less, the more they agree.
    """
    tasks = len(results)
    episodes = sum(map(len, results))
    between_tasks = variance(map(fmean, results)) if tasks > 1 else 0
    if not between_tasks:
        return tasks
    estimate = tasks * accuracy * (1 - accuracy) / between_tasks
    return min(max(estimate, tasks), episodes)


def _mean_or_zero(values: Sequence[float]) -> float:
    """Return the mean, or 0 if there are no values."""
    return fmean(values) if values else 0.0


def _scored(group: Group) -> list[Episode]:
    """Return the episodes of a group that have a score."""
    return [episode for episode in group.episodes if episode.score]


def _is_correct(episode: Episode) -> bool:
    """Tell whether an episode is right."""
    return bool(episode.score and episode.score.correct)


def _majority_accuracy(episodes: list[Episode]) -> float:
    """Return the accuracy of the commonest final answer, compared as text. An empty one gets no vote."""
    answers = [_final_answer(episode.response) for episode in episodes]
    votes = Counter(answer for answer in answers if answer)
    return _accuracy_of_best(episodes, [votes[answer] for answer in answers])


def _final_answer(response: str) -> str:
    """Return the answer that a response marks, or its last block of code, without spacing."""
    code_blocks = response.split("```")[1:-1:2]
    if code_blocks and not any(boxes(response)):
        answer = code_blocks[-1]
    else:
        answer = "|".join(stated(response)).lower()
    return "".join(answer.split()).strip("$.")


def _best_of_n_accuracy(episodes: list[Episode]) -> float:
    """Return the accuracy of the episode to which `eval.best_by` gave the highest reward."""
    rewards = [episode.score.parts.get("best_by", -math.inf) for episode in episodes if episode.score]
    return _accuracy_of_best(episodes, rewards)


def _accuracy_of_best(episodes: list[Episode], ratings: Sequence[float]) -> float:
    """Return the mean accuracy of the episodes that tie for the highest rating."""
    highest = max(ratings)
    best = [episode for episode, rating in zip(episodes, ratings, strict=True) if rating == highest]
    return fmean(map(_is_correct, best))

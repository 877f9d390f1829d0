"""Numbers that sum up groups of episodes."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rlvr.rollout.pipeline import oldest_version
from rlvr.types import Episode, Group, Metrics, arrays_of


def rollout_metrics(groups: Sequence[Group], version: int) -> Metrics:
    """Sum up a rollout that the weights of `version` are about to be trained on."""
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.score.reward for episode in episodes if episode.score]
    calls = [arrays_of(call) for episode in episodes for call in episode.calls]
    lengths = [
        sum(len(arrays_of(call).sampled_ids) for call in episode.calls)
        for episode in episodes
        if episode.calls
    ]
    tokens = sum(lengths)
    logprob_sum = math.fsum(np.asarray(call.logprobs).sum(dtype=np.float64) for call in calls)
    age_sum = sum(version * len(call.versions) - int(np.asarray(call.versions).sum()) for call in calls)
    return (
        {
            "reward": fmean(rewards or [0]),
            "pass_rate": fmean([bool(episode.score.correct) for episode in episodes if episode.score] or [0]),
            "entropy": -logprob_sum / max(1, tokens),
            "episodes": len(episodes),
            "prompt_length": fmean([len(call.prompt_ids) for call in calls] or [0]),
            "response_length": fmean(lengths or [0]),
            "response_length_max": max(lengths, default=0),
            "truncated_share": fmean(episode.outcome == "truncated" for episode in episodes),
            "sampled_tokens": tokens,
            "staleness": age_sum / max(1, tokens),
            "staleness_max": version - oldest_version(groups, version),
            "prompts_too_long": sum(any(e.outcome == "prompt_too_long" for e in g.episodes) for g in groups),
            "unscored_episodes": len(episodes) - len(rewards),
            "failed_episodes": sum(episode.outcome == "failed" for episode in episodes),
            "turns": len(calls) / max(1, len(lengths)),
        }
        | part_means("reward", episodes)
        | _outcomes(episodes)
        | _snippets(groups, tokens)
    )


def _outcomes(episodes: Sequence[Episode]) -> Metrics:
    """Return the share of each end that only agents meet, if any episode of the step met one."""
    ends = ("malformed", "no_calls", "turn_limit", "token_limit", "time_limit")
    shares = {f"outcome/{end}": fmean(episode.outcome == end for episode in episodes) for end in ends}
    return shares if any(shares.values()) or any(episode.calls[1:] for episode in episodes) else {}


def _snippets(groups: Sequence[Group], tokens: int) -> Metrics:
    """Sum up DiDPO's groups of similar code."""
    if not (snippets := [snippet for group in groups for snippet in group.snippets]):
        return {}
    sizes = {"2": (2, 2), "3-4": (3, 4), "5-8": (5, 8), "9+": (9, math.inf)}
    mass = {
        name: sum(s["rows"] for s in snippets if low <= s["rows"] <= high)
        for name, (low, high) in sizes.items()
    }
    return {f"didpo/share_in_size_{name}": rows / sum(mass.values()) for name, rows in mass.items()} | {
        "didpo/groups": len(snippets) / len(groups),
        "didpo/group_size": fmean(snippet["rows"] for snippet in snippets),
        "didpo/lines": fmean(snippet["lines"] for snippet in snippets),
        "didpo/token_share": sum(snippet["tokens"] for snippet in snippets) / tokens,
    }


def speed_metrics(metrics: Metrics, seconds: float, engine_idle: float) -> Metrics:
    """Sum up how a step's time was used."""
    return {
        "seconds": seconds,
        "tokens_per_second": metrics["sampled_tokens"] / seconds,
        "engine_idle_seconds": engine_idle,
        "trainer_idle_seconds": metrics["rollout_seconds"],
    }


def for_set(name: str, metrics: Metrics) -> Metrics:
    """Rename an evaluation's metrics for a named set: `eval_accuracy` becomes `eval/NAME/accuracy`."""
    return (
        {key.replace("eval_", f"eval/{name}/", 1): value for key, value in metrics.items()}
        if name
        else metrics
    )


def part_means(prefix: str, episodes: Sequence[Episode]) -> Metrics:
    """Return the mean of each part of the reward, over the episodes that have it."""
    parts = [episode.score.parts for episode in episodes if episode.score]
    names = sorted(set[str]().union(*parts))
    return {f"{prefix}/{name}": fmean(part[name] for part in parts if name in part) for name in names}

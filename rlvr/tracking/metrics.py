"""Numbers that sum up groups of episodes."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rlvr.rollout.pipeline import oldest_version
from rlvr.types import Episode, Group, Metrics, arrays_of

AGENT_OUTCOMES = ("malformed", "no_calls", "turn_limit", "token_limit", "time_limit")
"""The ends that only an agent of several turns meets."""
SNIPPET_GROUP_SIZES = {"2": (2, 2), "3-4": (3, 4), "5-8": (5, 8), "9+": (9, math.inf)}


def rollout_metrics(groups: Sequence[Group], version: int) -> Metrics:
    """Sum up a step's rollouts. `version` is the number of steps that were finished before it."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores = [episode.score for episode in episodes if episode.score]
    calls = [arrays_of(call) for episode in episodes for call in episode.calls]
    lengths = [sampled_tokens(episode) for episode in episodes if episode.calls]
    tokens = sum(lengths)
    logprob_sum = math.fsum(np.asarray(call.logprobs).sum(dtype=np.float64) for call in calls)
    age_sum = sum(version * len(call.versions) - int(np.asarray(call.versions).sum()) for call in calls)

    metrics = {
        "reward": _mean([score.reward for score in scores]),
        "pass_rate": _mean([bool(score.correct) for score in scores]),
        "entropy": -logprob_sum / max(1, tokens),
        "episodes": len(episodes),
        "prompt_length": _mean([len(call.prompt_ids) for call in calls]),
        "response_length": _mean(lengths),
        "response_length_max": max(lengths, default=0),
        "truncated_share": fmean(episode.outcome == "truncated" for episode in episodes),
        "sampled_tokens": tokens,
        "staleness": age_sum / max(1, tokens),
        "staleness_max": version - oldest_version(groups, version),
        "prompts_too_long": sum(map(_has_too_long_prompt, groups)),
        "unscored_episodes": len(episodes) - len(scores),
        "failed_episodes": sum(episode.outcome == "failed" for episode in episodes),
        "turns": len(calls) / max(1, len(lengths)),
    }
    return metrics | part_means("reward", episodes) | _outcomes(episodes) | _snippets(groups, tokens)


def _mean(values: Sequence[float]) -> float:
    """Return the mean, or 0 for no values."""
    return fmean(values) if values else 0.0


def sampled_tokens(episode: Episode) -> int:
    """Return the length of all of an episode's replies."""
    return sum(len(arrays_of(call).sampled_ids) for call in episode.calls)


def _has_too_long_prompt(group: Group) -> bool:
    """Tell whether any of a group's episodes ended at `rollout.max_prompt_tokens`."""
    return any(episode.outcome == "prompt_too_long" for episode in group.episodes)


def _outcomes(episodes: Sequence[Episode]) -> Metrics:
    """Return the share of each of `AGENT_OUTCOMES`, unless they would only be zeros of a single-turn run."""
    shares = {
        f"outcome/{end}": fmean(episode.outcome == end for episode in episodes) for end in AGENT_OUTCOMES
    }
    has_several_turns = any(len(episode.calls) > 1 for episode in episodes)
    return shares if has_several_turns or any(shares.values()) else {}


def _snippets(groups: Sequence[Group], tokens: int) -> Metrics:
    """Sum up DiDPO's groups of similar code."""
    snippets = [snippet for group in groups for snippet in group.snippets]
    if not snippets:
        return {}
    sizes = [snippet["rows"] for snippet in snippets]
    rows_by_size = {
        name: sum(size for size in sizes if low <= size <= high)
        for name, (low, high) in SNIPPET_GROUP_SIZES.items()
    }
    total = sum(rows_by_size.values())
    shares = {f"didpo/share_in_size_{name}": rows / total for name, rows in rows_by_size.items()}
    return shares | {
        "didpo/groups": len(snippets) / len(groups),
        "didpo/group_size": fmean(sizes),
        "didpo/lines": fmean(snippet["lines"] for snippet in snippets),
        "didpo/token_share": sum(snippet["tokens"] for snippet in snippets) / tokens,
    }


def speed_metrics(metrics: Metrics, seconds: float, engine_idle: float) -> Metrics:
    """Sum up how a step's time was used."""
    return {
        "seconds": seconds,
        "tokens_per_second": metrics.get("sampled_tokens", 0) / seconds,
        "engine_idle_seconds": engine_idle,
        "trainer_idle_seconds": metrics["rollout_seconds"],
    }


def for_set(name: str, metrics: Metrics) -> Metrics:
    """Rename an evaluation's metrics for a named set: `eval_accuracy` becomes `eval/NAME/accuracy`."""
    if not name:
        return metrics
    return {key.replace("eval_", f"eval/{name}/", 1): value for key, value in metrics.items()}


def part_means(prefix: str, episodes: Sequence[Episode]) -> Metrics:
    """Return the mean of each part of the reward, over the episodes that have it."""
    parts = [episode.score.parts for episode in episodes if episode.score]
    names = sorted(set[str]().union(*parts))
    return {f"{prefix}/{name}": fmean(part[name] for part in parts if name in part) for name in names}

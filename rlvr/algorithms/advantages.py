"""From rewards to the samples that the trainer takes."""

import statistics
from collections.abc import Sequence

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.types import Group, Sample


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """Standardise one group's rewards. A missing reward gets 0 and stays out of the baseline.

    The arithmetic is exact up to the last rounding, so equal rewards give exactly 0.
    """
    known = [float(reward) for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.mean(known), statistics.stdev(known) + 1e-6
    return [0.0 if reward is None else (float(reward) - mean) / spread for reward in rewards]


def assign_advantages(groups: Sequence[Group], config: AlgorithmConfig) -> list[Sample]:
    """Set each episode's advantage, and return the calls that count in the loss.

    An episode that never called the policy says nothing about it, and stays out of the baseline.
    """
    samples = []
    for number, group in enumerate(groups):
        rewards = [e.score.reward if e.score and e.calls else None for e in group.episodes]
        for place, advantage in enumerate(group_advantages(rewards)):
            episode = group.episodes[place]
            episode.advantage = advantage
            if rewards[place] is None or (config.mask_truncated and episode.outcome == "truncated"):
                continue
            samples += [
                Sample(c.prompt_ids, c.sampled_ids, c.logprobs, [advantage] * len(c.logprobs), number, place)
                for c in episode.calls
            ]
    return samples

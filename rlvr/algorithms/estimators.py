"""Advantage estimators. One that takes `rewards` has the same form as a user's own."""

import statistics
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from rlvr.algorithms.batch_group import BatchGroup

Discount = Annotated[float, Field(ge=0, le=1)]


def centered(rewards: Sequence[float]) -> list[float]:
    """Subtract the mean. The arithmetic is exact up to the last rounding, so equal rewards give exactly 0."""
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def standardised(values: Sequence[float], spread: Callable[[Sequence[float]], float]) -> list[float]:
    """Subtract the mean, and divide by a standard deviation."""
    scale = spread(values) + 1e-6 if len(values) > 1 else 1
    return [value / scale for value in centered(values)]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Standardise with the sample standard deviation."""
    return standardised(rewards, statistics.stdev)


def rloo(rewards: Sequence[float]) -> list[float]:
    """Subtract the mean of the others."""
    return [value * len(rewards) / max(1, len(rewards) - 1) for value in centered(rewards)]


def positive(rewards: Sequence[float]) -> list[float]:
    """Learn from successes only."""
    return [max(reward, 0.0) for reward in rewards]


def signed(rewards: Sequence[float]) -> list[float]:
    """Map rewards from 0 to 1 onto -1 to 1."""
    return [2 * reward - 1 for reward in rewards]


def reinforce(cohort: BatchGroup, gamma: Discount = 1.0) -> None:
    """Give each token the rewards from it on. What the policy did not sample is skipped over."""
    for trajectory in cohort.trajectories:
        later = 0.0
        for row in reversed(trajectory.rows):
            row.advantages[:] = discounted(row.rewards, gamma, later)
            later = row.advantages[0]


def remax(cohort: BatchGroup) -> None:
    """Subtract the reward of the greedy answer. If that has none, the group teaches nothing."""
    if (greedy := cohort.group.greedy) and greedy.score:
        reinforce(cohort)
        for row in cohort.rows:
            row.advantages -= greedy.score.reward


def discounted(rewards: Sequence[float] | np.ndarray, gamma: float, later: float = 0.0) -> np.ndarray:
    """Return each place's return, given the return that follows the last."""
    returns = np.append(np.asarray(rewards, float), later)
    if gamma == 1:
        return returns[::-1].cumsum()[:0:-1]
    # A parallel scan, since a Python step for each of a batch's tokens would take seconds.
    reach = 1  # Each place has the discounted sum of so many rewards.
    while reach < len(returns):
        returns[:-reach] += gamma**reach * returns[reach:]
        reach *= 2
    return returns[:-1]

"""The advantage estimators that need nothing but rewards.

One that takes `rewards` gets a group's, one for each episode, and returns an advantage for each. A user's own
estimator has the same form. One that takes `group` writes an advantage on each token, in place.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from rlvr.algorithms.batch_group import BatchGroup

Discount = Annotated[float, Field(ge=0, le=1)]

STD_EPSILON = 1e-6
"""Added to a standard deviation, so that equal rewards are not divided by 0."""


def centered(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean from each reward, as Dr. GRPO does."""
    # `statistics.mean` is exact up to its last rounding, so equal rewards give exactly 0.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def standardised(values: Sequence[float], spread: Callable[[Sequence[float]], float]) -> list[float]:
    """Subtract the mean, and divide by the standard deviation that `spread` computes."""
    scale = spread(values) + STD_EPSILON if len(values) > 1 else 1
    return [value / scale for value in centered(values)]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean, and divide by its sample standard deviation."""
    return standardised(rewards, statistics.stdev)


def rloo(rewards: Sequence[float]) -> list[float]:
    """Subtract from each reward the mean of the others in its group."""
    # That is the centred reward times n / (n - 1).
    others = max(1, len(rewards) - 1)
    return [value * len(rewards) / others for value in centered(rewards)]


def positive(rewards: Sequence[float]) -> list[float]:
    """Keep positive rewards and make the rest 0, so that only successes are learnt from."""
    return [max(reward, 0.0) for reward in rewards]


def signed(rewards: Sequence[float]) -> list[float]:
    """Map rewards from 0 to 1 onto -1 to 1."""
    return [2 * reward - 1 for reward in rewards]


def zero(rewards: Sequence[float]) -> list[float]:
    """Ignore the rewards, for a loop that adds a signal of its own, such as a teacher's."""
    return [0.0] * len(rewards)


def reinforce(group: BatchGroup, gamma: Discount = 1.0) -> None:
    """Give each token its discounted return, with no baseline.

    Only sampled tokens count as time steps: a call's last token is followed by the next call's first.
    """
    for trajectory in group.trajectories:
        later = 0.0
        for row in reversed(trajectory.rows):
            row.advantages[:] = discounted(row.rewards, gamma, later)
            later = row.advantages[0]


def remax(group: BatchGroup) -> None:
    """Give each token its return minus the reward of the greedy answer.

    If the greedy answer has no score, there is no baseline, and the group's advantages stay 0.
    """
    greedy = group.group.greedy
    if not greedy or not greedy.score:
        return

    reinforce(group)
    for row in group.rows:
        row.advantages -= greedy.score.reward


def discounted(rewards: Sequence[float] | np.ndarray, gamma: float, later: float = 0.0) -> np.ndarray:
    """Compute the discounted return at each time step.

    Args:
        rewards: The reward at each step, shape [steps].
        gamma: The discount for one step.
        later: The return at the step after the last.

    Returns:
        The returns, shape [steps], where `returns[t] = rewards[t] + gamma * returns[t + 1]`.
    """
    returns = np.append(np.asarray(rewards, float), later)
    if gamma == 1:
        sums_from_the_end = returns[::-1].cumsum()
        return sums_from_the_end[::-1][:-1]

    # A parallel scan, since a Python step for each of a batch's tokens would take seconds.
    reach = 1  # Each place has the discounted sum of so many rewards.
    while reach < len(returns):
        returns[:-reach] += gamma**reach * returns[reach:]
        reach *= 2
    return returns[:-1]

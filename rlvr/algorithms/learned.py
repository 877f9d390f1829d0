"""The estimators that draw on a second model's value for each token, and the Lagrange multiplier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rlvr.algorithms.batch_group import BatchGroup, Row
from rlvr.algorithms.config import MultiplierConfig
from rlvr.algorithms.estimators import Discount, discounted, rloo
from rlvr.types import Role

LARGEST_SIGNAL = 50
"""Safe RLHF's bound on a token's reward and cost."""
LARGEST_LOG_CHANGE = 50
"""It keeps the multiplier's `exp` from overflowing, and the multiplier from becoming 0 for good."""


def gae(group: BatchGroup, multiplier: float | None, gamma: Discount = 1.0, lam: Discount = 1.0) -> None:
    """Set advantages by generalized advantage estimation, and give the critics their returns.

    It runs over an episode's sampled tokens: a call's last is followed by the next call's first.

    Args:
        group: Its rows have the critics' values.
        multiplier: The price of cost in PPO-Lagrangian, and otherwise None.
        gamma: The discount from one token to the next.
        lam: GAE's lambda.
    """

    def estimate(role: Role, rows: list[Row], signal: list[np.ndarray]) -> np.ndarray:
        values = np.concatenate([row.values[role] for row in rows])
        rewards = np.concatenate(signal)
        if multiplier is not None:
            rewards = rewards.clip(-LARGEST_SIGNAL, LARGEST_SIGNAL)
        next_values = np.append(values[1:], 0)
        advantages = discounted(rewards + gamma * next_values - values, gamma * lam)
        for row, returns in zip(rows, _by_row(advantages + values, rows), strict=True):
            row.targets[role] = returns
        return advantages

    for trajectory in group.trajectories:
        rows = trajectory.rows
        advantages = estimate("critic", rows, [row.rewards for row in rows])
        if multiplier is not None:
            cost_advantages = estimate("cost_critic", rows, [row.costs for row in rows])
            advantages = (advantages - multiplier * cost_advantages) / (1 + multiplier)
        for row, part in zip(rows, _by_row(advantages, rows), strict=True):
            row.advantages[:] = part


def explained_variance(groups: Sequence[BatchGroup], role: Role) -> float:
    """Return the share of the returns' variance that a critic's values had predicted."""
    rows = [row for group in groups for row in group.rows]
    returns = np.concatenate([row.targets[role] for row in rows])
    values = np.concatenate([row.values[role] for row in rows])
    if returns.var() <= 1e-12:
        return 0.0
    return float(1 - (returns - values).var() / returns.var())


def label_outcomes(groups: Sequence[BatchGroup]) -> None:
    """Give PRIME's process reward model its targets: 1 on a right episode's tokens, and -1 on the others."""
    for group in groups:
        for trajectory in group.trajectories:
            score = trajectory.episode.score
            label = 1.0 if score and score.correct else -1.0
            for row in trajectory.rows:
                row.targets["process"] = np.full(row.length, label)


def scale_process_rewards(groups: Sequence[BatchGroup], beta: float) -> None:
    """Turn log-ratios into PRIME's rewards: none on an episode's last token, and no return above 1."""
    largest_return = 0.0
    for group in groups:
        for trajectory in group.trajectories:
            trajectory.rows[-1].values["process"][-1] = 0
            returns = _process_rewards(trajectory.rows)[::-1].cumsum()
            largest_return = max(largest_return, beta * float(np.abs(returns).max()))
    for group in groups:
        for row in group.rows:
            row.values["process"] *= beta / (largest_return + 1e-6)


def prime(group: BatchGroup, outcome_weight: float = 5.0, process_weight: float = 5.0) -> None:
    """Add the returns of the process rewards to the outcome, each with a leave-one-out baseline."""
    size = len(group.trajectories)
    if size < 2:
        return
    process = [_process_rewards(trajectory.rows) for trajectory in group.trajectories]
    sum_of_means = sum(rewards.mean() for rewards in process)
    for trajectory, rewards, outcome in zip(group.trajectories, process, rloo(group.rewards), strict=True):
        less_baseline = (size * rewards - sum_of_means) / (size - 1)
        returns = less_baseline[::-1].cumsum()[::-1]
        for row, part in zip(trajectory.rows, _by_row(returns, trajectory.rows), strict=True):
            row.advantages[:] = process_weight * part + outcome_weight * outcome


def _process_rewards(rows: Sequence[Row]) -> np.ndarray:
    """Return the process rewards of all of an episode's tokens."""
    return np.concatenate([row.values["process"] for row in rows])


def _by_row(values: np.ndarray, rows: Sequence[Row]) -> list[np.ndarray]:
    """Divide an episode's values among its rows."""
    return np.split(values, np.cumsum([row.length for row in rows[:-1]], dtype=int))


@dataclass(frozen=True)
class Multiplier:
    """PPO-Lagrangian's price of cost, with the costs of the last episodes."""

    value: float
    costs: list[float]

    def after(self, costs: list[float], limit: float, config: MultiplierConfig) -> "Multiplier":
        """Return the multiplier for a step whose episodes had these costs."""
        if not costs:
            return self
        recent = (self.costs + costs)[-config.window :]
        # This is gradient ascent on the logarithm, which keeps the multiplier positive.
        log_change = config.lr * self.value * (fmean(recent) - limit)
        log_change = min(max(log_change, -LARGEST_LOG_CHANGE), LARGEST_LOG_CHANGE)
        return Multiplier(min(self.value * math.exp(log_change), config.max), recent)

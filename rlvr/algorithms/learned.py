"""The estimators that draw on a second model's opinion of each token, and the Lagrange multiplier."""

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


def gae(cohort: BatchGroup, multiplier: float | None, gamma: Discount = 1.0, lam: Discount = 1.0) -> None:
    """Estimate over an episode's sampled tokens: a call's last is followed by the next call's first."""

    def estimate(role: Role, rows: list[Row], signal: list[np.ndarray]) -> np.ndarray:
        values, rewards = np.concatenate([row.values[role] for row in rows]), np.concatenate(signal)
        rewards = rewards if multiplier is None else rewards.clip(-LARGEST_SIGNAL, LARGEST_SIGNAL)
        advantages = discounted(rewards + gamma * np.append(values[1:], 0) - values, gamma * lam)
        for row, targets in zip(rows, _split(advantages + values, rows), strict=True):
            row.targets[role] = targets
        return advantages

    for rows in (trajectory.rows for trajectory in cohort.trajectories):
        advantages = estimate("critic", rows, [row.rewards for row in rows])
        if multiplier is not None:
            harm = estimate("cost_critic", rows, [row.costs for row in rows])
            advantages = (advantages - multiplier * harm) / (1 + multiplier)
        for row, part in zip(rows, _split(advantages, rows), strict=True):
            row.advantages[:] = part


def label_outcomes(cohorts: Sequence[BatchGroup]) -> None:
    """Give the process reward model its targets."""
    for trajectory in (t for cohort in cohorts for t in cohort.trajectories):
        right = trajectory.episode.score and trajectory.episode.score.correct
        for row in trajectory.rows:
            row.targets["process"] = np.full(len(row.rewards), 1.0 if right else -1.0)


def scale_process_rewards(cohorts: Sequence[BatchGroup], beta: float) -> None:
    """Turn log-ratios into rewards: none on an episode's last token, and no return above 1 in the step."""
    largest = 0.0
    for rows in (t.rows for cohort in cohorts for t in cohort.trajectories):
        rows[-1].values["process"][-1] = 0
        returns = np.concatenate([row.values["process"] for row in rows])[::-1].cumsum()
        largest = max(largest, beta * float(np.abs(returns).max()))
    for row in (row for cohort in cohorts for row in cohort.rows):
        row.values["process"] *= beta / (largest + 1e-6)


def prime(cohort: BatchGroup, outcome_weight: float = 5.0, process_weight: float = 5.0) -> None:
    """Add the returns of the process rewards to the outcome, each with a leave-one-out baseline."""
    if (size := len(cohort.trajectories)) < 2:
        return
    process = [np.concatenate([row.values["process"] for row in t.rows]) for t in cohort.trajectories]
    means = sum(rewards.mean() for rewards in process)
    for trajectory, rewards, outcome in zip(cohort.trajectories, process, rloo(cohort.rewards), strict=True):
        returns = ((size * rewards - means) / (size - 1))[::-1].cumsum()[::-1]
        for row, part in zip(trajectory.rows, _split(returns, trajectory.rows), strict=True):
            row.advantages[:] = process_weight * part + outcome_weight * outcome


def _split(values: np.ndarray, rows: Sequence[Row]) -> list[np.ndarray]:
    """Divide an episode's values among its rows."""
    return np.split(values, np.cumsum([len(row.rewards) for row in rows[:-1]], dtype=int))


@dataclass(frozen=True)
class Multiplier:
    """The price of cost, and the last episodes' costs."""

    value: float
    costs: list[float]

    def after(self, costs: list[float], limit: float, config: MultiplierConfig) -> "Multiplier":
        """Return the multiplier for a step whose episodes had these costs."""
        if not costs:
            return self
        costs = (self.costs + costs)[-config.window :]
        rise = config.lr * self.value * (fmean(costs) - limit)
        return Multiplier(min(self.value * math.exp(min(max(rise, -50), 50)), config.max), costs)

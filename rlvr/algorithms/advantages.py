"""From graded groups to the samples that the trainer takes: filter, shape, estimate, whiten."""

import inspect
import logging
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlvr.algorithms import estimators, learned, step_credit
from rlvr.algorithms.batch_group import BatchGroup, Row, Spans, Trajectory
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.errors import RunError, first_line
from rlvr.experts import NO_EXPERTS
from rlvr.tokens import TokenArray
from rlvr.types import LIMITS, Group, Role, Sample, arrays_of, experts_of
from rlvr.utils.settings import checked_arguments, load_target

log = logging.getLogger(__name__)

PER_EPISODE: dict[str, Callable[..., Any]] = {
    "grpo": estimators.grpo,
    "centered": estimators.centered,
    "rloo": estimators.rloo,
    "positive": estimators.positive,
    "signed": estimators.signed,
    "zero": estimators.zero,
}
"""These map a group's rewards to an advantage for each episode, as a user's own estimator does."""
PER_TOKEN: dict[str, Callable[..., Any]] = {
    "reinforce": estimators.reinforce,
    "remax": estimators.remax,
    "gigpo": step_credit.gigpo,
    "didpo": step_credit.didpo,
    "gae": learned.gae,
    "prime": learned.prime,
}
"""These write into the rows of a `BatchGroup`. They get `spans` and `multiplier` if they name them."""
ESTIMATORS = PER_EPISODE | PER_TOKEN

KEY = "algorithm.estimator"
SILENT_STEPS = 10
"""After so many first steps without a call by any of `train.agents`, their names are taken to be wrong."""
BALANCED_ACCURACY = (0.2, 0.8)
"""The groups that PRIME keeps."""


class Advantages:
    """Chooses the groups to train on, and estimates their advantages. Making one checks the estimator.

    Args:
        config: The algorithm.
        template: The package in which an import path that starts with a dot is found.
        max_new_tokens: The length at which the overlong penalty is full.
        agents: The agents whose calls are trained, or None for all.
    """

    def __init__(
        self,
        config: AlgorithmConfig,
        template: str = "",
        max_new_tokens: int = 0,
        agents: Collection[str] | None = None,
    ) -> None:
        self._config = config
        self._max_new_tokens = max_new_tokens
        self._agents = agents
        self._silent_steps = 0
        self._agents_have_called = agents is None

        arguments = dict(config.estimator)
        name = arguments.pop("_target_")
        self._is_per_token = name in PER_TOKEN
        self._extras: list[str] = []
        if name in ESTIMATORS:
            function = ESTIMATORS[name]
            self._extras = [key for key in ("spans", "multiplier") if key in _parameters(function)]
            # With the run's own arguments bound, the parameters that are left are config keys.
            only_keys = partial(function, None, *[None for _ in self._extras])
            self._estimator = partial(function, **checked_arguments(KEY, name, only_keys, arguments))
        elif "." in name:
            self._estimator = load_target(KEY, config.estimator, template, "rewards")
        else:
            known = ", ".join(ESTIMATORS)
            raise RunError(f"{KEY}: there is no estimator {name!r}. Give an import path, or one of: {known}.")

    def has_spread(self, group: Group) -> bool:
        """Tell whether dynamic sampling keeps a group."""
        scores = [episode.score for episode in group.episodes if episode.score and episode.calls]
        if self._config.spread_in == "accuracy":
            return len({score.correct for score in scores}) > 1
        if self._config.spread_in == "reward":
            return len({score.reward for score in scores}) > 1

        if not scores or any(episode.outcome in LIMITS for episode in group.episodes):
            return False
        low, high = BALANCED_ACCURACY
        return low <= statistics.fmean(bool(score.correct) for score in scores) <= high

    def choose(self, groups: Sequence[Group], wanted: int) -> list[BatchGroup]:
        """Return the groups to train on, with their rewards shaped. Dynamic sampling keeps `wanted` many."""
        self._check_agents(groups)
        if self._config.sampling_rounds > 1:
            groups = self._with_spread_first(groups)[:wanted]

        candidates = [BatchGroup.of(group, self._agents) for group in groups]
        chosen = [group for group in candidates if group.trajectories]
        if self._config.overlong_tokens:
            for trajectory in _trajectories(chosen):
                self._penalize_length(trajectory)
        if self._config.keep_share < 1:
            chosen.sort(key=_reward_deviation, reverse=True)
            del chosen[self._kept(len(chosen)) :]
        return chosen

    def estimate(
        self, groups: Sequence[BatchGroup], spans: Spans | None = None, multiplier: float | None = None
    ) -> None:
        """Set the advantages of every row.

        Args:
            groups: What `choose` returned.
            spans: Finds tokens in a reply's text, for DiDPO.
            multiplier: The price of cost, in PPO-Lagrangian.
        """
        offered = {"spans": spans, "multiplier": multiplier}
        for group in groups:
            if self._is_per_token:
                self._estimator(group, *[offered[key] for key in self._extras])
            else:
                self._estimate_per_episode(group)

        if self._config.whiten:
            masked = LIMITS if self._config.mask_truncated else ()
            in_loss = [each for each in _trajectories(groups) if each.episode.outcome not in masked]
            _whiten([row.advantages for trajectory in in_loss for row in trajectory.rows])

    def no_signal_share(self, groups: Sequence[BatchGroup], wanted: int) -> float:
        """Return the share of a batch of `wanted` groups that is missing, or has nothing to learn from.

        The groups that an algorithm drops by design are no part of the batch.
        """
        full_batch = self._kept(wanted)
        with_signal = sum(any(row.has_signal for row in group.rows) for group in groups)
        return max(0, full_batch - with_signal) / full_batch

    def _check_agents(self, groups: Sequence[Group]) -> None:
        """Warn while none of `train.agents` has made a call, and at last stop the run."""
        if self._agents_have_called:
            return
        episodes = [episode for group in groups for episode in group.episodes]
        callers = {call.agent for episode in episodes for call in episode.calls}
        if not callers.isdisjoint(self._agents or ()):
            self._agents_have_called = True
            return

        self._silent_steps += 1
        message = f"No agent in train.agents made a call; these did: {', '.join(sorted(callers))}."
        if self._silent_steps >= SILENT_STEPS:
            raise RunError(f"{message} Check the names, or warm the model up until it reaches them.")
        log.warning(message)

    def _with_spread_first(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups that have a spread, and with `algorithm.fill_up` the others behind them."""
        with_spread = [group for group in groups if self.has_spread(group)]
        if not self._config.fill_up:
            return with_spread

        def is_unanimous(group: Group) -> bool:
            return len({episode.score.correct for episode in group.episodes if episode.score}) < 2

        others = [group for group in groups if not self.has_spread(group)]
        return with_spread + sorted(others, key=is_unanimous)  # One that is only unbalanced still teaches.

    def _penalize_length(self, trajectory: Trajectory) -> None:
        """Apply DAPO's penalty, which grows from 0 over the last `overlong_tokens` before the limit."""
        buffer = self._config.overlong_tokens
        longest_reply = max(row.length for row in trajectory.rows)
        tokens_in_buffer = max(0, longest_reply - self._max_new_tokens + buffer)
        trajectory.add(trajectory.rows[-1], -self._config.overlong_penalty * tokens_in_buffer / buffer)

    def _kept(self, groups: int) -> int:
        """Return how many of so many groups `algorithm.keep_share` leaves."""
        return max(1, math.floor(self._config.keep_share * groups + 1e-9))  # 0.29 * 100 is just under 29.

    def _estimate_per_episode(self, group: BatchGroup) -> None:
        """Give all of each episode's tokens the one advantage that the estimator returns for it."""
        try:
            advantages = self._estimator(group.rewards)
            for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
                if not math.isfinite(advantage):
                    raise ValueError(f"it gave {advantage}")
                for row in trajectory.rows:
                    row.fill_advantages(advantage)
        except Exception as error:
            raise RunError(
                f"{KEY} failed on the rewards {group.rewards} ({first_line(error)}). "
                "It must return a finite number for each, even if they are equal or there is only one."
            ) from error


def samples_of(
    groups: Sequence[BatchGroup], masked: Collection[str] = (), role: Role = "policy"
) -> list[Sample]:
    """Return what one model learns from each row.

    Args:
        groups: The batch.
        masked: Episodes with one of these outcomes are left out.
        role: A critic gets its returns in place of advantages, and its old values in place of logprobs.
    """
    samples = []
    for number, group in enumerate(groups):
        for trajectory in group.trajectories:
            if trajectory.episode.outcome in masked:
                continue
            for row in trajectory.rows:
                call = arrays_of(row.call)
                sample = Sample(
                    call.prompt_ids,
                    call.sampled_ids,
                    logprobs=TokenArray.of(row.values.get(role, row.logprobs)),
                    advantages=_targets(row, role),
                    group=number,
                    episode=trajectory.place,
                    kl_target=row.kl_target if role == "policy" else None,
                    was_sampled=row.was_sampled,
                    experts=experts_of(row.call) if role == "policy" else NO_EXPERTS,
                    images=row.call.images,
                )
                samples.append(sample)
    return samples


def penalize(groups: Sequence[BatchGroup], penalties: Sequence[np.ndarray]) -> None:
    """Take a penalty from each token's reward, and add it to its cost. `penalties` has one array a row."""
    rows = [(trajectory, row) for trajectory in _trajectories(groups) for row in trajectory.rows]
    for (trajectory, row), penalty in zip(rows, penalties, strict=True):
        trajectory.add(row, -penalty)
        row.costs += penalty


def note_mean_advantages(groups: Sequence[BatchGroup]) -> None:
    """Set each episode's `advantage`, which the records keep."""
    for trajectory in _trajectories(groups):
        values = np.concatenate([row.compact_advantages for row in trajectory.rows])
        if np.ptp(values):
            mean = np.concatenate([row.advantages for row in trajectory.rows]).mean()
        else:
            mean = values[0]  # The mean of equal values can differ from them by rounding.
        trajectory.episode.advantage = float(mean)


def _targets(row: Row, role: Role) -> TokenArray:
    """Return what a model is to learn from a row's tokens, which for the policy is their advantages."""
    if role in row.targets:
        return TokenArray.of(row.targets[role])
    advantages = row.compact_advantages
    if len(advantages) == 1:
        return TokenArray.repeated(advantages[0], row.length)
    return TokenArray.of(advantages)


def _trajectories(groups: Sequence[BatchGroup]) -> Iterator[Trajectory]:
    """Yield the episodes of all the groups."""
    for group in groups:
        yield from group.trajectories


def _parameters(function: Callable[..., Any]) -> Collection[str]:
    """Return the names of a function's parameters."""
    return inspect.signature(function).parameters.keys()


def _reward_deviation(group: BatchGroup) -> float:
    """Return the standard deviation of a group's rewards."""
    return statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0


def _whiten(parts: list[np.ndarray]) -> None:
    """Standardise all the values together, in place. Equal ones give 0."""
    if not parts:
        return
    values = np.concatenate(parts)
    mean = values.mean()
    scale = 1 / math.sqrt(values.var(ddof=1) + 1e-8) if np.ptp(values) else 0
    for part in parts:
        part[:] = (part - mean) * scale

"""From graded groups to the samples that the trainer takes: filter, shape, estimate, whiten."""

import inspect
import logging
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlvr.algorithms import estimators, learned, step_credit
from rlvr.algorithms.batch_group import BatchGroup, Spans
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.errors import RunError, first_line
from rlvr.tokens import TokenArray
from rlvr.types import LIMITS, Group, Role, Sample, arrays_of
from rlvr.utils.settings import checked_arguments, load_target

_BY_GROUP = [estimators.grpo, estimators.centered, estimators.rloo, estimators.positive, estimators.signed]
_BY_TOKEN = [estimators.reinforce, estimators.remax, step_credit.gigpo, step_credit.didpo]
_BY_TOKEN += [learned.gae, learned.prime]
ESTIMATORS: dict[str, Callable[..., Any]] = {f.__name__: f for f in [*_BY_GROUP, *_BY_TOKEN]}
KEY = "algorithm.estimator"
SILENT_STEPS = 10

log = logging.getLogger(__name__)


class Advantages:
    """Making one checks the estimator. `max_new_tokens` is where the overlong penalty is full."""

    def __init__(
        self,
        config: AlgorithmConfig,
        template: str = "",
        max_new_tokens: int = 0,
        agents: Collection[str] | None = None,
    ) -> None:
        self._config, self._limit, self._agents = config, max_new_tokens, agents
        self._patience, arguments = SILENT_STEPS, dict(config.estimator)
        if (name := arguments.pop("_target_")) in ESTIMATORS:
            self._takes = inspect.signature(function := ESTIMATORS[name]).parameters
            free = partial(function, *[None] * (1 + len(self._takes.keys() & {"spans", "multiplier"})))
            self._estimator = partial(function, **checked_arguments(KEY, name, free, arguments))
        elif "." in name:
            self._estimator, self._takes = load_target(KEY, config.estimator, template, "rewards"), ()
        else:
            known = ", ".join(ESTIMATORS)
            raise RunError(f"{KEY}: there is no estimator {name!r}. Give an import path, or one of: {known}.")

    def has_spread(self, group: Group) -> bool:
        """Tell whether dynamic sampling keeps a group."""
        scores = [episode.score for episode in group.episodes if episode.score and episode.calls]
        if self._config.spread_in == "balance":
            cut = any(episode.outcome in LIMITS for episode in group.episodes)
            return (
                bool(scores) and not cut and 0.2 <= statistics.fmean(bool(s.correct) for s in scores) <= 0.8
            )
        return len({s.correct if self._config.spread_in == "accuracy" else s.reward for s in scores}) > 1

    def choose(self, groups: Sequence[Group], wanted: int) -> list[BatchGroup]:
        """Return at most so many groups to train on, with their rewards shaped."""
        config = self._config
        speakers = {call.agent for group in groups for episode in group.episodes for call in episode.calls}
        if self._agents is not None and self._patience and speakers.isdisjoint(self._agents):
            self._patience -= 1
            message = f"No agent in train.agents made a call; these did: {', '.join(sorted(speakers))}."
            if not self._patience:
                raise RunError(f"{message} Check the names, or warm the model up until it reaches them.")
            log.warning(message)
        else:
            self._patience = 0  # The names are right.
        if config.sampling_rounds > 1:
            others = [group for group in groups if config.fill_up and not self.has_spread(group)]
            others.sort(key=lambda group: len({e.score.correct for e in group.episodes if e.score}) < 2)
            groups = [*filter(self.has_spread, groups), *others][:wanted]
        cohorts = [cohort for group in groups if (cohort := BatchGroup.of(group, self._agents)).trajectories]
        for trajectory in (t for cohort in cohorts for t in cohort.trajectories if config.overlong_tokens):
            over = max(len(row.rewards) for row in trajectory.rows) - self._limit + config.overlong_tokens
            trajectory.add(
                trajectory.rows[-1], -config.overlong_penalty * max(0, over) / config.overlong_tokens
            )
        if config.keep_share < 1:
            cohorts.sort(key=lambda c: statistics.stdev(c.rewards) if c.rewards[1:] else 0, reverse=True)
            del cohorts[self._kept(len(cohorts)) :]
        return cohorts

    def _kept(self, groups: int) -> int:
        """Return how many of so many groups `algorithm.keep_share` leaves."""
        return max(1, math.floor(self._config.keep_share * groups + 1e-9))

    def no_signal_share(self, cohorts: Sequence[BatchGroup], wanted: int) -> float:
        """Return the share of a full batch whose groups are missing, or have no token with an advantage.

        This comes after `assign`. The groups that an algorithm drops by design are no part of the batch.
        """
        full_batch = self._kept(wanted)
        with_signal = sum(any(row.advantages.any() for row in cohort.rows) for cohort in cohorts)
        return (full_batch - with_signal) / full_batch

    def assign(
        self, cohorts: Sequence[BatchGroup], spans: Spans | None = None, multiplier: float | None = None
    ) -> list[Sample]:
        """Set the advantages, and return the calls that count in the loss."""
        for cohort in cohorts:
            self._estimate(cohort, {"spans": spans, "multiplier": multiplier})
        masked = LIMITS if self._config.mask_truncated else ()
        if self._config.whiten:
            trajectories = [t for c in cohorts for t in c.trajectories if t.episode.outcome not in masked]
            _whiten([row.advantages for trajectory in trajectories for row in trajectory.rows])
        for trajectory in (t for cohort in cohorts for t in cohort.trajectories):
            values = np.concatenate([row.advantages for row in trajectory.rows])
            trajectory.episode.advantage = float(values.mean() if np.ptp(values) else values[0])
        return samples_of(cohorts, masked)

    def _estimate(self, cohort: BatchGroup, offered: dict[str, Any]) -> None:
        """Set the advantages of one group's tokens."""
        if "group" in self._takes or "cohort" in self._takes:
            self._estimator(cohort, *(value for name, value in offered.items() if name in self._takes))
            return
        try:
            for trajectory, value in zip(cohort.trajectories, self._estimator(cohort.rewards), strict=True):
                if not math.isfinite(value):
                    raise ValueError(f"it gave {value}")
                for row in trajectory.rows:
                    row.advantages[:] = value
        except Exception as error:
            raise RunError(
                f"{KEY} failed on the rewards {cohort.rewards} ({first_line(error)}). "
                "It must return a finite number for each, even if they are equal or there is only one."
            ) from error


def samples_of(
    cohorts: Sequence[BatchGroup], masked: Collection[str] = (), role: Role = "policy"
) -> list[Sample]:
    """Return what a model learns from each row, but for those of episodes with a `masked` outcome."""
    samples = []
    for number, cohort in enumerate(cohorts):
        for trajectory in (t for t in cohort.trajectories if t.episode.outcome not in masked):
            for row in trajectory.rows:
                call = arrays_of(row.call)
                targets = TokenArray.of(row.targets.get(role, row.advantages))
                before = TokenArray.of(row.values[role]) if role in row.values else call.logprobs
                samples.append(
                    Sample(call.prompt_ids, call.sampled_ids, before, targets, number, trajectory.place)
                )
    return samples


def penalize(cohorts: Sequence[BatchGroup], penalties: Sequence[np.ndarray]) -> None:
    """Move a penalty from each token's reward to its cost. They come in the order of `samples_of`."""
    rows = [(t, row) for cohort in cohorts for t in cohort.trajectories for row in t.rows]
    for (trajectory, row), penalty in zip(rows, penalties, strict=True):
        trajectory.add(row, -penalty)
        row.costs += penalty


def _whiten(parts: list[np.ndarray]) -> None:
    """Standardise all the values in place. Equal ones give 0."""
    values = np.concatenate(parts or [np.zeros(1)])
    mean, scale = values.mean(), 1 / math.sqrt(values.var(ddof=1) + 1e-8) if np.ptp(values) else 0
    for part in parts:
        part[:] = (part - mean) * scale

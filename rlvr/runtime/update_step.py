"""Teach the trainer's models from a step's groups, each in its turn."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from rlvr.algorithms.advantages import Advantages, penalize, samples_of
from rlvr.algorithms.batch_group import BatchGroup, Spans
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.learned import Multiplier, label_outcomes, scale_process_rewards
from rlvr.training.trainer import Trainer
from rlvr.types import LIMITS, Metrics, Progress, Role


class Teacher:
    """A process reward model learns before it gives its opinion, and critics after. `state` resumes it."""

    def __init__(
        self, config: AlgorithmConfig, trainer: Trainer, advantages: Advantages, spans: Spans, state: Any
    ) -> None:
        self._config, self._trainer, self._advantages, self._spans = config, trainer, advantages, spans
        self._multiplier = Multiplier(**state) if state else Multiplier(config.multiplier.start, [])

    def state(self) -> dict[str, Any] | None:
        """Return what a checkpoint keeps besides tensors."""
        return None if self._config.cost_limit is None else asdict(self._multiplier)

    async def teach(
        self, cohorts: Sequence[BatchGroup], max_gap: float, step: int, progress: Progress
    ) -> Metrics:
        """Update every model once. A `logprob_gap` over `max_gap` stops the run instead."""
        config, trainer, metrics = self._config, self._trainer, Metrics()
        roles, masked = config.other_roles if cohorts else [], LIMITS if config.mask_truncated else ()

        async def update(role: Role) -> Metrics:
            own = await trainer.update(role, samples_of(cohorts, masked, role), step, progress)
            kept = own.keys() & {"loss", "grad_norm", "clip_share", "accuracy"}
            return {f"{role}/{name}": own[name] for name in sorted(kept)}

        if cohorts and config.kl_coef and config.kl_in == "reward":
            divergences = await trainer.divergences("policy", samples_of(cohorts), config.kl_kind)
            penalize(cohorts, [config.kl_coef * values for values in divergences])
            metrics["kl"] = float(np.concatenate(divergences).mean())
        for role in roles:
            if role == "process":
                label_outcomes(cohorts)
                metrics |= await update(role)
            await self._ask(role, cohorts)
        multiplier, price = self._multiplier, None
        if config.cost_limit is not None:
            scores = [t.episode.score for cohort in cohorts for t in cohort.trajectories]
            costs = [score.parts["cost"] for score in scores if score]
            multiplier = multiplier.after(costs, config.cost_limit, config.multiplier)
            metrics["multiplier"] = price = multiplier.value
        samples = await asyncio.to_thread(self._advantages.assign, cohorts, self._spans, price)
        metrics |= await trainer.update("policy", samples, step, progress, max_gap)
        for role in roles:
            if role != "process":
                metrics |= await update(role) | {f"{role}/explained_variance": _explained(cohorts, role)}
        self._multiplier = multiplier
        return metrics

    async def _ask(self, role: Role, cohorts: Sequence[BatchGroup]) -> None:
        """Note a model's opinion of every token."""
        samples, process = samples_of(cohorts), role == "process"
        work = (
            self._trainer.divergences(role, samples, "k1") if process else self._trainer.scores(role, samples)
        )
        for row, values in zip((row for cohort in cohorts for row in cohort.rows), await work, strict=True):
            row.values[role] = values
        if process:
            scale_process_rewards(cohorts, self._config.beta)


def _explained(cohorts: Sequence[BatchGroup], role: Role) -> float:
    """Return the share of the targets' variance that a critic foresaw."""
    rows = [row for cohort in cohorts for row in cohort.rows]
    targets, values = np.concatenate([[row.targets[role], row.values[role]] for row in rows], 1)
    return float(1 - (targets - values).var() / targets.var()) if targets.var() > 1e-12 else 0.0

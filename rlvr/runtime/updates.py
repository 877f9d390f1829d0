"""The learning side of a run: from groups to batches, and from batches to the trainer's updates."""

import asyncio
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from rlvr.algorithms.advantages import Advantages, note_mean_advantages, samples_of
from rlvr.algorithms.batch_group import BatchGroup
from rlvr.algorithms.config import KlEstimator
from rlvr.algorithms.learned import Multiplier, explained_variance, label_outcomes
from rlvr.config.schema import Config
from rlvr.errors import DivergedError, GapError, LoopError, RunError
from rlvr.models.chat import ChatFormat
from rlvr.rollout.pipeline import oldest_version
from rlvr.runtime.batch import Batch, check_has_advantages, groups_of, offered_groups
from rlvr.runtime.demonstrations import Demonstrations, with_reply
from rlvr.runtime.health import Health
from rlvr.training.gap import explainable_gap
from rlvr.training.routing.agreement import agree_on_experts
from rlvr.training.trainer import Trainer
from rlvr.types import LIMITS, Group, Metrics, ModelName, Progress, Role, Sample, Task, derive_seed

log = logging.getLogger(__name__)

PRECISION_FLAGS = frozenset({"dtype", "quantization", "kv_cache_dtype"})
"""With any of these, a server may round more coarsely than the trainer does."""
OTHER_MODELS_METRICS = ("accuracy", "clip_share", "grad_norm", "loss")


class Updates:
    """Makes batches, has the trainer work on them, and knows whether its weights may be saved.

    Args:
        demonstrations: Tokenizes the data's replies, in a supervised run.
        health: Is told how each update went.
        in_fp32: Whether the trainer computes in fp32.
        multiplier: The state of PPO-Lagrangian's multiplier, from a checkpoint.
    """

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        advantages: Advantages,
        chat: ChatFormat,
        demonstrations: Demonstrations,
        *,
        health: Health,
        in_fp32: bool,
        multiplier: dict[str, Any] | None,
    ) -> None:
        self._config = config
        self._algorithm = config.algorithm
        self._trainer = trainer
        self._chat = chat
        self._demonstrations = demonstrations
        self._health = health
        self._in_fp32 = in_fp32
        self._masked_outcomes = LIMITS if config.algorithm.mask_truncated else ()

        self.advantages = advantages
        self.safe_to_save = True
        """False from a step's first optimizer step until its end."""
        self.has_used_staleness = False

        self._multiplier = Multiplier(config.algorithm.multiplier.start, [])
        if multiplier:
            self._multiplier = Multiplier(**multiplier)
        self._next_multiplier = self._multiplier  # It takes over only if the step finishes.

    def batch_of(self, groups: Sequence[Group]) -> Batch:
        """Filter groups and shape their rewards, as the algorithm says."""
        wanted = self._config.rollout.prompts_per_step
        rounds = self._algorithm.sampling_rounds
        drops_groups = rounds > 1 or self._algorithm.keep_share < 1
        if drops_groups and self._config.rollout.partial_rollouts:
            # Among equals the last are dropped, and the order of these groups depends on their lengths.
            groups = sorted(groups, key=lambda group: derive_seed(self._config.seed, "surplus", group.draw))
        if rounds > 1 and not self._algorithm.fill_up:
            found = sum(map(self.advantages.has_spread, groups))
            if found < wanted:
                log.warning(
                    f"Only {found} of {wanted} groups had a spread after algorithm.sampling_rounds={rounds}."
                )
        return Batch(self.advantages.choose(groups, wanted), len(groups), self._algorithm, self._estimate)

    def batch_of_demonstrations(self, tasks: Sequence[Task], replies: Sequence[str] | None) -> Batch:
        """Tokenize the given replies, or without any, those in the data."""
        if replies is not None:
            tasks = [with_reply(task, reply) for task, reply in zip(tasks, replies, strict=True)]
            if not all(map(self._demonstrations.fits, tasks)):
                raise LoopError(
                    f"run.demonstrations was given a conversation of over {self._demonstrations.max_tokens} "
                    "tokens, which is train.max_tokens or the model's context. Leave the longest out."
                )
        groups, labels = self._demonstrations.groups(tasks)
        batch = Batch(groups, len(groups), self._algorithm, estimate=None)
        batch.advantages = labels
        return batch

    async def forward(self, batch: Batch, model: ModelName) -> np.ndarray:
        """Return a model's output for each token of a batch."""
        samples = await _policy_samples(groups_of(batch))
        if not samples:
            return np.zeros(0)
        if model == "process":  # PRIME's implicit reward is the log-ratio to the reference.
            return np.concatenate(await self._trainer.divergences(model, samples, "k1"))
        return np.concatenate(await self._trainer.scores(model, samples))

    async def entropy(self, batch: Batch) -> np.ndarray:
        """Return the policy's entropy at each token of a batch."""
        samples = await _policy_samples(groups_of(batch))
        if not samples:
            return np.zeros(0)
        return np.concatenate(await self._trainer.entropies(samples))

    async def top_k(self, batch: Batch, model: ModelName, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the log-probabilities of a model's likeliest tokens at each token of a batch."""
        return await self._trainer.top_k(model, await _policy_samples(groups_of(batch)), k)

    async def kl(self, batch: Batch, estimator: KlEstimator) -> np.ndarray:
        """Return the policy's KL from the reference for each token of a batch."""
        samples = await _policy_samples(groups_of(batch))
        if not samples:
            return np.zeros(0)
        return np.concatenate(await self._trainer.divergences("policy", samples, estimator))

    async def update_policy(
        self, batches: Sequence[Batch], version: int, progress: Progress, *, again: bool
    ) -> Metrics:
        """Train the policy on the advantages of some batches, as if they were one.

        Args:
            batches: What to train on.
            version: The number of finished steps.
            progress: The progress bar.
            again: Whether this step has already updated the policy.
        """
        for batch in batches:
            check_has_advantages(batch)
        groups = [group for batch in batches for group in groups_of(batch)]
        if not all(np.isfinite(row.compact_advantages).all() for group in groups for row in group.rows):
            raise LoopError("batch.advantages has NaN or infinity. Look for a division by 0 in the loop.")
        if self._config.supervised:
            return await self._update("policy", samples_of(groups), version, progress)

        sampled = [group.group for group in groups if all(row.was_sampled for row in group.rows)]
        staleness = version - oldest_version(sampled, version)
        if staleness > self._config.rollout.max_staleness:
            raise LoopError(
                f"run.update was given episodes with a staleness of {staleness}, over "
                f"rollout.max_staleness={self._config.rollout.max_staleness}. To train on groups again, "
                "raise that and sample with run.rollout, since run.prefetch would use up the allowance."
            )
        self.has_used_staleness |= staleness > 0

        # These take seconds at real size, and with staleness the gateway is serving episodes meanwhile.
        await asyncio.to_thread(note_mean_advantages, groups)
        samples = await _policy_samples(groups, self._masked_outcomes)
        metrics = await self._update("policy", samples, version, progress, self._max_gap(staleness + again))

        full_batch = sum(map(self._wanted_groups, batches))
        metrics["no_signal_share"] = self.advantages.no_signal_share(groups, full_batch)
        metrics["trained_groups"] = len(groups)
        if self._algorithm.cost_limit is not None:
            metrics["multiplier"] = self._next_multiplier.value
        return metrics

    async def update_other(self, batch: Batch, role: Role, version: int, progress: Progress) -> Metrics:
        """Train a critic on a batch's returns, or PRIME's process reward model on its outcomes."""
        groups = groups_of(batch)
        if not groups:
            return {}
        if role == "process":
            label_outcomes(groups)
        elif role not in groups[0].rows[0].targets:
            raise LoopError(f"the {role} has no returns to learn. First `await batch.estimate_advantages()`.")

        everything = await self._update(
            role, samples_of(groups, self._masked_outcomes, role), version, progress
        )
        metrics = {name: everything[name] for name in OTHER_MODELS_METRICS if name in everything}
        if role != "process":
            metrics["explained_variance"] = explained_variance(groups, role)
        return metrics

    def finish_step(self) -> None:
        """Note that every model has had its part of a step."""
        self._multiplier = self._next_multiplier
        self.safe_to_save = True

    def multiplier_state(self) -> dict[str, Any] | None:
        """Return PPO-Lagrangian's multiplier as a checkpoint keeps it, if the algorithm has one."""
        if self._algorithm.cost_limit is None:
            return None
        return asdict(self._multiplier)

    def _wanted_groups(self, batch: Batch) -> int:
        """Return the number of groups that a batch was made from, less dynamic sampling's surplus."""
        if self._algorithm.sampling_rounds > 1:
            return min(offered_groups(batch), self._config.rollout.prompts_per_step)
        return offered_groups(batch)

    def _estimate(self, groups: list[BatchGroup]) -> None:
        """Set the advantages. With a limit on cost, the multiplier first moves by these episodes' costs."""
        price_of_cost = None
        if self._algorithm.cost_limit is not None:
            scores = [trajectory.episode.score for group in groups for trajectory in group.trajectories]
            costs = [score.parts["cost"] for score in scores if score]
            self._next_multiplier = self._multiplier.after(
                costs, self._algorithm.cost_limit, self._algorithm.multiplier
            )
            price_of_cost = self._next_multiplier.value
        self.advantages.estimate(groups, self._chat.spans, price_of_cost)

    async def _update(
        self, role: Role, samples: list[Sample], version: int, progress: Progress, max_gap: float = math.inf
    ) -> Metrics:
        """Have the trainer update a model, and keep track of whether a failure has changed any weight."""
        was_safe = self.safe_to_save
        self.safe_to_save = False
        if was_safe:
            log.debug(f"Update {version + 1} starts.")
        try:
            metrics = await self._trainer.update(role, samples, version + 1, progress, max_gap)
        except DivergedError as error:
            self._health.divergence = error
            raise
        except GapError:  # The gap is checked before the first optimizer step.
            self.safe_to_save = was_safe
            raise
        except RunError:  # Known failures come before some optimizer step, which may be the only one.
            optimizer_steps = self._config.train.mini_batches * self._config.train.epochs
            self.safe_to_save = was_safe and optimizer_steps == 1
            raise
        self._health.note_update(role, metrics)
        return metrics

    def _max_gap(self, staleness: int) -> float:
        """Return the `logprob_gap` above which tokens of this age cannot be from the trainer's model."""
        rollout = self._config.rollout
        if rollout.max_logprob_gap:
            return rollout.max_logprob_gap
        server_flags = rollout.server.flags | rollout.replica.args
        return explainable_gap(
            in_fp32=self._in_fp32 and PRECISION_FLAGS.isdisjoint(server_flags),
            temperature=rollout.temperature,
            staleness=staleness,
        )


async def _policy_samples(groups: Sequence[BatchGroup], masked: Collection[str] = ()) -> list[Sample]:
    """Return the policy's samples of a batch, but for episodes with a `masked` outcome."""
    # This takes seconds at real size, and with staleness the gateway is serving episodes meanwhile.
    return await asyncio.to_thread(lambda: agree_on_experts(samples_of(groups, masked)))

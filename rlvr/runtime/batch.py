"""`Batch`: the tokens that a step trains on, with a value for each in flat arrays."""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rlvr.algorithms.advantages import penalize
from rlvr.algorithms.batch_group import BatchGroup
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.learned import scale_process_rewards
from rlvr.errors import LoopError
from rlvr.rewards.base import as_score
from rlvr.types import Call, Episode, Group, KlTarget, arrays_of


class Batch:
    """The episodes that a step trains on. `run.batch` and `run.demonstrations` make one.

    A value for each token is one flat numpy array, of shape `[tokens]`, with no padding. It covers only the
    sampled tokens: group after group, episode after episode, and call after call. Prompts and the results
    of tools are not in it. `by_episode` and `by_call` cut such an array into views.

    Example:
        ```python
        batch = run.batch(groups)
        await batch.estimate_advantages()
        batch.advantages = batch.advantages.clip(-2, 2)
        await run.update(batch)
        ```
    """

    def __init__(
        self,
        groups: list[BatchGroup],
        offered_groups: int,
        algorithm: AlgorithmConfig,
        estimate: Callable[[list[BatchGroup]], None] | None,
    ) -> None:
        self._groups = groups
        self._offered_groups = offered_groups  # before the algorithm's filters
        self._algorithm = algorithm
        self._estimate = estimate  # Demonstrations have no rewards, and so no estimator.
        self._trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        self._rows = [row for trajectory in self._trajectories for row in trajectory.rows]

        self._tokens = sum(self._call_lengths())
        self._has_advantages = False

        # These are joined only if the loop asks, since at real size they take a gigabyte.
        self._advantages: np.ndarray | None = None
        self._logprobs: np.ndarray | None = None

    @property
    def groups(self) -> list[Group]:
        """The groups that the algorithm's filters have left."""
        return [group.group for group in self._groups]

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that have a score and a trained call."""
        return [trajectory.episode for trajectory in self._trajectories]

    @property
    def calls(self) -> list[Call]:
        """The calls that are trained: those of the agents in `train.agents`, or all."""
        return [row.call for row in self._rows]

    @property
    def rewards(self) -> np.ndarray:
        """`[episodes]`, read-only: each episode's reward, less any penalties. `penalize` changes it."""
        return _read_only(np.array([trajectory.reward for trajectory in self._trajectories]))

    @property
    def token_ids(self) -> np.ndarray:
        """`[tokens]`, read-only: the sampled ids."""
        return _read_only(_joined(arrays_of(row.call).sampled_ids for row in self._rows).astype(np.int32))

    @property
    def logprobs(self) -> np.ndarray:
        """`[tokens]`: the log-probability with which the engine sampled each token.

        Changing it changes the mismatch weights and `logprob_gap`. The loss's own ratios are against the
        trainer's probabilities, which `run.forward` returns.
        """
        if self._logprobs is None:
            self._logprobs = _joined(row.logprobs for row in self._rows).astype(np.float32)
            for row, view in zip(self._rows, self.by_call(self._logprobs), strict=True):
                row.logprobs = view
        return self._logprobs

    @logprobs.setter
    def logprobs(self, values: ArrayLike) -> None:
        self.logprobs[:] = self._per_token("batch.logprobs", values)

    @property
    def advantages(self) -> np.ndarray:
        """`[tokens]`: what `run.update` trains the policy on.

        `estimate_advantages` fills it, and the loop may then change it in place. To do without the estimator,
        assign an array to it. That too writes in place, so take a `.copy()` to keep the old values. A token
        with an advantage of 0 still counts in the loss's denominator.
        """
        check_has_advantages(self)
        if self._advantages is None:
            # Each row gets a view, so the loop and the update see the same numbers.
            self._advantages = np.empty(self._tokens)
            for row, view in zip(self._rows, self.by_call(self._advantages), strict=True):
                view[:] = row.compact_advantages
                row.advantages = view
        return self._advantages

    @advantages.setter
    def advantages(self, values: ArrayLike) -> None:
        array = self._per_token("batch.advantages", values)
        self._has_advantages = True
        self.advantages[:] = array

    def by_episode(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut a `[tokens]` array into a view for each of `episodes`. Writing to a view changes the array."""
        lengths = [sum(row.length for row in trajectory.rows) for trajectory in self._trajectories]
        return _cut(self._per_token("batch.by_episode", values), lengths)

    def by_call(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut a `[tokens]` array into a view for each of `calls`. Writing to a view changes the array."""
        return _cut(self._per_token("batch.by_call", values), self._call_lengths())

    def penalize(self, penalties: ArrayLike) -> None:
        """Subtract a penalty from each token's reward, before `estimate_advantages`.

        Args:
            penalties: `[tokens]`. A negative one is a bonus. An estimator that works on whole episodes, as
                GRPO's does, sees each episode's sum. In PPO-Lagrangian they are also added to the costs.
        """
        self._check_before_estimate("penalize")
        penalize(self._groups, self.by_call(self._per_token("batch.penalize", penalties)))

    def set_values(self, values: ArrayLike, *, model: str = "critic") -> None:
        """Give the estimator what another model says of each token, before `estimate_advantages`.

        Args:
            values: `[tokens]`, as `run.forward` returns them for that model.
            model: `critic`, `cost_critic`, or PRIME's `process`.
        """
        self._check_before_estimate("set_values")
        roles = self._algorithm.other_roles
        if model not in roles:
            raise LoopError(
                f"algorithm.estimator={self._algorithm.estimator['_target_']} uses no values of {model!r}. "
                f"It uses: {', '.join(roles) or 'none'}."
            )
        role = roles[roles.index(model)]
        copy = self._per_token("batch.set_values", values).astype(np.float64)
        for row, view in zip(self._rows, self.by_call(copy), strict=True):
            row.values[role] = view
        if role == "process":
            scale_process_rewards(self._groups, self._algorithm.beta)

    def set_kl_target(
        self,
        ids: ArrayLike,
        logprobs: ArrayLike,
        *,
        coef: float = 1.0,
        direction: Literal["reverse", "forward"] = "reverse",
    ) -> None:
        """Have the policy's update add the KL divergence from a target to each token's loss.

        The KL is over k + 1 outcomes: each of the target's k tokens, and all the others together. Its mean is
        logged as `target_kl`.

        Args:
            ids: `[tokens, k]`, as `run.top_k` returns them.
            logprobs: `[tokens, k]`, the target's. An entry of minus infinity is left out.
            coef: The weight of the KL in the loss.
            direction: `reverse` is KL(policy || target), and `forward` is KL(target || policy).
        """
        if self._algorithm.source == "preferences":
            raise LoopError("batch.set_kl_target has no effect on a loss for preferences. Remove it.")
        ids = np.asarray(ids, np.int32)
        logprobs = np.asarray(logprobs, np.float32)
        if ids.ndim != 2 or len(ids) != self._tokens or logprobs.shape != ids.shape:
            raise LoopError(
                f"batch.set_kl_target needs ids and log-probabilities of shape ({self._tokens}, k), as "
                f"run.top_k returns them, not {ids.shape} and {logprobs.shape}."
            )
        if not (logprobs <= 0).all():  # NaN fails too.
            raise LoopError("batch.set_kl_target was given NaN, or a value above 0. Give log-probabilities.")
        ids = np.where(np.isfinite(logprobs), ids, 0)  # One that is left out may be padding, such as -1.
        if (ids < 0).any():
            raise LoopError("batch.set_kl_target was given a negative id. Pad log-probabilities with -inf.")
        if direction not in ("reverse", "forward") or not 0 <= coef < math.inf:
            raise LoopError("batch.set_kl_target needs a coef of 0 or more, and 'reverse' or 'forward'.")

        lengths = self._call_lengths()
        parts = zip(self._rows, _cut(ids, lengths), _cut(logprobs, lengths), strict=True)
        for row, row_ids, row_logprobs in parts:
            row.kl_target = KlTarget(row_ids, row_logprobs, float(coef), reverse=direction == "reverse")

    async def estimate_advantages(self) -> None:
        """Fill `advantages` by `algorithm.estimator`, and whiten them if `algorithm.whiten` is set."""
        self._check_before_estimate("estimate_advantages")
        assert self._estimate
        for role in self._algorithm.other_roles:
            if any(role not in row.values for row in self._rows):
                raise LoopError(
                    f"algorithm.estimator={self._algorithm.estimator['_target_']} needs values. First call "
                    f"batch.set_values(await run.forward(batch, model={role!r}), model={role!r})."
                )
        # DiDPO takes seconds, and with staleness the gateway is serving episodes meanwhile.
        await asyncio.to_thread(self._estimate, self._groups)
        self._has_advantages = True

    def _call_lengths(self) -> list[int]:
        """Return the number of sampled tokens in each call."""
        return [row.length for row in self._rows]

    def _per_token(self, user: str, values: ArrayLike) -> np.ndarray:
        """Return values as an array, if there is one for each token."""
        array = np.asarray(values)
        if array.shape != (self._tokens,):
            raise LoopError(
                f"{user} needs a value for each token, of shape {(self._tokens,)}, not {array.shape}. "
                "To give each episode one value, write to the views of batch.by_episode."
            )
        return array

    def _check_before_estimate(self, verb: str) -> None:
        """Refuse a change to the estimator's input that would have no effect."""
        if not self._estimate:
            raise LoopError(
                f"batch.{verb} needs rewards, and demonstrations have none. Set batch.advantages."
            )
        if self._has_advantages:
            raise LoopError(
                f"batch.{verb} comes too late, since the advantages are already set. "
                "Call it earlier, or start again from run.batch(groups)."
            )


def complete_scores(groups: Iterable[Group]) -> None:
    """Treat scores that the loop has set as a reward's results: a number will do, and `correct` is filled."""
    for group in groups:
        for episode in group.episodes:
            try:
                episode.score = as_score(episode.score)
            except ValueError:
                raise LoopError(
                    f"an episode's score is {episode.score!r}. Give a finite number, an rlvr.Score or None."
                ) from None


def check_has_advantages(batch: Batch) -> None:
    """Refuse a batch whose advantages were neither estimated nor assigned."""
    if not batch._has_advantages:
        raise LoopError(
            "the batch has no advantages yet. First `await batch.estimate_advantages()`, "
            "or assign your own to batch.advantages."
        )


def groups_of(batch: Batch) -> list[BatchGroup]:
    """Return a batch's groups in the form that estimators and the update work on. Loops do not need it."""
    return batch._groups


def offered_groups(batch: Batch) -> int:
    """Return the number of groups that a batch was made from."""
    return batch._offered_groups


def _cut(values: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Return consecutive views of these lengths."""
    return [values[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def _joined(parts: Iterable[ArrayLike]) -> np.ndarray:
    """Concatenate arrays, of which there may be none."""
    arrays = [np.asarray(part) for part in parts]
    return np.concatenate(arrays) if arrays else np.zeros(0)


def _read_only(values: np.ndarray) -> np.ndarray:
    """Make writing to a copy an error, since it would change nothing."""
    values.flags.writeable = False
    return values

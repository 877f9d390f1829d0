"""Judge from a run's steps whether its weights are worth saving, and whether it may go on or finish.

The judgement is kept here, and not only raised, so that it holds for a loop that catches errors too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from rlvr.config.schema import Config
from rlvr.errors import DivergedError, RunError, TransientError
from rlvr.types import Group, Metrics, Role

MAX_UNSCORED_STEPS = 5
"""The run stops after so many steps in a row that had no scored episode to train on."""


class Health:
    """Follows one stage's updates and steps.

    Args:
        first_step: The number of steps that were finished before this launch.
    """

    def __init__(self, config: Config, first_step: int) -> None:
        self._config = config
        self.divergence: DivergedError | None = None
        """Once this is set, the weights are lost for good."""
        self._not_finite: set[Role] = set()
        """The models whose last update was skipped in full."""

        # A run that has never had a score saves nothing, so one that resumes has had one.
        self._has_scored = first_step > 0
        self._unscored_steps = 0
        self._unscored_reason = ""
        self._max_unscored_steps = MAX_UNSCORED_STEPS
        if config.rollout.partial_rollouts:  # Several rollouts' slowest groups may come in a row.
            self._max_unscored_steps += config.rollout.max_staleness

    @property
    def worth_saving(self) -> bool:
        """Whether the weights may become a checkpoint, for which an older one would be deleted."""
        return not (self.divergence or self._not_finite or self._never_scored)

    def note_update(self, role: Role, metrics: Metrics) -> None:
        """Note whether an update could be applied. One without any samples says nothing."""
        if "grad_norm" in metrics:
            self._not_finite.discard(role)
        elif metrics.get("skipped_updates"):
            self._not_finite.add(role)

    def note_step(self, groups: Sequence[Group], trained_episodes: int) -> None:
        """Note whether a step had any score. It counts only now, since the loop may set scores itself."""
        episodes = [episode for group in groups for episode in group.episodes]
        if trained_episodes or any(episode.score and episode.calls for episode in episodes):
            self._has_scored = True
            self._unscored_steps = 0
            return
        if not episodes:
            return

        self._unscored_steps += 1
        last = episodes[-1]
        if last.calls and last.outcome not in ("failed", "time_limit"):
            names = reward_names(self._config)
            self._unscored_reason = f'the reward {names} gave None, for "cannot tell". Is a `return` missing?'
        else:
            self._unscored_reason = f"{last.error}."

    def check(self) -> None:
        """Raise a `RunError` if the run must not take another step."""
        if self.divergence:
            raise self.divergence
        is_tolerated = self._has_scored and self._config.grading.max_failure_share == 1
        if self._unscored_steps >= self._max_unscored_steps and not is_tolerated:
            raise self._unscored_error()

    def check_end(self) -> None:
        """Raise a `RunError` if a stage that ends now has failed."""
        self.check()
        if self._never_scored:
            raise self._unscored_error()
        if self._not_finite:
            raise DivergedError(
                "The loss or gradient of the last update was not finite. Lower train.lr, or set "
                "precision=fp32; if only that batch is at fault, raise train.steps."
            )

    @property
    def _never_scored(self) -> bool:
        """Whether the run has rolled episodes out, and none has had a score."""
        return self._unscored_steps > 0 and not self._has_scored

    def _unscored_error(self) -> RunError:
        """Make the error for steps without a score. If there were scores before, a service may be down."""
        kind = TransientError if self._has_scored else RunError
        return kind(
            f"No episode of the last {self._unscored_steps} step(s) had a score to train on: "
            f"{self._unscored_reason} `rlvr try` shows one episode."
        )


def reward_names(config: Config) -> str:
    """Name the run's reward for a message, with any that it is made of."""
    name, *parts = _function_names(config.reward)
    return f"{name} ({', '.join(parts)})" if parts else name


def _function_names(target: Any) -> Iterator[str]:
    """Yield the name of a reward in the config, and those of its parts."""
    if isinstance(target, str):  # A part may be a bare name.
        yield target
    elif isinstance(target, dict):
        for key in ("_target_", "function", "verifier", "judge"):
            yield from _function_names(target.get(key))
        for key in ("parts", "routes"):
            if isinstance(target.get(key), dict):
                for part in target[key].values():
                    yield from _function_names(part)

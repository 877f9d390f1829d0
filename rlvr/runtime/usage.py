"""Tell the user of settings that their loop does nothing with."""

import logging

from rlvr.config.schema import Config

log = logging.getLogger(__name__)


class Usage:
    """Notes what a loop has used. A loop may ignore a setting on purpose, so each is only one warning."""

    def __init__(self, config: Config, *, has_evaluation: bool) -> None:
        algorithm = config.algorithm
        self._unused: dict[str, str] = {}
        """By what the loop should use, the warning for a loop that does not."""

        if algorithm.kl_coef and algorithm.kl_in == "reward":
            self._unused["reference"] = "algorithm.kl_in=reward: the loop has not called run.kl"
        if algorithm.sampling_rounds > 1:
            self._unused["has_spread"] = "algorithm.sampling_rounds: the loop has not called run.has_spread"
        if config.rollout.max_staleness and not config.supervised:
            self._unused["prefetch"] = "rollout.max_staleness: the loop has not called run.prefetch"
        if config.rollout.partial_rollouts and not config.supervised:
            self._unused["partial"] = "rollout.partial_rollouts: the loop has not called run.prefetch"
        if config.models.teacher.name:
            self._unused["teacher"] = "models.teacher: the loop has not called run.forward(model='teacher')"
        if has_evaluation:
            self._unused["evaluate"] = "eval: the loop has not called run.evaluate"
        self._unused["policy"] = "train: the loop has not awaited run.update(batch) for the policy"
        for role in algorithm.other_roles:
            self._unused[role] = f"algorithm.critic: the loop has not called run.update(model={role!r})"

    def note(self, *used: str) -> None:
        """Note that the loop has used something."""
        for name in used:
            self._unused.pop(name, None)

    def warn(self, steps_taken: int) -> None:
        """Name the settings that have had no effect in so many steps of this launch."""
        for name in list(self._unused):
            steps_needed = 2 if name == "prefetch" else 1  # A loop that replays has nothing old at first.
            if steps_taken >= steps_needed:
                log.warning(f"So far this has had no effect: {self._unused.pop(name)}.")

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
        if has_evaluation:
            self._unused["evaluate"] = "eval: the loop has not called run.evaluate"
        for role in algorithm.other_roles:
            self._unused[role] = f"algorithm.critic: the loop has not called run.update(model={role!r})"

    def note(self, *used: str) -> None:
        """Note that the loop has used something."""
        for name in used:
            self._unused.pop(name, None)

    def warn(self) -> None:
        """Name the settings that have had no effect by now. This comes after the loop's first round."""
        for warning in self._unused.values():
            log.warning(f"So far this has had no effect: {warning}.")
        self._unused.clear()

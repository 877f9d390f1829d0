"""Apply `grading.max_failure_share` to groups that are handed over one by one, as they finish.

A group that fails at once is the first to finish, so the share among the first says little. Failures are
therefore counted among the tasks that were drawn together, as if all of those had been waited for.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from rlvr.errors import RunError
from rlvr.rollout.collector import Collector, is_unusable
from rlvr.types import Episode


@dataclass(eq=False)
class _Rollout:
    """Tasks that were drawn together."""

    episodes: int
    unfinished_groups: int
    unusable: list[Episode] = field(default_factory=list)


class FailureCheck:
    """Follows several rollouts at a time. Their tasks are known by their draws."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._rollouts: deque[_Rollout] = deque()
        """Those that have no verdict yet, the oldest first."""
        self._rollout_of: dict[int, _Rollout] = {}

    def expect(self, draws: Collection[int], episodes: int) -> None:
        """Add a rollout, whose failures are a share of so many episodes."""
        rollout = _Rollout(episodes, len(draws))
        self._rollouts.append(rollout)
        self._rollout_of |= dict.fromkeys(draws, rollout)

    def note(self, draw: int, episodes: Iterable[Episode]) -> None:
        """Count a group that has ended."""
        rollout = self._rollout_of.pop(draw)
        rollout.unfinished_groups -= 1
        # The check needs only the outcomes, so the tokens are not held for it.
        rollout.unusable += [replace(episode, calls=[]) for episode in episodes if is_unusable(episode)]

    def check(self) -> None:
        """Warn of the failures of finished rollouts, and stop the run if any rollout has too many by now."""
        while self._rollouts and not self._rollouts[0].unfinished_groups:
            rollout = self._rollouts.popleft()
            self._collector.check(rollout.unusable, out_of=rollout.episodes)

        for rollout in self._rollouts:
            try:
                self._collector.check_failure_share(rollout.unusable, rollout.episodes)
            except RunError:
                self._rollouts.remove(rollout)  # A loop that catches the error hears of it only once.
                raise

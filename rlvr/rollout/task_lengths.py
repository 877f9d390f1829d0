"""Remember how long each task's episodes were, so that the longest can start first next time."""

from collections.abc import Mapping
from statistics import fmean

from rlvr.rollout.session import Sampling
from rlvr.types import Group, Task, arrays_of

MOST_TASKS = 200_000
"""A loop that makes its own tasks has no end of them, so the oldest are forgotten."""


class TaskLengths:
    """The tokens that each task's last group sampled. They are not saved, so a resume learns them anew."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[Sampling, str], int] = {}

    def note(self, group: Group, sampling: Sampling) -> None:
        """Remember the length of a finished group."""
        calls = [call for episode in group.episodes for call in episode.calls]
        if len(self._tokens) >= MOST_TASKS:
            self._tokens = dict(list(self._tokens.items())[MOST_TASKS // 2 :])
        self._tokens[sampling, group.task.id] = sum(len(arrays_of(call).sampled_ids) for call in calls)

    def longest_first(self, tasks: Mapping[int, Task], sampling: Sampling) -> list[int]:
        """Return some tasks' draws in the order to start them in. A new task counts as average."""
        last_time = {draw: self._tokens.get((sampling, task.id)) for draw, task in tasks.items()}
        average = fmean([tokens for tokens in last_time.values() if tokens] or [0])
        return sorted(tasks, key=lambda draw: -(last_time[draw] or average))

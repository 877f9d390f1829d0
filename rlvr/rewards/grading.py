"""Call a user's reward function, and check what it returns."""

import inspect
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

from rlvr.types import Episode, Score, Task

Reward = Callable[[Task, Episode], Any]
"""A plain or async function that returns a number, a `Score`, or None for "cannot tell"."""


async def grade(reward: Reward, task: Task, episode: Episode) -> Score | None:
    """Score an episode. A result that is not a finite number raises, and so never counts as 0."""
    result = reward(task, episode)
    if inspect.isawaitable(result):
        result = await result
    if result is None:
        return None
    score = result if isinstance(result, Score) else Score(result)
    if not isinstance(score.reward, SupportsFloat) or not math.isfinite(value := float(score.reward)):
        raise ValueError(f"the reward returned {score.reward!r}, not a finite number, a Score or None")
    return Score(value, bool(value >= 1 if score.correct is None else score.correct), score.explanation)

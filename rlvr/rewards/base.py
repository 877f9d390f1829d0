"""The interface of a reward: what it is given, what it returns, and what it may raise."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, SupportsFloat

from rlvr.data.formats import as_text
from rlvr.types import Episode, Score, Task


class UnusableError(Exception):
    """The task or the episode cannot be graded, as when the reference is empty. A retry would not help."""


class Peers:
    """Collects the episodes of one group, for rewards that score a whole group at once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._episodes: dict[int, Episode | None] = {}
        self._complete = asyncio.Event()
        self._lock = asyncio.Lock()
        self._results: dict[object, list[Score | None] | Exception] = {}

    def add(self, place: int, episode: Episode | None) -> None:
        """Record the episode at an index of the group. None stands for one that has nothing to grade."""
        self._episodes[place] = episode
        if len(self._episodes) == self._size:
            self._complete.set()

    async def grade_together(
        self, episode: Episode, key: object, grade: Callable[[list[Episode]], Awaitable[list[Score | None]]]
    ) -> Score | None:
        """Wait for the whole group, grade it once, and return one episode's score.

        Args:
            episode: The episode whose score is wanted.
            key: Identifies the reward. All episodes that come with the same key share one call of `grade`.
            grade: Takes the group's episodes in order, and returns a score for each.
        """
        await self._complete.wait()
        episodes = [peer for _, peer in sorted(self._episodes.items()) if peer]

        async with self._lock:
            if key not in self._results:
                try:
                    self._results[key] = await grade(episodes)
                except Exception as error:
                    # Kept, so that the other episodes fail with it and do not each grade the group again.
                    self._results[key] = error

        result = self._results[key]
        if isinstance(result, Exception):
            raise result
        return next(score for peer, score in zip(episodes, result, strict=True) if peer is episode)


@dataclass(frozen=True)
class Attempt:
    """An episode to grade, with its task and the rest of its group."""

    task: Task
    episode: Episode
    peers: Peers


class Reward(ABC):
    """Scores episodes. The config's `reward` key describes a tree of these."""

    @abstractmethod
    async def __call__(self, attempt: Attempt) -> Score | None:
        """Return the episode's score, or None for "cannot tell"."""

    def check(self, tasks: Iterable[Task]) -> None:  # noqa: B027 - few rewards have anything to check
        """Raise a `RunError`, before the run starts, for a task that this reward has no way to grade."""

    def read_reference(self, task: Task) -> list[str]:
        """Raise an `UnusableError` if grading would, whatever the reply. Most rewards cannot tell.

        Returns:
            The expressions in the reference that are left to algebra, which is too slow to read them here.
        """
        return []


def as_score(result: Any) -> Score | None:
    """Turn what a reward function returned into a `Score` of plain types, or None for "cannot tell".

    Raises:
        ValueError: The reward is no finite number. That fails the episode, and so is never a 0.
    """
    if result is None:
        return None
    score = result if isinstance(result, Score) else Score(result)
    if not isinstance(score.reward, SupportsFloat) or not math.isfinite(float(score.reward)):
        raise ValueError(f"the reward returned {score.reward!r}, not a finite number, a Score or None")

    reward = float(score.reward)
    correct = reward >= 1 if score.correct is None else bool(score.correct)
    parts = {str(name): float(part) for name, part in score.parts.items() if math.isfinite(part)}
    return Score(reward, correct, str(score.explanation), parts)


def accepted_answers(reference: Any) -> list[str]:
    """Return the answers that a reference accepts, as text. A list accepts any of its items."""
    items = reference if isinstance(reference, list | tuple) else [reference]
    answers = []
    for item in items:
        text = as_text(item)
        if text is None:
            continue
        if not isinstance(text, str):
            raise UnusableError(
                f"the reference {str(reference)[:80]} is neither text, a number nor a list of them"
            )
        if text.strip():
            answers.append(text.strip())

    if not answers:
        raise UnusableError("the reference is empty")
    return answers


def with_thinking(episode: Episode) -> str:
    """Return the episode's response, with the thinking that led to it if the response is the last reply."""
    if episode.calls:
        last = episode.calls[-1]
        if "reasoning_content" in last.reply and last.reply["content"] == episode.response:
            return last.text
    return episode.response

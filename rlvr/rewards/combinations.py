"""Rewards made of rewards: `sum`, `route`, `cascade` and `hybrid`, and a reward with a cost."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from rlvr.errors import RunError
from rlvr.rewards.base import Attempt, Peers, Reward, UnusableError
from rlvr.types import Episode, Score, Task
from rlvr.utils.concurrency import all_of


@dataclass(frozen=True)
class Sum(Reward):
    """A weighted sum. The first part says whether the answer is correct."""

    parts: Mapping[str, Reward]
    weights: Mapping[str, float]

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade the parts at once. If one cannot tell, neither can the sum."""
        results = await all_of(part(attempt) for part in self.parts.values())
        scores = {name: score for name, score in zip(self.parts, results, strict=True) if score}
        if len(scores) < len(results):
            return None
        logged = {name: score.reward for name, score in scores.items()}
        logged |= {f"{name}/{key}": value for name, s in scores.items() for key, value in s.parts.items()}
        return Score(
            sum(self.weights[name] * score.reward for name, score in scores.items()),
            next(iter(scores.values())).correct,
            "\n".join(f"{name}: {score.explanation or score.reward}" for name, score in scores.items()),
            logged,
        )

    def check(self, tasks: Iterable[Task]) -> None:
        """Let each part check."""
        for part in self.parts.values():
            part.check(tasks)


@dataclass(frozen=True)
class Costed(Reward):
    """A reward with the part `cost`, which does not count towards it."""

    reward: Reward
    cost: Reward

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade both at once. If one cannot tell, there is no score."""
        score, cost = await all_of([self.reward(attempt), self.cost(attempt)])
        return score and cost and replace(score, parts=score.parts | {"cost": cost.reward})

    def check(self, tasks: Iterable[Task]) -> None:
        """Let both check."""
        self.reward.check(tasks)
        self.cost.check(tasks)


@dataclass(frozen=True)
class Route(Reward):
    """The reward whose name, or else first pattern, matches a column of the task."""

    key: str
    by: str
    routes: Mapping[str, Reward]

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade by the task's route, and log the reward under its name."""
        name = self._name(attempt.task)
        score = await self.routes[name](attempt)
        return score and replace(score, parts={name: score.reward} | score.parts)

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse a task without a route."""
        for task in tasks:
            self.routes[self._name(task)].check([task])

    def _name(self, task: Task) -> str:
        """Return the name of a task's route."""
        value = "" if (found := task.metadata.get(self.by)) is None else str(found)
        if value in self.routes:
            return value
        for pattern in self.routes:
            if fnmatchcase(value, pattern):
                return pattern
        raise RunError(
            f"{self.key}.routes has no reward for {self.by}={value!r}. Add it, or '*' for the rest."
        )


@dataclass(frozen=True)
class Cascade(Reward):
    """The verifier's score, unless it says no or cannot tell: then the judge's."""

    verifier: Reward
    judge: Reward

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Ask the judge only if need be, and log how often it is asked and overrules a no."""
        try:
            first = await self.verifier(attempt)
        except UnusableError:
            first = None
        if first and first.correct:
            return replace(first, parts=first.parts | {"verifier": first.reward, "judge_asked": 0.0})
        if not (second := await self.judge(attempt)):
            return None
        parts = {"judge": second.reward, "judge_asked": 1.0}
        if first:
            parts |= {"verifier": first.reward, "judge_disagrees": float(bool(second.correct))}
        return replace(second, parts=second.parts | parts)

    def check(self, tasks: Iterable[Task]) -> None:
        """Let both check."""
        self.verifier.check(tasks)
        self.judge.check(tasks)


@dataclass(frozen=True, eq=False)
class Hybrid(Reward):
    """Gives 1 to the best of a group.

    Of the better half by the verifier, it keeps the leaders in each test in turn, and then the verifier's.
    """

    verifier: Reward
    tests: Sequence[Reward]

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Wait for the group, and choose."""

        async def values(reward: Reward, episodes: list[Episode]) -> list[float]:
            peers = Peers(len(episodes))
            for place, episode in enumerate(episodes):
                peers.add(place, episode)
            scores = await all_of(reward(Attempt(attempt.task, episode, peers)) for episode in episodes)
            return [score.reward if score else -math.inf for score in scores]

        async def choose(episodes: list[Episode]) -> list[Score | None]:
            belief = await values(self.verifier, episodes)
            kept = sorted(range(len(episodes)), key=lambda place: -belief[place])[
                : max(1, len(episodes) // 2)
            ]
            for test in self.tests:
                results = await values(test, [episodes[place] for place in kept])
                kept = [place for place, result in zip(kept, results, strict=True) if result == max(results)]
            return [Score(float(place == kept[0])) for place in range(len(episodes))]

        return await attempt.peers.share(attempt.episode, self, choose)

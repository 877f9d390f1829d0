"""Rewards made of other rewards: `sum`, `route`, `cascade` and `hybrid`, and a reward with a cost."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

from rlvr.errors import RunError
from rlvr.rewards.base import Attempt, Peers, Reward, UnusableError
from rlvr.types import Episode, Score, Task
from rlvr.utils.concurrency import all_of


@dataclass(frozen=True)
class Sum(Reward):
    """A weighted sum of rewards. The first part says whether the answer is correct."""

    parts: Mapping[str, Reward]
    weights: Mapping[str, float]

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade the parts concurrently. If one cannot tell, neither can the sum."""
        results = await all_of(part(attempt) for part in self.parts.values())
        scores: dict[str, Score] = {}
        for name, score in zip(self.parts, results, strict=True):
            if score is None:
                return None
            scores[name] = score

        logged = {name: score.reward for name, score in scores.items()}
        for name, score in scores.items():
            for key, value in score.parts.items():
                logged[f"{name}/{key}"] = value

        total = sum(self.weights[name] * score.reward for name, score in scores.items())
        first = next(iter(scores.values()))
        lines = [f"{name}: {score.explanation or score.reward}" for name, score in scores.items()]
        return Score(total, first.correct, "\n".join(lines), logged)

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse tasks that any part cannot grade."""
        for part in self.parts.values():
            part.check(tasks)

    def read_reference(self, task: Task) -> list[str]:
        """Have every part read the reference."""
        return [expression for part in self.parts.values() for expression in part.read_reference(task)]


@dataclass(frozen=True)
class WithCost(Reward):
    """A reward whose score also carries a cost, as the part `cost`. The cost does not count towards it."""

    reward: Reward
    cost: Reward

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade the reward and the cost concurrently. If either cannot tell, there is no score."""
        score, cost = await all_of([self.reward(attempt), self.cost(attempt)])
        if score is None or cost is None:
            return None
        return replace(score, parts=score.parts | {"cost": cost.reward})

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse tasks that the reward or the cost cannot grade."""
        self.reward.check(tasks)
        self.cost.check(tasks)

    def read_reference(self, task: Task) -> list[str]:
        """Have the reward and the cost read the reference."""
        return self.reward.read_reference(task) + self.cost.read_reference(task)


@dataclass(frozen=True)
class Route(Reward):
    """Chooses a reward by a column of the task: the route of that name, or else the first glob that fits."""

    key: str
    """The reward's place in the config, for error messages."""
    by: str
    """The name of the column."""
    routes: Mapping[str, Reward]

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade by the task's route, and log the reward under the route's name."""
        name = self._route_name(attempt.task)
        score = await self.routes[name](attempt)
        if score is None:
            return None
        return replace(score, parts={name: score.reward} | score.parts)

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse a task that has no route, or that its route cannot grade."""
        for task in tasks:
            self.routes[self._route_name(task)].check([task])

    def read_reference(self, task: Task) -> list[str]:
        """Have the task's route read the reference."""
        return self.routes[self._route_name(task)].read_reference(task)

    def _route_name(self, task: Task) -> str:
        """Return the name of a task's route."""
        column = task.metadata.get(self.by)
        value = "" if column is None else str(column)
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
    """Takes a verifier's score if that finds the answer correct, and otherwise asks a judge."""

    verifier: Reward
    judge: Reward

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade an episode, and log whether the judge was asked and whether it overruled the verifier."""
        try:
            verified = await self.verifier(attempt)
        except UnusableError:
            verified = None  # The judge may understand a reference that the verifier does not.
        if verified and verified.correct:
            return replace(verified, parts=verified.parts | {"verifier": verified.reward, "judge_asked": 0.0})

        judged = await self.judge(attempt)
        if judged is None:
            return None
        parts = {"judge": judged.reward, "judge_asked": 1.0}
        if verified:
            parts["verifier"] = verified.reward
            parts["judge_disagrees"] = 1.0 if judged.correct else 0.0
        return replace(judged, parts=judged.parts | parts)

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse tasks that the verifier or the judge cannot grade."""
        self.verifier.check(tasks)
        self.judge.check(tasks)


@dataclass(frozen=True, eq=False)  # Hashed by identity, since it is its own key in `grade_together`.
class Hybrid(Reward):
    """DeepSWE's hybrid selection, which gives 1 to the best episode of a group and 0 to the others.

    It starts from the better half by the verifier. Each test in turn keeps those that score best in it.
    Of those that are left, the verifier's favourite wins.
    """

    verifier: Reward
    tests: Sequence[Reward]

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Wait for the group, and give 1 if this episode is its best."""
        return await attempt.peers.grade_together(attempt.episode, self, partial(self._select, attempt.task))

    async def _select(self, task: Task, episodes: list[Episode]) -> list[Score | None]:
        """Score a whole group."""
        verifier_rewards = await _rewards_of(self.verifier, task, episodes)
        ranking = sorted(range(len(episodes)), key=lambda index: -verifier_rewards[index])
        kept = ranking[: max(1, len(episodes) // 2)]

        for test in self.tests:
            rewards = await _rewards_of(test, task, [episodes[index] for index in kept])
            best = max(rewards)
            kept = [index for index, reward in zip(kept, rewards, strict=True) if reward == best]

        winner = kept[0]
        return [Score(float(index == winner)) for index in range(len(episodes))]


async def _rewards_of(reward: Reward, task: Task, episodes: list[Episode]) -> list[float]:
    """Grade episodes as a group of their own. One without a score gets minus infinity, to rank last."""
    peers = Peers(len(episodes))
    for index, episode in enumerate(episodes):
        peers.add(index, episode)

    scores = await all_of(reward(Attempt(task, episode, peers)) for episode in episodes)
    return [score.reward if score else -math.inf for score in scores]

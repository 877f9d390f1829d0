"""Grade replies as a run does."""

import asyncio

from rlvr import Episode, Task
from rlvr.config.schema import validate
from rlvr.rewards.base import Attempt, Peers
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader


def make_grader(reward, **sections):
    return Grader(validate({"reward": reward, **sections}, RewardConfig))


def attempt(response, task):
    """Make a group of one. `response` may be a whole episode, and `task` just its reference."""
    if not isinstance(task, Task):
        task = Task("Q?", task)
    episode = response if isinstance(response, Episode) else Episode(response=response)
    peers = Peers(1)
    peers.add(0, episode)
    return Attempt(task, episode, peers)


def grade(reward, pairs, **sections):
    """Return a score, None or the exception for each response and reference."""

    async def main():
        grader = make_grader(reward, **sections)
        try:
            await grader.start()
            grading = [grader.grade(attempt(response, task)) for response, task in pairs]
            return await asyncio.gather(*grading, return_exceptions=True)
        finally:
            await grader.close()

    return asyncio.run(main())


def mistakes(reward, cases, **sections):
    """Return the cases of response, reference and expected reward that get another one."""
    scores = grade(reward, [case[:2] for case in cases], **sections)
    wrong = []
    for (response, reference, expected), score in zip(cases, scores, strict=True):
        if getattr(score, "reward", None) != expected:
            wrong.append((response, reference, expected, score))
    return wrong

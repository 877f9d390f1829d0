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
    """Make a group of one. `task` may be just its reference."""
    episode, peers = Episode(response=response), Peers(1)
    peers.add(0, episode)
    return Attempt(task if isinstance(task, Task) else Task("Q?", task), episode, peers)


def grade(reward, pairs, **sections):
    """Return a score, None or the exception for each response and reference."""

    async def main():
        grader = make_grader(reward, **sections)
        try:
            await grader.start()
            return await asyncio.gather(*(grader.grade(attempt(*p)) for p in pairs), return_exceptions=True)
        finally:
            await grader.close()

    return asyncio.run(main())


def mistakes(reward, cases, **sections):
    """Return the cases of response, reference and expected reward that get another one."""
    scores = grade(reward, [case[:2] for case in cases], **sections)
    return [(*c, s) for c, s in zip(cases, scores, strict=True) if getattr(s, "reward", None) != c[2]]

"""Play and grade the episodes of many tasks at once."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import count

from rlvr.engines.base import Route
from rlvr.errors import RunError, first_line
from rlvr.rewards.base import Attempt, Peers
from rlvr.rewards.grader import Grader
from rlvr.rollout.agent import Agent, play
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.session import EpisodeSession, Sampling
from rlvr.types import Episode, Group, Progress, Task, derive_seed
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)

MAX_BARREN = 5
STARTS_AT_ONCE = 16


class Collector:
    """An episode whose end is not the policy's doing gets no score. An engine's failure stops the run."""

    def __init__(self, gateway: Gateway, agent: Agent | None, grader: Grader) -> None:
        self._gateway, self._agent, self._grader = gateway, agent, grader
        self._barren = 0
        self._starts = asyncio.Semaphore(STARTS_AT_ONCE)

    async def collect(
        self, tasks: Mapping[int, Task], size: int, sampling: Sampling, seed: int, progress: Progress
    ) -> list[Group]:
        """Return a group for each task, by its draw."""
        finished = count(1)

        def ended() -> None:
            progress(next(finished), len(tasks) * size)

        groups = await all_of(
            self.group(draw, task, size, sampling, seed, ended) for draw, task in tasks.items()
        )
        self.check([episode for group in groups for episode in group.episodes])
        return groups

    async def group(
        self, draw: int, task: Task, size: int, sampling: Sampling, seed: int, ended: Callable[[], None]
    ) -> Group:
        """Play `size` episodes of a task. Its draw and `seed` fix their sampling."""
        route, peers = Route(), Peers(size)

        async def one(place: int) -> Episode:
            with self._gateway.session(derive_seed(seed, draw, place), sampling, route) as line:
                await self._wait_to_start(line)
                episode = await play(self._agent, task, line)
            blameless = episode.outcome in ("failed", "time_limit")
            gradable = not blameless and (episode.calls or episode.outcome == "no_calls")
            peers.add(place, episode if gradable else None)
            if gradable:
                await self._grade(Attempt(task, episode, peers), select=sampling.select and size > 1)
            episode.end = time.time()
            ended()
            return episode

        return Group(task, await all_of(map(one, range(size))), draw)

    async def _wait_to_start(self, line: EpisodeSession) -> None:
        """Let only a few episodes start in each round of the event loop.

        An agent needs many rounds to make its first call. If thousands took them in lockstep, the GPUs
        would get nothing until all were ready.
        """
        with line.clock.paused():
            async with self._starts:
                await asyncio.sleep(0)  # This also lets every episode open its line before any makes a call.

    async def _grade(self, attempt: Attempt, *, select: bool) -> None:
        """Score an episode, while the others are still being played."""
        episode = attempt.episode
        try:
            score = await self._grader.grade(attempt)
            if select and (choice := await self._grader.select(attempt)) and score:
                score = replace(score, parts=score.parts | {"best_by": choice.reward})
            episode.score = score
        except RunError:
            raise
        except Exception as error:
            episode.outcome, episode.error = "failed", f"the reward raised {first_line(error)}"
            log.debug("The reward raised:", exc_info=error)

    def check(self, episodes: Collection[Episode], out_of: int = 0) -> None:
        """Report the episodes that teach nothing, and stop the run if there are too many."""
        most, total = self._grader.max_failure_share, max(len(episodes), out_of)
        ended = [e for e in episodes if e.error and (not e.score or e.outcome == "no_calls")]
        counts, reasons = Counter(e.outcome for e in ended), {e.outcome: e.error for e in ended}
        for outcome in counts.keys() & {"time_limit", "no_calls"}:
            log.warning(f"{counts[outcome]} of {total} episodes teach nothing: {reasons[outcome]}.")
        if counts["failed"]:
            message = f"{counts['failed']} of {total} episodes failed: {reasons['failed']}."
            if counts["failed"] > most * total:
                raise RunError(
                    f"{message} That is over grading.max_failure_share={most:g}. "
                    "The traceback is in logs/run.log; mend it and run again."
                )
            log.warning(f"{message} They are left out; the traceback is in logs/run.log.")
        self._barren = self._barren + 1 if ended and len(ended) == total else 0
        if self._barren >= MAX_BARREN and most < 1:
            raise RunError(
                f"No episode of {MAX_BARREN} rollouts in a row taught anything: {ended[0].error}. "
                "Mend the agent or raise the limit; `rlvr try` shows one episode."
            )

"""Roll out and grade the episodes of many tasks at once.

An episode whose end is not the policy's doing gets no score, so that it is neither trained on nor part of a
baseline. A failure of the engine stops the run.
"""

import asyncio
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from rlvr.engines.base import Route
from rlvr.errors import RunError, first_line
from rlvr.rewards.base import Attempt, Peers
from rlvr.rewards.grader import Grader
from rlvr.rollout.agent import Agent, run_episode
from rlvr.rollout.command import Command
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.session import EpisodeSession, Sampling
from rlvr.rollout.task_lengths import TaskLengths
from rlvr.types import Episode, Group, Progress, Task, derive_seed
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)

MAX_UNUSABLE_ROLLOUTS = 5
"""The run stops after so many rollouts in a row that have no episode to train on."""
STARTS_AT_ONCE = 16
"""The most episodes that start in one round of the event loop."""


class Collector:
    """Runs an agent on tasks through the gateway, and grades each episode as soon as it ends.

    Args:
        longest_first: Start the tasks that were longest last time first. That pays only on servers, and would
            keep a run on the embedded engine from being repeatable.
    """

    def __init__(
        self, gateway: Gateway, agent: Agent | None, grader: Grader, *, longest_first: bool = False
    ) -> None:
        self._lengths = TaskLengths() if longest_first else None
        self._gateway = gateway
        self._agent = agent
        self._grader = grader
        self._unusable_rollouts = 0
        self._starts = asyncio.Semaphore(STARTS_AT_ONCE)
        self._slots = asyncio.Semaphore(agent.concurrency if isinstance(agent, Command) else sys.maxsize)

    async def collect(
        self,
        tasks: Mapping[int, Task],
        size: int,
        sampling: Sampling,
        seed: int,
        progress: Progress,
        on_group: Callable[[Group], None] | None = None,
        out_of: int = 0,
    ) -> list[Group]:
        """Roll out a group for each task, all at once, and check how many episodes failed.

        Args:
            tasks: Each task by its draw, which is its number in the run's order or in its evaluation set.
            size: The number of episodes for each task.
            sampling: How the policy is sampled.
            seed: With a task's draw, it fixes the sampling seeds of the task's episodes.
            progress: Called whenever an episode has been graded.
            on_group: Called with each group as soon as it is whole.
            out_of: Count failures as if there were at least so many tasks.

        Returns:
            The graded groups, in the order of `tasks`.
        """
        finished = 0

        def ended() -> None:
            nonlocal finished
            finished += 1
            progress(finished, len(tasks) * size)

        async def roll_out(draw: int, task: Task) -> Group:
            group = await self.group(draw, task, size, sampling, seed, ended)
            if on_group:
                on_group(group)
            return group

        order = self.start_order(tasks, sampling)
        groups = await all_of(roll_out(draw, tasks[draw]) for draw in order)
        self.check([episode for group in groups for episode in group.episodes], out_of * size)
        by_draw = dict(zip(order, groups, strict=True))
        return [by_draw[draw] for draw in tasks]

    def start_order(self, tasks: Mapping[int, Task], sampling: Sampling) -> list[int]:
        """Return some tasks' draws in the order to start them in."""
        return self._lengths.longest_first(tasks, sampling) if self._lengths else list(tasks)

    async def group(
        self, draw: int, task: Task, size: int, sampling: Sampling, seed: int, ended: Callable[[], None]
    ) -> Group:
        """Roll out and grade `size` episodes of one task, and call `ended` after each. See `collect`."""
        route = Route()  # One server gets the whole group, so that its prefix cache has the prompt.
        peers = Peers(size)

        async def run_and_grade(index: int) -> Episode:
            episode = await self._run(task, derive_seed(seed, draw, index), sampling, route)
            if _is_gradable(episode):
                peers.add(index, episode)
                await self._grade(Attempt(task, episode, peers), select=sampling.select and size > 1)
            else:
                peers.add(index, None)  # A reward that compares the group waits to hear of every episode.
            episode.end = time.time()
            ended()
            return episode

        episodes = await all_of(run_and_grade(index) for index in range(size))
        group = Group(task, episodes, draw)
        if self._lengths:
            self._lengths.note(group, sampling)
        return group

    def check(self, episodes: Collection[Episode], out_of: int = 0) -> None:
        """Warn of the episodes that cannot be trained on, and stop the run if there are too many.

        Args:
            episodes: The graded episodes of one rollout.
            out_of: Count shares as if there were at least so many episodes.
        """
        total = max(len(episodes), out_of)
        max_failure_share = self._grader.max_failure_share
        unusable = [episode for episode in episodes if is_unusable(episode)]
        counts = Counter(episode.outcome for episode in unusable)
        reasons = {episode.outcome: episode.error for episode in unusable}

        for outcome in ("time_limit", "no_calls"):
            if counts[outcome]:
                log.warning(
                    f"{counts[outcome]} of {total} episodes cannot be trained on: {reasons[outcome]}."
                )

        self.check_failure_share(unusable, total)
        if counts["failed"]:
            log.warning(
                f"{counts['failed']} of {total} episodes failed: {reasons['failed']}. "
                "They are left out; the traceback is in logs/run.log."
            )

        if unusable and len(unusable) == total:
            self._unusable_rollouts += 1
        else:
            self._unusable_rollouts = 0
        if self._unusable_rollouts >= MAX_UNUSABLE_ROLLOUTS and max_failure_share < 1:
            raise RunError(
                f"No episode of {MAX_UNUSABLE_ROLLOUTS} rollouts in a row could be trained on: "
                f"{unusable[0].error}. Mend the agent or raise the limit; `rlvr try` shows one episode."
            )

    def check_failure_share(self, episodes: Collection[Episode], total: int) -> None:
        """Stop the run if these episodes have too many failures for a rollout of `total` episodes."""
        max_failure_share = self._grader.max_failure_share
        failed = [episode for episode in episodes if episode.outcome == "failed" and is_unusable(episode)]
        if len(failed) > max_failure_share * total:
            raise RunError(
                f"{len(failed)} of {total} episodes failed: {failed[-1].error}. "
                f"That is over grading.max_failure_share={max_failure_share:g}. "
                "The traceback is in logs/run.log; mend it and run again."
            )

    async def _run(self, task: Task, seed: int, sampling: Sampling, route: Route) -> Episode:
        """Run one episode, as soon as the agent has room for one more."""
        await self._slots.acquire()  # Before the session opens, or the engine would wait for its request.
        with self._gateway.session(seed, sampling, route) as session:
            try:
                await self._wait_to_start(session)
                return await run_episode(self._agent, task, session)
            finally:
                # Before the session closes, so that the next episode is always in the engine's next round.
                self._slots.release()

    async def _wait_to_start(self, session: EpisodeSession) -> None:
        """Let only a few episodes start in each round of the event loop.

        An agent needs many rounds to make its first call. If thousands took them in lockstep, the GPUs
        would get nothing until all were ready.
        """
        with session.clock.paused():
            async with self._starts:
                await asyncio.sleep(0)  # This also lets every session open before any makes a call.

    async def _grade(self, attempt: Attempt, *, select: bool) -> None:
        """Give an episode its score, and with `select` its `eval.best_by` part too.

        A reward that raises fails only this episode, unless it raises a `RunError`.
        """
        episode = attempt.episode
        try:
            score = await self._grader.grade(attempt)
            if select:
                choice = await self._grader.select(attempt)
                if choice and score:
                    score = replace(score, parts=score.parts | {"best_by": choice.reward})
            episode.score = score
        except RunError:
            raise
        except Exception as error:
            episode.outcome = "failed"
            episode.error = f"the reward raised {first_line(error)}"
            log.debug("The reward raised:", exc_info=error)


def _is_gradable(episode: Episode) -> bool:
    """Tell whether a reward would say something about the policy, or about the agent's own answer."""
    if episode.outcome in ("failed", "time_limit"):
        return False  # These are not the policy's doing.
    if episode.outcome == "no_calls":
        return True
    return bool(episode.calls)  # There are none if even the first prompt was too long.


def is_unusable(episode: Episode) -> bool:
    """Tell whether an episode went wrong in a way that left it without a score, or without tokens."""
    if not episode.error:
        return False
    return not episode.score or episode.outcome == "no_calls"

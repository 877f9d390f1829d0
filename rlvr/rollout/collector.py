"""Play and grade the episodes of many tasks at once."""

import asyncio
import logging
from collections.abc import Mapping
from itertools import count, islice

from rlvr.concurrency import all_of
from rlvr.engines.base import Route
from rlvr.errors import RunError, first_line
from rlvr.rewards.grading import Reward, grade
from rlvr.rollout.agent import AgentFactory, run_agent
from rlvr.rollout.gateway import Gateway
from rlvr.types import Episode, Group, Progress, Task, derive_seed

log = logging.getLogger(__name__)


class Collector:
    """An episode whose agent or reward raises gets no score. An engine's failure stops the run."""

    def __init__(self, gateway: Gateway, agent: AgentFactory, reward: Reward) -> None:
        self._gateway, self._agent, self._reward = gateway, agent, reward

    async def collect(
        self, tasks: Mapping[int, Task], size: int, temperature: float, seed: int, progress: Progress
    ) -> list[Group]:
        """Return a group of `size` episodes for each task. A task's key and `seed` fix its sampling."""
        finished, routes = count(1), {key: Route() for key in tasks}

        async def play(key: int, place: int) -> Episode:
            episode = await self._play(tasks[key], derive_seed(seed, key, place), temperature, routes[key])
            progress(next(finished), len(tasks) * size)
            return episode

        episodes = iter(await all_of(play(key, place) for key in tasks for place in range(size)))
        groups = [Group(task, list(islice(episodes, size))) for task in tasks.values()]
        _check_failures([episode for group in groups for episode in group.episodes])
        return groups

    async def _play(self, task: Task, seed: int, temperature: float, route: Route) -> Episode:
        """Run the agent on a task, and grade the result."""
        with self._gateway.line(seed, temperature, route) as line:
            await asyncio.sleep(0)  # Every episode opens its line before any makes a call.
            episode = Episode(line.calls)
            try:
                episode.response = await run_agent(self._agent, task, line.client) or ""
            except RunError:
                raise
            except Exception as error:
                if line.prompt_too_long:
                    episode.outcome, episode.error = "prompt_too_long", first_line(error)
                else:
                    _fail(episode, "agent", error)
        if line.engine_error:
            raise line.engine_error
        if episode.outcome == "finished":
            if episode.calls and episode.calls[-1].truncated:
                episode.outcome = "truncated"
            try:
                episode.score = await grade(self._reward, task, episode)
            except Exception as error:
                _fail(episode, "reward", error)
        return episode


def _fail(episode: Episode, part: str, error: Exception) -> None:
    """Mark an episode as failed, and keep the traceback in the run's log."""
    episode.outcome, episode.error = "failed", f"the {part} raised {first_line(error)}"
    log.debug(f"The {part} raised:", exc_info=error)


def _check_failures(episodes: list[Episode]) -> None:
    """Report failed episodes, and stop the run if they are the majority."""
    if failed := [episode for episode in episodes if episode.outcome == "failed"]:
        message = f"{len(failed)} of {len(episodes)} episodes failed: {failed[0].error}."
        if len(failed) * 2 > len(episodes):
            raise RunError(f"{message} The traceback is in logs/run.log; mend it and run again.")
        log.warning(f"{message} They are left out; the traceback is in logs/run.log.")

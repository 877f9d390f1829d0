"""Rewards that are one function: where it runs, how long it may take, and retries when it fails."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import tenacity

from rlvr.errors import RunError
from rlvr.rewards.base import Attempt, Reward, UnusableError, as_score
from rlvr.rewards.config import GradingConfig
from rlvr.rewards.tools import Tools
from rlvr.types import Episode, Score, Task

AsyncFunction = Callable[..., Awaitable[Any]]

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 30
BACKOFF_FACTOR = 4

ROUNDING_SLACK = 1e-9
"""Turns' rewards that were meant to add up to 1 may miss it by rounding."""


class FunctionReward(Reward):
    """A leaf of the reward tree, which calls a function and retries it with back-off if it raises.

    The function takes the task and an episode. With `per_group`, it takes the task and a list of all
    the group's episodes, and returns a list. `reader` reads a task's reference as the function will.
    """

    def __init__(
        self,
        function: AsyncFunction,
        config: GradingConfig,
        *,
        per_group: bool = False,
        reader: Callable[[Task], object] | None = None,
    ) -> None:
        self._function = function
        self._reader = reader
        self._retries = config.retries
        self._per_group = per_group

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade an episode at once, or with `per_group`, when its whole group has ended."""
        if not self._per_group:
            return await self._with_retries(self._grade_episode, attempt.task, attempt.episode)
        grade_group = partial(self._with_retries, self._grade_group, attempt.task)
        return await attempt.peers.grade_together(attempt.episode, self, grade_group)

    def read_reference(self, task: Task) -> None:
        """Read the reference as the function will, if that is known."""
        if self._reader:
            self._reader(task)

    async def _grade_episode(self, task: Task, episode: Episode) -> Score | None:
        """Call the function once on an episode, and check its result."""
        return as_score(await self._function(task, episode))

    async def _grade_group(self, task: Task, episodes: list[Episode]) -> list[Score | None]:
        """Call the function once on a group, and check its results."""
        results = list(await self._function(task, episodes))
        if len(results) != len(episodes):
            raise ValueError(f"the reward returned {len(results)} results for {len(episodes)} episodes")
        return [as_score(result) for result in results]

    async def _with_retries(self, grade: AsyncFunction, *arguments: Any) -> Any:
        """Call `grade` until it succeeds or the retries are used up, and then raise its last error."""
        retrying = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=tenacity.wait_exponential(
                multiplier=FIRST_RETRY_SECONDS, max=LONGEST_RETRY_SECONDS, exp_base=BACKOFF_FACTOR
            ),
            retry=tenacity.retry_if_exception(_is_worth_retrying),
            reraise=True,
        )
        return await retrying(grade, *arguments)


def _is_worth_retrying(error: BaseException) -> bool:
    """Tell whether an error may go away. A cancellation, a bad config and a bad reference do not."""
    return isinstance(error, Exception) and not isinstance(error, RunError | UnusableError)


def turns(task: Task, episode: Episode) -> Score:
    """Add up the rewards that the environment gave, and log the share of valid actions."""
    total = math.fsum(turn.reward for turn in episode.turns)
    parts = {}
    if episode.turns:
        parts["valid"] = sum(turn.valid for turn in episode.turns) / len(episode.turns)
    return Score(total, total >= 1 - ROUNDING_SLACK, parts=parts)


def wrap_built_in(function: Callable[..., Any]) -> AsyncFunction:
    """Make a built-in reward awaitable. It runs in the event loop, since each is quick or async."""

    async def call(*arguments: Any) -> Any:
        result = function(*arguments)
        if inspect.isawaitable(result):
            return await result
        return result

    return call


def wrap_user_function(
    function: Callable[..., Any], config: GradingConfig, tools: Tools, *, isolate: bool
) -> AsyncFunction:
    """Make a user's reward awaitable, with a timeout.

    An async function runs in the event loop. A plain one might block that, so it runs in a thread,
    or with `isolate` in a worker process.
    """
    seconds = config.timeout_seconds
    # This call does nothing. But to unpickle it, the fork server must import the function's module,
    # so the workers start with that import done.
    warm_up = partial(id, function)

    async def call(*arguments: Any) -> Any:
        try:
            if inspect.iscoroutinefunction(function):
                result = function(*arguments)
            elif isolate:
                return await tools.workers(warm_up).call(function, *arguments, seconds=seconds)
            else:
                result = await tools.thread.call(partial(function, *arguments), seconds)

            if inspect.isawaitable(result):
                return await asyncio.wait_for(result, seconds)
            return result
        except TimeoutError as error:
            # A timeout of ours has no message. One that the function raised keeps its own.
            raise TimeoutError(str(error) or f"no result in grading.timeout_seconds={seconds:g}") from error

    return call

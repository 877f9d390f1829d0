"""Rewards that are one function: where it runs, how long it may take, and retries when it fails."""

import asyncio
import inspect
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import tenacity

from rlvr.errors import RunError
from rlvr.rewards.base import Attempt, Reward, UnusableError, as_score
from rlvr.rewards.config import GradingConfig
from rlvr.rewards.tools import Tools
from rlvr.types import Episode, Score, Task
from rlvr.utils.blocking import Blocked, interrupted_after
from rlvr.utils.exits import call_without_exit, exit_as_error
from rlvr.utils.settings import name_of

AsyncFunction = Callable[..., Awaitable[Any]]

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 30
BACKOFF_FACTOR = 4
MAX_TIMEOUTS = 3
"""The run stops when a function has timed out so often in a row, one call after another."""
LAST_CHANCE_SECONDS = 60
"""After a timeout, a function that has never given a result has this long to give one to any other call."""

ROUNDING_SLACK = 1e-9
"""Turns' rewards that were meant to add up to 1 may miss it by rounding."""


class RewardTimeoutError(TimeoutError):
    """A user's function gave no result within `grading.timeout_seconds`."""


class HangDetector:
    """Tells a function that hangs on everything from one that hangs on a few replies.

    The calls that hang are the last of a rollout to end, so timeouts in a row prove little by themselves.
    Those that ran side by side therefore count as one, retries do not count, and one task alone never
    stops a function that has worked before.
    """

    def __init__(self, config: GradingConfig) -> None:
        self._config = config
        self._has_returned = asyncio.Event()
        self._timed_out_tasks: list[Task] = []
        self._last_event = -math.inf
        """When the function last returned, or a timeout was last counted."""

    def note_result(self) -> None:
        """Start counting anew."""
        self._has_returned.set()
        self._timed_out_tasks.clear()
        self._last_event = time.monotonic()

    async def note_timeout(self, task: Task, error: RewardTimeoutError) -> None:
        """Count the timeout of an episode's first try, and raise a `RunError` if it is one too many."""
        if self._config.max_failure_share == 1:
            return
        if time.monotonic() - self._last_event < self._config.timeout_seconds:
            return
        self._last_event = time.monotonic()
        tasks = self._timed_out_tasks
        tasks.append(task)

        cure = "Mend what it waits for, or raise that key."
        may_be_the_task = self._has_returned.is_set() and all(other is task for other in tasks)
        if len(tasks) >= MAX_TIMEOUTS and not may_be_the_task:
            raise RunError(f"{error}, {len(tasks)} times in a row. {cure}") from error

        if self._config.timeout_seconds > LAST_CHANCE_SECONDS:  # Shorter timeouts soon add up.
            try:
                await asyncio.wait_for(self._has_returned.wait(), LAST_CHANCE_SECONDS)
            except TimeoutError:
                raise RunError(f"{error}, and has given none to any other call. {cure}") from error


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
        reader: Callable[[Task], list[str]] | None = None,
    ) -> None:
        self._function = function
        self._reader = reader
        self._retries = config.retries
        self._per_group = per_group
        self._hangs = HangDetector(config)

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade an episode at once, or with `per_group`, when its whole group has ended."""
        if not self._per_group:
            return await self._with_retries(self._grade_episode, attempt.task, attempt.episode)
        grade_group = partial(self._with_retries, self._grade_group, attempt.task)
        return await attempt.peers.grade_together(attempt.episode, self, grade_group)

    def read_reference(self, task: Task) -> list[str]:
        """Read the reference as the function will, if that is known."""
        return self._reader(task) if self._reader else []

    async def _grade_episode(self, task: Task, episode: Episode) -> Score | None:
        """Call the function once on an episode, and check its result."""
        return as_score(await self._function(task, episode))

    async def _grade_group(self, task: Task, episodes: list[Episode]) -> list[Score | None]:
        """Call the function once on a group, and check its results."""
        results = list(await self._function(task, episodes))
        if len(results) != len(episodes):
            raise ValueError(f"the reward returned {len(results)} results for {len(episodes)} episodes")
        return [as_score(result) for result in results]

    async def _with_retries(self, grade: AsyncFunction, task: Task, graded: Episode | list[Episode]) -> Any:
        """Call `grade` until it succeeds or the retries are used up, and then raise its last error."""
        tries = itertools.count(1)

        async def try_once() -> Any:
            is_first = next(tries) == 1
            try:
                return await grade(task, graded)
            except RewardTimeoutError as error:
                if is_first:
                    await self._hangs.note_timeout(task, error)
                raise

        retrying = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=tenacity.wait_exponential(
                multiplier=FIRST_RETRY_SECONDS, max=LONGEST_RETRY_SECONDS, exp_base=BACKOFF_FACTOR
            ),
            retry=tenacity.retry_if_exception(_is_worth_retrying),
            reraise=True,
        )
        result = await retrying(try_once)
        self._hangs.note_result()
        return result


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
    name = name_of(function)
    plain = partial(call_without_exit, name, function)
    blocked_error = RunError(
        f"{name} blocked the event loop past grading.timeout_seconds={seconds:g}. "
        "Await what it waits for, or make it a plain function, which runs in a thread."
    )
    has_blocked = False

    async def call(*arguments: Any) -> Any:
        nonlocal has_blocked
        if has_blocked:  # Calls that are ready would each block in turn, before the run could stop.
            raise blocked_error
        try:
            if inspect.iscoroutinefunction(function):
                result = function(*arguments)
            elif isolate:
                return await tools.workers(warm_up).call(plain, *arguments, seconds=seconds)
            else:
                result = await tools.thread.call(partial(plain, *arguments), seconds)

            if not inspect.isawaitable(result):
                return result
            with exit_as_error(name), interrupted_after(seconds):
                async with asyncio.timeout(seconds):
                    return await result
        except Blocked as error:
            has_blocked = True
            raise blocked_error from error
        except TimeoutError as error:
            if str(error):  # A timeout of ours has no message, so this is the function's own.
                raise
            message = f"{name} gave no result in grading.timeout_seconds={seconds:g}"
            raise RewardTimeoutError(message) from error

    return call

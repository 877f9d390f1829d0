"""Run one episode of a user's agent, and decide how it ended.

An agent is a function of an OpenAI client and a task, a factory that makes an Agents SDK agent or an
environment from a task, or a command. Without an agent, an episode is one call of the policy.

The outcome keeps the policy's mistakes, which are graded, apart from failures of the agent's code, which
must never become a reward.
"""

import inspect
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from openai import LengthFinishReasonError
from pydantic import ValidationError

from rlvr.errors import RunError, first_line
from rlvr.rollout.command import Command
from rlvr.rollout.environment import run_environment
from rlvr.rollout.plain_agent import run_plain_agent
from rlvr.rollout.session import EpisodeEnd, EpisodeSession
from rlvr.rollout.signatures import takes_client, with_is_eval
from rlvr.types import Episode, Outcome, Task
from rlvr.utils.concurrency import unless_failed
from rlvr.utils.exits import exit_as_error
from rlvr.utils.settings import name_of

log = logging.getLogger(__name__)

Agent = Callable[..., Any]
"""A function of a client and a task; a factory of an SDK agent or an environment; or a `Command`."""

GRACE_SECONDS = 10
"""How long an agent may take to clean up, once its episode has ended."""

# The Agents SDK sends traces to OpenAI by default. An agent may import it in the middle of an episode,
# before `rollout.sdk` has had a chance to switch that off.
os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")


async def run_episode(agent: Agent | None, task: Task, session: EpisodeSession) -> Episode:
    """Run an agent on a task, and return the episode, not yet graded.

    An error in the agent ends only its own episode. A `RunError` or a failure of the engine is raised.
    """
    episode = Episode(session.calls, start=time.time())
    problem = None
    try:
        with session.clock.charged():
            work = _run_agent(agent, task, episode, session)
            response = await unless_failed(session.ended, work, GRACE_SECONDS)
        episode.response = "" if response is None else str(response)
    except Exception as error:
        problem = error

    # The session knows the true cause. The agent saw only an HTTP error, and may have swallowed it.
    if session.ended.done():
        problem = session.ended.result()
        if not isinstance(problem, EpisodeEnd):
            raise problem
    if isinstance(problem, RunError):
        raise problem

    episode.outcome, episode.error = _outcome(problem, agent, session)
    if episode.outcome == "failed":
        log.debug("An episode failed:", exc_info=problem)
    return episode


async def _run_agent(agent: Agent | None, task: Task, episode: Episode, session: EpisodeSession) -> Any:
    """Run the user's agent, or without one ask the policy once, and return the final answer."""
    if agent is None:
        await session.ask(task.messages)
        return session.calls[-1].reply["content"]
    if isinstance(agent, Command):
        return await agent(task, session)
    with exit_as_error(name_of(agent)):
        return await _run_users_agent(agent, task, episode, session)


async def _run_users_agent(agent: Agent, task: Task, episode: Episode, session: EpisodeSession) -> Any:
    """Run an agent of any kind, and return its final answer."""
    sdk = _sdk_adapter()  # Importing it switches tracing off, which a function that uses the SDK needs too.
    function = with_is_eval(agent, is_eval=session.sampling.is_eval)
    if inspect.iscoroutinefunction(agent):
        return await function(session.client, task)
    if takes_client(agent):
        return await run_plain_agent(function, task, session, GRACE_SECONDS)

    instance = function(task)
    sdk = sdk or _sdk_adapter()  # The factory may be the first to import the SDK.
    if sdk and isinstance(instance, sdk.agents.Agent):
        return await sdk.run_sdk_agent(instance, task, session)
    if hasattr(instance, "reset") and hasattr(instance, "step"):
        return await run_environment(instance, episode, session)
    raise RunError(
        f"agent: the function returned {type(instance).__name__}. Return an Agents SDK agent or an object "
        "with reset and step, or write a function of a client and a task."
    )


def _outcome(problem: Exception | None, agent: Agent | None, session: EpisodeSession) -> tuple[Outcome, str]:
    """Return how an episode ended and why, given the exception that ended it, if any."""
    if isinstance(problem, EpisodeEnd):
        return problem.outcome, str(problem)
    if problem and not _is_policys_mistake(problem, agent, session):
        return "failed", f"the agent raised {first_line(problem)}"
    if not session.calls:
        return "no_calls", "the agent never called the policy"
    if session.calls[-1].truncated:
        return "truncated", "its last reply ran out of tokens"
    if session.parse_error:
        return "malformed", session.parse_error
    if problem:
        return "malformed", first_line(problem)
    return "finished", ""


def _is_policys_mistake(error: Exception, agent: Agent | None, session: EpisodeSession) -> bool:
    """Tell whether an agent raised because of what the policy wrote."""
    sdk = _sdk_adapter()
    if sdk and isinstance(error, sdk.POLICY_MISTAKES):
        return True
    if agent is None or isinstance(agent, Command) or not takes_client(agent):
        return False  # An environment has to take any reply.
    if session.parse_error:
        return True
    is_parse_failure = isinstance(error, LengthFinishReasonError | ValidationError | json.JSONDecodeError)
    return session.wants_json and is_parse_failure


def _sdk_adapter() -> Any:
    """Return the module `rollout.sdk` if the user's code has imported the Agents SDK, and otherwise None.

    Importing the SDK takes seconds, which a run that does not use it should not pay.
    """
    if not hasattr(sys.modules.get("agents"), "Runner"):  # A user's own module may be called `agents`.
        return None
    from rlvr.rollout import sdk

    return sdk

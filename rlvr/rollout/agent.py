"""The three ways to write an agent, and how an episode of any of them ends."""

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
from rlvr.rollout.environment import play_environment
from rlvr.rollout.session import EpisodeEnd, EpisodeSession
from rlvr.types import Episode, Task
from rlvr.utils.concurrency import unless_failed

log = logging.getLogger(__name__)

Agent = Callable[..., Any]
"""An async function of a client and a task; or a factory of an SDK agent or an environment, from a task."""

GRACE_SECONDS = 10
"""For an agent to clean up, once its episode has ended."""

os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # A function may import the SDK as it runs.


async def play(agent: Agent | None, task: Task, line: EpisodeSession) -> Episode:
    """Play one episode. Only a `RunError` or the engine's failure is raised."""
    episode, problem = Episode(line.calls, start=time.time()), None
    try:
        with line.clock.charged():
            response = await unless_failed(line.ended, _respond(agent, task, episode, line), GRACE_SECONDS)
        episode.response = "" if response is None else str(response)
    except Exception as error:
        problem = error
    if line.ended.done() and not isinstance(problem := line.ended.result(), EpisodeEnd):
        raise problem
    if isinstance(problem, RunError):
        raise problem
    own = problem and _is_policys_own(problem, agent, line)
    if isinstance(problem, EpisodeEnd):
        episode.outcome, episode.error = problem.outcome, str(problem)
    elif problem and not own:
        episode.outcome, episode.error = "failed", f"the agent raised {first_line(problem)}"
    elif not line.calls:
        episode.outcome, episode.error = "no_calls", "the agent never called the policy"
    elif line.calls[-1].truncated:
        episode.outcome, episode.error = "truncated", "its last reply ran out of tokens"
    elif problem or line.malformed:
        episode.outcome, episode.error = "malformed", line.malformed or first_line(problem or Exception())
    if episode.outcome == "failed":
        log.debug("An episode failed:", exc_info=problem)
    return episode


async def _respond(agent: Agent | None, task: Task, episode: Episode, line: EpisodeSession) -> Any:
    """Return the agent's final answer."""
    if agent is None:
        await line.ask(task.messages)
        return line.calls[-1].reply["content"]
    sdk = _sdk()
    if inspect.iscoroutinefunction(agent):
        return await agent(line.client, task)
    made = agent(task)
    if (sdk := sdk or _sdk()) and isinstance(made, sdk.agents.Agent):
        return await sdk.run_sdk_agent(made, task, line)
    if hasattr(made, "reset") and hasattr(made, "step"):
        return await play_environment(made, episode, line)
    raise RunError(
        f"agent: the function returned {type(made).__name__}. Return an Agents SDK agent or an object with "
        "reset and step, or write an async function of a client and a task."
    )


def _is_policys_own(error: Exception, agent: Agent | None, line: EpisodeSession) -> bool:
    """Tell whether an agent raised because of what the policy wrote. An environment has no such excuse."""
    if _sdk() and isinstance(error, _sdk().POLICYS_OWN):
        return True
    unreadable = isinstance(error, LengthFinishReasonError | ValidationError | json.JSONDecodeError)
    return inspect.iscoroutinefunction(agent) and bool(line.malformed or (line.structured and unreadable))


def _sdk() -> Any:
    """Return our part for the Agents SDK, if the user's code has imported that. It takes seconds."""
    if not hasattr(sys.modules.get("agents"), "Runner"):
        return None
    from rlvr.rollout import sdk

    return sdk

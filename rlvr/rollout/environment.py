"""Play an environment with `reset` and `step`: one call of the policy for each turn."""

import asyncio
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlvr.errors import RunError
from rlvr.rollout.session import EpisodeSession
from rlvr.types import Episode, Message, Task, Turn, digest


async def play_environment(environment: Any, episode: Episode, line: EpisodeSession) -> str:
    """Take turns until the environment is done, and return the last reply."""
    try:
        first = await _called(environment.reset)
        first = _checked(first if isinstance(first, Turn) else Turn(first))
        messages, episode.first_state = list(Task(first.observation).messages), first.state
        tools: Any = getattr(environment, "tools", None) or None
        while not episode.turns or not episode.turns[-1].done:
            await line.ask(messages, tools)
            reply, text = line.calls[-1].reply, line.calls[-1].text
            calls, episode.response = reply.get("tool_calls", []), reply["content"]
            turn = _checked(await _called(environment.step, text, *[calls] * bool(tools)))
            episode.turns.append(turn)
            messages += [] if turn.done else [reply, *_observed(turn.observation, calls)]
    finally:
        if hasattr(environment, "close"):
            await _called(environment.close)
    return episode.response


async def _called(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method that may be async, or may block."""
    if inspect.iscoroutinefunction(method):
        return await method(*arguments)
    return await asyncio.to_thread(method, *arguments)


def _checked(turn: Any) -> Turn:
    """Return a turn as it is recorded, with only a hash of its state."""
    if not isinstance(turn, Turn):
        raise RunError(f"agent: step returned {type(turn).__name__}. Return an rlvr.Turn.")
    if not math.isfinite(turn.reward):
        raise ValueError(f"step gave the reward {turn.reward}, which is no finite number")
    state = digest(turn.observation if turn.state is None else turn.state)[:16]
    return replace(turn, reward=float(turn.reward), done=bool(turn.done), state=state)


def _observed(observation: str | list[str], calls: list[dict[str, Any]]) -> list[Message]:
    """Return what the policy is told. One text after several calls answers each of them."""
    if not calls:
        return Task(observation if isinstance(observation, str) else "\n".join(observation)).messages
    results = [observation] * len(calls) if isinstance(observation, str) else observation
    if len(results) != len(calls):
        raise ValueError(f"step gave {len(results)} results for {len(calls)} tool calls; give one for each")
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]

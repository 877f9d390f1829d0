"""Run an episode in an environment with `reset` and `step`, with one call of the policy for each turn."""

import asyncio
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlvr.errors import RunError
from rlvr.rollout.session import EpisodeSession
from rlvr.types import Episode, Message, Task, Turn, digest

STATE_HASH_CHARACTERS = 16


async def run_environment(environment: Any, episode: Episode, session: EpisodeSession) -> str:
    """Take turns until the environment is done, and return the last reply.

    The turns and the latest reply go into `episode` as they come, so that it can be graded even if one of
    its limits cancels this function.
    """
    try:
        first = await _call(environment.reset)
        if not isinstance(first, Turn):
            first = Turn(first)
        first = _as_recorded(first)
        episode.first_state = first.state
        messages = list(Task(first.observation).messages)
        tools: Any = getattr(environment, "tools", None) or None

        while True:
            await session.ask(messages, tools)
            call = session.calls[-1]
            tool_calls = call.reply.get("tool_calls", [])
            episode.response = call.reply["content"]

            if tools:
                turn = await _call(environment.step, call.text, tool_calls)
            else:
                turn = await _call(environment.step, call.text)
            turn = _as_recorded(turn)
            episode.turns.append(turn)
            if turn.done:
                return episode.response

            messages.append(call.reply)
            messages += _observation_messages(turn.observation, tool_calls)
    finally:
        if hasattr(environment, "close"):
            await _call(environment.close)


async def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of the environment's methods. A plain one may block, so it runs in a thread."""
    if inspect.iscoroutinefunction(method):
        return await method(*arguments)
    return await asyncio.to_thread(method, *arguments)


def _as_recorded(turn: Any) -> Turn:
    """Check a turn, and return it with a hash in place of its state, which is only ever compared."""
    if not isinstance(turn, Turn):
        raise RunError(f"agent: step returned {type(turn).__name__}. Return an rlvr.Turn.")
    if not math.isfinite(turn.reward):
        raise ValueError(f"step gave the reward {turn.reward}, which is no finite number")

    state = turn.observation if turn.state is None else turn.state
    state_hash = digest(state)[:STATE_HASH_CHARACTERS]
    return replace(turn, reward=float(turn.reward), done=bool(turn.done), state=state_hash)


def _observation_messages(observation: str | list[str], tool_calls: list[dict[str, Any]]) -> list[Message]:
    """Return an observation as a user message, or after tool calls, as a result for each call."""
    if not tool_calls:
        text = observation if isinstance(observation, str) else "\n".join(observation)
        return [{"role": "user", "content": text}]

    # One text after several calls answers each of them.
    results = [observation] * len(tool_calls) if isinstance(observation, str) else observation
    if len(results) != len(tool_calls):
        raise ValueError(
            f"step gave {len(results)} results for {len(tool_calls)} tool calls; give one for each"
        )
    return [
        {"role": "tool", "tool_call_id": tool_call["id"], "content": result}
        for tool_call, result in zip(tool_calls, results, strict=True)
    ]

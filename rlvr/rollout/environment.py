"""Run an episode in an environment with `reset` and `step`, with one call of the policy for each turn."""

import asyncio
import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from rlvr.content import given_content, has_pixels, source_of
from rlvr.errors import RunError
from rlvr.image_files import ImageError
from rlvr.images import Image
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
        first = await _as_recorded(first)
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
            turn = await _as_recorded(turn)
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


async def _as_recorded(turn: Any) -> Turn:
    """Check a turn, and return it with a hash in place of its state, which is only ever compared."""
    if not isinstance(turn, Turn):
        raise RunError(f"agent: step returned {type(turn).__name__}. Return an rlvr.Turn.")
    if not math.isfinite(turn.reward):
        raise ValueError(f"step gave the reward {turn.reward}, which is no finite number")

    if _has_images(turn.observation):
        try:
            turn = replace(turn, observation=await asyncio.to_thread(_with_images, turn.observation))
        except ImageError as error:  # Like any other mistake of the environment, it ends only this episode.
            raise ValueError(str(error)) from error

    state = turn.observation if turn.state is None else turn.state
    state_hash = digest(_in_full(state))[:STATE_HASH_CHARACTERS]
    return replace(turn, reward=float(turn.reward), done=bool(turn.done), state=state_hash)


def _in_full(state: Any) -> Any:
    """Replace a state's arrays and pictures by all that they hold. As text, they leave most of it out."""
    if isinstance(state, dict):
        return {key: _in_full(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(_in_full, state))
    if hasattr(state, "tobytes") and getattr(state, "dtype", None) != "object":  # numpy's and PIL's
        return hashlib.sha256(state.tobytes()).hexdigest()
    return _in_full(state.tolist()) if hasattr(state, "tolist") else state


def _has_images(value: Any) -> bool:
    """Tell whether an observation has an image, at any depth of its results or messages."""
    if isinstance(value, dict) and "content" in value:
        return _has_images(value["content"])
    return any(map(_has_images, value)) if isinstance(value, list | tuple) else _is_image(value)


def _is_image(value: Any) -> bool:
    """Tell whether a piece of an observation is an image. A program's output, or a file's name, is text."""
    if isinstance(value, bytes):
        return b"\0" in value  # Every common format of images has this byte, and no text does.
    return has_pixels(value) and not isinstance(value, PurePath)


def _with_images(value: Any) -> Any:
    """Copy an observation with an `Image` for each. An environment may draw its next frame over the last."""
    if isinstance(value, dict) and "content" in value:
        return value | {"content": _with_images(value["content"])}
    if isinstance(value, list | tuple):
        return list(map(_with_images, value))
    return Image.of(source_of(value)) if _is_image(value) else value


def _observation_messages(observation: Any, tool_calls: list[dict[str, Any]]) -> list[Message]:
    """Return an observation as a user message, or after tool calls, as a result for each call."""
    if not tool_calls:
        is_lines = isinstance(observation, list | tuple) and all(
            isinstance(line, str) for line in observation
        )
        return [{"role": "user", "content": "\n".join(observation) if is_lines else _content(observation)}]

    # One text or image after several calls answers each of them, and `[image, "text"]` may answer one.
    results = [observation] * len(tool_calls) if isinstance(observation, str | Image) else observation
    if len(tool_calls) == 1 and any(isinstance(result, Image) for result in results):
        results = [results]
    if len(results) != len(tool_calls):
        raise ValueError(
            f"step gave {len(results)} results for {len(tool_calls)} tool calls; give one for each"
        )
    return [
        {"role": "tool", "tool_call_id": tool_call["id"], "content": _content(result)}
        for tool_call, result in zip(tool_calls, results, strict=True)
    ]


def _content(value: Any) -> Any:
    """Return an observation or a result as a message's content. Without images, it is that already."""
    return given_content(value) if _has_images(value) else value

"""Call reward functions that were written for verl or TRL, with the arguments that those give them."""

import asyncio
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, SupportsFloat

from rlvr.content import images_in, text_of, url_of
from rlvr.rewards.base import with_thinking
from rlvr.types import Episode, Message, Score, Task, arrays_of

TRL_REFERENCE_COLUMNS = ("solution", "answer", "ground_truth", "reference")
"""The names under which TRL rewards usually look for the reference."""


def verl(function: Callable[..., Any], task: Task, episode: Episode) -> Score | None:
    """Score an episode with a verl `compute_score`, which returns a number or a mapping with `score`."""
    result = _call_compute_score(function, task, episode)
    if result is None:
        return None
    if isinstance(result, tuple | list):
        return Score(result[0])
    if not isinstance(result, dict):
        return Score(result)

    parts = {}
    for name, value in result.items():
        if name != "score" and isinstance(value, SupportsFloat):
            parts[name] = float(value)
    correct = parts["acc"] >= 1 if "acc" in parts else None
    return Score(result["score"], correct, parts=parts)


def _call_compute_score(function: Callable[..., Any], task: Task, episode: Episode) -> Any:
    """Call a verl reward in the way that its signature asks for."""
    # `task.reference` has been turned into text. The function may need the type that the file has.
    ground_truth = task.reference
    stored = task.metadata.get("reward_model")
    if isinstance(stored, dict):
        ground_truth = stored.get("ground_truth", task.reference)

    data_source = task.metadata.get("data_source", "")
    solution = with_thinking(episode)
    extra_info = task.metadata.get("extra_info", {})

    parameters = inspect.signature(function).parameters
    first = next(iter(parameters.values()), None)
    takes_only_kwargs = first is not None and first.kind == first.VAR_KEYWORD
    if "solution_str" in parameters or takes_only_kwargs:
        keywords = {
            "data_source": data_source,
            "solution_str": solution,
            "ground_truth": ground_truth,
            "extra_info": extra_info,
        }
        return _call_with_accepted(function, keywords)

    if first is not None and first.name == "data_source":
        arguments = [data_source, solution, ground_truth]
        if "extra_info" in parameters:
            arguments.append(extra_info)
    else:
        # verl's own scorers take these two, and name them as they please.
        arguments = [solution, ground_truth]
    return _run_if_async(function(*arguments))


def trl(function: Callable[..., Any], chat: bool, task: Task, episodes: list[Episode]) -> list[float | None]:
    """Score a group with a TRL reward, which gets each of the row's columns as a list.

    Args:
        function: The reward, which returns a list with a number, None or NaN for each completion.
        chat: Whether prompts and completions are lists of messages, or else plain text.
        task: The group's task.
        episodes: The group's episodes.

    Returns:
        A reward for each episode, or None where the function cannot tell.
    """
    # The row's own columns come second, so that they win over our names for the reference.
    columns = dict.fromkeys(TRL_REFERENCE_COLUMNS, task.reference) | task.metadata
    columns["prompts"] = (
        list(map(_trl_message, task.messages)) if chat else text_of(task.messages[-1]["content"])
    )
    if task.images:
        columns["images"] = [image.pil() for image in task.images]
        columns["image"] = columns["images"][0]

    keywords: dict[str, Any] = {name: [value] * len(episodes) for name, value in columns.items()}
    keywords["completions"] = [_completion(episode, chat) for episode in episodes]
    keywords["trainer_state"] = SimpleNamespace(global_step=_newest_version(episodes))
    keywords["completion_ids"] = [_sampled_ids(episode) for episode in episodes]

    rewards = _call_with_accepted(function, keywords)
    return [None if reward is None or math.isnan(reward) else float(reward) for reward in rewards]


def _trl_message(message: Message) -> Message:
    """Return a message as TRL has it: an image's part only marks the place of the next one in `images`."""
    if not images_in([message]):
        return message
    return message | {"content": [{"type": "image"} if url_of(part) else part for part in message["content"]]}


def _completion(episode: Episode, chat: bool) -> str | list[dict[str, str]]:
    """Return an episode's reply in TRL's conversational or standard format."""
    text = with_thinking(episode)
    return [{"role": "assistant", "content": text}] if chat else text


def _sampled_ids(episode: Episode) -> list[int]:
    """Join the tokens that were sampled in all of an episode's calls."""
    return [token for call in episode.calls for token in call.sampled_ids]


def _newest_version(episodes: list[Episode]) -> int:
    """Return the training step of the newest weights that sampled any of the episodes."""
    versions = []
    for episode in episodes:
        for call in episode.calls:
            versions.extend(arrays_of(call).versions[-1:])
    return max(versions, default=0)


def _call_with_accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Call a function with those of the keyword arguments that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    accepted = {name: value for name, value in keywords.items() if takes_all or name in parameters}
    return _run_if_async(function(**accepted))


def _run_if_async(result: Any) -> Any:
    """Wait for the result of an async function. Adapters run off the driver's event loop, so they can."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result

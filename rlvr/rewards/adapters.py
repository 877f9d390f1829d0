"""Call rewards that were written for verl or TRL."""

import asyncio
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, SupportsFloat

from rlvr.rewards.base import with_thinking
from rlvr.types import Episode, Score, Task, arrays_of


def verl(function: Callable[..., Any], task: Task, episode: Episode) -> Score | None:
    """Call `compute_score`, which returns a number or a mapping with `score`."""
    stored = task.metadata.get("reward_model")  # as the file has it: our reference is text
    truth = stored.get("ground_truth", task.reference) if isinstance(stored, dict) else task.reference
    offered = {
        "data_source": task.metadata.get("data_source", ""),
        "solution_str": with_thinking(episode),
        "ground_truth": truth,
        "extra_info": task.metadata.get("extra_info", {}),
    }
    names = inspect.signature(function).parameters
    if "solution_str" in names or any(p.kind == p.VAR_KEYWORD for p in list(names.values())[:1]):
        result = _call(function, offered)
    elif "data_source" in list(names)[:1]:
        result = _finish(function(*list(offered.values())[: 3 + ("extra_info" in names)]))
    else:  # verl's own scorers name their first two parameters as they please.
        result = _finish(function(with_thinking(episode), truth))
    if not isinstance(result, dict):
        return None if result is None else Score(result[0] if isinstance(result, tuple | list) else result)
    parts = {
        name: float(value)
        for name, value in result.items()
        if name != "score" and isinstance(value, SupportsFloat)
    }
    return Score(result["score"], parts["acc"] >= 1 if "acc" in parts else None, parts=parts)


def trl(function: Callable[..., Any], chat: bool, task: Task, episodes: list[Episode]) -> list[Any]:
    """Call a TRL reward on a group. It gets the row's columns, and the reference by TRL's usual names."""
    last_versions = [arrays_of(call).versions[-1:] for episode in episodes for call in episode.calls]
    step = max((version for last in last_versions for version in last), default=0)
    columns = dict.fromkeys(["solution", "answer", "ground_truth", "reference"], task.reference)
    columns |= task.metadata | {"prompts": task.messages if chat else task.messages[-1]["content"]}
    offered = {name: [value] * len(episodes) for name, value in columns.items()} | {
        "completions": [
            [{"role": "assistant", "content": with_thinking(e)}] if chat else with_thinking(e)
            for e in episodes
        ],
        "trainer_state": SimpleNamespace(global_step=step),
        "completion_ids": [[token for call in e.calls for token in call.sampled_ids] for e in episodes],
    }
    return [
        None if value is None or math.isnan(value) else float(value) for value in _call(function, offered)
    ]


def _call(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Call a function with those of the arguments that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return _finish(function(**{name: v for name, v in offered.items() if takes_all or name in parameters}))


def _finish(result: Any) -> Any:
    """Wait for the result of an async function. Adapters run off the driver's event loop."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result

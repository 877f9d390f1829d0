"""The evaluation sets of a run, each with its own way of sampling."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlvr.data.splits import Splits
from rlvr.rollout.config import EvalConfig
from rlvr.rollout.gateway import Sampling
from rlvr.types import Task


@dataclass(frozen=True)
class Evaluation:
    """Tasks, and the episodes to play for each. The main set has no name."""

    name: str
    tasks: Sequence[Task]
    samples: int
    sampling: Sampling


def evaluations(config: EvalConfig, splits: Splits) -> list[Evaluation]:
    """Return the sets that have tasks, the main one first."""
    sets = [Evaluation("", splits.eval[: config.limit], 1, Sampling(config.temperature))]
    for name, own in config.sets.items():
        limit = config.limit if own.limit is None or config.limit == 0 else own.limit
        temperature = config.temperature if own.temperature is None else own.temperature
        sampling = Sampling(temperature, own.top_p, own.max_new_tokens)
        sets.append(Evaluation(name, splits.named[name][:limit], own.samples, sampling))
    return [evaluation for evaluation in sets if evaluation.tasks]

"""The evaluation sets of a run, each with its own way of sampling."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlvr.data.splits import Splits
from rlvr.rollout.config import EvalConfig, EvalSet
from rlvr.rollout.session import Sampling
from rlvr.types import Task


@dataclass(frozen=True)
class Evaluation:
    """Tasks, and the episodes to play for each. The main set has no name."""

    name: str
    tasks: Sequence[Task]
    samples: int
    sampling: Sampling


def evaluations(config: EvalConfig, splits: Splits, rollout_temperature: float) -> list[Evaluation]:
    """Return the sets that have tasks, the main one first."""

    def of(name: str, own: EvalConfig | EvalSet, tasks: Sequence[Task]) -> Evaluation:
        limit = config.limit if own.limit is None or config.limit == 0 else own.limit
        samples = own.samples or config.samples
        temperatures = own.temperature, config.temperature, rollout_temperature * (samples > 1)
        sampling = Sampling(
            next(value for value in temperatures if value is not None),
            own.top_p or config.top_p,
            own.max_new_tokens or config.max_new_tokens,
            select=bool(config.best_by),
        )
        return Evaluation(name, tasks[:limit], samples, sampling)

    if config.split == "train":
        sets = [of("", config, splits.train)]
    else:
        sets = [of("", config, splits.eval), *(of(n, own, splits.named[n]) for n, own in config.sets.items())]
    return [evaluation for evaluation in sets if evaluation.tasks]

"""The evaluation sets of a run, each with its settings filled in from `eval` and `rollout`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlvr.data.splits import Splits
from rlvr.rollout.config import EvalConfig, EvalSet
from rlvr.rollout.session import Sampling
from rlvr.types import Task


@dataclass(frozen=True)
class Evaluation:
    """An evaluation set that is ready to roll out."""

    name: str
    """Its key in `eval.sets`. The main set's name is empty."""
    tasks: Sequence[Task]
    samples: int
    """The number of episodes for each task."""
    sampling: Sampling


def evaluations(config: EvalConfig, splits: Splits, rollout_temperature: float) -> list[Evaluation]:
    """Return the evaluation sets that have tasks, the main one first."""
    if config.split == "train":
        sets = [_evaluation("", splits.train, config, config, rollout_temperature)]
    else:
        sets = [_evaluation("", splits.eval, config, config, rollout_temperature)]
        for name, settings in config.sets.items():
            sets.append(_evaluation(name, splits.named[name], settings, config, rollout_temperature))
    return [evaluation for evaluation in sets if evaluation.tasks]


def _evaluation(
    name: str,
    tasks: Sequence[Task],
    settings: EvalConfig | EvalSet,
    defaults: EvalConfig,
    rollout_temperature: float,
) -> Evaluation:
    """Make one evaluation from a set's own settings. Those that it leaves out come from `defaults`."""
    limit = settings.limit
    if limit is None or defaults.limit == 0:  # `eval.limit=0` turns every set off.
        limit = defaults.limit
    samples = settings.samples or defaults.samples

    temperature = settings.temperature
    if temperature is None:
        temperature = defaults.temperature
    if temperature is None:
        temperature = rollout_temperature if samples > 1 else 0.0  # Greedy samples would all be the same.

    sampling = Sampling(
        temperature=temperature,
        top_p=settings.top_p or defaults.top_p,
        max_new_tokens=settings.max_new_tokens or defaults.max_new_tokens,
        select=bool(defaults.best_by),
        is_eval=True,
    )
    return Evaluation(name, tasks[:limit], samples, sampling)

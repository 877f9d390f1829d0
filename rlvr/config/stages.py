"""The config's `stages`: parts of a run that follow each other, each with some settings of its own."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from rlvr.rollout.config import PassRates
from rlvr.utils.settings import Section

RESOURCE_KEYS = {"engine", "colocate", "replicas", "replica", "vllm", "sglang", "embedded"}
"""The keys under `rollout` that no stage may change, since the run's jobs are made from them at launch."""


class Mining(Section):
    """Before a stage, sample each of its tasks, and keep those whose pass rate is in a closed range."""

    samples: int = Field(default=8, ge=1)
    """The episodes to roll out for each task."""
    keep: PassRates = Field(default=[0.0, 0.99])
    """The lowest and the highest pass rate of a task that is kept."""


class Stage(Section):
    """Keys that are laid over the run's own for some steps. The evaluation sets stay the same."""

    steps: int = Field(ge=1)
    """The stage's length. The last stage lasts until `train.steps`."""
    rollout: dict[str, Any] = Field(default_factory=dict)
    """Keys that replace those of the run's `rollout`."""
    algorithm: dict[str, Any] = Field(default_factory=dict)
    """Keys that replace those of the run's `algorithm`."""
    data: dict[Literal["train"], Any] = Field(default_factory=dict)
    """Other training data, under `train`."""
    mine: Mining | None = None
    """Filter the tasks by their pass rate first."""

    @field_validator("rollout")
    @classmethod
    def _refuse_resources(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Refuse the keys by which the run's jobs were made."""
        fixed = sorted(keys.keys() & RESOURCE_KEYS)
        if fixed:
            raise ValueError(f"{fixed[0]} holds for the whole run. Set it under rollout, outside the stages")
        return keys


def stage_after(step: int, stages: Sequence[Stage], steps: int) -> tuple[int, int]:
    """Find the stage in which a run goes on.

    Args:
        step: The number of steps that are done.
        stages: The run's stages.
        steps: The run's length. It cuts the stages short, or stretches the last one.

    Returns:
        The stage's index, and the step at which it ends.
    """
    end = 0
    for index, stage in enumerate(stages):
        end += stage.steps
        if index == len(stages) - 1 or end >= steps:
            return index, steps
        if step < end:
            return index, end
    return 0, steps  # A run without stages is one stage.

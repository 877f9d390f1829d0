"""The `stages` list."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

from pydantic import Field, field_validator

from rlvr.rollout.config import PassRates
from rlvr.utils.settings import Section


class Mining(Section):
    """Before a stage, sample each of its tasks, and keep those whose pass rate is in a closed range."""

    samples: int = Field(default=8, ge=1)
    keep: PassRates = Field(default=[0.0, 0.99])


class Stage(Section):
    """Keys that are laid over the run's own for some steps. The evaluation sets stay the same."""

    steps: int = Field(ge=1)
    rollout: dict[str, Any] = Field(default_factory=dict)
    algorithm: dict[str, Any] = Field(default_factory=dict)
    data: dict[Literal["train"], Any] = Field(default_factory=dict)
    mine: Mining | None = None

    @field_validator("rollout")
    @classmethod
    def _refuse_resources(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Refuse the keys by which the run's jobs were made."""
        if fixed := sorted(keys.keys() & {"engine", "colocate", "replicas", "replica", "vllm", "embedded"}):
            raise ValueError(f"{fixed[0]} holds for the whole run. Set it under rollout, outside the stages")
        return keys


def stage_after(step: int, stages: Sequence[Stage], steps: int) -> tuple[int, int]:
    """Return the stage that follows a step, and its last step. The run's last stage lasts to its end."""
    ends = [end for end in accumulate(stage.steps for stage in stages[:-1]) if end < steps]
    return next(((number, end) for number, end in enumerate(ends) if step < end), (len(ends), steps))

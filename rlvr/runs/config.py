"""The `run` and `checkpoint` sections of the config."""

from typing import Literal

from pydantic import Field

from rlvr.utils.settings import Section


class RunConfig(Section):
    """Where a run lives."""

    dir: str | None = None
    """Left out, `runs/TEMPLATE-HASH`, on scratch if there is one. The hash is of the settings."""
    allow_changes: bool = False
    """Resume although settings or data that change the result are not what they were."""


class CheckpointConfig(Section):
    """When to save, and what to keep. A run also saves when it ends or is interrupted."""

    every: int = Field(default=20, ge=0)
    """Save after every so many steps; 0 never does."""
    keep_last: int = Field(default=2, ge=1)
    """How many of the newest checkpoints to keep. With `requeue=on`, at least two are kept."""
    keep_best: int = Field(default=1, ge=0)
    """How many of the best to keep too, by `eval_accuracy`, a reward model's `eval_reward` or `eval_loss`."""
    final_precision: Literal["fp32", "bf16"] = "fp32"
    """The type of the weights in `final/`. bf16 halves their size, but rounds the smallest updates away."""

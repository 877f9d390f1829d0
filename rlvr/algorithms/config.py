"""The `algorithm` section."""

from typing import Literal

from pydantic import Field

from rlvr.settings import Section

Aggregation = Literal["token_mean", "sequence_mean"]


class AlgorithmConfig(Section):
    """How rewards become a loss."""

    estimator: Literal["grpo"] = "grpo"
    """`grpo`: a reward's distance from its group's mean, in standard deviations."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float = Field(default=0.2, ge=0)
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: float | None = Field(default=3.0, gt=1)
    """The largest ratio that counts for a token with a negative advantage."""
    aggregation: Aggregation = "token_mean"
    """`token_mean` weighs all tokens of a mini-batch equally, `sequence_mean` all episodes."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL term (k3) to the starting model. At 0 no reference is loaded."""
    mismatch: Literal["truncate", "mask", "none"] = "truncate"
    """Weigh tokens by trainer over sampler probability; past `mismatch_max`, cap or zero the weight."""
    mismatch_max: float = Field(default=2.0, ge=1)
    """The largest mismatch weight."""
    mask_truncated: bool = False
    """Do not train on episodes that ran out of tokens. Their rewards still shape the baseline."""

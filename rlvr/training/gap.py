"""The limit on `logprob_gap`, the mean absolute difference between sampler's and trainer's log-probabilities.

Rounding and staleness explain a small gap. A larger one means that the engine does not sample from the
trainer's model, and the run stops before it trains on those samples.
"""

from rlvr.errors import GapError

FP32_ROUNDING = 0.02
"""The gap is about 1e-6 on a CPU. A GPU's attention may use TF32, and experts may be routed otherwise."""
BF16_ROUNDING = 0.5
"""The mean is a few hundredths. The room is for a step of very few tokens, and for quantised servers."""
DRIFT_PER_UPDATE = 1.0
"""The quick start, whose learning rate is 50 times the usual, drifts by 0.5 in two updates."""
MAX_DRIFT = 2.5
"""However old the tokens, a policy that gives them a twentieth of the probability cannot learn from them."""


def explainable_gap(*, in_fp32: bool, temperature: float, staleness: int) -> float:
    """Return the largest gap that rounding and staleness can explain.

    Args:
        in_fp32: Whether the run computes in fp32, rather than bf16.
        temperature: The temperature of sampling.
        staleness: How many updates old the step's oldest token is.
    """
    rounding = FP32_ROUNDING if in_fp32 else BF16_ROUNDING
    drift = min(DRIFT_PER_UPDATE * staleness, MAX_DRIFT)
    return (rounding + drift) / min(temperature, 1)  # A low temperature magnifies any error in a logit.


def check_gap(gap: float, limit: float) -> None:
    """Raise a `GapError` if the gap is over the limit. NaN passes: the update skips what is not finite."""
    if gap > limit:
        raise GapError(
            f"logprob_gap is {gap:.3g}, over the limit of {limit:.3g}: the engine does not sample from the "
            "trainer's model, so this step was not trained. Look in the servers' logs, and for flags in "
            "the server's args that change the model or its sampling; `rlvr doctor --job` tests the pair. "
            "If you expect such a gap, raise rollout.max_logprob_gap."
        )

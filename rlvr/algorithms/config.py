"""The `algorithm` section of the config, and what follows from it: which models learn, and from what data."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rlvr.types import Role
from rlvr.utils.settings import Section, Target

Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum", "constant"]
KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k3+"]

RELATIVE = ("grpo", "centered", "rloo", "gigpo", "didpo", "prime")
"""The estimators that compare the episodes of a group."""
LOSSES = ("ppo", "gspo", "cispo", "topr", "likelihood")
"""The built-in losses for rollouts and demonstrations."""
PREFERENCE_LOSSES = {
    "dpo": "pairs",
    "ipo": "pairs",
    "kto": "labels",
    "bradley_terry": "pairs",
    "cost": "costs",
}
"""The losses for preferences, each with the form in which it reads the data."""
SCALAR_LOSSES = ("bradley_terry", "cost")
"""They train a reward model or a cost model."""
REFERENCE_LOSSES = ("dpo", "ipo", "kto")
"""They are functions of the log-ratio to the starting model."""


class CriticConfig(Section):
    """The models that learn beside the policy: PPO's critics, or PRIME's process reward model."""

    model: str | None = None
    """What it starts from, such as a reward model with the policy's tokenizer. Left out, `model.name`."""
    cost_model: str | None = None
    """The same for the critic of costs."""
    lr: float | None = Field(default=1e-5, ge=0)
    """Its peak learning rate; null is `train.lr`. The other keys of `train` hold for it too."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Longer gradients are scaled down to this norm."""
    value_clip: float = Field(default=0.5, gt=0)
    """A value gains nothing by moving further than this in a step."""


class MultiplierConfig(Section):
    """The Lagrange multiplier that keeps the mean cost within `algorithm.cost_limit`."""

    start: float = Field(default=1.0, gt=0)
    """Its first value."""
    lr: float = Field(default=0.1, ge=0)
    """In each step its logarithm rises by this times itself times the excess of the cost."""
    max: float = Field(default=5.0, gt=0)
    """Its largest value."""
    window: int = Field(default=128, ge=1)
    """The cost is the mean of so many of the last episodes."""


class AlgorithmConfig(Section):
    """How rewards become a loss. docs/algorithms.md has the formulas."""

    source: Literal["rollouts", "demonstrations", "preferences"] = "rollouts"
    """What is learned from: the policy's own episodes, the data's replies, or its better and worse ones."""
    estimator: Target = Field(default={"_target_": "grpo"})
    """grpo, centered, rloo, reinforce, remax, positive, signed, gigpo, didpo, gae, prime, zero, or yours."""
    whiten: bool = False
    """Standardise the advantages over all the tokens of a step."""
    loss: Target = Field(default={"_target_": "ppo"})
    """ppo, gspo, cispo, topr, likelihood or your function; or dpo, ipo, kto, bradley_terry or cost."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float = Field(default=0.2, ge=0)
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: float | None = Field(default=3.0, gt=1)
    """In the `ppo` loss, the largest ratio that counts for a token with a negative advantage."""
    aggregation: Aggregation = "token_mean"
    """The mean over tokens; over episodes of their mean or their sum; or that over the length limit."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL to the starting model. At 0 no reference is loaded."""
    kl_in: Literal["loss", "reward"] = "loss"
    """In the reward, it takes one more forward pass of the policy."""
    kl_estimator: KlEstimator | None = None
    """Left out, k3 in the loss and k1 in the reward. With `+`, the gradient is that of k2."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """The weight of a bonus for the entropy of each token's whole distribution."""
    mismatch: Literal["truncate", "mask", "none"] = "truncate"
    """Weigh tokens by trainer over sampler probability; outside the bounds, clamp or zero the weight."""
    mismatch_level: Literal["token", "sequence"] = "token"
    """`sequence` clamps the product of an episode's weights, or masks by their geometric mean."""
    mismatch_min: float = Field(default=0.0, ge=0, le=1)
    """The smallest mismatch weight."""
    mismatch_max: float = Field(default=2.0, ge=1)
    """The largest mismatch weight."""
    mask_truncated: bool = False
    """Do not train on episodes that ended on a limit. Their rewards still shape the baseline."""
    overlong_tokens: int = Field(default=0, ge=0)
    """A reply's penalty grows over the last so many tokens of `rollout.max_new_tokens`."""
    overlong_penalty: float = Field(default=1.0, gt=0)
    """That penalty at the limit."""
    sampling_rounds: int = Field(default=1, ge=1)
    """Dynamic sampling: above 1, a step takes up to so many rollouts to find groups that have a spread."""
    spread_in: Literal["accuracy", "reward", "balance"] = "accuracy"
    """What must differ within a group. `balance` wants 20 to 80% right, and no reply cut off."""
    fill_up: bool = False
    """If `sampling_rounds` finds too few such groups, fill the step with others."""
    keep_share: float = Field(default=1.0, gt=0, le=1)
    """Train only on this share of the groups, those whose rewards vary most."""
    cost_limit: float | None = None
    """The most that the mean of `cost` may be. It makes PPO into PPO-Lagrangian."""
    beta: float = Field(default=0.1, gt=0)
    """In DPO, IPO, KTO and PRIME, the scale of the log-ratio to the starting model."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """In DPO, the share of pairs that are taken to be the wrong way round."""
    good_weight: float = Field(default=1.0, gt=0)
    """In KTO, the weight of good answers."""
    bad_weight: float = Field(default=1.0, gt=0)
    """In KTO, the weight of bad answers."""
    margin: float = 0.0
    """By how much a reward model is to prefer the better answer."""
    centering: float = Field(default=0.0, ge=0)
    """The weight of a reward model's penalty on the square of a pair's summed scores."""
    critic: CriticConfig = CriticConfig()
    multiplier: MultiplierConfig = MultiplierConfig()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """Refuse settings that are each valid, but do not work together."""
        self._check_loss()
        if self.source == "preferences" and (self.kl_coef or self.entropy_coef):
            raise ValueError("preference losses take no kl_coef or entropy_coef. Set algorithm.beta instead")
        if self.cost_limit is not None and "critic" not in self.other_roles:
            raise ValueError("cost_limit needs critics. Use algorithm=ppo_lagrangian")
        if self.loss["_target_"] == "gspo" and self.aggregation != "sequence_mean":
            raise ValueError("gspo has one ratio for each episode. Set algorithm.aggregation=sequence_mean")
        if self.kl_in == "loss" and self.kl_estimator == "k1" and self.kl_coef:
            raise ValueError("k1 in the loss has an expected gradient of 0. Use k1+, or kl_in=reward")
        if self.source != "rollouts" and (self.mismatch != "none" or self.kl_in == "reward"):
            raise ValueError(f"{self.source} have no sampler and no reward. Set mismatch=none and kl_in=loss")
        return self

    def _check_loss(self) -> None:
        """Refuse a loss that does not exist for this source, and keys under a built-in loss."""
        loss = self.loss["_target_"]
        on_preferences = self.source == "preferences"
        built_in = PREFERENCE_LOSSES if on_preferences else LOSSES

        if loss in built_in:
            if len(self.loss) > 1:
                raise ValueError(
                    f"the loss {loss} has no keys of its own. Set algorithm.clip_low and the like"
                )
            return

        is_import_path = "." in loss
        if on_preferences or not is_import_path:
            advice = "Give" if on_preferences else "Give an import path, or"
            names = ", ".join(built_in)
            raise ValueError(f"there is no loss {loss!r} for {self.source}. {advice} one of: {names}")

    @property
    def other_roles(self) -> list[Role]:
        """The models that learn beside the policy."""
        if self.source != "rollouts":
            return []

        estimator = self.estimator["_target_"]
        if estimator == "gae":
            return ["critic"] if self.cost_limit is None else ["critic", "cost_critic"]
        if estimator == "prime":
            return ["process"]
        return []

    @property
    def uses_rewards(self) -> bool:
        """Whether an RL run learns from rewards. With the estimator `zero`, the loop gives the signal."""
        return self.estimator["_target_"] != "zero"

    @property
    def form(self) -> str:
        """What the data is read as: `tasks`, `demonstrations`, `pairs`, `labels` or `costs`."""
        if self.source == "rollouts":
            return "tasks"
        if self.source == "demonstrations":
            return "demonstrations"
        return PREFERENCE_LOSSES[self.loss["_target_"]]

    def is_scalar(self, role: Role = "policy") -> bool:
        """Tell whether a model gives one number for each token, in place of logits."""
        return role in ("critic", "cost_critic") or self.loss["_target_"] in SCALAR_LOSSES

    @property
    def needs_reference(self) -> bool:
        """Whether training needs the starting model's log-probabilities."""
        return (
            bool(self.kl_coef) or "process" in self.other_roles or self.loss["_target_"] in REFERENCE_LOSSES
        )

    @property
    def kl_kind(self) -> KlEstimator:
        """The estimator of the KL, with the default filled in."""
        if self.kl_estimator:
            return self.kl_estimator
        return "k3" if self.kl_in == "loss" else "k1"

    @property
    def compares(self) -> str:
        """The first setting that needs several episodes in a group, for a message. Empty if none does."""
        estimator = self.estimator["_target_"]
        if estimator in RELATIVE:
            return f"algorithm.estimator={estimator}"
        if self.sampling_rounds > 1:
            return "algorithm.sampling_rounds"
        if self.keep_share < 1:
            return "algorithm.keep_share"
        return ""

"""The mixtures of experts that router replay serves. Nothing here imports torch: the launch asks it too."""

from typing import Literal

from rlvr.errors import RunError
from rlvr.models.fetch import ModelFiles

Scoring = Literal["softmax", "sigmoid"]

REPLAYED_FAMILIES: dict[str, Scoring] = {
    "deepseek_v3": "sigmoid",
    "glm4_moe": "sigmoid",
    "gpt_oss": "softmax",
    "mixtral": "softmax",
    "olmoe": "softmax",
    "qwen2_moe": "softmax",
    "qwen3_5_moe_text": "softmax",
    "qwen3_moe": "softmax",
    "qwen3_next": "softmax",
}
"""How each tested `model_type` turns a router's logits into the weights of the chosen experts."""


def check_replayable(model: ModelFiles) -> None:
    """Refuse router replay for a dense model, and for a family whose routers it does not know."""
    config = model.text_config
    family = config.get("model_type")
    if family in REPLAYED_FAMILIES:
        return
    if not any("expert" in key and value for key, value in config.items()):
        raise RunError(
            f"train.router_replay needs a mixture of experts, and {model.name} is dense. Unset it."
        )
    raise RunError(
        f"train.router_replay does not know the routers of {family} models, only those of "
        f"{', '.join(REPLAYED_FAMILIES)}. Unset it."
    )

"""The families of models that are trained on images, and whether a run's model is.

A family is listed once its loss and gradient on the token tree have matched plain transformers, in
`tests/training/test_vision.py`. Gemma 3 is not: the tokens of an image attend to each other both ways there.

A name is the `model_type` of a model's config. The launcher reads this file, so it imports no torch.
"""

from dataclasses import dataclass, field
from typing import Any

from rlvr.errors import RunError
from rlvr.models.config import ModelConfig

ALWAYS_WITH_TOWER = frozenset({"idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"})
"""transformers can load these only whole. SmolVLM is an `idefics3`."""
OPTIONAL_TOWER = frozenset({"qwen3_5", "qwen3_5_moe"})
"""These are loaded as their language model alone, unless `model.images` is set."""
VISION_FAMILIES = ALWAYS_WITH_TOWER | OPTIONAL_TOWER


@dataclass(frozen=True)
class Vision:
    """The settings of a model that is loaded with its vision tower."""

    processor_args: dict[str, Any] = field(default_factory=dict)
    """`model.processor_args`. The gateway, the engines and the trainer must all use the same."""


def vision_of(config: ModelConfig, family: str) -> Vision | None:
    """Return how a model of this family sees images in this run, or None if it does not."""
    if family in ALWAYS_WITH_TOWER or (config.images and family in OPTIONAL_TOWER):
        return Vision(config.processor_args)
    if config.images:
        raise RunError(f"model.images: {why_no_images(family)}")
    if config.processor_args:
        raise RunError(f"model.processor_args has no effect: {why_no_images(family)}")
    return None


def why_no_images(family: str) -> str:
    """Say why a model of this family, for which `vision_of` gave None, sees no images, and what to do."""
    if family in OPTIONAL_TOWER:
        return f"this {family} model is loaded without its vision tower. Set model.images=true."
    families = ", ".join(sorted(VISION_FAMILIES))
    return f"a {family} model cannot be given images. Choose one of these families: {families}."

"""Read a vision tower's sizes from its model's config.json. As in `shape`, only matrices are counted."""

from dataclasses import dataclass
from typing import Any

COLOURS = 3
IDEFICS_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 32,
}
QWEN_DEFAULTS = {
    "depth": 32,
    "embed_dim": 1280,
    "mlp_ratio": 4,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 0,
}
"""transformers' defaults, which published configs leave out."""


@dataclass(frozen=True)
class TowerShape:
    """The sizes of a vision tower with its projector."""

    parameters: int
    depth: int
    width: int
    mlp_width: int
    patches_per_token: int
    """How many of the tower's patches are merged into one token of the language model."""

    @classmethod
    def of(cls, config: dict[str, Any], text_width: int) -> "TowerShape":
        """Read the config.json of one of the `VISION_FAMILIES`. A size that it lacks raises `KeyError`."""
        if config["model_type"] == "idefics3":
            return _idefics(config, text_width)
        return _qwen(config, text_width)


def _idefics(config: dict[str, Any], text_width: int) -> TowerShape:
    """Describe SmolVLM's SigLIP tower, whose projector is one matrix."""
    tower = IDEFICS_DEFAULTS | config["vision_config"]
    depth = tower["num_hidden_layers"]
    width = tower["hidden_size"]
    mlp_width = tower["intermediate_size"]
    merged = config.get("scale_factor", 2) ** 2

    patch = COLOURS * tower["patch_size"] ** 2
    positions = (tower["image_size"] // tower["patch_size"]) ** 2
    blocks = depth * width * (4 * width + 2 * mlp_width)
    parameters = (patch + positions) * width + blocks + merged * width * text_width
    return TowerShape(parameters, depth, width, mlp_width, merged)


def _qwen(config: dict[str, Any], text_width: int) -> TowerShape:
    """Describe the tower of Qwen-VL or Qwen3.5, whose projector is an MLP."""
    family = config["model_type"]
    tower = QWEN_DEFAULTS | config["vision_config"]
    if family == "qwen2_vl":
        width = tower["embed_dim"]
        mlp_width = int(width * tower["mlp_ratio"])
    else:
        width = tower["hidden_size"]
        mlp_width = tower["intermediate_size"]
    merged = tower["spatial_merge_size"] ** 2

    patch = COLOURS * tower["temporal_patch_size"] * tower["patch_size"] ** 2
    mlp_matrices = 3 if family == "qwen2_5_vl" else 2
    blocks = tower["depth"] * width * (4 * width + mlp_matrices * mlp_width)
    # Qwen3-VL has one more projector for each depth at which it feeds the language model.
    projectors = 1 + len(tower.get("deepstack_visual_indexes") or [])
    projector = merged * width * (merged * width + text_width)
    parameters = (patch + tower["num_position_embeddings"]) * width + blocks + projectors * projector
    return TowerShape(parameters, tower["depth"], width, mlp_width, merged)

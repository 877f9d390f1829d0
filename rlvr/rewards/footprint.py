"""Estimate the memory of a reward model from its config. Nothing here imports torch."""

from dataclasses import dataclass

from rlvr.models.fetch import OLD_WEIGHTS, WEIGHTS, ModelFiles
from rlvr.models.shape import Shape, UnknownShapeError

BATCH_TOKENS = 8192
"""A group is scored in batches of so many tokens. A longer episode is a batch of its own."""


@dataclass(frozen=True)
class Footprint:
    """The memory that a reward model takes on its device, in bytes."""

    weights: int
    activations: int

    @classmethod
    def of(cls, files: ModelFiles, bytes_per_value: int, longest: int) -> "Footprint":
        """Size a sequence classifier.

        Args:
            files: The model's files. Only the config is needed for an architecture that we know.
            bytes_per_value: The size of the model's dtype.
            longest: The most tokens that an episode can have.
        """
        try:
            shape = Shape.read(files)
        except UnknownShapeError:
            # The files' size stands in. A dry run downloads no weights, so there this is 0.
            stored = list(files.folder.glob(WEIGHTS)) or list(files.folder.glob(OLD_WEIGHTS))
            return cls(weights=sum(file.stat().st_size for file in stored), activations=0)

        longest_row = min(longest, files.context or longest)
        tokens = max(BATCH_TOKENS, longest_row)

        # Without a gradient, one layer's activations exist at a time. Every layer caches keys and values.
        mlp_width = max(layer.mlp_width + layer.active_experts * layer.expert_width for layer in shape.layers)
        kv_cache = sum(layer.cached for layer in shape.layers)
        values_per_token = 6 * shape.width + 3 * mlp_width + kv_cache
        return cls(
            weights=bytes_per_value * shape.parameters(head=False),
            activations=bytes_per_value * tokens * values_per_token,
        )

    @property
    def total(self) -> int:
        """The bytes that the model holds while it scores."""
        return self.weights + self.activations

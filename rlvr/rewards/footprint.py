"""The memory of a reward model, by arithmetic on its config. Nothing here imports torch."""

from dataclasses import dataclass

from rlvr.models.fetch import OLD_WEIGHTS, WEIGHTS, ModelFiles
from rlvr.models.shape import Shape, UnknownShapeError

BATCH_TOKENS = 8192
"""A group is scored in batches of so many tokens. A longer episode is a batch of its own."""


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    activations: int

    @classmethod
    def of(cls, files: ModelFiles, number_bytes: int, longest: int) -> "Footprint":
        """Size a sequence classifier that scores episodes of up to `longest` tokens."""
        try:
            shape = Shape.read(files)
        except UnknownShapeError:
            # A dry run downloads no weights, so there this is 0.
            stored = list(files.folder.glob(WEIGHTS)) or list(files.folder.glob(OLD_WEIGHTS))
            return cls(sum(file.stat().st_size for file in stored), 0)
        tokens = max(BATCH_TOKENS, min(longest, files.context or longest))
        # Without a gradient, one layer's activations exist at a time. Every layer caches keys and values.
        inner = max(layer.mlp_width + layer.active_experts * layer.expert_width for layer in shape.layers)
        cached = sum(layer.cached for layer in shape.layers)
        per_token = 6 * shape.width + 3 * inner + cached
        return cls(number_bytes * shape.parameters(head=False), number_bytes * tokens * per_token)

    @property
    def total(self) -> int:
        """What it holds while it scores."""
        return self.weights + self.activations

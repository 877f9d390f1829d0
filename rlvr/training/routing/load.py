"""Count the tokens that each expert gets in an update."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlvr.models.experts import ExpertLayer, chosen_experts
from rlvr.types import Metrics


class ExpertLoad:
    """Hooks into a model's experts. The counts stay on the device, so no micro-batch waits for it."""

    def __init__(self, layers: list[ExpertLayer], device: torch.device) -> None:
        sizes = torch.tensor([layer.count for layer in layers])
        self._exists = torch.arange(int(sizes.max())) < sizes[:, None]
        """[layers, experts]. In a few families, some layers have fewer experts than others."""
        self.counts = torch.zeros(self._exists.shape, dtype=torch.int64, device=device)
        """[layers, experts]: the tokens so far."""
        self.is_counting = False

        for row, layer in enumerate(layers):
            layer.experts.register_forward_pre_hook(partial(self._count, row))  # pyright: ignore[reportAttributeAccessIssue] - torch's decorator hides the method's type

    @torch.compiler.disable  # Or each layer would be compiled anew for its row.
    def _count(self, row: int, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Add one layer's choices. `torch.bincount` would wait for the device, to learn its result's size."""
        chosen = chosen_experts(arguments)
        if not self.is_counting or chosen is None:
            return
        # An id past the last expert is one that computes nothing, as LongCat has them.
        computes = chosen < self.counts.shape[1]
        self.counts[row].index_add_(0, (chosen * computes).flatten(), computes.flatten().long())

    def metrics(self, counts: Tensor) -> Metrics:
        """Describe the [layers, experts] counts of all ranks. Without any token, there is nothing to say."""
        counts = counts.cpu().double()
        if not counts.sum(1).all():
            return {}
        mean = counts.sum(1) / self._exists.sum(1)
        return {
            "expert_imbalance": (counts.amax(1) / mean).mean().item(),
            "idle_expert_share": (counts[self._exists] == 0).double().mean().item(),
        }

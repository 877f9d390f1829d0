"""Find the layers of a transformers model that have a mixture of experts, and record what they choose.

Nearly every family has a block whose `experts` are called with the hidden states, [tokens, hidden_size], and
then the chosen experts, [tokens, top k]. So a hook on that module sees the choices, whoever made them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlvr.models.loading import decoder_layers

EXPERTS_IN_A_BYTE = 256


@dataclass(frozen=True)
class ExpertLayer:
    """One decoder layer's mixture of experts."""

    number: int
    """The layer's place among all decoder layers, the dense ones included."""
    experts: nn.Module
    count: int
    """The number of routed experts."""
    router: nn.Module | None
    """The module that chooses among them, if it has one of the usual names."""


def expert_layers(model: Any) -> list[ExpertLayer]:
    """Return a model's layers with experts, in order. A dense model has none."""
    found = []
    for number, layer in enumerate(decoder_layers(model)):
        for block in layer.modules():
            children = dict(block.named_children())
            experts = children.get("experts")
            if experts is None:
                continue
            stacked = [weight for weight in experts.parameters() if weight.dim() == 3]  # [experts, out, in]
            if stacked:
                router = children.get("gate", children.get("router"))
                found.append(ExpertLayer(number, experts, len(stacked[0]), router))
    return found


def chosen_experts(arguments: tuple[Any, ...]) -> Tensor | None:
    """Return the [tokens, top k] among the arguments of `experts`, or None if a family passes no such ids."""
    if len(arguments) < 2 or arguments[1].is_floating_point():
        return None
    return arguments[1].flatten(0, -2)


def _record_dtype(layers: list[ExpertLayer]) -> torch.dtype:
    """Return the smallest type that holds the number of any of these experts."""
    fits_a_byte = all(layer.count <= EXPERTS_IN_A_BYTE for layer in layers)
    return torch.uint8 if fits_a_byte else torch.int16


class ExpertRecorder:
    """Notes the experts that a model's tokens pass through."""

    def __init__(self, model: Any) -> None:
        self._layers = expert_layers(model)
        self._depth = len(decoder_layers(model))

    def run(self, compute: Callable[[], Tensor]) -> tuple[Tensor, np.ndarray]:
        """Call a function that runs the model once or more. This waits for the device.

        Returns:
            The function's result, and the [tokens, layers, top k] of all its passes, one after another.
        """
        dtype = _record_dtype(self._layers)
        by_layer: dict[int, list[Tensor]] = {layer.number: [] for layer in self._layers}

        def note(number: int, _: nn.Module, arguments: tuple[Any, ...]) -> None:
            chosen = chosen_experts(arguments)
            assert chosen is not None, "router replay is refused for such a family"
            by_layer[number].append(chosen.to(dtype))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.experts.register_forward_pre_hook(partial(note, layer.number)))
            result = compute()

        joined = {number: torch.cat(passes) for number, passes in by_layer.items()}
        dense = torch.zeros_like(joined[self._layers[0].number])
        record = torch.stack([joined.get(number, dense) for number in range(self._depth)], dim=1)
        return result, record.cpu().numpy()

"""Faster linear layers for decoding on a CPU.

A decoding step multiplies each weight by only a few rows, one for each sequence. Bringing the weight into
the kernel's layout then costs as much as the product itself, and these layers avoid doing that at each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_ONEDNN: Any = torch.ops.mkldnn

FEWEST_ROWS = 5
MOST_ROWS = 64
"""`FewRowsLinear` takes less than half the time at 16 to 32 rows, and stops paying near 100."""
TYPICAL_ROWS = 32
"""The batch size for which oneDNN chooses a layout. Other sizes work too."""


class FewRowsLinear(nn.Linear):
    """A linear layer for fp32 that puts the weight first in the product when there are few rows.

    MKL repacks the second operand on every call, so that should be the small one.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Turn [..., in_features] into [..., out_features]."""
        rows = input.numel() // self.in_features
        if not FEWEST_ROWS <= rows <= MOST_ROWS:
            return super().forward(input)

        transposed = self.weight @ input.reshape(-1, self.in_features).T  # [out_features, row]
        output = transposed.T.contiguous().view(*input.shape[:-1], -1)
        if self.bias is None:
            return output
        return output + self.bias


class PackedLinear(nn.Linear):
    """A linear layer for bf16 that keeps a second copy of its weight, already in oneDNN's layout."""

    packed: Tensor

    def forward(self, input: Tensor) -> Tensor:
        """Turn [..., in_features] into [..., out_features]."""
        # The last three arguments would describe an activation to fuse into the product.
        return _ONEDNN._linear_pointwise(input, self.packed, self.bias, "none", [], "")


@contextmanager
def fast_linears(model: nn.Module) -> Iterator[None]:
    """Use the faster layers in a model, where they help. Its weights must not change meanwhile.

    Only each layer's class is changed, so the names of the parameters and their ties stay as they are. The
    packed copies are freed afterwards, so that they take no room during an update.
    """
    can_pack = torch.backends.mkldnn.is_available() and _ONEDNN._is_mkldnn_bf16_supported()
    # A subclass of `nn.Linear` may have a `forward` of its own, so it is left alone.
    layers: list[Any] = [
        module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu
    ]
    try:
        for layer in layers:
            if layer.weight.dtype == torch.float32 and torch.backends.mkl.is_available():
                layer.__class__ = FewRowsLinear
            elif layer.weight.dtype == torch.bfloat16 and can_pack:
                layer.__class__ = PackedLinear
                layer.packed = _ONEDNN._reorder_linear_weight(layer.weight.detach(), TYPICAL_ROWS)
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            layer.packed = None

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

TYPICAL_ROWS = 32
"""The batch size for which oneDNN chooses a layout. Other sizes work too."""
MOST_FP32_ROWS = 256
"""With more rows, as in a prefill, torch's own fp32 product is faster than the one on packed weights."""


class PackedLinear(nn.Linear):
    """A linear layer that keeps a second copy of its weight, already in oneDNN's layout."""

    packed: Tensor

    def forward(self, input: Tensor) -> Tensor:
        """Turn [..., in_features] into [..., out_features]."""
        if input.dtype == torch.float32 and input.numel() > MOST_FP32_ROWS * self.in_features:
            return super().forward(input)
        # The last three arguments would describe an activation to fuse into the product.
        return _ONEDNN._linear_pointwise(input, self.packed, self.bias, "none", [], "")


@contextmanager
def fast_linears(model: nn.Module) -> Iterator[None]:
    """Use the faster layers in a model, where they help. Its weights must not change meanwhile.

    Only each layer's class is changed, so the names of the parameters and their ties stay as they are. The
    packed copies are freed afterwards, so that they take no room during an update.
    """
    dtypes = _packable_dtypes()
    # A subclass of `nn.Linear` may have a `forward` of its own, so it is left alone.
    layers: list[Any] = [
        module
        for module in model.modules()
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype in dtypes
    ]
    try:
        for layer in layers:
            layer.__class__ = PackedLinear
            layer.packed = _ONEDNN._reorder_linear_weight(layer.weight.detach(), TYPICAL_ROWS)
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            layer.packed = None


def _packable_dtypes() -> list[torch.dtype]:
    """Return the types whose weights are worth packing on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return []
    # In fp32, packing is known to beat MKL, which is torch's choice on x86. Others have not been timed.
    dtypes = [torch.float32] if torch.backends.mkl.is_available() else []
    if _ONEDNN._is_mkldnn_bf16_supported():
        dtypes.append(torch.bfloat16)
    return dtypes

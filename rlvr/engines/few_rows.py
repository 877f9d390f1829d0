"""Faster linear layers for decoding on a CPU, where laying the weight out costs as much as the product."""

from typing import Any

import torch
from torch import Tensor, nn

_ONEDNN: Any = torch.ops.mkldnn


class FewRowsLinear(nn.Linear):
    """For fp32: puts the weight first in the product when there are few rows.

    MKL repacks the second operand on every call. Keeping the weight out of that place takes less than
    half the time at 16 to 32 rows, and stops paying near 100.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer."""
        if not 4 < input.numel() // self.in_features <= 64:
            return super().forward(input)
        output = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        output = output.view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


class PackedLinear(nn.Linear):
    """For bf16: keeps a second copy of the weight, in oneDNN's layout."""

    packed: Tensor

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer."""
        return _ONEDNN._linear_pointwise(input, self.packed, self.bias, "none", [], "")


def speed_up_linears(model: nn.Module) -> None:
    """Change the class of a model's plain linear layers, where that helps. Call it after each load."""
    packs = torch.backends.mkldnn.is_available() and _ONEDNN._is_mkldnn_bf16_supported()
    for module in model.modules():
        if (
            not isinstance(module, nn.Linear)
            or type(module) not in (nn.Linear, PackedLinear)
            or not module.weight.is_cpu
        ):
            continue
        if module.weight.dtype == torch.float32 and torch.backends.mkl.is_available():
            module.__class__ = FewRowsLinear
        elif module.weight.dtype == torch.bfloat16 and packs:
            module.__class__ = PackedLinear
            module.packed = _ONEDNN._reorder_linear_weight(module.weight.detach(), 32)

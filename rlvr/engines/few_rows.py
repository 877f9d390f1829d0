"""Faster linear layers for decoding on a CPU."""

import torch
from torch import Tensor, nn


class FewRowsLinear(nn.Linear):
    """Puts the weight first in the product when there are few rows.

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


def speed_up_linears(model: nn.Module) -> None:
    """Turn a model's plain linear layers into `FewRowsLinear`, where MKL computes them."""
    for module in model.modules() if torch.backends.mkl.is_available() else ():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = FewRowsLinear

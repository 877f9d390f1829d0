"""Bring values to a device without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def on_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Make a tensor of an array or of nested lists, on a device. On a CPU it may share the array's memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor
    # A copy from memory that is not pinned would first wait for all the work that is queued on the GPU.
    return tensor.pin_memory().to(device, non_blocking=True)

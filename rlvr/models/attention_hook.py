"""Our own attention, plugged into transformers.

A model set to `HOOK` hands each layer's queries, keys and values to the `attend` function that its
caller passed to `forward`. The trainer passes a `TreeAttention`; the embedded engine, its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

HOOK = "rlvr"

Attend = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]
"""(query, key, value, scale, window) -> output. Tensors are [heads, tokens, width]."""


@torch.compiler.disable  # A compiled layer must not depend on the shape of a tree.
def _hook(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Serve one attention layer. Variants that change the scores are refused, never ignored."""
    for name, meaning in [("s_aux", "sinks"), ("softcap", "capped scores"), ("position_bias", "a bias")]:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention has {meaning}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = attend(query[0].to(value.dtype), key[0].to(value.dtype), value[0], scale, window)
    return output.transpose(0, 1)[None].contiguous(), None


def _window(*, local_size: int | None = None, **_: Any) -> int | None:
    """Stand in for a layer's mask with the size of its sliding window, which is all that `_hook` needs."""
    return local_size


# cuDNN plans anew for each shape, and here nearly every block and every decoded token has its own.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(HOOK, _hook)
AttentionMaskInterface.register(HOOK, _window)


def row_inputs(tokens: Tensor, positions: Tensor, attend: Attend) -> dict[str, Any]:
    """Return the arguments with which a hooked model reads tokens as a single row."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        "attention_mask": torch.ones_like(tokens)[None],  # or transformers looks for packed rows
        "use_cache": False,
        "attend": attend,
    }

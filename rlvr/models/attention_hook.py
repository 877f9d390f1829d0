"""Plug our own attention into a transformers model, without rewriting the model.

A model whose attention implementation is `HOOK` hands each layer's queries, keys and values to the `attend`
function that its caller passed to `forward`. The trainer passes a `TreeAttention`, and the embedded engine
its own. Importing this module registers the hook.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

HOOK = "rlvr"

UNSUPPORTED_OPTIONS = {"s_aux": "sinks", "softcap": "capped scores", "position_bias": "a bias"}
"""The arguments with which some models change the attention scores, and what they mean."""

Attend = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]
"""(query, key, value, scale, sliding window) -> output. Tensors are [heads, tokens, head_dim]."""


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
    """Compute one layer's attention with `attend`. An option that changes the scores is refused, not ignored.

    Args:
        module: The attention layer. transformers passes it, and it is not needed.
        query: [1, heads, tokens, head_dim]
        key: [1, key_heads, tokens, head_dim]
        value: [1, key_heads, tokens, head_dim]
        window: What `_window_as_mask` returned, where transformers would pass the mask.
        attend: The function that the model's caller passed to `forward`.
        scaling: The factor of the scores, if it is not 1 / sqrt(head_dim).
        **options: Whatever else the layer passes.

    Returns:
        The output [1, tokens, heads, head_dim], and None for the attention weights.
    """
    for name, meaning in UNSUPPORTED_OPTIONS.items():
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention has {meaning}")

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, the rotary embedding can leave queries and keys in fp32 while the values are bf16.
    query = query[0].to(value.dtype)
    key = key[0].to(value.dtype)
    output = attend(query, key, value[0], scale, window)
    return output.transpose(0, 1)[None].contiguous(), None


def _window_as_mask(*, local_size: int | None = None, **_: Any) -> int | None:
    """Stand in for a layer's mask with the size of its sliding window, which is all that `_hook` needs."""
    return local_size


# cuDNN plans anew for each shape, and here nearly every block and every decoded token has its own.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(HOOK, _hook)
AttentionMaskInterface.register(HOOK, _window_as_mask)


def row_inputs(tokens: Tensor, positions: Tensor, attend: Attend) -> dict[str, Any]:
    """Return the arguments of `forward` with which a hooked model reads tokens as a batch of one row.

    Args:
        tokens: The token ids, [tokens].
        positions: Each token's position in its own sequence, [tokens].
        attend: Computes attention, and so decides which tokens see which.
    """
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Without a mask, transformers would look for packed sequences in the positions.
        "attention_mask": torch.ones_like(tokens)[None],
        "use_cache": False,
        "attend": attend,
    }

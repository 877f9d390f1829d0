"""Plug our own attention into a transformers model, without rewriting the model.

A model whose attention implementation is `HOOK` hands each layer's queries, keys and values to the `attend`
function that its caller passed to `forward`. The trainer passes a `TreeAttention`, and the embedded engine
its own. Importing this module registers the hook.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rlvr.models.vision_families import VISION_FAMILIES

HOOK = "rlvr"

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
    sinks_and_caps: bool = False,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention with `attend`. What that cannot apply is refused, not ignored.

    Args:
        module: The attention layer. transformers passes it, and it is not needed.
        query: [1, heads, tokens, head_dim]
        key: [1, key_heads, tokens, head_dim]
        value: [1, key_heads, tokens, head_dim]
        window: What `_window_as_mask` returned, where transformers would pass the mask.
        attend: The function that the model's caller passed to `forward`.
        sinks_and_caps: Whether `attend` also takes `sinks` and `cap`. It comes from the model's caller too.
        scaling: The factor of the scores, if it is not 1 / sqrt(head_dim).
        s_aux: [heads], the layer's attention sinks.
        softcap: The soft limit of the layer's scores.
        position_bias: What the layer adds to its scores.
        **options: Whatever else the layer passes.

    Returns:
        The output [1, tokens, heads, head_dim], and None for the attention weights.
    """
    if position_bias is not None:
        raise NotImplementedError("its attention has a bias")
    if s_aux is not None or softcap is not None:
        if not sinks_and_caps:
            raise NotImplementedError(f"its attention has {'capped scores' if softcap else 'sinks'}")
        with_options: Callable[..., Tensor] = attend
        attend = partial(with_options, sinks=s_aux, cap=softcap)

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


def set_attention(model: Any, implementation: str) -> None:
    """Set the attention of a model's language model. A vision tower keeps its own."""
    has_tower = model.config.model_type in VISION_FAMILIES
    model.set_attn_implementation({"text_config": implementation} if has_tower else implementation)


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

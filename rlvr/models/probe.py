"""Check a fast path against the model's own forward pass before trusting it.

A fast path can be silently wrong for a family of models. So each is run on a few tokens at start-up, and
is used only if it gives the logits that transformers does.
"""

import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rlvr.errors import first_line
from rlvr.models.attention_hook import HOOK, set_attention
from rlvr.models.hardware import is_out_of_memory

FP32_TOLERANCE = 1e-4
"""The largest error of a fast path's logits, relative to their spread."""
BF16_TOLERANCE = 0.2
"""The same in bf16, where rounding alone can move the logits this much."""


def probe_tokens(model: Any, *lengths: int) -> list[list[int]]:
    """Return arbitrary token sequences of these lengths, which are the same at every call."""
    rng = random.Random(0)
    vocabulary = range(model.get_input_embeddings().weight.shape[0])
    return [rng.choices(vocabulary, k=length) for length in lengths]


def own_logits(model: Any, tokens: list[int]) -> Tensor:
    """Return the logits [tokens, vocabulary] of the model's own forward pass on one sequence."""
    input_ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=input_ids, use_cache=False).logits[0]


def objection(model: Any, expected: Tensor, compute: Callable[[], Tensor]) -> str | None:
    """Run a fast path, and say why it cannot be used for this model.

    Args:
        model: The model, whose type sets the tolerance.
        expected: The logits [..., vocabulary] of the model's own forward pass.
        compute: Returns the same logits by the fast path.

    Returns:
        The error that it raised or how far off it is, or None if it gives the expected logits.
    """
    try:
        actual = compute().float()
    except Exception as error:
        if is_out_of_memory(error):  # This says nothing about the fast path.
            raise
        if isinstance(error, NotImplementedError) and str(error):
            return str(error)
        return first_line(error)

    expected = expected.float()
    # Adding a constant to a token's logits changes no probability, so their mean is no part of the scale.
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    relative_error = (actual - expected).norm() / spread

    tolerance = FP32_TOLERANCE if model.dtype == torch.float32 else BF16_TOLERANCE
    if relative_error <= tolerance:
        return None
    return f"its logits would be off by {relative_error:.2%}"


def layer_types(model: Any) -> list[str]:
    """Return the type of each layer, if the model's config lists them."""
    return list(getattr(model.config.get_text_config(), "layer_types", None) or [])


def try_hook(
    model: Any, expected: Tensor, compute: Callable[[], Tensor], other_layers: Iterable[str] = ()
) -> str | None:
    """Switch a model to our attention hook, if its logits stay the same with it.

    Args:
        model: The model to switch, in place.
        expected: The logits [..., vocabulary] of the model's own forward pass.
        compute: Returns the same logits through the hook.
        other_layers: The types of layer that `compute` serves, beside attention.

    Returns:
        None if the model now uses the hook. Otherwise the reason, and the model keeps its own attention.
    """
    # A short probe could miss attention in long chunks, or a weak recurrence, so the config rules those out.
    unsupported = set(layer_types(model)) - {"full_attention", "sliding_attention", *other_layers}
    if unsupported:
        return f"it has layers of type {', '.join(sorted(unsupported))}"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"

    original = model.config._attn_implementation
    set_attention(model, HOOK)
    reason = objection(model, expected, compute)
    if reason:
        set_attention(model, original)
    return reason

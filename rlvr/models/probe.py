"""Check a fast path against the model's own forward pass before trusting it."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlvr.errors import first_line
from rlvr.models.attention_hook import HOOK
from rlvr.models.hardware import is_out_of_memory


def probe_tokens(model: Any, *lengths: int) -> list[list[int]]:
    """Make fixed, arbitrary token sequences."""
    rng, vocabulary = random.Random(0), range(model.get_input_embeddings().weight.shape[0])
    return [rng.choices(vocabulary, k=length) for length in lengths]


def own_logits(model: Any, tokens: list[int]) -> Tensor:
    """Return the logits of the model's own forward pass on one sequence."""
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]


def objection(model: Any, expected: Tensor, compute: Callable[[], Tensor]) -> str | None:
    """Say why `compute` does not give the expected logits, or return None if it does."""
    try:
        actual = compute().float()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, NotImplementedError) and str(error):
            return str(error)
        return first_line(error)
    expected = expected.float()
    error = (actual - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm()
    if error <= (1e-4 if model.dtype == torch.float32 else 0.2):  # rounding alone moves bf16 this much
        return None
    return f"its logits would be off by {error:.2%}"


def try_hook(model: Any, expected: Tensor, compute: Callable[[], Tensor]) -> str | None:
    """Switch a model to the attention hook if `compute` is right with it, or say why not.

    What a short probe could miss, such as a long chunk or a weak recurrence, is ruled out by config.
    """
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    original = model.config._attn_implementation
    model.set_attn_implementation(HOOK)
    if reason := objection(model, expected, compute):
        model.set_attn_implementation(original)
    return reason

"""Plug our own recurrence into a transformers model, without rewriting the model.

A gated delta net, as in Qwen3.5, passes information between tokens in only two functions: a short causal
convolution, and the delta rule. transformers keeps them apart from the layer, so that kernels can replace
them, and hands them the keyword arguments of the model's `forward`.

After `hook_recurrence`, those two functions defer to the `recurrence` that the model's caller passed. Without
that argument they do what they did, so other models of the same family in this process are not affected.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

DeltaKernel = Callable[..., tuple[Tensor, Tensor | None]]
"""flash-linear-attention's `chunk_gated_delta_rule`, or transformers' copy of it in plain torch."""


class Recurrence(Protocol):
    """Decides which tokens of a row come before which, in the recurrent layers."""

    def convolve(self, convolution: Callable[[Tensor], Tensor], inputs: Tensor, width: int) -> Tensor:
        """Apply a causal `convolution` over `width` tokens. All tensors are [tokens, channels]."""
        ...

    def delta_rule(self, kernel: DeltaKernel, *operands: Tensor) -> Tensor:
        """Apply the delta rule to (query, key, value, log of the decay, beta), each [tokens, heads, ...]."""
        ...


def hook_recurrence(model: nn.Module) -> None:
    """Wrap the convolution and the delta rule of a model's family, if it has any."""
    wrappers = {"causal_conv1d_forward": _convolve, "torch_chunk_gated_delta_rule": _delta_rule}
    # A layer looks these functions up in the file that defines it.
    files = {sys.modules[type(module).__module__] for module in model.modules()}
    for file in files:
        for name, wrapper in wrappers.items():
            function = vars(file).get(name)
            is_wrapped = isinstance(function, partial) and function.func is wrapper
            if function and not is_wrapped:
                setattr(file, name, partial(wrapper, function))


@torch.compiler.disable  # A compiled layer must not depend on the shape of a tree.
def _convolve(
    original: Callable[..., Tensor],
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    *arguments: Any,
    recurrence: Recurrence | None = None,
    **options: Any,
) -> Tensor:
    """Stand in for transformers' convolution, whose input and output are [rows, channels, tokens]."""
    if recurrence is None:
        return original(conv1d, hidden_states, *arguments, **options)

    def convolution(inputs: Tensor) -> Tensor:
        return original(conv1d, inputs.T[None], *arguments, **options)[0].T

    return recurrence.convolve(convolution, hidden_states[0].T, conv1d.kernel_size[0]).T[None]


@torch.compiler.disable
def _delta_rule(
    original: DeltaKernel, *operands: Tensor, recurrence: Recurrence | None = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Stand in for transformers' delta rule, whose operands and output are [rows, tokens, heads, ...]."""
    if recurrence is None:
        return original(*operands, **options)

    operands = (*operands, options["g"], options["beta"])
    kernel = partial(original, use_qk_l2norm_in_kernel=options.get("use_qk_l2norm_in_kernel", False))
    output = recurrence.delta_rule(kernel, *(operand[0] for operand in operands))
    return output[None], None

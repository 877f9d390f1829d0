"""Serve a hybrid model's recurrent layers on a token tree."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from rlvr.models.recurrence_hook import DeltaKernel
from rlvr.training.context import Context
from rlvr.training.packing import Tree
from rlvr.training.recurrence.check import DeltaLayer
from rlvr.training.recurrence.convolution import TreeConvolution
from rlvr.training.recurrence.delta_rule import TreeDeltaRule

RECURRENT_LAYERS = ("linear_attention", "conv")
"""transformers' names for the types of layer that may consist of a convolution and the delta rule."""


class TreeRecurrence:
    """The recurrence of one forward pass over one tree, which layers call through `recurrence_hook`.

    What is worked out from the tree is made when a layer first needs it, and serves all the layers.

    Args:
        tree: The tokens of the forward pass.
        context: The ranks that share those tokens. The layers pass only this rank's slice.
        varlen: Whether the delta rule's kernel takes sequences end to end; see `check_kernels`.
    """

    def __init__(self, tree: Tree, context: Context, *, varlen: bool) -> None:
        self._tree = tree
        self._context = context
        self._varlen = varlen
        self._convolutions: dict[int, TreeConvolution] = {}

        self._convolved = 0
        """How many convolutions have been applied."""
        self.delta_layers: list[DeltaLayer] = []
        """The layers that have applied the delta rule so far, whose kernel is checked at start-up."""

    def convolve(self, convolution: Callable[[Tensor], Tensor], inputs: Tensor, width: int) -> Tensor:
        """Apply a causal `convolution` over `width` tokens. All tensors are [tokens, channels]."""
        self._convolved += 1
        if width not in self._convolutions:
            self._convolutions[width] = TreeConvolution(self._tree, width, self._context)
        return self._convolutions[width](convolution, inputs)

    def delta_rule(self, kernel: DeltaKernel, *operands: Tensor) -> Tensor:
        """Apply the delta rule. The arguments and the result are those of `TreeDeltaRule`."""
        _, key, value, *_ = operands
        self.delta_layers.append(DeltaLayer(kernel, *key.shape[1:], *value.shape[1:]))

        # Heads do not meet in the delta rule, so ranks can exchange them as they do for attention.
        context = self._context
        output = self._delta_rule(kernel, *map(context.split_heads, operands))
        return context.split_tokens(output)

    @cached_property
    def _delta_rule(self) -> TreeDeltaRule:
        """The calls of the delta rule's kernel, planned when a layer first needs them."""
        return TreeDeltaRule(self._tree, self._context.device, varlen=self._varlen)

    def check_served(self, layer_types: list[str]) -> None:
        """After a forward pass, raise `NotImplementedError` if a recurrent layer has gone its own way.

        Mamba's layers have the same type and the same convolution, but another recurrence. With a state that
        fades quickly, a comparison of logits might not show that it ran from one branch into the next.
        """
        recurrent_layers = sum(layer_types.count(name) for name in RECURRENT_LAYERS)
        all_applied_the_rule = len(self.delta_layers) == layer_types.count("linear_attention")
        # A convolution in a layer that the config does not list may belong to any recurrence.
        is_unexplained = self._convolved > 0 and recurrent_layers == 0
        if not all_applied_the_rule or self._convolved < recurrent_layers or is_unexplained:
            raise NotImplementedError("its recurrent layers are not gated delta nets")

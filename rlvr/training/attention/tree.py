"""Choose the fastest attention kernel that can serve each layer."""

from functools import cached_property

import torch
from torch import Tensor

from rlvr.algorithms.tensors import on_device
from rlvr.training.attention.blocks import BlockAttention
from rlvr.training.attention.flex import TILE, AttentionShape, FlexAttention
from rlvr.training.attention.segments import SegmentAttention
from rlvr.training.packing import Tree


class TreeAttention:
    """The attention of one forward pass over one tree, which every layer calls through transformers' hook.

    What a kernel works out from the tree is made once, and serves all the layers.

    Args:
        tree: The tokens of the forward pass.
        device: Where the model computes.
        flex: Whether FlexAttention has passed its check for this model; see `flex_works`.
    """

    def __init__(self, tree: Tree, device: torch.device, *, flex: bool = False) -> None:
        self._tree = tree
        self._device = device
        self._longest_path = int(tree.positions.max()) + 1

        self.tokens = on_device(tree.tokens, device)
        """[tokens]: the model's `input_ids`."""
        self.positions = on_device(tree.positions, device)
        """[tokens]: the model's `position_ids`."""
        self.shapes: set[AttentionShape] = set()
        """The shapes that the layers have used so far, for which FlexAttention is checked at start-up."""

        # A tree of one or two tiles has next to nothing for FlexAttention to skip.
        self._flex = None
        if flex and len(tree.tokens) > 2 * TILE:
            self._flex = FlexAttention(tree, device)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        *,
        sinks: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Compute one layer's attention.

        Args:
            query: [heads, tokens, head_dim]
            key: [kv_heads, tokens, head_dim]
            value: [kv_heads, tokens, value_dim]
            scale: The factor of the scores, before the softmax.
            window: The size of the layer's sliding window, or None if it has none.
            sinks: [heads], a score that joins each query's softmax but has no value, as in gpt-oss.
            cap: The scores become `cap * tanh(score / cap)`, as in Gemma 2.

        Returns:
            [heads, tokens, value_dim]
        """
        operands = tuple((len(operand), operand.shape[-1]) for operand in (query, key, value))
        self.shapes.add(AttentionShape(operands, has_sinks=sinks is not None, cap=cap))

        # Only blocks can apply a window. But one that spans the longest path hides nothing.
        if window is not None and window >= self._longest_path:
            window = None
        if window is None and self._flex:
            return self._flex(query, key, value, scale, sinks=sinks, cap=cap)
        # The CPU's flash kernel takes only keys and values of one size, and cannot change a score.
        if window is None and cap is None and query.is_cpu and key.shape == value.shape:
            return self._segments(query, key, value, scale, sinks=sinks)
        return self._blocks(query, key, value, scale, window, sinks=sinks, cap=cap)

    @cached_property
    def _segments(self) -> SegmentAttention:
        """The CPU's kernel, prepared when a layer first needs it."""
        return SegmentAttention(self._tree)

    @cached_property
    def _blocks(self) -> BlockAttention:
        """The general kernel, prepared when a layer first needs it."""
        return BlockAttention(self._tree, self._device)

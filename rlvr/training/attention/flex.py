"""Tree attention on a GPU, as one FlexAttention kernel that skips the tiles in which nothing is seen."""

import logging
import random
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from rlvr.algorithms.tensors import on_device
from rlvr.errors import first_line
from rlvr.models.hardware import Hardware, compiled
from rlvr.training.attention.blocks import Blocks
from rlvr.training.packing import Tree

log = logging.getLogger(__name__)

TILE = 128
NARROWEST_HEAD = 16
"""Triton multiplies no narrower matrices."""
KERNEL_OPTIONS = {"IS_DIVISIBLE": True}
"""Compiled for any length, the kernel checks bounds in its inner loop unless it is promised whole tiles."""

Shape = tuple[tuple[int, int], ...]
"""The heads and the width of the queries, the keys and the values."""


class Flex:
    """Attention over one tree, which is padded to whole tiles."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._length = len(tree.ends)
        self._padding = -self._length % TILE
        padded_length = self._length + self._padding

        # Each token of the padding is a root without descendants: it sees itself, and no other sees it.
        ends = np.concatenate([tree.ends, np.arange(self._length, padded_length) + 1])
        ends_on_device = on_device(ends, device, torch.int32)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends_on_device[key])

        # The kernel applies `sees` only in partial tiles. Both tables are [tile of queries, tile of keys].
        key_ends = ends.reshape(-1, TILE)
        first_query = np.arange(0, padded_length, TILE)[:, None]
        first_key = first_query.T
        full = (first_query > first_key) & (key_ends.min(1) >= first_query + TILE)
        partial = (first_query >= first_key) & (key_ends.max(1) > first_query) & ~full

        self.mask = BlockMask.from_kv_blocks(
            *_listed(partial, device),
            *_listed(full, device),
            mask_mod=sees,
            seq_lengths=(padded_length, padded_length),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend for one layer. The operands and the result are [heads, tokens, width]."""
        output = _kernel()(
            self._padded(query),
            self._padded(key),
            self._padded(value),
            block_mask=self.mask,
            scale=scale,
            enable_gqa=True,
            kernel_options=KERNEL_OPTIONS,
        )
        # Cut token by token, so that the gradient too arrives in the kernel's layout.
        return output.squeeze(0).transpose(0, 1)[: self._length].transpose(0, 1)

    def _padded(self, operand: Tensor) -> Tensor:
        """Turn [heads, tokens, width] into [1, heads, padded tokens, width], stored token by token.

        The output gets the same layout, which is the one that the layer's next projection reads. So it
        is neither copied nor kept twice for the backward pass.
        """
        by_token = pad(operand.transpose(0, 1), (0, 0, 0, 0, 0, self._padding)).contiguous()
        return by_token[None].transpose(1, 2)


def _listed(chosen: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Give a table of tiles as `BlockMask` takes it: each row's count, and its columns, the chosen first."""
    counts = on_device(chosen.sum(1), device, torch.int32)
    columns = on_device(np.argsort(~chosen, 1, kind="stable"), device, torch.int32)
    return counts[None, None], columns[None, None]


@cache
def _kernel() -> Callable[..., Any]:
    """Compile once."""
    return compiled(flex_attention)


def flex_works(shapes: Iterable[Shape], hardware: Hardware) -> bool:
    """Compile the kernel for a model's shapes, and tell whether both passes agree with `Blocks`."""
    tokens = random.Random(0).sample(range(1000), 700)
    tree = Tree.of([tokens[:400], tokens[:300] + tokens[400:600], tokens[600:]])
    try:
        for shape in shapes:
            if min(width for _, width in shape) < NARROWEST_HEAD:
                log.debug("Attention runs in blocks: the heads are too narrow for FlexAttention.")
                return False
            _compare_with_blocks(tree, shape, hardware)
    except Exception as error:
        log.warning(f"Attention runs in blocks, which is slower: FlexAttention failed ({first_line(error)}).")
        return False
    return True


def _compare_with_blocks(tree: Tree, shape: Shape, hardware: Hardware) -> None:
    """Raise an error unless the outputs, with and without gradients, and the gradients are close."""
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(heads, len(tree.ends), width, generator=generator) for heads, width in shape]
    operands = [operand.to(hardware.device, hardware.dtype).requires_grad_() for operand in operands]
    query, key, value = operands
    scale = query.shape[-1] ** -0.5  # The scale is compiled in, and this is nearly every model's.

    flex = Flex(tree, hardware.device)
    with hardware.autocast():
        expected = Blocks(tree, hardware.device)(query, key, value, scale, None)
        output = flex(query, key, value, scale)
        with torch.no_grad():  # Scoring has a kernel of its own.
            scored = flex(query, key, value, scale)

    gradients = torch.autograd.grad(output.square().sum(), operands)
    expected_gradients = torch.autograd.grad(expected.square().sum(), operands)
    pairs = [(output, expected), (scored, expected), *zip(gradients, expected_gradients, strict=True)]
    if not all((ours - theirs).norm() <= 0.03 * theirs.norm() for ours, theirs in pairs):
        raise ValueError("its results differ")

"""Tree attention on a GPU, as one FlexAttention kernel that skips the tiles in which nothing is seen.

The kernel is compiled on the user's machine, where that may fail. So it is used only after `flex_works` has
compared it with attention in blocks.
"""

import logging
import random
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from rlvr.algorithms.tensors import on_device
from rlvr.errors import first_line
from rlvr.models.hardware import Hardware, compiled
from rlvr.training.attention.blocks import BlockAttention
from rlvr.training.packing import Tree

log = logging.getLogger(__name__)

TILE = 128
"""The mask is cut into squares of so many queries and keys. This is the default block size of `BlockMask`."""
MIN_HEAD_DIM = 16
"""Triton multiplies no narrower matrices."""
KERNEL_OPTIONS = {"IS_DIVISIBLE": True}
"""Compiled for any length, the kernel checks bounds in its inner loop unless it is promised whole tiles."""
TOLERANCE = 0.03
"""The relative error that the start-up check allows. It may run in bf16."""


class AttentionShape(NamedTuple):
    """What a layer's kernel is compiled for."""

    operands: tuple[tuple[int, int], ...]
    """The number of heads and the size of each, for the queries, the keys and the values."""
    has_sinks: bool = False
    cap: float | None = None


class FlexAttention:
    """Attention over one tree, which is padded to whole tiles. It cannot apply a sliding window."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._length = len(tree.ends)
        ends = tree.padded(TILE).ends
        padded_length = len(ends)
        self._padding = padded_length - self._length
        ends_on_device = on_device(ends, device, torch.int32)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends_on_device[key])

        # torch's `create_block_mask` would find the tiles by calling `sees` on every pair of tokens.
        partial_tiles, full_tiles = _classify_tiles(ends)
        self.mask = BlockMask.from_kv_blocks(
            *_counts_and_indices(partial_tiles, device),
            *_counts_and_indices(full_tiles, device),
            mask_mod=sees,
            seq_lengths=(padded_length, padded_length),
        )

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        *,
        sinks: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Compute one layer's attention. The arguments and the result are those of `TreeAttention`."""
        attend = partial(
            _kernel(),
            self._padded(query),
            self._padded(key),
            self._padded(value),
            score_mod=None if cap is None else _capping(cap, query.device),
            block_mask=self.mask,
            scale=scale,
            enable_gqa=True,
            kernel_options=KERNEL_OPTIONS,
        )
        if sinks is None:
            output = attend()
        else:
            # A sink takes a share of the softmax and adds no value. The keys keep the rest.
            output, statistics = attend(return_aux=AuxRequest(lse=True))
            share_of_keys = (statistics.lse - sinks[:, None]).sigmoid()  # [1, heads, padded tokens]
            output = output * share_of_keys[..., None].to(output.dtype)

        # The padding is cut off token by token, so that the gradient too arrives in the kernel's layout.
        by_token = output.squeeze(0).transpose(0, 1)  # [padded tokens, heads, value_dim]
        return by_token[: self._length].transpose(0, 1)

    def _padded(self, operand: Tensor) -> Tensor:
        """Turn [heads, tokens, dim] into [1, heads, padded tokens, dim], stored token by token.

        The output gets the same layout, which is the one that the layer's next projection reads. So it
        is neither copied nor kept twice for the backward pass.
        """
        by_token = pad(operand.transpose(0, 1), (0, 0, 0, 0, 0, self._padding)).contiguous()
        return by_token[None].transpose(1, 2)


@cache
def _capping(cap: float, device: torch.device) -> Callable[..., Tensor]:
    """Return the `score_mod` that keeps scores softly between `-cap` and `cap`."""
    # A tensor is an input of the kernel. Compiled with dynamic shapes, a Python float would become a symbol.
    limit = torch.tensor(cap, dtype=torch.float32, device=device)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (score / limit).tanh() * limit

    return capped


def _classify_tiles(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the tiles in which some queries see some keys, and those in which all see all.

    The kernel evaluates the mask only in the first kind, and skips the tiles that are of neither.

    Args:
        ends: [padded tokens], as in `Tree`.

    Returns:
        The partial tiles and the full ones, each as booleans of [tiles of queries, tiles of keys].
    """
    key_ends = ends.reshape(-1, TILE)  # [tiles of keys, TILE]
    first_query = np.arange(0, len(ends), TILE)[:, None]  # [tiles of queries, 1]
    first_key = first_query.T  # [1, tiles of keys]

    # All the keys come before the first query, and the descendants of each reach to the last query.
    full = (first_query > first_key) & (key_ends.min(1) >= first_query + TILE)
    # The keys do not come after the queries, and the descendants of at least one reach the first query.
    seen = (first_query >= first_key) & (key_ends.max(1) > first_query)
    return seen & ~full, full


def _counts_and_indices(tiles: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Turn booleans of [tiles of queries, tiles of keys] into the form that `BlockMask` takes.

    Returns:
        Each row's number of chosen tiles, [1, 1, tiles of queries], and its columns with the chosen first,
        [1, 1, tiles of queries, tiles of keys]. The leading ones stand for any batch entry and any head.
    """
    counts = on_device(tiles.sum(1), device, torch.int32)
    indices = on_device(np.argsort(~tiles, 1, kind="stable"), device, torch.int32)
    return counts[None, None], indices[None, None]


@cache
def _kernel() -> Callable[..., Any]:
    """Return the compiled kernel. Uncompiled, `flex_attention` would make the whole matrix of scores."""
    return compiled(flex_attention)


def flex_works(shapes: Iterable[AttentionShape], hardware: Hardware) -> bool:
    """Compile the kernel for a model's shapes, and tell whether both passes agree with `BlockAttention`."""
    # Two branches and a second root, over several tiles and not ending on the border of one.
    tokens = random.Random(0).sample(range(1000), 700)
    tree = Tree.of([tokens[:400], tokens[:300] + tokens[400:600], tokens[600:]])

    try:
        for shape in shapes:
            if min(head_dim for _, head_dim in shape.operands) < MIN_HEAD_DIM:
                log.debug("Attention runs in blocks: the heads are too narrow for FlexAttention.")
                return False
            _compare_with_blocks(tree, shape, hardware)
    except Exception as error:
        log.warning(f"Attention runs in blocks, which is slower: FlexAttention failed ({first_line(error)}).")
        return False
    return True


def _compare_with_blocks(tree: Tree, shape: AttentionShape, hardware: Hardware) -> None:
    """Raise an error unless the outputs, with and without gradients, and the gradients are close."""
    generator = torch.Generator().manual_seed(0)  # The run's own random state stays untouched.
    operands = []
    for heads, head_dim in shape.operands:
        operand = torch.randn(heads, len(tree.ends), head_dim, generator=generator)
        operands.append(operand.to(hardware.device, hardware.dtype).requires_grad_())
    query, key, value = operands
    options: dict[str, Any] = {"cap": shape.cap}
    if shape.has_sinks:
        # These are about as large as the keys' log-sum-exp, so that they take a real share.
        sinks = 5 + torch.randn(len(query), generator=generator)
        options["sinks"] = sinks.to(hardware.device).requires_grad_()
        operands.append(options["sinks"])
    # The scale is compiled in. With nearly every model's, the first update need not compile again.
    scale = query.shape[-1] ** -0.5

    flex = FlexAttention(tree, hardware.device)
    with hardware.autocast():
        expected_output = BlockAttention(tree, hardware.device)(query, key, value, scale, None, **options)
        output = flex(query, key, value, scale, **options)
        with torch.no_grad():  # Without gradients, torch compiles another kernel.
            no_grad_output = flex(query, key, value, scale, **options)

    gradients = torch.autograd.grad(output.square().sum(), operands)
    expected_gradients = torch.autograd.grad(expected_output.square().sum(), operands)

    pairs = [(output, expected_output), (no_grad_output, expected_output)]
    pairs += zip(gradients, expected_gradients, strict=True)
    for actual, expected in pairs:
        close = (actual - expected).norm() <= TOLERANCE * expected.norm()
        if not close:  # NaN is not close either.
            raise ValueError("its results differ")

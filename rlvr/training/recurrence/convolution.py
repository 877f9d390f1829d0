"""A short causal convolution over a token tree, in one call of the model's own kernel.

The kernel takes the tokens before each one in the row to be its past. That is wrong where a branch starts, so
the branch's nearest ancestors are copied in front of it, and their outputs are dropped again. With a width of
3, the tree of `a b c`, `a b d` and `e` is convolved as:

    0 0 a b c   a b d   0 0 e
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from rlvr.algorithms.tensors import on_device
from rlvr.training.context import Context
from rlvr.training.packing import Tree


class TreeConvolution:
    """The convolutions of one width over one tree, or over this rank's slice of it."""

    def __init__(self, tree: Tree, width: int, context: Context) -> None:
        parents = tree.parents()
        length = len(parents)
        rows = [_with_ancestors(parents, tokens, width - 1) for tokens in context.slices(length)]

        # A slice's first branch has its ancestors on other ranks. For the zeros, any token will do here.
        self._fetch = context.fetcher(length, [np.maximum(row, 0) for row, _ in rows])
        row, places = rows[context.rank]
        self._zeros = on_device(np.flatnonzero(row < 0), context.device)
        self._places = on_device(places, context.device)

    def __call__(self, convolution: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Apply a convolution along the tree's paths. All tensors are [tokens, channels]."""
        row = self._fetch(inputs).index_fill_(0, self._zeros, 0)
        return convolution(row).index_select(0, self._places)


def _with_ancestors(parents: np.ndarray, tokens: range, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Put `count` ancestors in front of each of some tokens that does not follow its parent.

    Returns:
        The new row, as indices into the tree with -1 for a zero; and where each of `tokens` is in it.
    """
    indices = np.arange(tokens.start, tokens.stop)
    starts_branch = parents[indices] != indices - 1
    starts_branch[0] = True
    places = np.arange(len(indices)) + count * np.cumsum(starts_branch)

    row = np.empty(places[-1] + 1, np.int64)
    row[places] = indices
    ancestors = indices[starts_branch]
    for distance in range(1, count + 1):
        ancestors = np.where(ancestors < 0, -1, parents[ancestors])
        row[places[starts_branch] - distance] = ancestors
    return row, places

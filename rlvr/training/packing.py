"""Lay token sequences out for one forward pass: as a tree that shares their prefixes, or as packed rows.

In either layout, a token has the position and sees the tokens that it would if its sequence were alone. So
the layout changes how much is computed, and not the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlvr.models.image_keys import keyed
from rlvr.tokens import TokenArray
from rlvr.types import Sample


def path_of(sample: Sample) -> TokenArray:
    """Return the tokens that the model must read to predict all of a sample's sampled tokens.

    Those are the prompt and the sampled tokens but the last, since nothing is predicted from that one. An
    image's tokens are `keyed`, so that no two different images ever share a node of the tree.
    """
    return keyed(sample.prompt_ids, sample.images) + TokenArray.of(sample.sampled_ids)[:-1]


def path_length(sample: Sample) -> int:
    """Return the length of `path_of(sample)`, without building it."""
    return len(sample.prompt_ids) + len(sample.sampled_ids) - 1


@dataclass(frozen=True)
class Tree:
    """A prefix tree of token sequences, flattened into one row in depth-first order.

    A prefix that several sequences share, such as a group's prompt, is in the row once. The sequences
    `a b c`, `a b d` and `e` become:

        index      0  1  2  3  4
        tokens     a  b  c  d  e
        positions  0  1  2  2  0
        ends       4  4  3  4  5
        paths      [0, 1, 2], [0, 1, 3], [4]

    In depth-first order, a token's descendants follow it directly. So one number for each token stands for
    the whole attention mask: token `i` attends to token `j` exactly when `j <= i < ends[j]`.
    """

    tokens: np.ndarray
    """[tokens]: the token ids."""
    positions: np.ndarray
    """[tokens]: each token's position in its sequences, which is its depth in the tree."""
    ends: np.ndarray
    """[tokens]: one past the index of each token's last descendant."""
    paths: list[np.ndarray]
    """For each sequence, in the order given, the indices of its tokens in the row."""

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Tree":
        """Build the tree of one or more sequences of token ids."""
        arrays = [TokenArray.of(sequence) for sequence in sequences]

        tokens: list[np.ndarray] = []
        positions: list[np.ndarray] = []
        paths: dict[int, np.ndarray] = {}
        leaf_paths: list[tuple[np.ndarray, int]] = []  # each leaf's path, and the row's length with it
        length = 0
        previous_leaf = TokenArray()
        path = np.empty(0, np.int64)
        for indices in group_by_leaf(arrays):
            leaf = arrays[indices[-1]]

            # In sorted order, no earlier leaf shares more with this one than the previous leaf does.
            shared = previous_leaf.shared_length(leaf)
            added = len(leaf) - shared
            tokens.append(np.asarray(leaf[shared:]))
            positions.append(np.arange(shared, len(leaf)))
            path = np.concatenate([path[:shared], np.arange(length, length + added)])
            length += added

            leaf_paths.append((path, length))
            for index in indices:
                paths[index] = path[: len(arrays[index])]
            previous_leaf = leaf

        # Later leaves overwrite earlier ones, so the last leaf below a token decides its end.
        ends = np.zeros(length, np.int64)
        for path, end in leaf_paths:
            ends[path] = end

        return cls(
            tokens=np.concatenate(tokens, dtype=np.int64),
            positions=np.concatenate(positions),
            ends=ends,
            paths=[paths[index] for index in range(len(arrays))],
        )

    def padded(self, multiple: int) -> "Tree":
        """Return the tree with a length that is a multiple of this.

        Each token of the padding is a root without descendants: it sees itself, and no other sees it.
        """
        length = len(self.tokens)
        padding = -length % multiple
        return Tree(
            tokens=np.pad(self.tokens, (0, padding)),
            positions=np.pad(self.positions, (0, padding)),
            ends=np.concatenate([self.ends, np.arange(length, length + padding) + 1]),
            paths=self.paths,
        )

    def segments(self) -> list[range]:
        """Return the stretches without a fork, as ranges of indices, in order."""
        # Neighbours have the same end exactly when the second is the first one's only child.
        starts = np.flatnonzero(np.diff(self.ends)) + 1
        return [range(start, stop) for start, stop in pairwise([0, *starts.tolist(), len(self.ends)])]

    def parents(self) -> np.ndarray:
        """Return [tokens]: the index of the token that comes before each in its sequences, or -1."""
        parents = np.arange(len(self.tokens)) - 1
        # In depth-first order, a segment hangs from the latest token that is one position above it.
        latest_at = {-1: -1}
        for segment in self.segments():
            parents[segment.start] = latest_at[self.positions[segment.start] - 1]
            latest_at[self.positions[segment[-1]]] = segment[-1]
        return parents


def group_by_leaf(sequences: list[TokenArray]) -> list[list[int]]:
    """Sort the sequences' indices, and group them so that each group's last sequence extends the others.

    Only that last sequence, the leaf, adds tokens to the tree. The calls of a long conversation are thus
    laid out once, rather than once for each turn.
    """
    groups: list[list[int]] = []
    # Sorting gives depth-first order, and puts a prefix just before a sequence that extends it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        if groups and sequences[index].starts_with(sequences[groups[-1][-1]]):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def pack_rows(sequences: Sequence[Sequence[int]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Lay sequences end to end, for the models that cannot compute a tree.

    A sequence that another extends needs no row of its own, since a causal model's outputs for it are the
    first of that other's.

    Returns:
        The token ids of each row, and for each sequence the indices of its tokens in the joined rows.
    """
    arrays = [TokenArray.of(sequence) for sequence in sequences]
    rows = []
    paths: dict[int, np.ndarray] = {}
    length = 0
    for indices in group_by_leaf(arrays):
        row = np.asarray(arrays[indices[-1]]).astype(np.int64)  # A copy, since torch wants a writable array.
        path = np.arange(length, length + len(row))
        for index in indices:
            paths[index] = path[: len(arrays[index])]
        rows.append(row)
        length += len(row)
    return rows, [paths[index] for index in range(len(arrays))]

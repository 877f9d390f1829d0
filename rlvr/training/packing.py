"""Lay token sequences out for one forward pass: as a tree that shares their prefixes, or as plain rows.

The time taken is linear in an episode's tokens, however many calls it has: a chain of calls, each of which
extends the last, is treated as its longest sequence. Budgets are then tried on lengths alone.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlvr.tokens import TokenArray
from rlvr.types import Sample

Unit = Callable[[Sample], Hashable] | None
"""Names what a sample may not be parted from."""

EVENING_OUT_COST = 1.05
"""On one rank, smaller micro-batches may repeat prompts only up to this ratio of tokens."""


def path_of(sample: Sample) -> TokenArray:
    """Return the tokens that the model must read to predict each of the sampled ones."""
    return TokenArray.of(sample.prompt_ids) + TokenArray.of(sample.sampled_ids)[:-1]


def path_length(sample: Sample) -> int:
    """Return the length of `path_of(sample)`."""
    return len(sample.prompt_ids) + len(sample.sampled_ids) - 1


@dataclass(frozen=True)
class Tree:
    """Sequences merged where they start alike, in depth-first order.

    Token `i` attends to token `j` exactly when `j <= i < ends[j]`.
    """

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    """One past the last of each token's descendants."""
    paths: list[np.ndarray]
    """For each sequence, the indices of its tokens."""

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Tree":
        """Merge sequences."""
        arrays = [TokenArray.of(sequence) for sequence in sequences]
        # In sorted order, each sequence shares the most with the one before it, and a prefix comes
        # just before a sequence that extends it.
        order = sorted(range(len(arrays)), key=arrays.__getitem__)

        tokens: list[np.ndarray] = []
        positions: list[np.ndarray] = []
        leaves: list[tuple[np.ndarray, int]] = []  # Each leaf's path, and the tree's size with it.
        paths = [np.empty(0, np.int64)] * len(arrays)
        size = 0
        previous = TokenArray()
        path = np.empty(0, np.int64)
        on_this_path: list[int] = []
        for index, following in pairwise([*order, None]):
            assert index is not None
            sequence = arrays[index]
            on_this_path.append(index)
            if following is not None and arrays[following].starts_with(sequence):
                continue
            shared = previous.shared_length(sequence)
            added = len(sequence) - shared
            tokens.append(np.asarray(sequence[shared:]))
            positions.append(np.arange(shared, len(sequence)))
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            size += added
            leaves.append((path, size))
            for member in on_this_path:
                paths[member] = path[: len(arrays[member])]
            on_this_path = []
            previous = sequence

        ends = np.zeros(size, np.int64)
        for path, end in leaves:  # The last leaf below a token decides its end.
            ends[path] = end
        return cls(np.concatenate(tokens, dtype=np.int64), np.concatenate(positions), ends, paths)


@dataclass
class MicroBatch:
    """The samples of one forward pass, and the number of tokens that it computes."""

    samples: list[Sample]
    tokens: int


@dataclass
class _Chain:
    """Calls of one episode whose paths are all prefixes of the last one's, and so cost no more than it."""

    samples: list[Sample]
    path: TokenArray


@dataclass(frozen=True)
class _Item:
    """Samples that go into one micro-batch together."""

    samples: list[Sample]
    tokens: int
    """In a tree, their tokens if they are alone. In rows, the longest one's."""
    shared: int = 0
    """How many of those the item before has in its tree too."""


def pack(samples: Sequence[Sample], budget: int, unit: Unit = None, *, tree: bool) -> list[MicroBatch]:
    """Split samples into micro-batches of at most `budget` tokens. A unit stays whole, however long."""
    return _packer(samples, unit, tree=tree)(budget)


def _packer(samples: Sequence[Sample], unit: Unit, *, tree: bool) -> Callable[[int], list[MicroBatch]]:
    """Look at the tokens once, and return a function that packs for any budget without them."""
    if tree:
        branches = _tree_items(samples, unit)
        return lambda budget: _fill_trees(branches, budget)
    rows = _row_items(samples, unit)
    return lambda budget: _fill_rows(rows, budget)


def _chains(samples: Sequence[Sample]) -> list[_Chain]:
    """Join each call to the chain of its episode that it extends, if there is one."""
    episodes = defaultdict[tuple[int, int], list[_Chain]](list)
    chains = []
    for sample in samples:
        path = path_of(sample)
        own = episodes[sample.group, sample.episode]
        # A sub-agent's calls may come between those of a conversation. Looking further back than a few
        # chains would be quadratic for an agent that starts afresh in every call.
        extended = next((chain for chain in reversed(own[-4:]) if path.starts_with(chain.path)), None)
        if extended:
            extended.samples.append(sample)
            extended.path = path
        else:
            own.append(_Chain([sample], path))
            chains.append(own[-1])
    return chains


def _tree_items(samples: Sequence[Sample], unit: Unit) -> list[_Item]:
    """Return the units in depth-first order, so that neighbours share the most."""
    units = defaultdict[Hashable, list[_Chain]](list)
    for chain in sorted(_chains(samples), key=lambda chain: chain.path):
        units[unit(chain.samples[0]) if unit else id(chain)].append(chain)

    items = []
    previous = TokenArray()
    for chains in units.values():
        paths = [chain.path for chain in chains]
        repeated = sum(before.shared_length(after) for before, after in pairwise(paths))
        own = [sample for chain in chains for sample in chain.samples]
        items.append(_Item(own, sum(map(len, paths)) - repeated, previous.shared_length(paths[0])))
        previous = paths[-1]
    return items


def _fill_trees(items: Iterable[_Item], budget: int) -> list[MicroBatch]:
    """Fill micro-batches in order, so that a tree over the budget is split by paths."""
    batches: list[MicroBatch] = []
    for item in items:
        added = item.tokens - item.shared
        if batches and (added == 0 or batches[-1].tokens + added <= budget):
            batches[-1].samples += item.samples
            batches[-1].tokens += added
        else:
            batches.append(MicroBatch(list(item.samples), item.tokens))
    return batches


def _row_items(samples: Sequence[Sample], unit: Unit) -> list[_Item]:
    """Return the units by their longest row, the longest first."""
    units = defaultdict[Hashable, list[Sample]](list)
    for sample in sorted(samples, key=path_length, reverse=True):
        units[unit(sample) if unit else id(sample)].append(sample)
    return [_Item(own, path_length(own[0])) for own in units.values()]


def _fill_rows(items: Iterable[_Item], budget: int) -> list[MicroBatch]:
    """Put rows of similar length together. Padding counts against the budget."""
    batches: list[MicroBatch] = []
    width = 0  # of the open micro-batch, whose first row is its longest
    for item in items:
        if batches and batches[-1].tokens + width * len(item.samples) <= budget:
            batches[-1].samples += item.samples
            batches[-1].tokens += width * len(item.samples)
        else:
            width = item.tokens
            batches.append(MicroBatch(list(item.samples), width * len(item.samples)))
    return batches


def _total(batches: Iterable[MicroBatch]) -> int:
    """Count the tokens to compute. A prompt whose group is split counts more than once."""
    return sum(batch.tokens for batch in batches)


def share_out(
    samples: Sequence[Sample], budget: int, ranks: int, unit: Unit = None, *, tree: bool
) -> list[list[MicroBatch]]:
    """Pack samples into rounds, in each of which every rank runs one micro-batch.

    The budget shrinks as far as it can without another round. That lowers the peak of memory, and evens
    out the work of the ranks, which wait for each other in every layer. The last round may still be short.
    """
    pack_within = _packer(samples, unit, tree=tree)
    batches = pack_within(budget)
    if ranks > 1 or len(batches) > 1:
        slots = len(batches) + -len(batches) % ranks  # rounded up to whole rounds
        most_tokens = EVENING_OUT_COST * _total(batches)
        too_small = 0
        while budget - too_small > max(1, budget // 32):  # a bisection, to within 3%
            middle = (too_small + budget) // 2
            smaller = pack_within(middle)
            if len(smaller) <= slots and (ranks > 1 or _total(smaller) <= most_tokens):
                budget = middle
                batches = smaller
            else:
                too_small = middle
    batches.sort(key=lambda batch: -batch.tokens)  # The micro-batches of a round are then of similar size.
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]

"""Split a mini-batch into micro-batches within a token budget, and deal those out to the ranks.

Every sample lands in exactly one micro-batch. The result depends on the arguments alone, so all ranks reach
the same split without talking to each other.

The time taken is linear in an episode's tokens, however many calls it has: a chain of calls, each of which
extends the last, is treated as its longest sequence. Budgets are then tried on lengths alone.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from rlvr.tokens import TokenArray
from rlvr.training.packing import path_of
from rlvr.types import Sample

UnitKey = Callable[[Sample], Hashable] | None
"""Gives the same key to samples that the loss must see together, such as an episode's calls or a DPO pair.

Those samples are a unit. With None, the loss needs no two samples together.
"""

MAX_BALANCING_COST = 1.05
"""On one rank, smaller micro-batches may repeat prompts only up to this ratio of computed tokens."""
BUDGET_RESOLUTION = 32
"""The search for the smallest budget ends within one part in so many, about 3%."""
CHAINS_SEARCHED = 4
"""How many of an episode's latest chains a call is compared with.

One would not do, since a sub-agent's calls may come between those of a conversation. All would take quadratic
time for an agent that starts afresh in every call.
"""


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
    """The tokens that they take if they are alone."""
    shared_tokens: int
    """How many of those tokens the previous item has put into the micro-batch already."""


def split_micro_batches(
    samples: Sequence[Sample], budget: int, unit: UnitKey = None, *, tree: bool
) -> list[MicroBatch]:
    """Split samples into micro-batches of at most `budget` tokens. A unit stays whole, however long it is.

    Args:
        samples: What to split.
        budget: The most tokens that one forward pass should compute.
        unit: Which samples must stay together.
        tree: Whether a micro-batch will be a token tree, rather than packed rows.
    """
    split = _make_splitter(samples, unit, tree=tree)
    return split(budget)


def split_into_rounds(
    samples: Sequence[Sample],
    budget: int,
    ranks: int,
    unit: UnitKey = None,
    *,
    tree: bool,
    branch_tokens: int = 0,
) -> list[list[MicroBatch]]:
    """Split samples into rounds, in each of which every rank runs one micro-batch.

    A branch with fewer than `branch_tokens` of its own takes that much of the budget all the same. The other
    arguments are those of `split_micro_batches`.

    Returns:
        The micro-batches by round and then by rank, the largest first. The last round may be short.
    """
    split = _make_splitter(samples, unit, tree=tree, branch_tokens=branch_tokens)
    batches = split(budget)
    if ranks > 1 or len(batches) > 1:
        batches = _balance(batches, split, budget, ranks)

    # A round takes as long as its largest micro-batch, so those of similar size go together.
    batches.sort(key=lambda batch: -batch.tokens)
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def _balance(
    batches: list[MicroBatch], split: Callable[[int], list[MicroBatch]], budget: int, ranks: int
) -> list[MicroBatch]:
    """Split again, with the smallest budget that takes no more rounds than `batches` do.

    That lowers the peak of memory, and evens out the work of the ranks, which wait for each other in every
    layer. But each further cut through a group computes its prompt once more. A single rank has nobody to
    wait for, so it accepts only a little of that.
    """
    rounds = (len(batches) + ranks - 1) // ranks
    max_tokens = MAX_BALANCING_COST * _total_tokens(batches)

    too_small = 0
    while budget - too_small > max(1, budget // BUDGET_RESOLUTION):
        middle = (too_small + budget) // 2
        smaller = split(middle)
        no_more_rounds = len(smaller) <= rounds * ranks
        worth_it = ranks > 1 or _total_tokens(smaller) <= max_tokens
        if no_more_rounds and worth_it:
            budget = middle
            batches = smaller
        else:
            too_small = middle
    return batches


def _total_tokens(batches: Iterable[MicroBatch]) -> int:
    """Count the tokens to compute. A prompt whose group is split counts more than once."""
    return sum(batch.tokens for batch in batches)


def _make_splitter(
    samples: Sequence[Sample], unit: UnitKey, *, tree: bool, branch_tokens: int = 0
) -> Callable[[int], list[MicroBatch]]:
    """Compare the samples' tokens once, and return a function that splits for any budget without them."""
    shared_length = TokenArray.shared_length if tree else _shared_in_rows
    return partial(_fill, _items(samples, unit, shared_length), branch_tokens)


def _shared_in_rows(before: TokenArray, after: TokenArray) -> int:
    """Count the tokens that two paths share in rows, where only one that extends the other shares any."""
    return len(before) if after.starts_with(before) else 0


def _chains(samples: Sequence[Sample]) -> list[_Chain]:
    """Join each call to the chain of its episode that it extends, or start a chain with it."""
    by_episode = defaultdict[tuple[int, int], list[_Chain]](list)
    chains = []
    for sample in samples:
        path = path_of(sample)
        episode_chains = by_episode[sample.group, sample.episode]
        chain = _extended_chain(episode_chains, path)
        if chain:
            chain.samples.append(sample)
            chain.path = path
        else:
            chain = _Chain([sample], path)
            episode_chains.append(chain)
            chains.append(chain)
    return chains


def _extended_chain(chains: list[_Chain], path: TokenArray) -> _Chain | None:
    """Return the latest of the recent chains that `path` extends, if there is one."""
    for chain in reversed(chains[-CHAINS_SEARCHED:]):
        if path.starts_with(chain.path):
            return chain
    return None


def _items(
    samples: Sequence[Sample], unit: UnitKey, shared_length: Callable[[TokenArray, TokenArray], int]
) -> list[_Item]:
    """Make an item of each unit, in depth-first order, so that neighbours share the most tokens."""
    by_unit = defaultdict[Hashable, list[_Chain]](list)
    for chain in sorted(_chains(samples), key=lambda chain: chain.path):
        key = unit(chain.samples[0]) if unit else id(chain)
        by_unit[key].append(chain)

    items = []
    previous_path = TokenArray()
    for chains in by_unit.values():
        unit_samples = [sample for chain in chains for sample in chain.samples]
        paths = [chain.path for chain in chains]

        # In sorted order, each path adds what it does not share with the one before it.
        repeated = sum(shared_length(before, after) for before, after in pairwise(paths))
        tokens = sum(map(len, paths)) - repeated

        items.append(_Item(unit_samples, tokens, shared_tokens=shared_length(previous_path, paths[0])))
        previous_path = paths[-1]
    return items


def _fill(items: Iterable[_Item], branch_tokens: int, budget: int) -> list[MicroBatch]:
    """Fill micro-batches in order, so that a tree over the budget is split between its paths."""
    batches: list[MicroBatch] = []
    spent = 0  # of the open micro-batch's budget
    for item in items:
        added = item.tokens - item.shared_tokens
        cost = max(added, branch_tokens) if added else 0
        # An item that adds no token is free, even in a micro-batch that is over the budget already.
        if batches and (added == 0 or spent + cost <= budget):
            batches[-1].samples += item.samples
            batches[-1].tokens += added
            spent += cost
        else:
            batches.append(MicroBatch(list(item.samples), item.tokens))
            spent = max(item.tokens, branch_tokens)
    return batches

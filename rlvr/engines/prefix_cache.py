"""The embedded engine's prefix caches, with which a turn computes only its new tokens.

There are two. `PrefixTree`, for `SharedDecoder`, holds keys and values, of which any prefix can be used.
`Snapshots`, for `CachedDecoder`, holds copies of a model's own cache, which can only be used whole.

Neither evicts what a running episode needs: when that fills it, it takes no more. Episodes take turns, so
evicting the least recently used would always remove the one that comes next.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

States = list[Tensor]
"""The keys and values of a run of tokens, each [kv head, token, head dim].

Layer i has its keys at index 2 * i, and its values at 2 * i + 1.
"""

STATE_TOKENS = 1024
"""How many tokens a snapshot's recurrent states count as. Their size does not depend on its length."""
SUPERSEDED = -1
"""In place of a snapshot's last round, this is before every round, and so lets it be evicted at any time."""


@dataclass(frozen=True)
class Round:
    """What a cache needs to know of a round, which is the requests that the engine takes at once."""

    number: int
    limit: int
    """The most tokens to keep."""
    oldest_needed: int
    """An episode that is waiting for a tool may come back for what was used in this round or a later one."""


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Return the length of the longest common prefix of two token sequences."""
    length = min(len(a), len(b))
    different = np.flatnonzero(a[:length] != b[:length])
    return int(different[0]) if len(different) else length


@dataclass(eq=False)
class _Node:
    """A node of the radix tree: a run of tokens without a branch, and their keys and values."""

    tokens: np.ndarray
    states: States
    parent: "_Node | None"
    last_used: int
    """The last round that used it. No child's is later than its parent's."""
    children: dict[int, "_Node"] = field(default_factory=dict)
    """Each child, under its first token."""


class PrefixTree:
    """Keys and values in a radix tree, so that a prefix that sequences share is stored once."""

    def __init__(self) -> None:
        self.size = 0
        """The number of tokens kept."""
        self.overflowed = False
        """Whether something was ever left out for lack of room."""
        self._round = Round(0, limit=0, oldest_needed=0)
        self._root = _Node(tokens=np.empty(0, np.int64), states=[], parent=None, last_used=0)
        self._eviction_order: list[_Node] = []
        """The nodes at the start of this round. The last is the next to be considered for eviction."""

    def clear(self) -> None:
        """Free everything."""
        for node in self._nodes():
            node.states = []  # Parents and children form cycles, which would wait for the garbage collector.
        self._root.children.clear()
        self._eviction_order.clear()
        self.size = 0

    def start_round(self, round: Round, prompts: Sequence[np.ndarray]) -> None:
        """Begin a round, and protect the cached prefixes of its prompts from eviction."""
        self._round = round
        for prompt in prompts:
            self._mark_used(prompt)
        # The sort is stable, so a node comes before its children, and is evicted after them.
        self._eviction_order = sorted(self._nodes(), key=lambda node: -node.last_used)

    def find(self, tokens: np.ndarray) -> list[States]:
        """Return views of the keys and values of the longest cached prefix, in consecutive pieces."""
        return [_cut(node.states, 0, length) for node, length in self._path(tokens)]

    def add(self, tokens: np.ndarray, states_of: Callable[[int, int], States]) -> None:
        """Cache a sequence, or as long a prefix of it as fits.

        Args:
            tokens: The whole sequence: [token].
            states_of: Given `start` and `stop`, returns a copy of the keys and values of
                `tokens[start:stop]`. It is a function so that only the new tokens that fit are copied.
        """
        node, start = self._mark_used(tokens)
        stop = start + self._make_room(len(tokens) - start)
        if stop < len(tokens):
            self.overflowed = True
        if stop == start:
            return

        states = states_of(start, stop)
        if node.children or node is self._root:
            child = _Node(tokens[start:stop], states, parent=node, last_used=self._round.number)
            node.children[int(tokens[start])] = child
        else:  # Growing the leaf keeps an episode's path short, however many turns it has.
            node.states = [torch.cat([old, new], dim=1) for old, new in zip(node.states, states, strict=True)]
            node.tokens = np.concatenate([node.tokens, tokens[start:stop]])
        self.size += stop - start

    def _nodes(self) -> list[_Node]:
        """Return all nodes but the root, each before its children."""
        nodes = list(self._root.children.values())
        for node in nodes:  # The loop also reaches the nodes that it appends.
            nodes.extend(node.children.values())
        return nodes

    def _path(self, tokens: np.ndarray) -> Iterator[tuple[_Node, int]]:
        """Yield the nodes that `tokens` starts with, each with the number of its tokens that match."""
        node = self._root
        while len(tokens) and int(tokens[0]) in node.children:
            node = node.children[int(tokens[0])]
            length = shared_length(node.tokens, tokens)
            yield node, length
            if length < len(node.tokens):
                return
            tokens = tokens[length:]

    def _mark_used(self, tokens: np.ndarray) -> tuple[_Node, int]:
        """Mark the cached prefix of `tokens` as used in this round.

        Returns:
            The node at whose end that prefix ends, and the prefix's length.
        """
        last = self._root
        prefix_length = 0
        path = list(self._path(tokens))  # The walk must be over before a split changes the tree.
        for node, length in path:
            last = node
            if length < len(node.tokens):
                # The rest of the node, such as reasoning that the chat template dropped, must stay evictable.
                last = _split(node, length)
            last.last_used = self._round.number
            prefix_length += length
        return last, prefix_length

    def _make_room(self, wanted: int) -> int:
        """Evict until `wanted` more tokens fit, or nothing more may go. Return how many of them fit."""
        while self._eviction_order and self.size + wanted > self._round.limit:
            node = self._eviction_order.pop()
            # The order is from the start of the round, and the node may have been used since.
            if node.parent and node.last_used < self._round.oldest_needed:
                del node.parent.children[int(node.tokens[0])]
                self.size -= len(node.tokens)
        return max(0, min(wanted, self._round.limit - self.size))


def _cut(states: States, start: int, stop: int) -> States:
    """Return views of the keys and values of the tokens from `start` to `stop`."""
    return [tensor[:, start:stop] for tensor in states]


def _split(node: _Node, length: int) -> _Node:
    """Move the first `length` tokens of a node into a new parent, and return that parent."""
    assert node.parent
    # Views would hold the memory of both halves for as long as either is kept.
    first = [view.clone() for view in _cut(node.states, 0, length)]
    rest = [view.clone() for view in _cut(node.states, length, len(node.tokens))]

    parent = _Node(node.tokens[:length], first, parent=node.parent, last_used=node.last_used)
    node.parent.children[int(node.tokens[0])] = parent

    node.tokens = node.tokens[length:]
    node.states = rest
    node.parent = parent
    parent.children[int(node.tokens[0])] = node
    return parent


@dataclass(eq=False)
class _Snapshot:
    """A model's own cache, as it was after it had computed `tokens`."""

    tokens: np.ndarray
    cache: Any
    size: int
    """How many tokens it counts as, toward the limit."""
    last_used: int
    """The last round that used it."""
    readers: int = 0
    """The number of this round's prompts that start from it and have no snapshot of their own yet."""


class Snapshots:
    """Copies of a model's transformers cache, each for one prefix.

    Recurrent layers and sliding windows cannot go back to an earlier token. So a snapshot serves only a
    prompt that starts with all of its tokens, and snapshots share nothing.
    """

    def __init__(self) -> None:
        self.overflowed = False
        """Whether something was ever left out for lack of room."""
        self._round = Round(0, limit=0, oldest_needed=0)
        self._snapshots: list[_Snapshot] = []
        """The oldest first."""

    @property
    def size(self) -> int:
        """The number of tokens kept."""
        return sum(snapshot.size for snapshot in self._snapshots)

    def clear(self) -> None:
        """Free everything."""
        self._snapshots.clear()

    def start_round(self, round: Round, prompts: Sequence[np.ndarray]) -> None:
        """Begin a round, and protect the snapshots that its prompts start from against eviction."""
        self._round = round
        for snapshot in self._snapshots:
            snapshot.readers = 0
        for prompt in prompts:
            snapshot = self._longest(prompt)
            if snapshot:
                snapshot.last_used = round.number
                snapshot.readers += 1

    def find(self, prompt: np.ndarray) -> tuple[Any, int]:
        """Return the cache of the longest known prefix of a prompt, and its length; or None and 0."""
        snapshot = self._longest(prompt)
        if not snapshot:
            return None, 0
        return copy.deepcopy(snapshot.cache), len(snapshot.tokens)  # The model changes a cache in place.

    def add(self, tokens: np.ndarray, cache: Any) -> None:
        """Keep a copy of the cache for `tokens`, if it fits. It may replace the snapshot it grew from."""
        size = len(tokens)
        if any(cache.is_linear):  # It has recurrent layers.
            size += STATE_TOKENS

        source = self._longest(tokens)
        evictable = self._unneeded()
        if source and source.readers == 1:  # No other prompt of this round still needs it.
            evictable.append(source)

        # Nothing is evicted unless that makes enough room.
        evictable_size = sum(snapshot.size for snapshot in evictable)
        if self.size - evictable_size + size > self._round.limit:
            self.overflowed = True
            return
        self._evict(evictable, self._round.limit - size)
        self._snapshots.append(_Snapshot(tokens, copy.deepcopy(cache), size, last_used=self._round.number))

        if source and source.readers:
            source.readers -= 1
            if not source.readers:
                # While there is room it stays, for an episode that goes back to it.
                source.last_used = SUPERSEDED

    def _longest(self, prompt: np.ndarray) -> _Snapshot | None:
        """Return the longest snapshot of a prefix of the prompt. A token must be left, for its logits."""
        for snapshot in sorted(self._snapshots, key=lambda snapshot: -len(snapshot.tokens)):
            length = len(snapshot.tokens)
            if length < len(prompt) and np.array_equal(snapshot.tokens, prompt[:length]):
                return snapshot
        return None

    def _unneeded(self) -> list[_Snapshot]:
        """Return the snapshots that no running episode is known to need."""
        return [snapshot for snapshot in self._snapshots if snapshot.last_used < self._round.oldest_needed]

    def _evict(self, evictable: list[_Snapshot], target_size: int) -> None:
        """Drop these snapshots in order, until no more than `target_size` tokens are left."""
        excess = self.size - target_size
        for snapshot in evictable:
            if excess <= 0:
                break
            self._snapshots.remove(snapshot)
            excess -= snapshot.size


PrefixCache = PrefixTree | Snapshots

"""What the embedded engine keeps from one turn to the next, so that a turn reads only its new tokens.

There are two caches. `PrefixTree` holds keys and values, of which any start can be used. `Snapshots` holds
copies of a model's own cache, which can only be used whole.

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
"""The keys and then the values of each layer, for a run of tokens. Each is [head, token, width]."""

STATE_TOKENS = 1024
"""What a snapshot's recurrent states count as. Their size does not depend on the number of tokens."""


@dataclass(frozen=True)
class Round:
    """What the cache needs to know of a round: the requests that the engine takes at once."""

    number: int
    limit: int
    """The most tokens to keep."""
    oldest_needed: int
    """An episode that is waiting for a tool may come back for what was used in this round or a later one."""


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Return the number of tokens that two sequences start with alike."""
    length = min(len(a), len(b))
    different = np.flatnonzero(a[:length] != b[:length])
    return int(different[0]) if len(different) else length


@dataclass(eq=False)
class _Node:
    """A run of tokens without a branch."""

    tokens: np.ndarray
    states: States
    parent: "_Node | None"
    used: int
    """The last round that used it. No child's is later than its parent's."""
    children: dict[int, "_Node"] = field(default_factory=dict)
    """By their first tokens."""


class PrefixTree:
    """Keys and values in a radix tree, so that what sequences start with alike is stored once."""

    def __init__(self) -> None:
        self.size = 0
        """The number of tokens kept."""
        self.overflowed = False
        """Whether something was ever left out for lack of room."""
        self._round = Round(0, limit=0, oldest_needed=0)
        self._root = _Node(np.empty(0, np.int64), [], None, 0)
        self._evictable: list[_Node] = []
        """The next to go is the last."""

    def clear(self) -> None:
        """Free everything."""
        for node in self._nodes():
            node.states = []  # Parents and children form cycles, which would wait for the garbage collector.
        self._root.children.clear()
        self._evictable.clear()
        self.size = 0

    def start_round(self, round: Round, prompts: Sequence[np.ndarray]) -> None:
        """Protect what a round's prompts start with from eviction."""
        self._round = round
        for prompt in prompts:
            self._use(prompt)
        # The sort is stable, so a node comes before its children, and is evicted after them.
        self._evictable = sorted(self._nodes(), key=lambda node: -node.used)

    def find(self, tokens: np.ndarray) -> list[States]:
        """Return the states of the longest start of `tokens` that is kept, in consecutive pieces."""
        return [_cut(node.states, 0, length) for node, length in self._path(tokens)]

    def add(self, tokens: np.ndarray, states_of: Callable[[int, int], States]) -> None:
        """Keep a sequence, or as much of its start as fits.

        `states_of(start, stop)` returns a copy of the states of `tokens[start:stop]`.
        """
        node, start = self._use(tokens)
        stop = start + self._make_room(len(tokens) - start)
        if stop < len(tokens):
            self.overflowed = True
        if stop == start:
            return
        states = states_of(start, stop)
        if node.children or node is self._root:
            node.children[int(tokens[start])] = _Node(tokens[start:stop], states, node, self._round.number)
        else:  # Growing the leaf keeps an episode's path short, however many turns it has.
            node.states = [torch.cat(parts, dim=1) for parts in zip(node.states, states, strict=True)]
            node.tokens = np.concatenate([node.tokens, tokens[start:stop]])
        self.size += stop - start

    def _nodes(self) -> list[_Node]:
        """Return all nodes but the root, each before its children."""
        nodes = list(self._root.children.values())
        for node in nodes:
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

    def _use(self, tokens: np.ndarray) -> tuple[_Node, int]:
        """Mark the kept start of `tokens` as used. Return the node with which it ends, and its length."""
        last = self._root
        total = 0
        for node, length in list(self._path(tokens)):
            # The rest of the node, such as reasoning that the template dropped, must stay evictable.
            last = node if length == len(node.tokens) else _split(node, length)
            last.used = self._round.number
            total += length
        return last, total

    def _make_room(self, wanted: int) -> int:
        """Evict until `wanted` more tokens fit, or nothing more may go. Return how many of them fit."""
        while self._evictable and self.size + wanted > self._round.limit:
            node = self._evictable.pop()
            if node.parent and node.used < self._round.oldest_needed:
                del node.parent.children[int(node.tokens[0])]
                self.size -= len(node.tokens)
        return max(0, min(wanted, self._round.limit - self.size))


def _cut(states: States, start: int, stop: int) -> States:
    """Return views of some tokens' states."""
    return [tensor[:, start:stop] for tensor in states]


def _split(node: _Node, length: int) -> _Node:
    """Move the first tokens of a node into a new parent, and return that."""
    assert node.parent
    # Views would hold the memory of both halves for as long as either is kept.
    first = [view.clone() for view in _cut(node.states, 0, length)]
    rest = [view.clone() for view in _cut(node.states, length, len(node.tokens))]
    parent = _Node(node.tokens[:length], first, node.parent, node.used)
    node.parent.children[int(node.tokens[0])] = parent
    node.tokens = node.tokens[length:]
    node.states = rest
    node.parent = parent
    parent.children[int(node.tokens[0])] = node
    return parent


@dataclass(eq=False)
class _Snapshot:
    """A model's own cache, as it was after reading some tokens."""

    tokens: np.ndarray
    cache: Any
    size: int
    used: int
    """The last round that used it."""
    readers: int = 0
    """The prompts of this round that start from it and have no snapshot of their own yet."""


class Snapshots:
    """Copies of a transformers cache. Recurrent layers and sliding windows cannot go back, so none is cut."""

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
        """Protect what a round's prompts start with from eviction."""
        self._round = round
        for snapshot in self._snapshots:
            snapshot.readers = 0
        for prompt in prompts:
            snapshot = self._longest(prompt)
            if snapshot:
                snapshot.used = round.number
                snapshot.readers += 1

    def find(self, prompt: np.ndarray) -> tuple[Any, int]:
        """Return a copy of the cache that has read most of a prompt, and how much; or None and 0."""
        snapshot = self._longest(prompt)
        return (copy.deepcopy(snapshot.cache), len(snapshot.tokens)) if snapshot else (None, 0)

    def add(self, tokens: np.ndarray, cache: Any) -> None:
        """Keep a copy of a cache that has read `tokens`, if it fits. It may replace the one it grew from."""
        size = len(tokens) + (STATE_TOKENS if any(cache.is_linear) else 0)
        source = self._longest(tokens)
        evictable = self._unneeded()
        if source and source.readers == 1:
            evictable.append(source)
        if self.size - sum(snapshot.size for snapshot in evictable) + size > self._round.limit:
            self.overflowed = True
            return
        self._evict(evictable, self._round.limit - size)
        self._snapshots.append(_Snapshot(tokens, copy.deepcopy(cache), size, self._round.number))
        if source and source.readers:
            source.readers -= 1
            if not source.readers:
                source.used = -1  # While there is room it stays, for an episode that goes back to it.

    def _longest(self, prompt: np.ndarray) -> _Snapshot | None:
        """Return the longest snapshot that leaves at least one token of the prompt to read."""
        for snapshot in sorted(self._snapshots, key=lambda snapshot: -len(snapshot.tokens)):
            length = len(snapshot.tokens)
            if length < len(prompt) and np.array_equal(snapshot.tokens, prompt[:length]):
                return snapshot
        return None

    def _unneeded(self) -> list[_Snapshot]:
        """Return the snapshots that no running episode is known to need."""
        return [snapshot for snapshot in self._snapshots if snapshot.used < self._round.oldest_needed]

    def _evict(self, evictable: list[_Snapshot], size: int) -> None:
        """Drop these snapshots in order, until no more than `size` tokens are left."""
        excess = self.size - size
        for snapshot in evictable:
            if excess <= 0:
                break
            self._snapshots.remove(snapshot)
            excess -= snapshot.size


PrefixCache = PrefixTree | Snapshots

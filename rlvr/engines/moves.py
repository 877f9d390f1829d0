"""Plan which groups move to another server, so that the last replies of a step end together.

A reply that runs to its token limit needs a fast server for a part of its life, and nobody knows beforehand
which reply that is. So the fast servers go to the groups that may have the most still to do. When one is
too full for that, groups that have far less to do give their places up, and finish on a slower server.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rlvr.engines.gauge import PREFILL_TOKENS_PER_STEP, CallProgress

Key = TypeVar("Key")

ALIKE = 1.3
"""Servers of one type can measure so far apart, by the luck of their replies."""
LEAST_GAIN = 1.4
"""A group moves only to be so many times as fast. Below that, a move costs about as much as it gains."""
SHARE_OF_RATIO = 0.75
"""Between types of server, it must also gain this share of the ratio of their speeds.

Otherwise all groups would crowd onto the fast servers, and leave the slow ones with small batches.
"""
ENOUGH_GAIN = 2.3
"""This is worth a move, however far apart the speeds are."""
CLEARLY_MORE = 2.2
"""A group gives its place up only to one with so many times as much to do, since both are computed again."""
NEARLY_DONE = 1 / 8
"""Nor does it if it can only grow by this share. It will soon be gone, or is an agent's with much cached."""
MOST_DISPLACED = 6
"""The groups that give way to a straggler have at most so many times its tokens, which are computed again."""
FULL = 0.95
"""Moves fill no more than this share of a cache, since contexts grow."""


@dataclass(eq=False)
class Mover(Generic[Key]):
    """A group that has stayed on its server for long enough to move."""

    key: Key
    calls: int
    tokens: float
    """The sum of its contexts."""
    tokens_left: float
    """The most that any of its calls may still sample."""
    is_waiting: bool
    """Whether its server runs none of its calls."""

    @classmethod
    def of(cls, key: Key, calls: Sequence[CallProgress]) -> "Mover[Key]":
        """Sum up the calls that a group has in hand."""
        return cls(
            key,
            len(calls),
            sum(c.context for c in calls),
            max(c.tokens_left for c in calls),
            all(c.is_waiting for c in calls),
        )

    @property
    def to_do(self) -> float:
        """A guess at how long its last reply goes on, good only for comparing groups.

        Many open calls are a sign of a long task, and more chances of a long reply: eight count as twice one.
        """
        return self.tokens_left * math.cbrt(self.calls)


@dataclass(eq=False)
class Load(Generic[Key]):
    """What a server has, and would have after the moves that are planned so far."""

    slowness: float
    weights: float
    """The number of cached tokens that take as long to read as the model's weights do."""
    room: int
    """It takes no further group while it has so many calls."""
    cache_tokens: float = math.inf
    calls: int = 0
    tokens: float = 0.0
    movers: list[Mover[Key]] = field(default_factory=list)

    def pace(self, more_tokens: float = 0) -> float:
        """Return the seconds for each token of a call."""
        tokens = self.tokens + more_tokens
        turns = max(1, tokens / self.cache_tokens)  # Calls that do not all fit take turns.
        return self.slowness * (tokens + turns * self.weights)

    def prefill_seconds(self, tokens: float) -> float:
        """Return about how long it takes to compute so many tokens of context."""
        return self.slowness * self.weights * tokens / PREFILL_TOKENS_PER_STEP


def plan_moves(loads: Sequence[Load[Key]]) -> Iterator[tuple[Mover[Key], Load[Key]]]:
    """Yield groups, each with the server that it should move to. The loads are changed to match."""
    # A group that no cache could take must not hold up the smaller ones behind it.
    most_tokens = FULL * max((load.cache_tokens for load in loads), default=0)
    for load in loads:
        load.movers = [mover for mover in load.movers if mover.tokens <= most_tokens]
        load.movers.sort(key=lambda mover: mover.to_do)

    yield from _relieve_queues(loads)
    yield from _speed_up_stragglers(loads)


def _relieve_queues(loads: Sequence[Load[Key]]) -> Iterator[tuple[Mover[Key], Load[Key]]]:
    """Move groups that wait for a full cache to any that has room. They are computed again either way."""
    for source in loads:
        for mover in [mover for mover in source.movers if mover.is_waiting]:
            if source.tokens <= source.cache_tokens:
                break
            if with_room := [load for load in loads if _fits(mover, load)]:
                yield _move(mover, source, min(with_room, key=Load.pace))


def _speed_up_stragglers(loads: Sequence[Load[Key]]) -> Iterator[tuple[Mover[Key], Load[Key]]]:
    """Move the groups that would end last to servers where they are clearly faster."""
    sources = list(loads)
    while sources := [load for load in sources if load.movers]:
        source = max(sources, key=lambda load: load.movers[-1].to_do * load.pace())  # It would end last.
        straggler = source.movers[-1]
        place = _find_place(straggler, source, loads)
        if not place:
            sources.remove(source)
            continue

        target, giving_way = place
        yield _move(straggler, source, target)
        others = [load for load in loads if load is not target]
        for mover in giving_way:
            with_room = [load for load in others if _fits(mover, load)]
            yield _move(mover, target, min(with_room or others, key=Load.pace))


def _find_place(
    straggler: Mover[Key], source: Load[Key], loads: Sequence[Load[Key]]
) -> tuple[Load[Key], list[Mover[Key]]] | None:
    """Return a server where a group would be clearly faster, and the groups that must leave it for that."""

    def will_do(load: Load[Key], leaving_calls: int = 0, leaving_tokens: float = 0) -> bool:
        gain = source.pace() / load.pace(straggler.tokens - leaving_tokens)
        return gain >= _gain_needed(source, load) and _fits(straggler, load, leaving_calls, leaving_tokens)

    targets = sorted((load for load in loads if load is not source), key=lambda t: t.pace(straggler.tokens))
    for target in targets:
        if will_do(target):
            return target, []

    # Between servers of one type, a trade would only hand the crowding on.
    for target in [load for load in targets if load.slowness * ALIKE < source.slowness]:
        leaving = []
        calls = 0
        tokens = 0.0
        for mover in _would_give_way(target, straggler):
            leaving.append(mover)
            calls += mover.calls
            tokens += mover.tokens
            if tokens > MOST_DISPLACED * straggler.tokens:
                break
            if will_do(target, calls, tokens):
                return target, leaving
    return None


def _gain_needed(source: Load[Key], target: Load[Key]) -> float:
    """Return how many times as fast a group must become, to move between two servers."""
    ratio = max(source.slowness / target.slowness, target.slowness / source.slowness)
    return min(max(LEAST_GAIN, SHARE_OF_RATIO * ratio), ENOUGH_GAIN)


def _would_give_way(load: Load[Key], straggler: Mover[Key]) -> Iterator[Mover[Key]]:
    """Yield the groups that would leave a server to a straggler, first the one with the least to do."""
    for mover in load.movers:
        if mover.to_do * CLEARLY_MORE > straggler.to_do:
            return
        if mover.tokens_left > NEARLY_DONE * mover.tokens / mover.calls:
            yield mover


def _fits(mover: Mover[Key], load: Load[Key], leaving_calls: int = 0, leaving_tokens: float = 0) -> bool:
    """Tell whether a server has room for a group, once some others have left."""
    calls = load.calls - leaving_calls
    tokens = load.tokens - leaving_tokens
    return calls < load.room and tokens + mover.tokens <= FULL * load.cache_tokens


def _move(mover: Mover[Key], source: Load[Key], target: Load[Key]) -> tuple[Mover[Key], Load[Key]]:
    """Count a group on another server. It is not among that one's movers, so it moves only once."""
    source.movers.remove(mover)
    source.calls -= mover.calls
    source.tokens -= mover.tokens
    target.calls += mover.calls
    target.tokens += mover.tokens
    return mover, target

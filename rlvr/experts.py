"""The experts through which an engine routed each token, which router replay trains it through again.

A token's record is a byte for each chosen expert in each layer: 384 bytes in Qwen3-30B-A3B, or thirty times
all else that is kept of it. So calls share the records of the tokens that they share, the records stay in the
driver's memory, and a rank fetches only those of the micro-batch that it is about to compute.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class RoutedExperts:
    """The experts of a sequence's first tokens: an immutable array of [tokens, layers, top k].

    A layer without experts has zeros. Slicing and adding share the arrays' memory, as in a `TokenArray`.

    Args:
        parts: Consecutive pieces of the array, which nobody changes afterwards.
    """

    __slots__ = ("_length", "parts")

    def __init__(self, *parts: np.ndarray) -> None:
        self.parts = parts
        self._length = sum(map(len, parts))

    def array(self) -> np.ndarray:
        """Join the parts into a new array. There must be at least one."""
        return np.concatenate(self.parts)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, tokens: slice) -> "RoutedExperts":
        start, stop, _ = tokens.indices(self._length)
        if (start, stop) == (0, self._length):
            return self

        kept = []
        for part in self.parts:
            # `start` and `stop` count from the first token of this part.
            if max(start, 0) < min(stop, len(part)):
                is_whole = start <= 0 and len(part) <= stop
                kept.append(part if is_whole else part[max(start, 0) : stop])
            start -= len(part)
            stop -= len(part)
        return RoutedExperts(*kept)

    def __add__(self, more: "RoutedExperts") -> "RoutedExperts":
        if not more:
            return self
        return RoutedExperts(*self.parts, *more.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the records out of a pickle, such as the episode that goes to a reward's process."""
        return RoutedExperts, ()

    def __deepcopy__(self, _: Any) -> "RoutedExperts":
        return self


NO_EXPERTS = RoutedExperts()
"""The record of a call that was sampled without router replay, or not sampled at all."""


class LentSpan(NamedTuple):
    """Some tokens of one of the records that the driver has lent to the ranks."""

    number: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class LentExperts:
    """What a rank has in place of a `RoutedExperts` that the driver holds."""

    number: int
    """Its place among the records of the driver's message."""
    length: int
    fetch: Callable[[list[LentSpan]], list[np.ndarray]]
    """Asks the driver for the array of each span."""

    def __len__(self) -> int:
        return self.length


Span = tuple[RoutedExperts | LentExperts, int, int]
"""A record, and the first token and the end of a part of it."""


def read_spans(spans: Sequence[Span]) -> list[np.ndarray]:
    """Return the [tokens, layers, top k] of each span. Lent ones come from the driver in a single request."""
    arrays = []
    lent = []
    fetch = None
    for experts, start, stop in spans:
        if isinstance(experts, LentExperts):
            lent.append(LentSpan(experts.number, start, stop))
            fetch = experts.fetch
        else:
            arrays.append(experts[start:stop].array())
    # A process has only one kind: the driver holds the records, and a rank borrows them.
    return fetch(lent) if fetch else arrays

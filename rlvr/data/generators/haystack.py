"""Fill a token budget with passages, and hide sentences in them."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from rlvr.data.generators.tokens import CountTokens
from rlvr.errors import RunError

MAX_MISSES = 20
"""A context counts as full once so many passages in a row have not fitted."""

_SENTENCE_BOUNDARY = re.compile(r'(?<=[a-z0-9)"]{3}[.?!])(?= [A-Z])')
"""Matches between two sentences, and not after an initial or a short title such as "Dr."."""


class Haystack:
    """A pool of distinct passages, from which the contexts of long prompts are drawn."""

    def __init__(self, key: str, passages: Iterable[str], count_tokens: CountTokens) -> None:
        self._key = key  # The generator's config key, for messages.
        self._passages = list(dict.fromkeys(passages))
        self._count_tokens = count_tokens

    def fill(
        self, rng: random.Random, tokens: int, needed: Sequence[str] = (), preferred: Sequence[str] = ()
    ) -> list[str] | None:
        """Choose distinct passages that fill a budget.

        Args:
            rng: The task's random generator.
            tokens: The budget, which includes the passages' headings.
            needed: Passages that must be among them.
            preferred: Passages to try before any from the pool.

        Returns:
            The passages in random order, or None if the needed ones do not fit, or none does.
        """
        chosen = dict.fromkeys(needed)  # An ordered set: a real one's order differs between processes.
        remaining = tokens - sum(self._cost(number, passage) for number, passage in enumerate(chosen, 1))
        if remaining < 0:
            return None

        misses = 0
        for passage in chain(preferred, self._shuffled(rng)):
            if passage in chosen:
                continue
            cost = self._cost(len(chosen) + 1, passage)
            if cost <= remaining:
                chosen[passage] = None
                remaining -= cost
                misses = 0
            else:
                misses += 1
                if chosen and misses >= MAX_MISSES + len(preferred):
                    break

        is_pool_used_up = len(chosen) == len(self._passages)
        if is_pool_used_up and remaining > max(map(self._count_tokens, chosen)):
            raise RunError(
                f"{self._key}.source has too little text: its {len(chosen)} passages leave {remaining} "
                f"tokens unfilled. Give it more rows, or lower {self._key}.tokens."
            )
        if not chosen:
            return None
        return rng.sample(list(chosen), len(chosen))

    def _cost(self, number: int, passage: str) -> int:
        """Count the tokens of a passage, of its heading and of the blank line that follows it."""
        heading = self._count_tokens(f"Passage {number}:\n")
        blank_line = 2 * self._count_tokens("\n")
        return heading + self._count_tokens(passage) + blank_line

    def _shuffled(self, rng: random.Random) -> Iterator[str]:
        """Yield every passage once, in random order.

        This is a lazy Fisher-Yates shuffle. It records only the swaps, so a prompt that takes a hundred
        passages does not pay for shuffling the whole pool.
        """
        swapped: dict[int, int] = {}
        for last in reversed(range(len(self._passages))):
            index = rng.randint(0, last)
            yield self._passages[swapped.get(index, index)]
            swapped[index] = swapped.get(last, last)


def context_of(rng: random.Random, passages: Sequence[str], hidden: Sequence[str] = ()) -> str:
    """Write numbered passages, with each `hidden` sentence put after a random one of their sentences."""
    if hidden:
        sentences_by_passage = [_SENTENCE_BOUNDARY.split(passage) for passage in passages]
    else:
        sentences_by_passage = [[passage] for passage in passages]

    sentences = list(chain.from_iterable(sentences_by_passage))
    for sentence in rng.sample(hidden, len(hidden)):
        sentences[rng.randrange(len(sentences))] += f" {sentence}"

    # Each passage takes back as many sentences as it gave.
    remaining = iter(sentences)
    written = []
    for number, original in enumerate(sentences_by_passage, 1):
        text = "".join(islice(remaining, len(original)))
        written.append(f"Passage {number}:\n{text}\n\n")
    return "".join(written)

"""Keep the experts of a group's tokens, each token once, for router replay.

A call asks the engine only for the experts of the tokens that no earlier call of its group has read. So a
conversation's earlier turns are not sent again, and all its calls share their records.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from rlvr.engines.base import Completion, Request
from rlvr.experts import NO_EXPERTS, RoutedExperts
from rlvr.tokens import TokenArray


class _Sequence(NamedTuple):
    """The tokens that the model read in a call, and their experts."""

    tokens: TokenArray
    experts: RoutedExperts


class GroupExperts:
    """The experts of all that the calls of one group have read so far."""

    def __init__(self) -> None:
        self._sequences: list[_Sequence] = []
        """Sorted by their tokens, so a prompt shares the most with a neighbour of its place among them."""

    def known(self, prompt: TokenArray) -> RoutedExperts:
        """Return the experts of as many of a prompt's first tokens as are known.

        The last token is left out. It gives the reply's first token, so a call records it for itself.
        """
        place = self._place(prompt)
        known = NO_EXPERTS
        for neighbour in self._sequences[max(0, place - 1) : place + 1]:
            shared = min(neighbour.tokens.shared_length(prompt), len(prompt) - 1)
            if shared > len(known):
                known = neighbour.experts[:shared]
        return known

    def add(self, request: Request, completion: Completion) -> RoutedExperts:
        """Keep the experts of a call, and return them for all its tokens but the last sampled one."""
        assert request.experts_from is not None
        known = self.known(request.prompt)

        # Calls that ran at the same time have each brought their prompt's experts, and one copy is enough.
        repeated = len(known) - request.experts_from
        new = completion.experts
        if repeated:
            new = RoutedExperts(new[repeated:].array())  # A view would keep the whole reply's memory.

        sequence = _Sequence(request.prompt + completion.ids[:-1], known + new)
        place = self._place(sequence.tokens)
        extends_previous = place > 0 and sequence.tokens.starts_with(self._sequences[place - 1].tokens)
        if extends_previous:  # This keeps the list as short as the group has conversations.
            self._sequences[place - 1] = sequence
        else:
            self._sequences.insert(place, sequence)
        return sequence.experts

    def _place(self, tokens: TokenArray) -> int:
        """Return where a sequence belongs in the sorted order."""
        return bisect_left(self._sequences, tokens, key=attrgetter("tokens"))

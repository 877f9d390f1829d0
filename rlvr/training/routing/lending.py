"""Lend the recorded experts to the ranks, which fetch those of one micro-batch at a time.

Every rank gets all of a step's samples. Their records may be tens of gigabytes, of which a rank needs only
its own share, so the driver's message has only their lengths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlvr.experts import LentExperts, LentSpan, RoutedExperts
from rlvr.types import Sample

Fetch = Callable[[list[LentSpan]], list[np.ndarray]]


@dataclass(frozen=True)
class _SamplesOnLoan:
    """Samples in a message. Their records are left out of the pickle, and a number stands for each."""

    samples: list[Sample]
    lengths: list[int]


class Lender:
    """The driver's side. It holds the records of the message under way."""

    def __init__(self) -> None:
        self._records: list[RoutedExperts] = []

    def lend(self, arguments: Sequence[Any]) -> list[Any]:
        """Return a message's arguments as they are to be sent. At most one is a list of samples."""
        sent = []
        for argument in arguments:
            is_samples = isinstance(argument, list) and argument and isinstance(argument[0], Sample)
            if is_samples and any(sample.experts for sample in argument):
                self._records = [sample.experts for sample in argument]
                sent.append(_SamplesOnLoan(argument, list(map(len, self._records))))
            else:
                sent.append(argument)
        return sent

    def read(self, spans: list[LentSpan]) -> list[np.ndarray]:
        """Answer a rank's request. Any thread may call this."""
        return [self._records[number][start:stop].array() for number, start, stop in spans]

    def release(self) -> None:
        """Let go of the records, once every rank has finished the message."""
        self._records = []


def borrow(arguments: Sequence[Any], fetch: Fetch) -> list[Any]:
    """Return the arguments that a rank has received, with samples that can fetch their experts."""
    return [
        _with_lent_experts(each, fetch) if isinstance(each, _SamplesOnLoan) else each for each in arguments
    ]


def _with_lent_experts(loan: _SamplesOnLoan, fetch: Fetch) -> list[Sample]:
    """Give each sample the handle of its record."""
    return [
        replace(sample, experts=LentExperts(number, loan.lengths[number], fetch))
        for number, sample in enumerate(loan.samples)
    ]

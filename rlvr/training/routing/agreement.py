"""Give each token of a batch one set of experts, however many samples share it.

The tree computes a shared token once, but two calls may have routed it differently: a near tie falls either
way with another batch, server or version of the weights. This is settled for the whole batch, before it is
split. So the gradient is the same on plain rows, and under any budget and any number of ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from rlvr.experts import RoutedExperts
from rlvr.tokens import TokenArray
from rlvr.training.packing import path_of
from rlvr.types import Sample


@dataclass
class _Conversation:
    """Consecutive samples of which each extends the last, with the tokens and the experts of them all."""

    samples: list[Sample]
    tokens: TokenArray
    experts: RoutedExperts


def agree_on_experts(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples, in order, with the same experts for as far as any two of them start alike.

    A shared token takes those of the first sample that has any, in the order of their token ids. The samples
    of a conversation get one record between them, which may go on past a sample's own tokens.
    """
    if not any(sample.experts for sample in samples):
        return list(samples)

    conversations = _conversations(samples)
    ordered = sorted(conversations, key=lambda conversation: conversation.tokens)
    neighbours = [
        (first, second, first.tokens.shared_length(second.tokens)) for first, second in pairwise(ordered)
    ]
    for first, second, shared in neighbours:
        second.experts = _laid_over(first.experts[:shared], second.experts)
    # A sample without a record, such as a demonstration, may come before those that share its prompt.
    for first, second, shared in reversed(neighbours):
        if len(first.experts) < shared:
            first.experts = _laid_over(first.experts, second.experts[:shared])

    return [
        replace(sample, experts=conversation.experts)
        for conversation in conversations
        for sample in conversation.samples
    ]


def _conversations(samples: Sequence[Sample]) -> list[_Conversation]:
    """Join each sample to the one before it, if it extends that. Sorting every turn would take minutes."""
    conversations: list[_Conversation] = []
    for sample in samples:
        assert isinstance(sample.experts, RoutedExperts), "this runs in the driver"
        tokens = path_of(sample)
        if conversations and tokens.starts_with(conversations[-1].tokens):
            last = conversations[-1]
            last.samples.append(sample)
            last.tokens = tokens
            last.experts = _laid_over(last.experts, sample.experts)
        else:
            conversations.append(_Conversation([sample], tokens, sample.experts))
    return conversations


def _laid_over(start: RoutedExperts, whole: RoutedExperts) -> RoutedExperts:
    """Return `start`, and then whatever `whole` has for later tokens."""
    return start + whole[len(start) :]

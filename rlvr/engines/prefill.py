"""Read the prompts of a batch whose starts are in the prefix cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlvr.engines.prefix_cache import PrefixTree, States, shared_length


@dataclass(frozen=True)
class Continuation:
    """One row of a batch: where the states of its prompt's start come from, and what is left to read."""

    row: int
    prompt: np.ndarray
    start: int
    """The first token that the model reads."""
    pieces: list[States]
    """The states of the tokens before `start`, if they come from the prefix cache."""
    source_row: int | None
    """Otherwise the row that has them. It comes earlier in the plan."""

    @property
    def new_tokens(self) -> int:
        """The number of tokens that the model reads."""
        return len(self.prompt) - self.start

    def fill(self, stored: Tensor, number: int, new: Tensor) -> None:
        """Write this row of one layer's keys or values.

        Args:
            stored: The batch's tensor, [row, head, token, width].
            number: Its place in `States`.
            new: What the model made of the tokens that it read, [head, new token, width].
        """
        own = stored[self.row]
        if self.source_row is not None:
            own[:, : self.start] = stored[self.source_row, :, : self.start]
        place = 0
        for piece in self.pieces:
            length = piece[number].shape[1]
            own[:, place : place + length] = piece[number]
            place += length
        own[:, self.start : len(self.prompt)] = new
        own[:, len(self.prompt) :] = 0  # Padding is masked, but a NaN left in it would pass the mask.


def plan_continuations(prompts: Sequence[Sequence[int]], kept: PrefixTree) -> list[Continuation]:
    """Start each prompt from the cache or from another row, whichever has more of it."""
    arrays = [np.asarray(prompt, np.int64) for prompt in prompts]
    plan: list[Continuation] = []
    # In sorted order, a prompt shares the most with the one before it. Any order of the ids will do.
    for row in sorted(range(len(arrays)), key=lambda row: arrays[row].tobytes()):
        prompt = arrays[row]
        reusable = prompt[:-1]  # The last token is always read, for its logits.
        pieces = kept.find(reusable)
        from_cache = sum(piece[0].shape[1] for piece in pieces)
        from_row = shared_length(plan[-1].prompt, reusable) if plan else 0
        if from_row > from_cache:
            plan.append(Continuation(row, prompt, from_row, [], plan[-1].row))
        else:
            plan.append(Continuation(row, prompt, from_cache, pieces, None))
    return plan


def in_passes(plan: Sequence[Continuation], most_tokens: int) -> Iterator[list[Continuation]]:
    """Split a plan into forward passes of at most so many tokens, or of one row."""
    rows: list[Continuation] = []
    tokens = 0
    for continuation in plan:
        if rows and tokens + continuation.new_tokens > most_tokens:
            yield rows
            rows = []
            tokens = 0
        rows.append(continuation)
        tokens += continuation.new_tokens
    yield rows


def attend_to_past(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """Attend causally from the last tokens of one sequence to all of it.

    Args:
        query: [query head, new token, width].
        keys: [key head, token, width]. The new tokens are the last.
        values: Like `keys`.
        scale: The factor on the scores.
        window: How many tokens each one sees, itself included, or None for all.

    Returns:
        [query head, new token, width].
    """
    # Each key head is one batch entry, whose heads are the query heads that share it.
    queries = query.to(keys.dtype).unflatten(0, (len(keys), -1))
    keys = keys[:, None].expand(-1, queries.shape[1], -1, -1)
    values = values[:, None].expand(-1, queries.shape[1], -1, -1)

    outputs = []
    start = keys.shape[2] - query.shape[1]
    # Queries go in blocks, so that no mask is of size length by length.
    for block in queries.split(128 if query.is_cpu else 1024, dim=2):
        size = block.shape[2]
        seen = slice(0 if window is None else max(0, start - window + 1), start + size)
        mask = block.new_zeros(size, seen.stop - seen.start)  # [query, key], added to the scores
        hidden = block.new_full((size, size), -torch.inf)
        mask[:, -size:] = hidden.triu(1)  # The future.
        if window is not None:
            # Query i is at column i + start - seen.start, and only the first columns can be too old for it.
            mask[:, :size] += hidden.tril(start - seen.start - window)
        output = scaled_dot_product_attention(block, keys[:, :, seen], values[:, :, seen], mask, scale=scale)
        outputs.append(output)
        start += size
    return torch.cat(outputs, dim=2).flatten(0, 1).to(query.dtype)

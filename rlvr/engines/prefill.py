"""The parts of `SharedDecoder`'s prefill for prompts whose prefixes are already known.

In a later turn, most of a prompt is in the prefix cache, or is shared with another prompt of the batch. Those
keys and values are copied, and the model computes only the tokens after them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlvr.engines.prefix_cache import PrefixTree, States, shared_length

# How many queries attend at once. Blocks keep a mask from being of size length by length.
CPU_QUERY_BLOCK = 128
GPU_QUERY_BLOCK = 1024


@dataclass(frozen=True)
class Continuation:
    """The plan for one row of a batch: where its known prefix comes from, and what is left to compute."""

    row: int
    prompt: np.ndarray
    start: int
    """The length of the known prefix, and so the first token that the model computes."""
    cached_pieces: list[States]
    """The keys and values of that prefix, in consecutive pieces, if they come from the prefix cache."""
    source_row: int | None
    """Otherwise the row that has them. It comes earlier in the plan."""

    @property
    def new_tokens(self) -> int:
        """The number of tokens that the model computes."""
        return len(self.prompt) - self.start

    def fill(self, batch_states: Tensor, states_index: int, new: Tensor) -> None:
        """Write this row of one layer's keys, or of its values.

        Args:
            batch_states: The tensor to write into: [row, kv head, prompt token, head dim].
            states_index: Which tensor of a `States` list this is.
            new: What the model has computed for the new tokens: [kv head, new token, head dim].
        """
        row_states = batch_states[self.row]
        if self.source_row is not None:
            row_states[:, : self.start] = batch_states[self.source_row, :, : self.start]

        position = 0
        for piece in self.cached_pieces:
            cached = piece[states_index]
            length = cached.shape[1]
            row_states[:, position : position + length] = cached
            position += length

        row_states[:, self.start : len(self.prompt)] = new
        row_states[:, len(self.prompt) :] = 0  # Padding is masked, but a NaN left in it would pass the mask.


def plan_continuations(
    prompts: Sequence[Sequence[int]], prefix_cache: PrefixTree, max_cached: Sequence[int]
) -> list[Continuation]:
    """Start each row's prompt from the prefix cache or from another row, whichever has more of it.

    A row takes no more tokens from either than its `max_cached`.

    Returns:
        A continuation for each row, in the order in which they must be computed.
    """
    arrays = [np.asarray(prompt, np.int64) for prompt in prompts]
    # In sorted order, a prompt shares the most with the one before it. Any order of the ids will do.
    sorted_rows = sorted(range(len(arrays)), key=lambda row: arrays[row].tobytes())

    plan: list[Continuation] = []
    for row in sorted_rows:
        prompt = arrays[row]
        reusable = prompt[: max_cached[row]]
        pieces = prefix_cache.find(reusable)
        in_cache = sum(piece[0].shape[1] for piece in pieces)
        in_previous_row = shared_length(plan[-1].prompt, reusable) if plan else 0

        if in_previous_row > in_cache:
            plan.append(Continuation(row, prompt, in_previous_row, cached_pieces=[], source_row=plan[-1].row))
        else:
            plan.append(Continuation(row, prompt, in_cache, cached_pieces=pieces, source_row=None))
    return plan


def in_passes(plan: Sequence[Continuation], max_tokens: int) -> Iterator[list[Continuation]]:
    """Split a plan, in its order, into forward passes of at most `max_tokens` new tokens, or of one row."""
    current: list[Continuation] = []
    tokens = 0
    for continuation in plan:
        if current and tokens + continuation.new_tokens > max_tokens:
            yield current
            current = []
            tokens = 0
        current.append(continuation)
        tokens += continuation.new_tokens
    yield current


def attend_to_past(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """Attend causally from the last tokens of one sequence to all of it.

    Args:
        query: [query head, new token, head dim].
        keys: [kv head, token, head dim]. The new tokens are the last.
        values: Like `keys`.
        scale: The factor on the scores.
        window: How many tokens each one sees, itself included, or None for all.

    Returns:
        [query head, new token, head dim].
    """
    # Each kv head is one batch entry, whose heads are the group of query heads that share it. So the keys
    # and values are only expanded, never copied. All three become [kv head, group, token, head dim].
    queries = query.to(keys.dtype).unflatten(0, (len(keys), -1))
    group_size = queries.shape[1]
    keys = keys[:, None].expand(-1, group_size, -1, -1)
    values = values[:, None].expand(-1, group_size, -1, -1)

    outputs = []
    first_query = keys.shape[2] - query.shape[1]  # The position of the block's first token.
    block_size = CPU_QUERY_BLOCK if query.is_cpu else GPU_QUERY_BLOCK
    for block in queries.split(block_size, dim=2):
        end = first_query + block.shape[2]
        first_key = 0 if window is None else max(0, first_query - window + 1)
        block_keys = keys[:, :, first_key:end]
        block_values = values[:, :, first_key:end]
        mask = _block_mask(block, first_query - first_key, window)
        outputs.append(scaled_dot_product_attention(block, block_keys, block_values, mask, scale=scale))
        first_query = end
    return torch.cat(outputs, dim=2).flatten(0, 1).to(query.dtype)


def _block_mask(block: Tensor, earlier_keys: int, window: int | None) -> Tensor:
    """Return what to add to the scores of a block of queries: 0 where a query sees a key, else -inf.

    Args:
        block: The queries: [kv head, group, query, head dim].
        earlier_keys: The number of keys before the block's own tokens, which are the last keys.
        window: How many tokens each one sees, itself included, or None for all.

    Returns:
        [query, key].
    """
    size = block.shape[2]
    mask = block.new_zeros(size, earlier_keys + size)
    hidden = block.new_full((size, size), -torch.inf)
    mask[:, -size:] = hidden.triu(1)  # No query sees the tokens after it.
    if window is not None:
        # Query i is at column earlier_keys + i. The keys start where the first query's window does, so only
        # the first `size` columns can be too old for any query.
        mask[:, :size] += hidden.tril(earlier_keys - window)
    return mask

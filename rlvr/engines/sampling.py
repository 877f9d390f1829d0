"""Split the embedded engine's requests into batches, and sample a batch to its end.

The batches depend only on the set of requests, and each request draws from its own seed. So the same requests
give the same tokens, in whatever order they came.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from rlvr.engines.base import Request
from rlvr.engines.decoders import Stepper, keys_of
from rlvr.engines.shared_decoder import SLOTS
from rlvr.errors import DivergedError

MAX_SEQUENCES = 256
"""The most sequences in one batch, counting empty slots."""
BLOCK = 128
"""A draw first finds its block of so many token ids, and then its token. It divides most vocabularies."""
LARGEST_UNIFORM = math.nextafter(1, 0)


@dataclass(frozen=True)
class _BatchShape:
    """The size of a batch's grid, in which all rows are padded alike. See `shared_decoder`."""

    rows: int = 0
    slots: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0

    def __add__(self, other: "_BatchShape") -> "_BatchShape":
        return _BatchShape(
            rows=self.rows + other.rows,
            slots=max(self.slots, other.slots),
            prompt_tokens=max(self.prompt_tokens, other.prompt_tokens),
            reply_tokens=max(self.reply_tokens, other.reply_tokens),
        )

    def fits(self, cache_tokens: int) -> bool:
        """Tell whether the grid is within the limits on tokens and on sequences."""
        tokens = self.rows * (self.prompt_tokens + self.slots * self.reply_tokens)
        return tokens <= cache_tokens and self.rows * self.slots <= MAX_SEQUENCES


def plan_batches(requests: Sequence[Request], cache_tokens: int, *, mix_prompts: bool) -> list[list[int]]:
    """Split requests into batches, in a way that does not depend on their order.

    That matters because a sequence's neighbours change its logits in the last bits.

    Args:
        requests: The requests of a round.
        cache_tokens: The most tokens whose keys and values a batch may hold, padding included. A request
            that needs more gets a batch to itself.
        mix_prompts: Whether a batch may have different prompts.

    Returns:
        For each batch, the indices of its requests. Equal prompts are side by side.
    """
    batches: list[list[int]] = []
    shape = _BatchShape()  # Of the last batch.
    for group in _group_by_prompt(requests):
        prompt_tokens = len(requests[group[0]].prompt)
        reply_tokens = max(requests[index].max_tokens for index in group)
        replies_that_fit = (cache_tokens - prompt_tokens) // reply_tokens
        row_size = max(1, min(SLOTS, replies_that_fit))

        for start in range(0, len(group), row_size):
            row = group[start : start + row_size]
            row_shape = _BatchShape(1, len(row), prompt_tokens, reply_tokens)
            follows_same_prompt = start > 0
            may_join = bool(batches) and (mix_prompts or follows_same_prompt)
            if may_join and (shape + row_shape).fits(cache_tokens):
                batches[-1] += row
                shape += row_shape
            else:
                batches.append(row)
                shape = row_shape
    return batches


def _group_by_prompt(requests: Sequence[Request]) -> list[list[int]]:
    """Return the indices of the requests for each prompt, ordered by their seeds.

    Short prompts come first, so that those in one batch need little padding.
    """
    # Big-endian bytes sort as the ids do, and compare much faster.
    prompts = [np.asarray(keys_of(request)).astype(">i8").tobytes() for request in requests]

    def sort_key(index: int) -> tuple[int, bytes, int]:
        return len(prompts[index]), prompts[index], requests[index].seed

    order = sorted(range(len(requests)), key=sort_key)
    return [list(group) for _, group in groupby(order, key=lambda index: prompts[index])]


def sample_tokens(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a token for each sequence, by inverting its cumulative distribution.

    Unlike `torch.multinomial`, this lets each sequence bring its own random number.

    Args:
        logits: [sequence, vocabulary].
        temperatures: [sequence]. 0 takes the likeliest token, with its log-probability at temperature 1.
        uniforms: A random number in [0, 1) for each sequence, in float64: [sequence].

    Returns:
        The tokens and their log-probabilities, each [sequence].
    """
    greedy = temperatures == 0
    divisors = temperatures.masked_fill(greedy, 1)
    probabilities = (logits.float() / divisors[:, None]).softmax(-1)

    # Two short cumulative sums find the token that one over the whole vocabulary would, at far less cost.
    padding = -logits.shape[-1] % BLOCK
    if padding:
        probabilities = nn.functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(-1, (-1, BLOCK))  # [sequence, block, token]
    block_probabilities = blocks.sum(-1)  # [sequence, block]
    if not block_probabilities.isfinite().all():
        raise DivergedError("The model's logits are not finite. Lower train.lr, or set precision=fp32.")

    sequences = torch.arange(len(logits), device=logits.device)
    block, uniforms = _invert_cumulative(block_probabilities, uniforms)
    offset, _ = _invert_cumulative(blocks[sequences, block], uniforms)
    tokens = block * BLOCK + offset
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(-1), tokens)
    return tokens, probabilities[sequences, tokens].log()


def _invert_cumulative(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a column of each row of [sequence, column] weights, in proportion to them.

    Returns:
        The columns, and where each draw fell within its column, which is again uniform in [0, 1).
    """
    # In fp32, a sum near 1 would not grow by a rare token's probability, so that token would never be drawn.
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    # Scaling by the total keeps a draw from passing the last column.
    draws = uniforms[:, None] * cumulative[:, -1:]  # [sequence, 1]
    columns = torch.searchsorted(cumulative, draws, right=True)  # So one of weight 0 is never drawn.

    fractions = 1 - (cumulative.gather(-1, columns) - draws) / weights.gather(-1, columns)
    return columns[:, 0], fractions[:, 0].clamp(0, LARGEST_UNIFORM)


def restrict(logits: Tensor, request: Request) -> Tensor:
    """Return one sequence's logits, [vocabulary], with -inf for what `allowed_ids` or `top_p` rules out."""
    if request.allowed_ids:
        allowed = torch.tensor(sorted(request.allowed_ids), device=logits.device)
        logits = torch.full_like(logits, -torch.inf).index_copy(0, allowed, logits[allowed])

    if request.top_p < 1 and request.temperature:
        probabilities = (logits.float() / request.temperature).softmax(-1)
        ranked, ranked_ids = probabilities.sort(descending=True)
        # Without a token's own probability, so that the one that crosses `top_p` stays.
        mass_before = ranked.cumsum(-1) - ranked
        logits = logits.index_fill(0, ranked_ids[mass_before >= request.top_p], -torch.inf)
    return logits


def decode(
    decoder: Stepper, requests: Sequence[Request], abandoned: Callable[[int], bool]
) -> Iterator[tuple[int, list[int], list[float]]]:
    """Sample a batch, token by token, until all of its requests have ended.

    Args:
        decoder: A new decoder for the prompts of `requests`.
        requests: The batch.
        abandoned: Tells, after each token, whether the request with some index should end early.

    Yields:
        A request's index, its token ids and their log-probabilities, as soon as it ends.
    """
    # Each request has its own generator, so its tokens do not depend on the others' draws.
    generators = [random.Random(request.seed) for request in requests]
    ids: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    any_restricted = any(request.allowed_ids or request.top_p < 1 for request in requests)

    running = list(range(len(requests)))  # The index of the request in each row of `logits`.
    logits = decoder.start()
    while True:
        if any_restricted:
            rows = [restrict(logits[row], requests[index]) for row, index in enumerate(running)]
            logits = torch.stack(rows)
        temperatures = [float(requests[index].temperature) for index in running]
        uniforms = [generators[index].random() for index in running]
        tokens, token_logprobs = sample_tokens(
            logits,
            torch.tensor(temperatures, device=logits.device),
            torch.tensor(uniforms, dtype=torch.float64, device=logits.device),
        )

        new_ids = tokens.tolist()
        new_logprobs = token_logprobs.tolist()
        unfinished_rows = []
        for row, index in enumerate(running):
            request = requests[index]
            ids[index].append(new_ids[row])
            logprobs[index].append(new_logprobs[row])
            if new_ids[row] in request.stop_ids or len(ids[index]) >= request.max_tokens or abandoned(index):
                yield index, ids[index], logprobs[index]
            else:
                unfinished_rows.append(row)
        if not unfinished_rows:
            return

        running = [running[row] for row in unfinished_rows]
        keep = tokens.new_tensor(unfinished_rows)
        logits = decoder.step(keep, tokens[keep])

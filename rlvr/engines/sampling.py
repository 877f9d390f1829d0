"""Split requests into batches, and sample a batch to its end."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rlvr.engines.base import Request
from rlvr.engines.decoders import SLOTS, Decoder
from rlvr.errors import RunError

MAX_SEQUENCES = 256


def plan_batches(requests: Sequence[Request], cache_tokens: int, *, mix_prompts: bool) -> list[list[int]]:
    """Return the indices in each batch. The batches depend on the set of requests, and not on their order.

    That matters because a sequence's neighbours change its logits in the last bits. Copies of one prompt
    form rows, which are padded alike.
    """
    # Big-endian bytes sort as the ids do, and compare much faster.
    prompts = [np.asarray(request.prompt).astype(">u4").tobytes() for request in requests]
    order = sorted(range(len(requests)), key=lambda i: (len(prompts[i]), prompts[i], requests[i].seed))
    batches: list[list[int]] = []
    rows = slots = new_tokens = 0  # The shape of the last batch.
    for _, copies in groupby(order, key=prompts.__getitem__):
        group = list(copies)
        width = len(requests[group[0]].prompt)  # No earlier row is wider.
        longest = max(requests[i].max_tokens for i in group)
        row_size = max(1, min(SLOTS, (cache_tokens - width) // longest))
        for start in range(0, len(group), row_size):
            row = group[start : start + row_size]
            rows += 1
            slots = max(slots, len(row))
            new_tokens = max(new_tokens, longest)
            fits = rows * (width + slots * new_tokens) <= cache_tokens and rows * slots <= MAX_SEQUENCES
            same_prompt = start > 0
            if not (batches and fits and (mix_prompts or same_prompt)):
                batches.append([])
                rows = 1
                slots = len(row)
                new_tokens = longest
            batches[-1] += row
    return batches


def sample_tokens(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a token for each row by inverting its distribution. Return the tokens and log-probabilities."""
    greedy = temperatures == 0
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise RunError("The model's logits are not finite. Lower train.lr, or set precision=fp32.")
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    if greedy.any():
        tokens = torch.where(greedy[:, None], logprobs.argmax(-1, keepdim=True), tokens)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


def restrict(logits: Tensor, request: Request) -> Tensor:
    """Rule out the tokens that a request does not allow, in one row of logits."""
    if request.allowed_ids:
        allowed = torch.tensor(sorted(request.allowed_ids), device=logits.device)
        logits = torch.full_like(logits, -torch.inf).index_copy(0, allowed, logits[allowed])
    if request.top_p < 1 and request.temperature:
        ranked, order = (logits.float() / request.temperature).softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, order[ranked.cumsum(-1) - ranked >= request.top_p], -torch.inf)
    return logits


def decode(
    decoder: Decoder, requests: Sequence[Request], abandoned: Callable[[int], bool]
) -> Iterator[tuple[int, list[int], list[float]]]:
    """Yield each request's index, ids and log-probabilities as soon as it ends.

    Each request draws from its own seed, so its tokens do not depend on the others' draws.
    """
    streams = [random.Random(request.seed) for request in requests]
    results: list[tuple[list[int], list[float]]] = [([], []) for _ in requests]
    running, logits = list(range(len(requests))), decoder.start()
    restricted = any(request.allowed_ids or request.top_p < 1 for request in requests)
    while True:
        if restricted:
            logits = torch.stack([restrict(row, requests[i]) for row, i in zip(logits, running, strict=True)])
        temperatures = torch.tensor([float(requests[i].temperature) for i in running], device=logits.device)
        uniforms = torch.tensor([streams[i].random() for i in running], dtype=torch.float64)
        tokens, logprobs = sample_tokens(logits, temperatures, uniforms.to(logits.device))
        keep = []
        for place, (i, token, logprob) in enumerate(
            zip(running, tokens.tolist(), logprobs.tolist(), strict=True)
        ):
            ids, values = results[i]
            ids.append(token)
            values.append(logprob)
            if token in requests[i].stop_ids or len(ids) >= requests[i].max_tokens or abandoned(i):
                yield i, ids, values
            else:
                keep.append(place)
        if not keep:
            return
        running, kept = [running[place] for place in keep], tokens.new_tensor(keep)
        logits = decoder.step(kept, tokens[kept])

"""The steps that both our trainer and TRL's are timed on, and the means to time them."""

import gc
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.gpu_proof_parts.bench import GIB, Bench

LR = 1e-6
TIMED_STEPS = 3
ROOMY_GPU = 70 * GIB
"""From this size on, a GPU holds all the activations of Qwen3-0.6B at 16K."""


@dataclass(frozen=True)
class Row:
    """One episode of a step."""

    prompt: list[int]
    reply: list[int]
    advantage: float
    group: int


def random_rows(
    bench: Bench, groups: int, group_size: int, prompt_tokens: int, reply_tokens: int
) -> list[Row]:
    """Return a step of random tokens. In each group the advantages are 1 and -1 in turn."""
    rng = random.Random(0)
    ordinary = range(3, bench.size.shape["vocab_size"])  # The first three are special tokens.
    rows = []
    for group in range(groups):
        prompt = rng.choices(ordinary, k=prompt_tokens)
        for episode in range(group_size):
            rows.append(Row(prompt, rng.choices(ordinary, k=reply_tokens), (-1.0) ** episode, group))
    return rows


def two_rows(bench: Bench, length: int) -> list[Row]:
    """Return the proof's step: one group whose prompt is a single token, so that nothing is shared."""
    return random_rows(bench, groups=1, group_size=2, prompt_tokens=1, reply_tokens=length - 1)


def needs_checkpointing(bench: Bench) -> bool:
    """Tell whether a whole row fits only if its activations are computed again."""
    return bench.size.device == "cuda" and torch.cuda.mem_get_info()[1] < ROOMY_GPU


def synchronize() -> None:
    """Wait for the GPU, if one is in use."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_of(work: Callable[[], object]) -> float:
    """Time some work, until the GPU has done it."""
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def bytes_outside_torch() -> int:
    """Return the GPU memory that this process's allocator does not hold: contexts, and other processes'."""
    if not torch.cuda.is_initialized():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def release_memory() -> None:
    """Give the last trainer's memory back before the next is made."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

"""The step that both our trainer and TRL's are timed on: one group of two long rows, a micro-batch each."""

import random
import time
from collections.abc import Callable

import torch

from benchmarks.gpu_proof_parts.bench import GIB, Bench

ADVANTAGES = [1.0, -1.0]
LR = 1e-6
TIMED_STEPS = 3
ROOMY_GPU = 70 * GIB
"""From this size on, a GPU holds all the activations of Qwen3-0.6B at 16K."""


def random_rows(bench: Bench, length: int) -> list[list[int]]:
    """Return a row of tokens for each advantage. They share their first token, which is the prompt."""
    rng = random.Random(0)
    ordinary = range(3, bench.size.shape["vocab_size"])  # The first three are special tokens.
    return [[ordinary[0], *rng.choices(ordinary, k=length - 1)] for _ in ADVANTAGES]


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

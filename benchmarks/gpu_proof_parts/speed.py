"""The part that times our trainer on long rows that share nothing, and says where the time goes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_proof_parts.bench import GIB, Bench, require
from benchmarks.gpu_proof_parts.trainers import time_updates
from benchmarks.gpu_proof_parts.workload import (
    needs_checkpointing,
    release_memory,
    seconds_of,
    two_rows,
)
from rlvr.cluster.environment import prefer_expandable_segments

H100_GOAL = 24_000
"""Tokens a second. For this shape and length on one H100, prime-rl publishes 11,900."""
PROFILE_LINES = 15


def time_trainer(bench: Bench) -> None:
    """Time the update as it comes, and then with `train.compile`."""
    prefer_expandable_segments()  # as a rank does
    bench.record(length=bench.size.length, gradient_checkpointing=needs_checkpointing(bench))
    modes = ["eager", "compiled"] if bench.size.compile else ["eager"]
    for mode in modes:
        _time_mode(bench, mode, last=mode == modes[-1])
        release_memory()


def _time_mode(bench: Bench, mode: str, *, last: bool) -> None:
    """Record the speed and the memory of the update in one mode."""
    updates = time_updates(bench, two_rows(bench, bench.size.length), compile=mode == "compiled")
    skipped = any(each["skipped_updates"] for each in updates.metrics)
    require(not skipped, "The loss or the gradient was not finite.")

    rate = round(len(updates.samples) * bench.size.length / updates.median_seconds)
    figures = {
        "tokens_per_second": rate,
        "first_step_seconds": round(updates.seconds[0], 2),
        "first_grad_norm": updates.metrics[0]["grad_norm"],
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2),
        "flex_attention": updates.updater.learner.scorer.flex,
    }
    best = max(rate, bench.figures_of(bench.part).get("tokens_per_second", 0))
    bench.record(**{mode: figures}, tokens_per_second=best)

    if bench.size.device == "cuda":
        if "H100" in torch.cuda.get_device_name():
            bench.record(goal=H100_GOAL, goal_met=best >= H100_GOAL)
        require(figures["flex_attention"], "FlexAttention was dropped at the start; the warnings say why.")
    if last:  # The profiler can slow down whatever runs after it.
        bench.record(profile=_profile(bench, updates.step))


def _profile(bench: Bench, step: Callable[[], None]) -> list[str]:
    """Return the kernels that take most of one step, with their milliseconds and their number of calls."""
    on_gpu = bench.size.device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        seconds_of(step)

    def milliseconds(kernel: Any) -> float:
        return (kernel.self_device_time_total if on_gpu else kernel.self_cpu_time_total) / 1000

    slowest = sorted(profiler.key_averages(), key=milliseconds, reverse=True)[:PROFILE_LINES]
    return [f"{milliseconds(kernel):.1f} ms in {kernel.count} x {kernel.key[:200]}" for kernel in slowest]

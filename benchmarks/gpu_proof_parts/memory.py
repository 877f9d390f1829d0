"""The part that holds the dry run's estimate of the update's memory against the real peak."""

import json
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_proof_parts.bench import GIB, Bench, require
from benchmarks.gpu_proof_parts.trainers import (
    ALGORITHM,
    make_samples,
    make_updater,
    state_of,
)
from benchmarks.gpu_proof_parts.workload import (
    bytes_outside_torch,
    needs_checkpointing,
    release_memory,
    two_rows,
)
from rlvr.cluster.environment import prefer_expandable_segments
from rlvr.launch.estimate import GPU_OVERHEAD, update_peak_bytes
from rlvr.training.config import TrainConfig

LOWEST_RATIO = 0.9
HIGHEST_RATIO = 1.3
"""Of the estimate to the peak. A low estimate costs a queued job, so it gets less room."""


def compare_estimate(bench: Bench) -> None:
    """Compare the two, with gradient checkpointing and without."""
    prefer_expandable_segments()  # as a rank does
    length = bench.size.length
    short_length = length // 8 if needs_checkpointing(bench) else length
    cases = {
        "checkpointing": TrainConfig(micro_batch_tokens=length, gradient_checkpointing=True),
        "no_checkpointing": TrainConfig(micro_batch_tokens=short_length, gradient_checkpointing=False),
    }
    complaints = []
    for name, train in cases.items():
        figures = _peak_and_estimate(bench, train)
        ratio = figures.pop("ratio")
        bench.record(**{name: figures, f"{name}_estimate_over_peak": ratio})
        release_memory()
        if not LOWEST_RATIO <= ratio <= HIGHEST_RATIO:
            complaints.append(f"In {name}, the estimate is {ratio:.2f} times the real peak.")
        if figures.get("needed_gib", 0) > figures["dry_run_gib"]:
            complaints.append(f"In {name}, the GPU holds more than the dry run says. Is it shared?")
    require(not complaints, " ".join(complaints))


def _peak_and_estimate(bench: Bench, train: TrainConfig) -> dict[str, float]:
    """Run an update of two micro-batches, so that one of them meets the gradients of the other."""
    on_gpu = bench.size.device == "cuda"
    updater = make_updater(bench, train, None if on_gpu else "bf16")  # The CPU stands in for a GPU here.
    learner = updater.learner
    samples = make_samples(two_rows(bench, train.micro_batch_tokens))
    shape = json.loads((learner.spec.model / "config.json").read_text())
    precision = "bf16" if learner.hardware.dtype == torch.bfloat16 else "fp32"
    estimate = update_peak_bytes(shape, train, ALGORITHM, precision=precision)

    sizes = {"estimate": estimate, "dry_run": estimate + GPU_OVERHEAD}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        updater.update(samples, 1)
        sizes["peak"] = torch.cuda.max_memory_allocated()
        sizes["reserved"] = torch.cuda.max_memory_reserved()
        sizes["outside_torch"] = bytes_outside_torch()
        sizes["needed"] = sizes["peak"] + sizes["outside_torch"]
    else:
        at_rest = sum(tensor.nbytes for tensor in state_of(learner))
        sizes["peak"] = at_rest + _host_peak(bench, lambda: updater.update(samples, 1))
    figures = {f"{name}_gib": round(size / GIB, 4) for name, size in sizes.items()}
    ratio = round(estimate / sizes["peak"], 3)
    return figures | {"tokens": train.micro_batch_tokens, "ratio": ratio}


def _host_peak(bench: Bench, work: Callable[[], object]) -> int:
    """Return the most bytes that some work holds at once in torch's allocator for the CPU."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    trace = bench.folder / "trace.json"
    profiler.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    return max(totals) - min(totals)

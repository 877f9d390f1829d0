"""The part that moves the trainer off the GPU and back, as each step beside a colocated engine does."""

from statistics import median

import torch

from benchmarks.gpu_proof_parts.bench import GIB, Bench, require
from benchmarks.gpu_proof_parts.trainers import make_samples, make_updater, state_of
from benchmarks.gpu_proof_parts.workload import LR, seconds_of, two_rows
from rlvr.cluster.environment import prefer_expandable_segments
from rlvr.training.config import TrainConfig
from rlvr.training.fsdp import FsdpBackend
from rlvr.training.learner import Learner

ROUND_TRIPS = 4


def time_offload(bench: Bench) -> None:
    """Time the round trip. It must free the GPU's memory, and change nothing."""
    prefer_expandable_segments()  # as a rank does
    updater = make_updater(bench, TrainConfig(lr=LR))
    learner = updater.learner
    assert isinstance(learner.backend, FsdpBackend)
    learner.backend.state_on_gpu = True  # The small form, too, goes through the host's buffers.
    samples = make_samples(two_rows(bench, 64))
    updater.update(samples, 1)  # Adam's moments are no longer zero.
    before = _checksums(learner)
    size = sum(tensor.nbytes for tensor in state_of(learner))

    offload_times = []
    reload_times = []
    left_on_gpu = 0
    pinned = False
    for _ in range(ROUND_TRIPS):
        offload_times.append(seconds_of(learner.offload))
        left_on_gpu = max(left_on_gpu, torch.cuda.memory_reserved())
        pinned = all(weight.is_pinned() for weight in learner.weights.values())
        reload_times.append(seconds_of(learner.onload))

    offload_seconds = median(offload_times[1:])  # The first also makes the pinned buffers.
    bench.record(
        state_gib=round(size / GIB, 3),
        first_offload_seconds=round(offload_times[0], 4),
        offload_seconds=round(offload_seconds, 4),
        reload_seconds=round(median(reload_times[1:]), 4),
        left_on_gpu_gib=round(left_on_gpu / GIB, 3),
        pinned=pinned,
    )

    require(left_on_gpu <= size / 10, f"{left_on_gpu / GIB:.1f} GiB stayed on the GPU.")
    require(_checksums(learner) == before, "The weights or the optimizer's state came back changed.")
    updater.update(samples, 2)
    require(_checksums(learner) != before, "The update after an offload did not change the weights.")
    require(pinned or bench.size.device == "cpu", "The host's buffers are not pinned, so offload is slow.")


def _checksums(learner: Learner) -> list[int]:
    """Sum the bits of each tensor as integers, in which no rounding can hide a change."""
    return [int(tensor.detach().flatten().view(torch.int32).sum()) for tensor in state_of(learner)]

"""Running out of memory, and the allocator's settings."""

import subprocess
import sys

import pytest
import torch

from rlvr.cluster.environment import ALLOCATOR_VARIABLES
from rlvr.errors import BudgetError
from rlvr.models.hardware import is_library_out_of_memory, is_out_of_memory
from rlvr.training.update import Updater
from tests.tiny import make_policy, random_samples

LIBRARY_ERRORS = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
    "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
    "Triton Error [CUDA]: out of memory",
    "HIP error: out of memory",
    "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
]


@pytest.mark.parametrize("text", LIBRARY_ERRORS)
def test_a_library_that_runs_out_of_memory_restarts_the_rank_with_a_smaller_budget(tiny, text):
    def fail(*_):
        raise RuntimeError(text)

    policy = make_policy(tiny())
    policy.scorer.register_forward_pre_hook(fail)
    with pytest.raises(BudgetError) as caught:
        Updater(policy).update(random_samples(), 1)
    assert 0 < caught.value.budget < policy.spec.train.micro_batch_tokens


def test_other_errors_are_told_apart():
    clean = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert is_out_of_memory(clean)
    assert not is_library_out_of_memory(clean)
    assert is_out_of_memory(RuntimeError("unable to mmap 8 bytes from file: Cannot allocate memory (12)"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


ALLOCATE = """
import torch
from rlvr.cluster.environment import prefer_expandable_segments

prefer_expandable_segments()
tensor = torch.empty(2**24, device="cuda")
assert [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()] == [True]
"""


@pytest.mark.gpu
def test_a_ranks_segments_are_expandable(monkeypatch):
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    subprocess.run([sys.executable, "-c", ALLOCATE], check=True)

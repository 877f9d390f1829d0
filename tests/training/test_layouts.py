"""Tensor, expert and context parallelism on real ranks. benchmarks/layouts.py has the whole matrix."""

import pytest

from rlvr.errors import RunError
from tests.layouts import CASES, CONTEXT_CASES, TOLERANCE, compare
from tests.tiny import make_policy

RUNS = {
    2: [
        ("dense", {"tensor": 2}),
        ("hybrid", {"tensor": 2}),
        ("mixture", {"expert": 2}),
        ("critic and teacher", {"tensor": 2}),
        ("forks and few key heads", {"context": 2}),
        ("sinks and windows", {"context": 2}),
        ("entropy and top-k", {"context": 2}),
    ],
    4: [
        ("awkward sizes", {"tensor": 2}),
        ("idle experts and ranks", {"tensor": 2, "expert": 4}),
        ("cpu_offload", {"expert": 2}),
        ("router replay", {"context": 2, "tensor": 2, "expert": 4}),
        ("fewer tokens than ranks", {"context": 2}),
        ("a hybrid critic", {"context": 4}),
    ],
}


@pytest.mark.parametrize("ranks", RUNS)
def test_a_layout_gives_the_update_of_one_process_on_plain_rows(ranks, tmp_path):
    cases = CASES | CONTEXT_CASES
    results = compare([(cases[name], layout) for name, layout in RUNS[ranks]], ranks, tmp_path)
    for run, by_rank in zip(RUNS[ranks], results, strict=True):
        for errors in by_rank:
            assert all(error <= TOLERANCE for error in errors.values()), (run, errors)


def test_a_layout_that_does_not_divide_the_ranks_is_refused(tiny):
    with pytest.raises(RunError, match=r"does not divide the trainer's 1 ranks\. Give it a multiple of 2"):
        make_policy(tiny(), parallel={"tensor": 2})

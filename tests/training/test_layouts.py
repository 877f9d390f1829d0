"""Tensor, expert and context parallelism on real ranks. benchmarks/layouts.py has the whole matrix."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlvr.errors import RunError
from rlvr.models.config import LoraConfig
from rlvr.models.loading import add_lora
from rlvr.training.config import ParallelConfig
from rlvr.training.model_parallel import check_fits
from tests.launching import metrics, train
from tests.layouts import CASES, CONTEXT_CASES, TOLERANCE, compare
from tests.tiny import make_model, make_policy

RUNS = {
    2: [
        ("dense", {"tensor": 2}),
        ("norms of heads", {"tensor": 2}),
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


@pytest.mark.parametrize(
    ("family", "changes", "layout", "message"),
    [
        ("gpt2", {}, {"tensor": 2}, "tensor cannot split a gpt2 model"),
        ("cohere", {"use_qk_norm": True}, {"tensor": 2}, "cohere model with use_qk_norm"),
        ("qwen3", {}, {"tensor": 4}, "must divide the qwen3 model's 2 key-value heads"),
        ("qwen3_moe", {}, {"expert": 8}, "4 experts cannot be split among 8 ranks"),
        ("qwen3_moe", {"num_experts": 3}, {"tensor": 2}, "3 experts cannot be split among 2 ranks"),
        ("qwen3_moe", {"num_experts": 6}, {"tensor": 2, "expert": 3}, "or a multiple of"),
    ],
)
def test_a_rank_refuses_a_model_that_its_layout_cannot_split(family, changes, layout, message):
    with pytest.raises(RunError, match=message):
        check_fits(make_model(family, **changes), ParallelConfig(**layout))


def test_a_rank_refuses_to_split_a_model_with_adapters():
    model = make_model("qwen3_moe")
    add_lora(model, LoraConfig(rank=2, modules=["q_proj"]))
    with pytest.raises(RunError, match=r"train\.lora\.rank does not combine"):
        check_fits(model, ParallelConfig(expert=2))


def test_a_run_goes_on_under_another_layout_as_if_it_had_not_changed(tiny, tmp_path):
    model = tiny("qwen3_moe")
    unchanged = train(model, tmp_path / "unchanged", "train.lr=1e-4")
    train(model, tmp_path / "changed", "train.lr=1e-4", "train.steps=2")
    layout = ["compute.gpus_per_node=2", "train.parallel.tensor=2"]
    changed = train(model, tmp_path / "changed", "train.lr=1e-4", *layout)

    norms = [[row["grad_norm"] for row in metrics(run) if "grad_norm" in row] for run in (changed, unchanged)]
    assert len(norms[0]) == 4
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(run / "final") for run in (changed, unchanged))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)

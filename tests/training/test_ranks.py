"""Two FSDP2 ranks over gloo against one process."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from rlvr.training.ranks import full_tensor
from rlvr.training.update import Updater
from tests.tiny import (
    CPU,
    LOSSES,
    PREFERENCES,
    assert_same,
    gradient_of,
    make_policy,
    off_policy_samples,
    on_ranks,
    random_pairs,
    random_samples,
    sample,
)

KL = {"kl_coef": 0.1}
CASES = {
    "one round": ("llama", random_samples(), {}),
    "many rounds": ("qwen3", random_samples(5), {"micro_batch_tokens": 30, "gradient_checkpointing": True}),
    "one rank without work": ("llama", [sample([4, 5], [6, 7]), sample([8], [9], 0.0, group=1)], {}),
    "mini-batches and kl": ("llama", random_samples(), {"algorithm": KL, "mini_batches": 2, "epochs": 2}),
    "a mini-batch without signal": ("llama", random_samples(2), {"mini_batches": 2}),
    "lora": ("llama", random_samples(), {"algorithm": KL, "lora": {"rank": 4}}),
    "experts": ("qwen3_moe", random_samples(), {}),
    "plain rows": ("mamba", random_samples(), {}),
} | {
    loss: (
        "llama",
        off_policy_samples(),
        {"algorithm": keys | {"loss": loss}, "epochs": 2, "micro_batch_tokens": 60},
    )
    for loss, keys in LOSSES.items()
}
CASES |= {
    loss: ("llama", random_pairs(), {"algorithm": PREFERENCES[loss], "micro_batch_tokens": 60})
    for loss in ("dpo", "kto", "cost")
}


def train(models, folder):
    """Take two steps in every case, and leave a checkpoint and published weights."""
    results = {}
    for name, (family, samples, options) in CASES.items():
        policy = make_policy(models[family], lr=1e-4, **options)
        updater = Updater(policy)
        first_gradient, _ = gradient_of(updater, samples)
        second_gradient, metrics = gradient_of(updater, samples)
        weights = torch.cat([full_tensor(weight.detach()).flatten() for weight in policy.weights.values()])
        # Ranks split trees, and so compute more tokens.
        metrics = {key: value for key, value in metrics.items() if "tokens" not in key}
        results[name] = {
            "gradients": [first_gradient, second_gradient],
            "metrics": metrics,
            "weights": weights,
        }
        policy.save(folder / name / "checkpoint")
        policy.snapshot(torch.float32)(folder / name / "weights")
    results["types of the experts"] = types_of_the_experts(models["qwen3_moe"])
    return results


def rank_main(models, folder):
    torch.save(train(models, folder), folder / f"{dist.get_rank()}.pt")


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    models = {family: tiny(family) for family, _, _ in CASES.values()}
    alone = tmp_path_factory.mktemp("alone")
    sharded = tmp_path_factory.mktemp("sharded")
    on_ranks(rank_main, models, sharded)
    return train(models, alone), [torch.load(sharded / f"{rank}.pt") for rank in range(2)], alone, sharded


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_update_of_one_process(runs, name):
    expected = runs[0][name]
    # The load counts a shared prompt once in each micro-batch, and two ranks make other micro-batches.
    metrics = {key: value for key, value in expected["metrics"].items() if key != "expert_imbalance"}
    for actual in (rank[name] for rank in runs[1]):
        for ours, theirs in zip(actual["gradients"], expected["gradients"], strict=True):
            assert_same(ours, theirs, 1e-5)
        assert (actual["weights"] - expected["weights"]).abs().max() < 1e-5
        assert actual["metrics"].keys() == expected["metrics"].keys()
        assert {key: actual["metrics"][key] for key in metrics} == pytest.approx(metrics, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", ["one round", "lora", "experts"])
def test_what_two_ranks_write_serves_one_process(runs, tiny, name):
    _, ranks, alone, sharded = runs
    family, _, options = CASES[name]
    policy = make_policy(tiny(family), **options)
    policy.restore(sharded / name / "checkpoint")
    assert torch.equal(torch.cat([w.flatten() for w in policy.weights.values()]), ranks[0][name]["weights"])
    assert all(state["step"] == 2 for state in policy.optimizer.state.values())
    ours, theirs = (
        load_file(next((run / name / "weights").glob("*.safetensors"))) for run in (sharded, alone)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def types_of_the_experts(model):
    """Return the types that the grouped products of an update in bf16 compute in, in both passes."""
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if "grouped_mm" in str(function):
                seen.update(operand.dtype for operand in arguments[:2])
            return function(*arguments, **options or {})

    policy = make_policy(model, hardware=replace(CPU, dtype=torch.bfloat16))
    with Watching():
        Updater(policy).update(random_samples(2), 1)
    return seen


def test_experts_compute_in_bf16_on_one_rank_as_on_two(runs):
    alone, ranks, *_ = runs
    assert [each["types of the experts"] for each in (alone, *ranks)] == [{torch.bfloat16}] * 3

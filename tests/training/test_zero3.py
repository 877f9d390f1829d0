"""DeepSpeed's ZeRO-3 on real ranks over gloo. `python -m benchmarks.zero3` has all the cases on 2 and 4."""

import importlib.util
import itertools
import math
import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks.zero3 import CASES, KL, differences, folder_of, groups, plain_rows, train_on_this_rank
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.errors import RunError
from rlvr.training.config import TrainConfig
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.worker import Worker
from rlvr.training.zero3.partitions import boxes_of_range
from tests import launching
from tests.conftest import needs
from tests.tiny import CPU, assert_identical, make_policy, on_ranks, save_model
from tests.training.test_checkpointer import slow_disk

DEEPSPEED = {"backend": "deepspeed"}
BF16 = replace(CPU, dtype=torch.bfloat16)
ODD_SIZES = {"llama": {"vocab_size": 261, "intermediate_size": 63}, "qwen3_moe": {"num_experts": 3}}
"""On two ranks, partitions then end inside a row or an expert, and an adapter's are padded."""
RUNS = [("ranks without work", False), ("lora", True), ("experts", False)]


@pytest.fixture(autouse=True, scope="module")
def installed():
    needs(importlib.util.find_spec("deepspeed"), "DeepSpeed")


@pytest.mark.parametrize("shape", [(), (7,), (3, 4), (2, 3, 4), (2, 1, 3)])
def test_the_boxes_of_any_range_are_its_elements_in_order(shape):
    whole = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
        elements = []
        for corner, sizes in boxes_of_range(shape, start, stop):
            box = whole[tuple(slice(first, first + size) for first, size in zip(corner, sizes, strict=True))]
            assert box.shape == sizes
            elements += box.flatten().tolist()
        assert elements == list(range(start, stop))


def weights_of(learner):
    """Gather the trained weights of either back end."""
    return {
        name: learner.backend.gather(each, torch.float32).clone() for name, each in learner.weights.items()
    }


def check_resuming(models, folder):
    """A checkpoint goes on as it does under FSDP2, and gives the engines the same weights."""
    case = CASES["experts"]
    zero = case.learner(models, **DEEPSPEED)
    fsdp = case.learner(models)
    staged = []
    for learner in (zero, fsdp):
        learner.restore(folder_of(("experts", False), folder) / "checkpoint")
        Updater(learner).update(groups(2), 3)
        staged.append(StagedWeights(learner, holds=True, shared=False))
        staged[-1].refresh(3)
    torch.testing.assert_close(staged[0].tensors, staged[1].tensors, atol=1e-6, rtol=0)

    fsdp.save(folder / "by fsdp2")
    zero.restore(folder / "by fsdp2")
    assert_identical(weights_of(zero), weights_of(fsdp))


def check_offloading(models, folder, **keys):
    """Leaving the device frees its memory, and changes neither training nor a checkpoint under way."""
    moving, staying = (make_policy(models["llama"], **DEEPSPEED, **keys) for _ in range(2))
    moving.backend.on_gpu = True
    for learner in (moving, staying):
        Updater(learner).update(groups(2), 1)
    expected = weights_of(staying)

    moving.offload()
    for weight in moving.scorer.parameters():
        assert weight.numel() == weight.ds_tensor.untyped_storage().nbytes() == 0
    assert_identical(weights_of(moving), expected)

    with slow_disk():
        wait = moving.stage_checkpoint(folder)
        moving.onload()
        assert Updater(moving).update(groups(2), 2) == Updater(staying).update(groups(2), 2)
    wait()
    moving.restore(folder)
    assert_identical(weights_of(moving), expected)


def check_bf16(models):
    """The master weights are the stored ones, and keep steps that bf16 would round away."""
    learner = make_policy(models["llama"], hardware=BF16, lr=1e-6, **DEEPSPEED)
    before = weights_of(learner)
    assert_identical(before, load_file(models["llama"] / "model.safetensors"))

    Updater(learner).update(groups(2), 1)
    moved = (weights_of(learner)["model.norm.weight"] - before["model.norm.weight"]).abs()
    assert moved.min() > 8e-7 and moved.max() < 1.2e-6


def scores_of_all_roles(models, **keys):
    """Train a critic and a policy beside a reference and a teacher, and return what each then scores."""
    algorithm = AlgorithmConfig(**KL, estimator={"_target_": "gae"})
    spec = TrainerSpec(models["llama"], TrainConfig(lr=1e-4, **keys), algorithm, teacher=models["qwen3_moe"])
    worker = Worker(spec, CPU, notify=lambda *_: None)
    worker.start(None)
    for role in ("critic", "policy"):
        worker.update(role, groups(2), 1)
    scores = [worker.scores(model, groups(2)) for model in ("policy", "critic", "reference", "teacher")]
    return torch.from_numpy(np.array([np.concatenate(each) for each in scores]))


def weights_after_odd_steps(models, **keys):
    """Take steps that are not finite, an ordinary one, and one without any backward pass."""
    learner = make_policy(models["llama"], lr=1e-4, **keys)
    # Some families call their layers so, and DeepSpeed follows only positional arguments.
    for layer in learner.scorer.model.model.layers:
        layer.register_forward_pre_hook(pass_by_keyword, with_kwargs=True, prepend=True)

    for factor, loss in [(1.0, math.nan), (math.inf, 0.0)]:
        learner.backend.backward(learner.scorer(groups(2)).sum() * factor)
        assert math.isnan(learner.step(1e-4, torch.tensor(loss)))
    Updater(learner).update(groups(2), 1)
    assert learner.step(1e-4, torch.tensor(0.0)) == 0
    return weights_of(learner)


def pass_by_keyword(_layer, arguments, keywords):
    return (), keywords | {"hidden_states": arguments[0]}


def on_each_rank(models, folder):
    """Do all that needs ranks at once, since starting them takes longer than any of it."""
    train_on_this_rank(RUNS, models, folder)
    check_resuming(models, folder)
    check_offloading(models, folder / "in fp32")
    check_offloading(models, folder / "adapter", hardware=BF16, cpu_offload=True, lora={"rank": 1})
    check_bf16(models)
    with plain_rows(), pytest.raises(RunError, match="rows cannot be packed"):
        make_policy(models["llama"], **DEEPSPEED)

    results = {
        "roles": scores_of_all_roles(models, **DEEPSPEED),
        "odd steps": [
            weights_after_odd_steps(models, cpu_offload=each, **DEEPSPEED) for each in (False, True)
        ],
    }
    torch.save(results, folder / f"{dist.get_rank()}.pt")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: save_model(tmp_path_factory.mktemp(name), name, **sizes) for name, sizes in ODD_SIZES.items()
    }


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    """Where two ranks have left their results."""
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(on_each_rank, models, folder)
    return folder


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_two_ranks_give_the_update_of_one_process_on_plain_rows(models, folder, run):
    assert len(list(folder_of(run, folder).glob("rank-*.json"))) == 2
    found = differences(run, models, folder)
    assert all(difference < 1e-5 for difference in found.values()), found


def test_a_critic_a_reference_and_a_teacher_have_engines_beside_the_policys(models, folder):
    torch.testing.assert_close(
        torch.load(folder / "1.pt")["roles"], scores_of_all_roles(models), atol=1e-5, rtol=0
    )


def test_a_step_that_is_not_finite_leaves_no_trace_and_an_empty_one_moves_adam(models, folder):
    expected = weights_after_odd_steps(models)
    for actual in torch.load(folder / "1.pt")["odd steps"]:
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_a_launch_stops_and_goes_on_with_fewer_ranks(tiny, tmp_path):
    tasks, brake = launching.few_tasks(tmp_path)
    overrides = [*tasks, "train.steps=3", "train.lr=1e-4", "eval.limit=0", "checkpoint.every=100"]
    run = tmp_path / "run"
    on_two_ranks = [*overrides, "train.backend=deepspeed", "compute.gpus_per_node=2"]
    process = launching.start(tiny(), run, *on_two_ranks, held_in_step=2)
    launching.wait_for(lambda: launching.metrics(run) or not process.is_alive(), seconds=300)
    os.kill(process.pid, signal.SIGTERM)
    process.join()
    assert list((run / "checkpoints").glob("step-*")) and not (run / "final").exists()

    brake.unlink()
    launching.train(tiny(), run, *overrides, "train.backend=deepspeed", "train.cpu_offload=true")
    expected = launching.train(tiny(), tmp_path / "unbroken", *overrides)
    assert [line["step"] for line in launching.metrics(run)] == [1, 2, 3]
    assert max(line["logprob_gap"] for line in launching.metrics(run)) < 1e-5  # The engine has each version.
    ours, theirs, start = (
        load_file(each / "model.safetensors") for each in (run / "final", expected / "final", tiny())
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert (ours["model.norm.weight"] - start["model.norm.weight"]).abs().max() > 1e-4


def test_a_run_that_does_not_use_it_never_imports_it(tiny, tmp_path, monkeypatch):
    """transformers would, whenever it saves a model."""
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    policy = make_policy(tiny(), lora={"rank": 2})
    policy.export(tmp_path)
    assert "deepspeed" not in sys.modules

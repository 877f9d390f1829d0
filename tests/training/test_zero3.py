"""DeepSpeed's ZeRO-3 on real ranks over gloo. `python -m benchmarks.zero3` has all the cases on 2 and 4."""

import importlib.util
import itertools
import math
import os
import signal
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.zero3 import CASES, KL, differences, folder_of, groups, train_on_this_rank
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
from tests.tiny import CPU, assert_identical, make_policy, on_ranks, state_of
from tests.training.test_checkpointer import slow_disk

DEEPSPEED = {"backend": "deepspeed"}
RUNS = {
    2: [(name, False) for name in CASES] + [("many rounds", True), ("a mini-batch without signal", True)],
    4: [("ranks without work", True), ("experts", False), ("context", True)],
}


@pytest.fixture(autouse=True, scope="module")
def installed():
    needs(importlib.util.find_spec("deepspeed"), "DeepSpeed")


@pytest.fixture(scope="module")
def models(tiny):
    return {case.family: tiny(case.family) for case in CASES.values()}


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    """For each number of ranks, the folder in which they have left their results."""
    folders = {ranks: tmp_path_factory.mktemp(f"{ranks}-ranks") for ranks in RUNS}
    for ranks, runs in RUNS.items():
        on_ranks(train_on_this_rank, runs, models, folders[ranks], ranks=ranks)
    return folders


@pytest.mark.parametrize(("ranks", "run"), [(ranks, run) for ranks in RUNS for run in RUNS[ranks]], ids=str)
def test_ranks_give_the_update_of_one_process_on_plain_rows(trained, models, ranks, run):
    assert len(list(folder_of(run, trained[ranks]).glob("rank-*.json"))) == ranks
    found = differences(run, models, trained[ranks])
    assert all(difference < 1e-5 for difference in found.values()), found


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


def check_resuming(models, trained, folder):
    """The checkpoint of four ranks goes on as it does under FSDP2, and each can read the other's."""
    case = CASES["experts"]
    zero = case.learner(models, **DEEPSPEED)
    fsdp = case.learner(models)
    for learner in (zero, fsdp):
        learner.restore(folder_of(("experts", False), trained[4]) / "checkpoint")
    assert_identical(weights_of(zero), weights_of(fsdp))

    for learner in (zero, fsdp):
        Updater(learner).update(case.samples, 3)
    torch.testing.assert_close(weights_of(zero), weights_of(fsdp), atol=1e-6, rtol=0)

    expected = state_of(fsdp)
    fsdp.save(folder / "by fsdp2")
    zero.restore(folder / "by fsdp2")
    zero.save(folder / "by deepspeed")
    fresh = case.learner(models)
    fresh.restore(folder / "by deepspeed")
    assert_identical(state_of(fresh), expected)


def check_offloading(models, trained, folder):
    """Leaving the device between steps frees its memory, and changes neither training nor a checkpoint."""
    bf16 = replace(CPU, dtype=torch.bfloat16)
    for number, keys in enumerate([{}, {"hardware": bf16, "cpu_offload": True}, {"lora": {"rank": 1}}]):
        moving, staying = (make_policy(models["llama"], KL, **DEEPSPEED, **keys) for _ in range(2))
        moving.backend.on_gpu = True
        for step in (1, 2):
            Updater(moving).scores(groups(2))  # It leaves a layer gathered, if the last pass went backward.
            moving.offload()
            with moving.reference() as reference:
                for weight in [*moving.scorer.parameters(), *reference.parameters()]:
                    assert weight.numel() == weight.ds_tensor.untyped_storage().nbytes() == 0
            expected = weights_of(staying)
            assert_identical(weights_of(moving), expected)

            with slow_disk():
                wait = moving.stage_checkpoint(folder / f"{number}-{step}")
                moving.onload()
                with mock.patch("rlvr.training.checkpointer.StagedCheckpoint._wait_for_borrowed"):
                    results = [Updater(each).update(groups(3), step) for each in (moving, staying)]
            wait()
            assert results[0] == results[1]

        moving.restore(folder / f"{number}-2")
        assert_identical(weights_of(moving), expected)


def check_bf16(models, trained, folder):
    """The master weights are the stored ones, and keep steps that bf16 would round away."""
    bf16 = replace(CPU, dtype=torch.bfloat16)
    zero, fsdp = (
        make_policy(models["qwen3_moe"], hardware=bf16, lr=1e-6, **keys) for keys in (DEEPSPEED, {})
    )
    before = weights_of(zero)
    assert_identical(before, weights_of(fsdp))

    ours, theirs = (Updater(learner).update(groups(3), 1) for learner in (zero, fsdp))
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    moved = (weights_of(zero)["model.norm.weight"] - before["model.norm.weight"]).abs()
    assert moved.min() > 8e-7 and moved.max() < 1.2e-6


def check_engines_get_the_weights(models, trained, folder):
    """What is staged for vLLM is what FSDP2 would stage: experts apart, and an adapter alone."""
    for family, keys in [("qwen3_moe", {}), ("llama", {"lora": {"rank": 2}})]:
        staged = []
        for backend in (DEEPSPEED, {}):
            learner = make_policy(models[family], **backend, **keys)
            Updater(learner).update(groups(3), 1)
            staged.append(StagedWeights(learner, holds=True, shared=False))
            staged[-1].refresh(1)
        torch.testing.assert_close(staged[0].tensors, staged[1].tensors, atol=1e-5, rtol=0)


def check_other_roles(models, trained, folder):
    """A critic, a reference and a teacher each have an engine beside the policy's."""
    algorithm = AlgorithmConfig(**KL, estimator={"_target_": "gae"})
    samples = groups(3)
    results = []
    for backend in (DEEPSPEED, {}):
        spec = TrainerSpec(
            models["llama"], TrainConfig(lr=1e-4, **backend), algorithm, teacher=models["qwen3"]
        )
        worker = Worker(spec, CPU, notify=lambda *_: None)
        worker.start(None)
        for role in ("critic", "policy", "critic"):
            worker.update(role, samples, 1)
        results.append(
            [worker.scores(model, samples) for model in ("policy", "critic", "reference", "teacher")]
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def check_bad_steps(models, trained, folder):
    """A step that is not finite leaves no trace, and one without any backward pass still moves Adam."""
    samples = groups(2)
    broken = [replace(each, advantages=[math.nan] * len(each.advantages)) for each in samples]
    for offload in (False, True):
        zero = make_policy(models["llama"], cpu_offload=offload, **DEEPSPEED)
        fsdp = make_policy(models["llama"])
        for learner in (zero, fsdp):
            assert Updater(learner).update(broken, 1)["skipped_updates"] == 1
            learner.backend.backward(learner.scorer(samples).sum() * math.inf)
            assert math.isnan(learner.step(1e-3, loss=torch.zeros(())))
            Updater(learner).update(samples, 1)
            assert learner.step(1e-3, loss=torch.zeros(())) == 0
        torch.testing.assert_close(weights_of(zero), weights_of(fsdp), atol=1e-5, rtol=0)


def check_a_missed_gradient(models, trained, folder):
    learner = make_policy(models["llama"], lora={"rank": 2}, **DEEPSPEED)
    learner.scorer.model.disable_input_require_grads()
    with pytest.raises(RunError, match="DeepSpeed misses the gradient"):
        Updater(learner).update(groups(2), 1)


def check_all(*arguments):
    check_resuming(*arguments)
    check_offloading(*arguments)
    check_bf16(*arguments)
    check_engines_get_the_weights(*arguments)
    check_other_roles(*arguments)
    check_bad_steps(*arguments)
    check_a_missed_gradient(*arguments)


def test_three_ranks_whose_partitions_end_inside_rows(models, trained, tmp_path):
    on_ranks(check_all, models, trained, tmp_path, ranks=3)


def test_a_launch_stops_and_goes_on_with_fewer_ranks(tiny, tmp_path):
    tasks, brake = launching.few_tasks(tmp_path)
    overrides = [*tasks, "train.steps=3", "train.lr=1e-4", "eval.limit=0", "checkpoint.every=100"]
    run = tmp_path / "run"
    process = launching.start(tiny(), run, *overrides, "train.backend=deepspeed", "compute.gpus_per_node=2")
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


def test_a_run_that_does_not_use_it_never_imports_it(tiny, tmp_path):
    """transformers would, whenever it saves a model."""
    policy = make_policy(tiny(), lora={"rank": 2})
    policy.export(tmp_path)
    assert "deepspeed" not in sys.modules

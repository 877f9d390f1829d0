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
RANKS = 3
"""They divide none of the tiny models' sizes, so partitions are padded, and end inside rows."""
RUNS = [
    ("ranks without work", False),
    ("a mini-batch without signal", True),
    ("lora", True),
    ("experts", False),
]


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
    """A checkpoint goes on as it does under FSDP2, and each back end can read the other's."""
    case = CASES["experts"]
    zero = case.learner(models, **DEEPSPEED)
    fsdp = case.learner(models)
    for learner in (zero, fsdp):
        learner.restore(folder_of(("experts", False), folder) / "checkpoint")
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


def check_offloading(models, folder):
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


def check_bf16(models, folder):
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


def check_engines_get_the_weights(models, folder):
    """What is staged for vLLM is what FSDP2 would stage: experts apart, and an adapter alone."""
    for family, keys in [("qwen3_moe", {}), ("llama", {"lora": {"rank": 2}})]:
        staged = []
        for backend in (DEEPSPEED, {}):
            learner = make_policy(models[family], **backend, **keys)
            Updater(learner).update(groups(3), 1)
            staged.append(StagedWeights(learner, holds=True, shared=False))
            staged[-1].refresh(1)
        torch.testing.assert_close(staged[0].tensors, staged[1].tensors, atol=1e-5, rtol=0)


def check_other_roles(models, folder):
    """A critic, a reference and a teacher each have an engine beside the policy's."""
    algorithm = AlgorithmConfig(**KL, estimator={"_target_": "gae"})
    samples = groups(3)
    results = []
    for backend in (DEEPSPEED, {}):
        spec = TrainerSpec(
            models["llama"], TrainConfig(lr=1e-4, **backend), algorithm, teacher=models["qwen3_moe"]
        )
        worker = Worker(spec, CPU, notify=lambda *_: None)
        worker.start(None)
        for role in ("critic", "policy"):
            worker.update(role, samples, 1)
        results.append(
            [worker.scores(model, samples) for model in ("policy", "critic", "reference", "teacher")]
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def check_bad_steps(models, folder):
    """A step that is not finite leaves no trace, and one without any backward pass still moves Adam."""
    samples = groups(2)
    broken = [replace(each, advantages=[math.nan] * len(each.advantages)) for each in samples]
    results = []
    for keys in ({}, DEEPSPEED, DEEPSPEED | {"cpu_offload": True}):
        learner = make_policy(models["llama"], lr=1e-4, **keys)
        assert Updater(learner).update(broken, 1)["skipped_updates"] == 1
        learner.backend.backward(learner.scorer(samples).sum() * math.inf)
        assert math.isnan(learner.step(1e-4, loss=torch.zeros(())))
        Updater(learner).update(samples, 1)
        assert learner.step(1e-4, loss=torch.zeros(())) == 0
        results.append(weights_of(learner))
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=1e-5, rtol=0)


def check_layers_called_by_keyword(models, folder):
    """Some families do that, and DeepSpeed follows only positional arguments."""
    by_keyword, plain = (make_policy(models["llama"], **DEEPSPEED) for _ in range(2))
    for layer in by_keyword.scorer.model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, arguments, keywords: ((), keywords | {"hidden_states": arguments[0]}),
            with_kwargs=True,
            prepend=True,
        )
    assert Updater(by_keyword).update(groups(2), 1) == Updater(plain).update(groups(2), 1)


def check_all(models, folder):
    """Starting ranks takes longer than any of these."""
    train_on_this_rank(RUNS, models, folder)
    check_resuming(models, folder)
    check_offloading(models, folder)
    check_bf16(models, folder)
    check_engines_get_the_weights(models, folder)
    check_other_roles(models, folder)
    check_bad_steps(models, folder)
    check_layers_called_by_keyword(models, folder)


def test_ranks_pass_every_check_and_give_the_update_of_one_process_on_plain_rows(tiny, tmp_path):
    models = {family: tiny(family) for family in ("llama", "qwen3_moe")}
    on_ranks(check_all, models, tmp_path, ranks=RANKS)
    for run in RUNS:
        assert len(list(folder_of(run, tmp_path).glob("rank-*.json"))) == RANKS
        found = differences(run, models, tmp_path)
        assert all(difference < 1e-5 for difference in found.values()), (run, found)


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

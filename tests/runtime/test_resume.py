import asyncio
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from rlvr.algorithms.advantages import Advantages
from rlvr.errors import RunError, explained
from rlvr.launch import launch
from rlvr.rollout.collector import Collector
from rlvr.training import rank_trainer
from rlvr.training.checkpointer import StagedCheckpoint
from rlvr.training.update import Updater
from rlvr.utils.files import write_bytes
from tests.launching import (
    GRPO,
    arguments,
    assert_same_run,
    assert_whole_history,
    few_tasks,
    groups,
    metrics,
    output_of,
    start,
    timeless,
    train,
    wait_for,
)

UNRULY = ["agent._target_=tests.launching.late_agent", "reward=tests.launching.slow", "train.steps=12"]
UNRULY += ["train.schedule=cosine", "train.warmup_steps=2", "eval.every=3", "train.mini_batches=2"]


def checkpoints(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def by_step(task, episode):
    """Right only for the weights of step 3."""
    return float(episode.calls[0].versions[0] == 3)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("unbroken"), *UNRULY)


def die_before_renaming(name):
    """Have this process killed at a moment that is too short for another to catch."""

    def audit(event, arguments):
        if event == "os.rename" and Path(arguments[0]).name == name:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def test_kill_9_at_any_moment(tiny, tmp_path, unbroken):
    run = tmp_path / "run"
    rng = random.Random(0)

    def kill_when(condition, held_in_step, delay=0.0):
        process = start(tiny(), run, *UNRULY, held_in_step=held_in_step)
        wait_for(lambda: condition() or not process.is_alive())
        time.sleep(delay)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, output_of(run).read_text()

    def kill_while_writing(folder):
        process = start(tiny(), run, *UNRULY, prepare=partial(die_before_renaming, folder.name))
        process.join()
        assert process.exitcode == -signal.SIGKILL and folder.exists(), output_of(run).read_text()

    kill_when(run.exists, held_in_step=2)
    kill_when((run / "run.json").exists, held_in_step=2)
    kill_when(lambda: len(metrics(run)) > 1, held_in_step=2)
    kill_while_writing(run / "checkpoints/.step-000002.partial")
    kill_when((run / "checkpoints/step-000004").exists, held_in_step=6)
    for step in (5, 6, 7, 8, 9):
        kill_when(lambda step=step: len(metrics(run)) > step, step + 2, delay=rng.random() * 0.2)
    kill_while_writing(run / ".final.partial")
    assert_same_run(train(tiny(), run, *UNRULY), unbroken)
    assert not [*run.glob("**/*.partial"), *run.glob("**/*.trash")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume(tiny, tmp_path, unbroken, number):
    run = tmp_path / "run"
    process = start(tiny(), run, *UNRULY, "checkpoint.every=0", "checkpoint.keep_best=0", held_in_step=12)
    wait_for(lambda: len(metrics(run)) > 4)
    os.killpg(process.pid, number)
    os.killpg(process.pid, number)  # as `uv run` passes it on
    process.join(60)
    assert process.exitcode == 130
    assert checkpoints(run) == [metrics(run)[-1]["step"]]
    output = output_of(run).read_text()
    assert f"python -m {GRPO}.launch model.name=" in output and "Traceback" not in output
    assert_same_run(train(tiny(), run, *UNRULY), unbroken)


def test_with_staleness_each_task_is_consumed_once_an_epoch_through_kills(tiny, tmp_path):
    run, (options, brake) = tmp_path / "run", few_tasks(tmp_path)
    options += ["rollout.max_staleness=2", "train.steps=20", "checkpoint.every=3"]
    for step in (4, 11):
        process = start(tiny(), run, *options)
        wait_for(lambda step=step: len(metrics(run)) >= step)
        process.kill()
        process.join()
    brake.unlink()
    assert_whole_history(train(tiny(), run, *options), 20, staleness=2)


def test_a_live_run_is_refused(tiny, tmp_path, capsys):
    run = tmp_path / "run"
    process = start(tiny(), run, "train.steps=100000")
    try:
        wait_for(lambda: metrics(run))
        assert launch(GRPO, arguments(tiny(), run)) == 1
        assert f"in use by process {process.pid}" in capsys.readouterr().err
        steps = len(metrics(run))
        wait_for(lambda: len(metrics(run)) > steps + 1)
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("lora", [0, 4])
def test_resuming_at_an_epoch_boundary_restores_tasks_and_random_state(tiny, tmp_path, lora):
    data = tmp_path / "four.jsonl"
    data.write_text("".join(json.dumps({"question": f"q{i}", "answer": i}) + "\n" for i in range(4)))
    options = [
        f"data.train={data}",
        "data.holdout=0",
        "reward=tests.launching.noisy",
        f"train.lora.rank={lora}",
    ]
    run = train(tiny(), tmp_path / "run", *options, "train.steps=2")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "reward": 1}\n{"step": 4, "rew')
    assert_same_run(train(tiny(), run, *options), train(tiny(), tmp_path / "whole", *options))
    references = [group["task"]["reference"] for group in groups(run)]
    assert sorted(references[:4]) == sorted(references[4:]) == list("0123")


@pytest.mark.parametrize("phase", ["rollout", "evaluation"])
def test_a_stop_saves_the_random_state_from_before_the_work_that_it_drops(tiny, tmp_path, monkeypatch, phase):
    options = ["reward=tests.launching.noisy", "eval.every=2", "checkpoint.every=0", "checkpoint.keep_best=0"]
    whole = train(tiny(), tmp_path / "whole", *options)
    collect = Collector.collect
    collections = itertools.count(1)  # an evaluation, two rollouts, an evaluation, a rollout

    async def collect_and_stop(*arguments):
        played = await collect(*arguments)
        if next(collections) == {"evaluation": 4, "rollout": 5}[phase]:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(60)
        return played

    monkeypatch.setattr(Collector, "collect", collect_and_stop)
    run = tmp_path / "run"
    assert launch(GRPO, arguments(tiny(), run, *options)) == 130 and checkpoints(run) == [2]
    train(tiny(), run, *options)
    assert timeless(groups(run)) == timeless(groups(whole))
    assert timeless(groups(run, "eval")) == timeless(groups(whole, "eval"))


def test_resources_may_change_and_the_science_needs_a_flag(tiny, tmp_path, capsys):
    run = train(tiny(), tmp_path / "run", "train.steps=1")
    train(tiny(), run, "train.steps=2", "train.micro_batch_tokens=64")
    assert "changed: train.micro_batch_tokens: 1536 -> 64" in capsys.readouterr().out

    stored = (run / "config.yaml").read_text()
    for overrides, expected in [
        (["train.lr=0.5"], "train.lr: 0.001 -> 0.5. Add run.allow_changes=true"),
        (["train.steps=1"], "past train.steps"),
        (["train.lora.rank=4", "run.allow_changes=true"], "checkpoints do not fit"),
    ]:
        assert launch(GRPO, arguments(tiny(), run, *overrides)) == 1
        assert expected in capsys.readouterr().err
    assert (run / "config.yaml").read_text() == stored

    train(tiny(), run, "train.lr=0.5", "run.allow_changes=true")
    assert [line["lr"] for line in metrics(run)[1:]] == [0.001, 0.001, 0.5, 0.5]


def test_an_edited_data_file_is_noticed(tiny, tmp_path, capsys):
    data = tmp_path / "data.jsonl"
    data.write_text('{"question": "a", "answer": 1}\n{"question": "b", "answer": 2}\n')
    run = train(tiny(), tmp_path / "run", f"data.train={data}", "train.steps=1")
    data.write_text(data.read_text().replace("2", "3"))
    assert launch(GRPO, arguments(tiny(), run, f"data.train={data}")) == 1
    refusal = capsys.readouterr().err
    assert "data.hash" in refusal
    assert "the data was edited, or this version of rlvr reads more" in refusal


def test_without_run_dir_the_same_settings_resume_and_others_start_anew(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for overrides in (["train.steps=1"], ["train.steps=2"], ["train.steps=1", "seed=1"]):
        train(tiny(), "null", *overrides)
    assert sorted(len(metrics(run)) for run in tmp_path.glob("runs/grpo-*")) == [2, 3]


def test_keep_last_and_keep_best(tiny, tmp_path):
    options = [
        "reward=tests.runtime.test_resume.by_step",
        "eval.every=1",
        "train.steps=9",
        "checkpoint.keep_last=2",
    ]
    assert checkpoints(train(tiny(), tmp_path / "run", *options)) == [3, 8, 9]


def test_an_evaluation_made_on_resume_counts_for_keep_best(tiny, tmp_path):
    options = ["reward=tests.runtime.test_resume.by_step", "eval.every=1"]
    run = train(tiny(), tmp_path / "run", *options, "train.steps=3", "eval.limit=0")
    assert checkpoints(train(tiny(), run, *options, "train.steps=6")) == [3, 6]


def test_a_finished_run_without_checkpoints_is_not_overwritten(tiny, tmp_path, capsys):
    run = train(tiny(), tmp_path / "run", "train.steps=1")
    shutil.rmtree(run / "checkpoints")
    assert launch(GRPO, arguments(tiny(), run)) == 1
    assert "no checkpoint to go on from" in capsys.readouterr().err and len(metrics(run)) == 2


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
}


@pytest.mark.parametrize(
    ("file", "how"),
    [
        ("state.json", "empty"),
        ("trainer/.metadata", "cut short"),
        ("trainer/__0_0.distcp", "cut short"),
        ("trainer/__0_0.distcp", "one bit"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(tiny, tmp_path, capsys, file, how):
    run = train(tiny(), tmp_path / "run", "checkpoint.keep_last=2")
    path = run / "checkpoints/step-000004" / file
    path.write_bytes(DAMAGE[how](path.read_bytes()))
    assert launch(GRPO, arguments(tiny(), run, "train.steps=6")) == 1
    assert f"{run}/checkpoints/step-000004 is damaged" in capsys.readouterr().err
    shutil.rmtree(run / "checkpoints/step-000004")
    assert [line["step"] for line in metrics(train(tiny(), run, "train.steps=6"))] == list(range(7))


FROZEN = threading.Event()


def freeze_the_ranks(task, episode):
    for process in psutil.Process().children(recursive=True):
        process.suspend()
    FROZEN.set()
    return 0


def overlook_late_heartbeats():
    """Ignore a rank's silence from its first heartbeat until it is frozen. A busy machine may cause that."""
    failure = rank_trainer.RankTrainer._failure
    dispatch = rank_trainer.RankTrainer._dispatch
    heard = set()

    def noting_dispatch(trainer, kind, value):
        heard.add(kind)
        dispatch(trainer, kind, value)

    def lenient_failure(trainer, rank, job):
        if "alive" in heard and job.running and not FROZEN.is_set():
            return None
        return failure(trainer, rank, job)

    rank_trainer.RankTrainer._dispatch = noting_dispatch
    rank_trainer.RankTrainer._failure = lenient_failure
    rank_trainer.ABORT_SECONDS = 0  # Its job's controller is frozen too, and would be waited for in vain.


def test_a_frozen_rank_is_noticed(tiny, tmp_path):
    options = ["compute.wrappers.trainer=venv", "compute.hang_seconds=2"]
    options += ["reward=tests.runtime.test_resume.freeze_the_ranks"]
    process = start(tiny(), tmp_path / "run", *options, prepare=overlook_late_heartbeats)
    process.join(120)
    assert (
        process.exitcode == 1 and "rank 0 has been silent for 2 s" in output_of(tmp_path / "run").read_text()
    )
    assert metrics(tmp_path / "run")  # Its slow start was not held against it.


def test_out_of_memory_for_good_saves_the_steps_before_it(tiny, tmp_path, monkeypatch, capsys):
    backward = Updater._backward

    def failing(*arguments):
        if len(metrics(tmp_path)) > 3:
            raise MemoryError
        return backward(*arguments)

    monkeypatch.setattr(Updater, "_backward", failing)
    assert launch(GRPO, arguments(tiny(), tmp_path, "checkpoint.every=0")) == 1
    assert "Out of memory in the update" in capsys.readouterr().err
    assert checkpoints(tmp_path) == [3]


@pytest.mark.parametrize(("algorithm", "saved"), [("grpo", [2, 3]), ("ppo", [2, 3]), ("prime", [2])])
def test_an_error_saves_only_if_no_model_has_learned_from_the_step(
    tiny, tmp_path, monkeypatch, algorithm, saved
):
    estimate = Advantages.estimate
    steps = itertools.count(1)

    def fail_in_step_4(*arguments):  # By now, PRIME's reward model has had its update.
        if next(steps) == 4:
            raise RunError("The estimator failed.")
        return estimate(*arguments)

    monkeypatch.setattr(Advantages, "estimate", fail_in_step_4)
    options = [f"algorithm={algorithm}", "algorithm.sampling_rounds=1", "eval.limit=0"]
    assert launch(GRPO, arguments(tiny(), tmp_path, *options, "checkpoint.keep_last=2")) == 1
    assert checkpoints(tmp_path) == saved


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny, tmp_path, small_disk, capsys):
    options = ["eval.limit=0", "checkpoint.keep_last=1", "compute.check_fit=false"]
    run = train(tiny(), small_disk / "run", *options, "train.steps=2")
    reached = set()
    for room in range(0, 4_000_000, 50_000):  # It fails ever later: at launch, on weights, in a checkpoint.
        (small_disk / "ballast").write_bytes(b"")
        free = os.statvfs(small_disk)
        (small_disk / "ballast").write_bytes(bytes(free.f_bavail * free.f_frsize - room))
        capsys.readouterr()
        status = launch(GRPO, arguments(tiny(), run, *options))
        if checkpoints(run) != [2]:
            break
        error = capsys.readouterr().err
        assert status == 1 and f"The disk of {run} is full" in error and error.count("\n") == 1
        reached.add(metrics(run)[-1]["step"])
    assert reached >= {2, 4}
    (small_disk / "ballast").unlink()
    assert_same_run(train(tiny(), run, *options), train(tiny(), tmp_path / "whole", *options))


@pytest.mark.parametrize("named", [True, False])
def test_another_full_disk_is_not_blamed_on_the_runs(tiny, tmp_path, small_disk, monkeypatch, capsys, named):
    cache = small_disk / "kernel.so"

    def fill_a_cache(*_):
        if named:
            write_bytes(cache, bytes(9 * 2**20))
        cache.write_bytes(bytes(9 * 2**20))

    monkeypatch.setattr(Updater, "_backward", fill_a_cache)
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", "eval.limit=0")) == 1
    error = capsys.readouterr().err
    assert (f"The disk of {cache} is full" if named else "A disk is full ([Errno 28] No space") in error
    assert "keep_last" not in error and error.count("is full") == 1


def test_a_rank_knows_a_disk_that_fills_within_a_tensor(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(RunError, match="is full"), explained(small_disk):
            StagedCheckpoint({"big": torch.zeros(4_000_000)}, {}, small_disk, dist.group.WORLD).wait()
    finally:
        dist.destroy_process_group()

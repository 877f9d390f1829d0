"""Checkpoints and weights are written while the run goes on."""

import errno
import math
import os
import signal
import time

import pytest

from rlvr.launch import launch
from rlvr.training.learner import Learner
from rlvr.training.storage import CheckpointPlan
from tests.launching import GRPO, arguments, assert_whole_history, few_tasks, groups, metrics, train, wait_for
from tests.tiny import assert_identical, make_policy, state_of

PLAYED = []


def noted(task, episode):
    PLAYED.append(episode.calls[0].versions[0])
    return len(PLAYED) % 3


def fails_in_step_three(rewards):
    return [math.nan if 2 in PLAYED else reward for reward in rewards]


@pytest.fixture(autouse=True)
def forget():
    PLAYED.clear()


def with_checkpoint_writer(monkeypatch, before):
    """Have `before` called with each checkpoint's step, ahead of its writing."""
    write = CheckpointPlan.write

    def wrapped(self, folder, *others):
        before(int(folder.parent.name.removeprefix(".step-").removesuffix(".partial")))
        write(self, folder, *others)

    monkeypatch.setattr(CheckpointPlan, "write", wrapped)


def stored_state(model, checkpoint):
    policy = make_policy(model)
    policy.restore(checkpoint / "trainer")
    return state_of(policy)


@pytest.mark.parametrize("kind", ["synchronous", "stale", "supervised"])
def test_training_goes_on_while_a_checkpoint_is_written(tiny, tmp_path, monkeypatch, kind):
    states = []
    step = Learner.step

    def noted_step(self, *arguments):
        norm = step(self, *arguments)
        states.append(state_of(self))
        return norm

    monkeypatch.setattr(Learner, "step", noted_step)
    with_checkpoint_writer(monkeypatch, lambda _: wait_for(lambda: len(states) == 4, 60, 0.01))
    if kind == "supervised":
        options = [f"model.name={tiny()}", f"run.dir={tmp_path}", "train.steps=4", "train.batch_size=2"]
        options += ["checkpoint.every=2", "checkpoint.keep_last=2", "eval.limit=0", "device=cpu"]
        assert launch("templates.sft", options) == 0
    else:
        train(
            tiny(),
            tmp_path,
            "eval.limit=0",
            "checkpoint.keep_last=2",
            f"rollout.max_staleness={int(kind == 'stale')}",
        )
    for number in (2, 4):
        assert_identical(
            stored_state(tiny(), tmp_path / f"checkpoints/step-00000{number}"), states[number - 1]
        )
    assert [line["checkpoint_wait_seconds"] > 0 for line in metrics(tmp_path)] == [False, False, True, False]


def test_a_checkpoint_that_cannot_be_written_stops_the_run(tiny, tmp_path, monkeypatch, capsys):
    def fail_after_the_first(step):
        if step > 2:
            raise OSError(errno.EIO, "Input/output error")

    with_checkpoint_writer(monkeypatch, fail_after_the_first)
    assert launch(GRPO, arguments(tiny(), tmp_path, "eval.limit=0", "train.steps=50")) == 1
    error = capsys.readouterr().err
    assert "Cannot write the checkpoint" in error and "step-000004" in error and "Input/output error" in error
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000002"]
    assert metrics(tmp_path)[-1]["step"] <= 6  # The next checkpoint waits for this one, at the latest.


def test_a_stop_waits_for_the_checkpoint_that_is_being_written(tiny, tmp_path, monkeypatch, warnings_log):
    def stop_during_the_first(step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            wait_for(lambda: "Stopping" in warnings_log(), 60, 0.01)
            time.sleep(0.3)

    with_checkpoint_writer(monkeypatch, stop_during_the_first)
    options = ["eval.limit=0", "train.steps=50", "checkpoint.keep_last=5"]
    assert launch(GRPO, arguments(tiny(), tmp_path, *options)) == 130
    saved = {path.name for path in tmp_path.glob("checkpoints/*")}
    assert saved == {"step-000002", f"step-{metrics(tmp_path)[-1]['step']:06d}"}
    assert all(stored_state(tiny(), tmp_path / "checkpoints" / name) for name in saved)


def with_writer(monkeypatch, before):
    """Have `before` called with each version, ahead of its writing."""
    snapshot = Learner.snapshot

    def wrapped(self, dtype):
        save = snapshot(self, dtype)
        return lambda folder: [before(int(folder.name.split(".")[1][1:])), save(folder)]

    monkeypatch.setattr(Learner, "snapshot", wrapped)


def test_with_staleness_an_update_runs_while_the_last_weights_are_written(tiny, tmp_path, monkeypatch):
    run, (options, brake) = tmp_path / "run", few_tasks(tmp_path)
    brake.unlink()

    def wait_for_the_next_update(version):
        if version == 1:
            wait_for(lambda: len(groups(run)) == 4, 30, 0.1)
        time.sleep(0.05)

    with_writer(monkeypatch, wait_for_the_next_update)
    train(tiny(), run, *options, "rollout.max_staleness=1", "train.lora.rank=4", "train.steps=5")
    assert_whole_history(run, 5, staleness=1)


def test_weights_that_cannot_be_written_stop_the_run_after_it_has_saved(tiny, tmp_path, monkeypatch, capsys):
    with_writer(monkeypatch, lambda version: 1 / (version - 3))
    assert launch(GRPO, arguments(tiny(), tmp_path, "train.lora.rank=4", "checkpoint.every=0")) == 1
    assert "Cannot write the weights" in capsys.readouterr().err
    assert (tmp_path / "checkpoints/step-000003").is_dir() and metrics(tmp_path)[-1]["step"] == 3


def test_an_error_before_any_optimizer_step_keeps_the_finished_steps(tiny, tmp_path):
    options = [
        "reward=tests.runtime.test_overlap.noted",
        "algorithm.estimator=tests.runtime.test_overlap.fails_in_step_three",
    ]
    assert launch(GRPO, arguments(tiny(), tmp_path, *options, "train.epochs=2", "checkpoint.every=0")) == 1
    assert (tmp_path / "checkpoints/step-000002").is_dir()

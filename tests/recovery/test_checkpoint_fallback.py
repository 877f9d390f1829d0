"""With `requeue=on`, a run does without a damaged checkpoint, and without room for one more."""

import asyncio
import errno

import pytest
from torch.distributed.checkpoint import state_dict_loader

from rlvr.errors import DamagedCheckpointError, TransientError, damaged
from rlvr.launch import launch
from rlvr.runs.checkpoints import Checkpoints, DriverState
from rlvr.runs.config import CheckpointConfig
from tests.launching import GRPO, arguments, assert_same_run, metrics, train

ON = ["requeue=on", "checkpoint.keep_last=1", "checkpoint.keep_best=0", "compute.disk_delay_seconds=0"]


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("unbroken"), *ON, "train.steps=6", "eval.limit=0")


@pytest.mark.parametrize("file", ["state.json", "trainer/.metadata", "trainer/__0_0.distcp"])
def test_the_checkpoint_before_a_damaged_one_is_kept_and_used(tiny, tmp_path, unbroken, file):
    run = train(tiny(), tmp_path / "run", *ON, "eval.limit=0")
    (run / "checkpoints/step-000004" / file).write_bytes(b"")
    train(tiny(), run, *ON, "train.steps=6", "eval.limit=0")
    assert names(run) == ["damaged-1-step-000004", "step-000004", "step-000006"]
    assert "step-000004 is damaged" in (run / "status.json").read_text()
    assert_same_run(run, unbroken)


def test_a_run_starts_over_only_if_its_first_checkpoint_is_damaged(tiny, tmp_path, capsys):
    run = train(tiny(), tmp_path / "run", *ON, "train.steps=2")
    (run / "checkpoints/step-000002/trainer/.metadata").unlink()
    train(tiny(), run, *ON, "train.steps=6")
    history = metrics(run)
    assert [line["step"] for line in history] == list(range(7))

    for file in run.glob("checkpoints/step-*/trainer/.metadata"):
        file.unlink()
    assert launch(GRPO, arguments(tiny(), run, *ON, "train.steps=8")) == 1
    assert "step-000004 is damaged" in capsys.readouterr().err.splitlines()[-1]
    assert metrics(run) == history and "damaged-2-step-000006" in names(run)


def test_a_checkpoint_that_fails_to_load_only_once_is_not_set_aside(tiny, tmp_path, unbroken, monkeypatch):
    run = train(tiny(), tmp_path / "run", *ON, "eval.limit=0")
    errors = [OSError(errno.EIO, "Input/output error")]
    load = state_dict_loader.load

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        load(*arguments, **options)

    monkeypatch.setattr(state_dict_loader, "load", fail_once)
    train(tiny(), run, *ON, "train.steps=6", "eval.limit=0")
    assert not errors and names(run) == ["step-000004", "step-000006"]
    assert_same_run(run, unbroken)


def test_a_disk_that_is_away_damages_nothing(tmp_path):
    assert isinstance(damaged(tmp_path, OSError(errno.ESTALE, "Stale file handle")), TransientError)
    assert isinstance(damaged(tmp_path, FileNotFoundError(errno.ENOENT, "gone")), DamagedCheckpointError)


def test_short_of_room_only_the_newest_and_the_best_are_there_during_a_save(tmp_path):
    checkpoints = Checkpoints(tmp_path, CheckpointConfig(), short_of_room=True)
    during = []
    for step in range(1, 5):

        async def write(folder, step=step):
            during.append(checkpoints.steps())
            return DriverState(step, {}, [], eval_score=1.0 if step == 1 else None)

        asyncio.run(checkpoints.save(step, write))
    assert during == [[], [1], [1, 2], [1, 3]] and checkpoints.steps() == [1, 3, 4]

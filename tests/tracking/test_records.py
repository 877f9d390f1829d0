"""What a step writes, how it is read back, and that neither holds the run up."""

import asyncio
import errno
import gzip
import json
import random
import threading
import time
from dataclasses import replace

import pytest

from rlvr.tracking import records as records_module
from rlvr.tracking.reading import pieces, whole_lines
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.records import Records
from rlvr.tracking.report.groups import sample_groups
from rlvr.tracking.stored_tasks import whole_task
from rlvr.types import Task
from tests.launching import assert_whole_history, few_tasks, groups, metrics, train, wait_for
from tests.tracking.recorded import group, new_run


def test_a_large_reference_is_written_once_and_read_back_whole(tmp_path):
    run = tmp_path / "run"
    records = new_run(run)
    tests = {"inputs": [random.Random(0).randbytes(500_000).hex()], "name": "a marker"}
    large = replace(group("q"), task=Task("q", tests, {"source": "small"}))
    for step in range(1, 6):
        records.add_groups("train", step, [large])
        records.add_groups("eval", step, [large])
        records.add_metrics(step, {"reward": 0.5})

    assert len(list(run.glob("episodes/tasks/*"))) == 1
    assert sum(path.stat().st_size for path in run.glob("episodes/*.gz")) < 20_000
    assert [whole_task(run, stored["task"]) for stored in groups(run)] == [vars(large.task)] * 5
    shown, _ = sample_groups(run, "train", 10**6)
    assert "a marker" in str(shown[0])


def test_odd_values_are_stored_as_the_standard_library_stores_them(tmp_path):
    odd = group("half \ud83d of a character", text="\ud83d")
    odd.task.metadata.update(huge=2**80, where=tmp_path, missing=float("inf"))
    call = replace(odd.episodes[0].calls[0], sampled_ids=[4, 5], logprobs=[-0.1, -1e-9], versions=[0, 1])
    odd.episodes[0].calls[0] = call
    Records(tmp_path, {}).add_groups("train", 1, [odd])

    (stored,) = groups(tmp_path)
    assert stored["task"]["metadata"] == {"huge": 2**80, "where": str(tmp_path), "missing": float("inf")}
    assert stored["episodes"][0]["calls"][0]["logprobs"] == [-0.1, -1e-9]
    assert stored["episodes"][0]["response"] == "\ud83d"


def test_store_rate_keeps_a_share_of_the_training_groups_and_every_evaluation(tmp_path):
    records = Records(tmp_path, {}, store_rate=0.25)
    many = [group(f"q{number}") for number in range(400)]
    records.add_groups("train", 1, many)
    records.add_groups("eval", 1, many)
    assert 70 < len(groups(tmp_path)) < 130
    assert len(groups(tmp_path, "eval")) == 400


def test_a_large_step_is_written_in_members_of_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(records_module, "MEMBER_BYTES", 2000)
    Records(tmp_path, {}).add_groups("train", 1, [group(f"q{number}") for number in range(20)])
    members = list(pieces(tmp_path / "episodes/train.jsonl.gz"))
    prompts = [record["task"]["prompt"] for member in members for record in member.records()]
    assert len(members) > 3 and prompts == [f"q{number}" for number in range(20)]


def test_one_huge_line_is_read_in_linear_time(tmp_path):
    path = tmp_path / "long.jsonl.gz"
    path.write_bytes(gzip.compress(random.Random(0).randbytes(2**24).hex().encode() + b"\n", 1))
    start = time.thread_time()
    assert [len(line) for line in whole_lines(path)] == [2**25]
    assert time.thread_time() - start < 3


@pytest.mark.parametrize("missing_bytes", [1, 9, 100])
def test_a_file_that_was_cut_in_its_last_member_gives_all_the_members_before(tmp_path, missing_bytes):
    records = Records(tmp_path, {})
    for step in (1, 2, 3):
        records.add_groups("train", step, [group(f"q{step}")])
    path = tmp_path / "episodes/train.jsonl.gz"
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    assert [json.loads(line)["step"] for line in whole_lines(path)] in ([1, 2], [1, 2, 3])


def test_the_lengths_for_a_checkpoint_are_those_of_its_own_step(tmp_path):
    release = threading.Event()
    recorder = Recorder(Records(tmp_path, {}))
    recorder._queue(release.wait)
    recorder.add_groups("train", 1, [group("q1")])
    lengths = recorder.lengths()
    recorder.add_groups("train", 2, [group("q2")])
    assert not lengths.done()
    release.set()
    recorder.close()

    Records(tmp_path, lengths.result())  # as a resume does
    assert [stored["step"] for stored in groups(tmp_path)] == [1]


def test_after_a_failed_write_no_checkpoint_can_vouch_for_the_files(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Records, "add_groups", full)
    recorder = Recorder(Records(tmp_path, {}))
    recorder.add_groups("train", 1, [group("q")])
    recorder.add_metrics(1, {"reward": 1.0})
    assert isinstance(recorder.lengths().exception(), OSError)
    with pytest.raises(OSError, match="No space"):
        asyncio.run(recorder.flush())
    assert not metrics(tmp_path)


VERSIONS_SAMPLED = []


def noted(task, episode):
    VERSIONS_SAMPLED.append(episode.calls[0].versions[0])
    return len(VERSIONS_SAMPLED) % 3


def test_a_steps_episodes_are_written_during_the_next_rollout(tiny, tmp_path, monkeypatch):
    add_groups = Records.add_groups

    def patient(self, kind, step, *arguments):
        wait_for(lambda: step == 5 or step in VERSIONS_SAMPLED, 30)
        add_groups(self, kind, step, *arguments)

    monkeypatch.setattr(Records, "add_groups", patient)
    data = few_tasks(tmp_path)[0][:2]
    run = train(tiny(), tmp_path / "run", *data, f"reward={__name__}.noted", "train.steps=5")
    assert_whole_history(run, 5, staleness=0)

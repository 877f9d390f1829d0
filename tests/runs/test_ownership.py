"""A run has one writer at a time, and a head job's children know when it is gone."""

import multiprocessing
import threading
import time
from types import SimpleNamespace

import pytest

from rlvr.cluster import lease
from rlvr.cluster.slurm import JobAttempt
from rlvr.errors import RunError
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import owned, take_over
from rlvr.runs.status import Status
from rlvr.tracking.records import Records
from rlvr.utils.files import atomic_folder


def old_head(directory, pipe):
    """Own the run, wait to be woken, and then try every kind of write."""
    with owned(directory, JobAttempt("7", 1)):
        records = Records(directory.own, {})
        records.add_metrics(1, {})
        with (directory.own / "metrics.jsonl").open("a") as already_open:
            pipe.send("waiting")
            pipe.recv()
            already_open.write("late")
        with pytest.raises(OSError):
            records.add_metrics(2, {})
        Status("failed").write(directory.own)
        with atomic_folder(directory.own / "checkpoints" / "step-000002"):
            pass


def test_an_owner_that_was_taken_over_changes_nothing(tmp_path):
    directory = RunDirectory(tmp_path)
    ours, theirs = multiprocessing.Pipe()
    old = multiprocessing.get_context("fork").Process(target=old_head, args=(directory, theirs), daemon=True)
    old.start()
    assert ours.poll(30)
    assert ours.recv() == "waiting"

    # The same attempt, an earlier one and another job must all leave the owner alone.
    for not_a_successor in (JobAttempt("7", 1), JobAttempt("7", 0), JobAttempt("8", 2)):
        take_over(directory, not_a_successor, disk_delay=0)
        with pytest.raises(RunError, match=f"in use by process {old.pid}"), owned(directory, patience=0):
            pass

    take_over(directory, JobAttempt("7", 2), disk_delay=0.1)
    with owned(directory):
        ours.send("wake")
        old.join(30)
        assert old.exitcode == 0
        assert directory.own.is_symlink()  # The old owner did not clear our `live/` away as it ended.

    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["episodes", "metrics.jsonl"]


@pytest.fixture
def start_waiting(monkeypatch):
    """Have a child wait on a lease, for a head that SLURM lists with `where`, or not at all."""
    monkeypatch.setattr(lease, "INTERVAL", 1 / 64)  # Its sums are exact.
    monkeypatch.setattr(lease, "ASK_SECONDS", 1 / 8)

    def start(file, seconds, where):
        head = SimpleNamespace(queue_entry=lambda: where and SimpleNamespace(where=where))
        child = threading.Thread(target=lease.wait_until_abandoned, args=[file, seconds, head], daemon=True)
        child.start()
        return child

    return start


def test_a_lease_holds_while_it_is_renewed(tmp_path, start_waiting):
    with lease.every_interval(lambda: lease.renew(tmp_path / "lease")):
        child = start_waiting(tmp_path / "lease", 1, "node1")
        time.sleep(2)
        assert child.is_alive()
    child.join(10)
    assert not child.is_alive()


@pytest.mark.parametrize(
    ("where", "waits"), [("Resources", True), ("QOSMaxGRESPerUser", False), (None, False)]
)
def test_a_child_waits_for_a_queued_head_unless_it_is_in_its_way(tmp_path, start_waiting, where, waits):
    child = start_waiting(tmp_path / "gone" / "lease", 20, where)
    child.join(0.5 if waits else 10)
    assert child.is_alive() == waits

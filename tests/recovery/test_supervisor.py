"""What the supervisor decides after each ending. SLURM is scripted here; tests/cluster has the real one."""

import math
import time
from types import SimpleNamespace

import pytest

from rlvr.cluster import slurm
from rlvr.config.schema import validate
from rlvr.recovery import disk, supervisor
from rlvr.recovery.attempts import Attempts, Ending
from rlvr.recovery.batch_script import FINISHED, GIVEN_UP, START_AGAIN
from rlvr.recovery.step_watch import KILLED
from rlvr.runs.checkpoints import DriverState, step_folder
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status

CRASH = Ending("crash", "A rank is gone.")


class Job:
    """A head job whose attempts end as the test says."""

    def __init__(self, path, monkeypatch):
        self.directory = RunDirectory(path)
        self.folder = path / "jobs" / "1"
        self.folder.mkdir(parents=True)
        self.configure()
        self.monkeypatch = monkeypatch
        self.requeues = []
        self.start = 0
        self.seconds_left = math.inf
        self.is_running = True
        self.replicas_cancelled = False

        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_JOB_NAME", "head")
        monkeypatch.setattr(slurm, "requeue_this_job", self.requeues.append)
        monkeypatch.setattr(slurm.JobAttempt, "is_running", lambda _: self.is_running)
        monkeypatch.setattr(
            slurm, "queue", lambda _: {"7": slurm.QueueEntry("RUNNING", "n1", self.seconds_left)}
        )
        monkeypatch.setattr(
            supervisor, "cancel_replicas", lambda _: setattr(self, "replicas_cancelled", True)
        )

    def configure(self, **requeue):
        values = {"model": {"name": "m"}, "data": {"train": "d.jsonl"}, "reward": "math"}
        values |= {"requeue": {"enabled": True} | requeue, "compute": {"hang_seconds": 1}}
        self.directory.record_launch({}, validate(values).model_dump(), {})

    def save(self, step):
        folder = step_folder(self.directory.checkpoints, step)
        folder.mkdir(parents=True)
        (folder / "state.json").write_text(DriverState(step, {}, []).to_json())

    def end(self, ending, state="running"):
        """Let an attempt end, and return what follows: "again", "requeued", or the run's last state."""
        self.monkeypatch.setenv("SLURM_RESTART_COUNT", str(len(self.requeues)))
        self.monkeypatch.setenv("RLVR_START", str(self.start))
        self.start += 1
        Status(state, job=slurm.SlurmJob("7", "head", "no.log")).write(self.directory.path)
        if ending != KILLED:
            ending.write(self.folder)
        watch = SimpleNamespace(wait=lambda: KILLED, stacks="", step_has_ended=True)
        self.monkeypatch.setattr(supervisor, "StepWatch", lambda *_, **__: watch)

        requeues = len(self.requeues)
        verdict = supervisor.Supervisor(self.folder).run()
        if verdict == START_AGAIN:
            return "again"
        assert verdict == (FINISHED if state == "finished" else GIVEN_UP)
        return "requeued" if len(self.requeues) > requeues else self.status.state

    @property
    def status(self):
        return Status.read(self.directory)


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


@pytest.mark.parametrize("ending", [CRASH, KILLED])
def test_a_crash_is_tried_in_place_then_elsewhere_and_then_given_up(job, ending):
    assert [job.end(ending) for _ in range(3)] == ["again", "requeued", "failed"]
    assert "3 attempts have ended without a new checkpoint" in job.status.detail
    assert ending.message in job.status.detail


def test_only_a_later_checkpoint_than_ever_starts_the_count_over(job):
    for step in (2, 4, 6):
        job.save(step)
        assert [job.end(CRASH), job.end(CRASH)] == ["again", "again"]

    (job.directory.checkpoints / "step-000006").rename(job.directory.checkpoints / "damaged-1-step-000006")
    assert job.end(CRASH) == "requeued"
    job.save(6)
    assert job.end(CRASH) == "failed"


def test_an_earlier_attempts_ending_is_not_taken_for_this_ones(job):
    assert job.end(Ending("signal")) == "requeued"
    assert job.end(KILLED) == "again" and "without saying why" in job.status.warnings[0]


def test_what_is_not_started_again(job):
    assert job.end(KILLED, state="finished") == "finished"
    assert job.end(Ending("mistake", "No such reward."), state="failed") == "failed"
    assert job.end(Ending("stopped")) == "stopped"

    job.is_running = False  # `scancel`
    assert job.end(KILLED, state="stopped") == "stopped"
    job.is_running = True

    job.directory.live.mkdir()
    job.directory.stop_request.touch()  # The driver was killed while it saved for `rlvr stop`.
    assert job.end(KILLED) == "stopped"
    job.directory.stop_request.unlink()

    job.configure(enabled=False)
    assert job.end(CRASH, state="failed") == "failed"


def test_a_crash_after_the_time_limits_warning_is_requeued(job):
    job.seconds_left = 200
    assert job.end(CRASH) == "requeued"


def test_a_disk_that_is_too_small_costs_a_checkpoint_and_then_the_gpus(job):
    for step in (2, 4, 6):
        job.save(step)
    (job.directory.checkpoints / "damaged-1-step-000008").mkdir()

    assert job.end(Ending("full disk")) == "again" and not Attempts.read(job.folder).short_of_room
    assert sorted(path.name for path in job.directory.checkpoints.iterdir()) == ["step-000004", "step-000006"]
    assert job.end(Ending("full disk")) == "again" and Attempts.read(job.folder).short_of_room
    assert job.end(Ending("full disk")) == "requeued" and job.replicas_cancelled


def test_a_full_disk_is_waited_for_ever_less_often_up_to_a_limit(job, monkeypatch):
    monkeypatch.setattr(disk, "has_room", lambda *_: False)
    now = time.time()
    for hours in (0, 0.5, *range(2, 72, 2)):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + hours * 3600)
        # Whatever the attempt says of itself.
        assert job.end(Ending("mistake", "vLLM could not start.")) == "requeued"
    assert job.requeues[:3] == [1, pytest.approx(1800), 3600]
    assert Attempts.read(job.folder).requeues < 1, "waits are no attempts"

    monkeypatch.setattr(time, "time", lambda: now + 73 * 3600)
    assert job.end(Ending("full disk")) == "failed" and "requeue.disk_wait_hours" in job.status.detail

"""`rlvr stop`, at a moment that tests/cluster cannot arrange on a real SLURM."""

from rlvr.cli.main import main
from rlvr.cluster import slurm
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from tests.tracking.recorded import new_run


def test_a_driver_that_starts_as_its_job_is_cancelled_is_not_taken_for_dead(tmp_path, monkeypatch):
    run = tmp_path / "run"
    new_run(run)
    job = slurm.SlurmJob("7", "mine", "")
    Status("queued", job=job).write(run)

    def job_states():
        while not commands:
            yield "RUNNING"
        yield "COMPLETING"
        Status("running", job=job).write(run)  # the driver's last act, before the signal reaches it

    def queue(name):
        state = next(states, None)
        return {job.id: slurm.QueueEntry(state, "n1", 600)} if state else {}

    commands = []
    states = job_states()
    monkeypatch.setattr(slurm, "available", lambda: True)
    monkeypatch.setattr(slurm, "queue", queue)
    monkeypatch.setattr(slurm, "run", commands.append)
    monkeypatch.setattr("rlvr.cli.stop.print_status", lambda _: None)
    assert main(["stop", str(run)]) == 0
    list(states)  # The job ends, whether or not the command has waited for it.
    assert commands == [["scancel", "7"]]
    assert Status.observe(RunDirectory(run)).state == "stopped"

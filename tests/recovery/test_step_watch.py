"""What becomes of a frozen attempt's processes. SLURM is scripted here; tests/cluster has the real one."""

import os
import signal
import subprocess
import sys

from rlvr.cluster import slurm
from rlvr.cluster.config import ComputeConfig
from rlvr.recovery import step_watch
from rlvr.runs.directory import RunDirectory


def test_a_rank_that_outlasts_the_driver_prints_its_stack_before_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", f"test-{os.getpid()}")  # No other process has this.
    monkeypatch.setattr(slurm.JobAttempt, "is_running", lambda _: True)
    directory = RunDirectory(tmp_path)
    directory.logs.mkdir()
    log = directory.logs / "1_log.out"
    log.touch()
    reading_end, writing_end = os.pipe()
    leftovers = []

    def scancel(command):
        """Let the step end at once, with one process that is late and one that never ends."""
        if "--signal=ABRT" not in command:
            return
        in_step = os.environ | {"SLURM_STEP_ID": "0"}
        with log.open("a") as file:
            for script in ("sleep 0.5; echo Fatal Python error: Aborted", "exec sleep 600"):
                leftovers.append(subprocess.Popen(["sh", "-c", script], env=in_step, stdout=file))
        os.close(writing_end)

    monkeypatch.setattr(slurm, "run", scancel)
    watch = step_watch.StepWatch(tmp_path, directory, ComputeConfig(), requeues=False)
    with os.fdopen(reading_end) as steps_end:
        monkeypatch.setattr(sys, "stdin", steps_end)
        assert watch._abort().cause == "frozen"
    assert "Fatal Python error: Aborted" in watch.stacks
    assert leftovers[1].wait(60) == -signal.SIGKILL

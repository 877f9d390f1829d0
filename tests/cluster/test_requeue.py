"""The head job loses its allocation, on a real SLURM."""

import pytest

from rlvr.cluster.local import is_alive
from rlvr.cluster.slurm import TIME_LIMIT_SIGNAL
from tests.cluster.rig import job_id, logs
from tests.launching import assert_whole_history, few_tasks, metrics, wait_for

pytestmark = pytest.mark.slurm

STEPS = 160
ENDLESS = "train.steps=100000"


def attempts(run):
    return logs(run).count("Starting with JobEnvironment")


def test_a_run_outlasts_its_time_limit_and_then_preemption(cluster, tiny, tmp_path):
    run, (options, brake) = tmp_path / "run", few_tasks(tmp_path)
    options += ["requeue=on", "compute.warning_seconds=1200", "checkpoint.every=0"]
    cluster.launch(tiny(), run, *options, "rollout.max_staleness=1", f"train.steps={STEPS}")

    # The limit is brought near only now, so that SLURM's warning cannot come before the first step.
    cluster.wait_for(lambda: metrics(run), run)
    cluster.run("scontrol", "update", f"job={job_id(run)}", "TimeLimit=15")
    cluster.wait_for(lambda: "The time limit is near" in logs(run), run)
    cluster.run("scontrol", "update", f"job={job_id(run)}", "TimeLimit=60")

    cluster.wait_for(lambda: attempts(run) == 2, run)
    saved = len(metrics(run))
    assert (run / "checkpoints" / f"step-{saved:06d}").exists()
    cluster.wait_for(lambda: len(metrics(run)) > saved + 2, run)
    cluster.preempt(job_id(run))
    brake.unlink()
    cluster.finish(run)
    assert attempts(run) == 3 and logs(run).count("The time limit is near") == 1
    assert_whole_history(run, STEPS, staleness=1)


@pytest.mark.long
def test_a_head_that_slurm_has_given_up_on_can_write_nothing(cluster, tiny, tmp_path):
    run, (options, brake) = tmp_path / "run", few_tasks(tmp_path)
    options += ["requeue=on", "compute.disk_delay_seconds=2", "checkpoint.every=3", f"train.steps={STEPS}"]
    cluster.launch(tiny(), run, *options)
    cluster.wait_for(lambda: len(metrics(run)) >= 4, run)

    # The node falls silent, with everything on it.
    node = cluster.run("squeue", "-h", "-o", "%N").strip()
    old = cluster.job_processes(job_id(run))
    daemons = cluster.processes(f"slurmd -D -N {node}") + cluster.processes("slurmstepd")
    for process in daemons + old:
        process.suspend()
    cluster.run("scontrol", "update", f"node={node}", "state=down", "reason=test")
    cluster.wait_for(lambda: len(metrics(run)) > 7, run)

    pythons = [process for process in old if "python" in process.name()]
    sruns = [process for process in old if process.name() == "srun"]
    assert len(pythons) >= 2 and all(map(is_alive, pythons))
    for process in pythons:
        process.resume()
    wait_for(lambda: not any(map(is_alive, pythons)), 20, 0.1)
    for process in sruns:  # Told to end, it has SLURM cancel its step, which must not be the new attempt's.
        process.terminate()
        process.resume()
    done = len(metrics(run))
    cluster.wait_for(lambda: len(metrics(run)) > done + 5, run)
    for process in filter(is_alive, old):
        process.kill()
    brake.unlink()
    cluster.finish(run)
    assert_whole_history(run, STEPS, staleness=0)


def test_a_crash_that_repeats_is_not_requeued_for_ever(cluster_without_accounting, tiny, tmp_path):
    cluster, run = cluster_without_accounting, tmp_path / "run"
    options = ["requeue=on", "requeue.max_attempts=2", "reward=tests.launching.kill_the_ranks"]
    cluster.launch(tiny(), run, *options)
    cluster.finish(run, "failed")
    output = cluster.rlvr("status", run)
    assert attempts(run) == 2
    assert (
        "2 attempts have ended without a new checkpoint" in output and "Backprop rank 0 has ended" in output
    )


def test_without_requeue_the_time_limit_saves_and_stops(cluster_without_accounting, tiny, tmp_path):
    cluster, run = cluster_without_accounting, tmp_path / "run"
    cluster.launch(tiny(), run, ENDLESS, "checkpoint.every=0")
    assert "Requeue=0" in cluster.run("scontrol", "show", "job", job_id(run))
    cluster.wait_for(lambda: len(metrics(run)) > 1, run)
    cluster.run("scancel", f"--signal={TIME_LIMIT_SIGNAL:d}", job_id(run))
    cluster.finish(run, "stopped")
    assert (run / "checkpoints" / f"step-{metrics(run)[-1]['step']:06d}").exists()


def test_stop_reaches_a_job_that_is_being_requeued(cluster_without_accounting, tiny, tmp_path):
    cluster, run = cluster_without_accounting, tmp_path / "run"
    cluster.launch(tiny(), run, ENDLESS, "requeue=on")
    cluster.wait_for(lambda: metrics(run), run)
    cluster.run("scontrol", "requeue", job_id(run))
    # The rig would start it again within seconds, where a site takes two minutes.
    cluster.run("scontrol", "update", f"job={job_id(run)}", "StartTime=now+120")
    cluster.rlvr("stop", run)
    wait_for(lambda: not cluster.queue() and not cluster.processes(), 30, 0.5)
    assert attempts(run) == 1

"""Real vLLM rollout jobs on a real SLURM, on another type of GPU than the trainer's."""

from contextlib import suppress

import psutil
import pytest

from tests.cluster.rig import job_id, logs
from tests.launching import assert_whole_history, few_tasks, metrics, wait_for
from tests.tiny import SERVABLE, save_model

pytestmark = [pytest.mark.slurm, pytest.mark.vllm]

REPLICA = [
    "rollout.replica.gpu_type=a100",
    "rollout.replica.time_limit_minutes=60",
    "rollout.replica.args.disable_uvicorn_access_log=false",
]
# One takes the only node with its type of GPU, so the other stays in the queue.
ONE_RUNS_AND_ONE_WAITS = [
    *REPLICA,
    "rollout.colocate=false",
    "rollout.replicas=2",
    "rollout.replica.sbatch.exclusive=true",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("servable"), **SERVABLE)


def served(run, job):
    path = run / "logs" / "replicas" / f"{job}_0_log.out"
    return path.read_text().count('/v1/completions HTTP/1.1" 200') if path.exists() else 0


@pytest.mark.long
def test_a_replica_starts_late_and_then_freezes(cluster, model, tmp_path):
    run, (options, _) = tmp_path / "run", few_tasks(tmp_path)
    options += [*REPLICA, "rollout.replicas=1", "rollout.replica.sbatch.hold=true", "train.lr=3e-3"]
    cluster.launch(model, run, *options, "rollout.vllm.hang_seconds=30", "train.steps=100000")
    cluster.wait_for(lambda: len(metrics(run)) > 3, run)
    (late,) = cluster.replicas("PENDING")
    job = cluster.run("scontrol", "show", "job", late)
    assert "gres:gpu:a100:1" in job and "TimeLimit=01:00:00" in job
    assert f"its job {late}: SLURM's reason: JobHeld" in cluster.rlvr("status", run)
    assert f"job {late} is queued; SLURM's reason: JobHeld" in logs(run)

    cluster.run("scontrol", "release", late)
    cluster.wait_for(lambda: served(run, late) > 12, run)
    assert not (run / "live" / "weights" / "v0").exists()

    for process in cluster.job_processes(late):
        process.suspend()
    cluster.wait_for(lambda: "It is replaced" in logs(run), run)
    steps = len(metrics(run))
    cluster.wait_for(lambda: len(metrics(run)) > steps + 2 and cluster.replicas("PENDING"), run)
    assert logs(run).count("It is replaced") == 1
    assert '"replicas": {"vLLM replica 1": 0}' in (run / "logs" / "timeline.jsonl").read_text()

    cluster.rlvr("stop", run)
    cluster.finish(run, "stopped")
    assert all(0 < line["logprob_gap"] < 1e-3 and not line["unscored_episodes"] for line in metrics(run))


def test_a_run_outlasts_its_replica_and_after_preemption_has_the_next_one_still(cluster, model, tmp_path):
    run, (options, brake) = tmp_path / "run", few_tasks(tmp_path)
    options += [*ONE_RUNS_AND_ONE_WAITS, "rollout.max_staleness=2", "requeue=on", "train.steps=40"]
    cluster.launch(model, run, *options, "rollout.max_new_tokens=100")
    cluster.wait_for(lambda: len(metrics(run)) > 2, run)
    (first,), (second,) = cluster.replicas("RUNNING"), cluster.replicas("PENDING")
    cluster.run("scancel", first)
    cluster.wait_for(lambda: served(run, second) > 16, run)
    (replacement,) = cluster.replicas("PENDING")

    cluster.preempt(job_id(run))
    cluster.wait_for(lambda: "is taken over" in logs(run), run)
    served_before = served(run, second)
    assert (cluster.replicas("RUNNING"), cluster.replicas("PENDING")) == ([second], [replacement])
    brake.unlink()
    cluster.finish(run)
    assert served(run, second) > served_before + 100 and not served(run, replacement)
    assert logs(run).count("It is replaced") == 1
    assert logs(run).count("Starting with JobEnvironment") == 2
    assert_whole_history(run, 40, staleness=2)


@pytest.mark.parametrize(
    ("ending", "state"), [("crash", "failed"), ("scancel", "stopped"), ("kill", "running")]
)
def test_no_job_or_process_outlives_its_run(cluster_without_accounting, model, tmp_path, ending, state):
    cluster, run = cluster_without_accounting, tmp_path / "run"
    cluster.launch(model, run, *ONE_RUNS_AND_ONE_WAITS, f"requeue={'on' if ending == 'scancel' else 'off'}")
    cluster.wait_for(lambda: cluster.processes("vllm.entrypoints") and cluster.replicas("PENDING"), run)
    if ending == "crash":
        cluster.processes(f"submitit.core._submit {run}/logs/trainer")[-1].kill()
    elif ending == "scancel":
        cluster.run("scancel", job_id(run))
    else:  # The batch script too, so that only the reaper is left to act.
        for process in cluster.job_processes(job_id(run)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    wait_for(lambda: not cluster.queue(), 30, 0.3)
    cluster.finish(run, state)

"""With `requeue=on`, a run on a real SLURM outlasts its faults, and keeps its place in the queue."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.cluster.rig import job_id, logs, started, stored_status
from tests.launching import assert_whole_history, few_tasks, metrics, wait_for

pytestmark = pytest.mark.slurm

STAND_IN = Path(__file__).parents[1] / "faults" / "stand_in"
WITH_STAND_IN = {"PYTHONPATH": f"{STAND_IN}:{os.environ.get('PYTHONPATH', '')}"}
ON_REPLICAS = ["rollout.colocate=false", "rollout.replica.gpu_type=a100", "rollout.max_logprob_gap=1000"]


def process_of(cluster, run, kind):
    """Return the Python of the driver ("slurm") or of the first rank ("trainer")."""
    found = cluster.processes(f"submitit.core._submit {run}/logs/{kind}")
    return next(process for process in found if "python" in process.name())


def go_on(cluster, run):
    """Wait for a checkpoint that is newer than all so far."""
    newest = max(run.glob("checkpoints/step-*"), default=run)
    cluster.wait_for(lambda: max(run.glob("checkpoints/step-*"), default=run) > newest, run)


def run_log(run):
    return (run / "logs" / "run.log").read_text()


def mail(cluster, job):
    file = cluster.folder / "log" / "mail"
    lines = file.read_text().splitlines() if file.exists() else []
    return [line for line in lines if f"Job_id={job} " in line]


@contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_driver_and_a_rank_that_freeze_are_found_and_the_replicas_stay(cluster, tiny, tmp_path):
    run = tmp_path / "run"
    options, brake = few_tasks(tmp_path)
    # One replica takes the only node of its type, so the other stays in the queue.
    options += [*ON_REPLICAS, "rollout.replicas=2", "rollout.replica.sbatch.exclusive=true"]
    options += ["requeue=on", "train.steps=60", "user.slurm.mail=me@example.org"]
    options += ["compute.hang_seconds=20", "compute.disk_delay_seconds=1"]
    cluster.launch(tiny(), run, *options, **WITH_STAND_IN)
    go_on(cluster, run)
    replicas = (cluster.replicas("RUNNING"), cluster.replicas("PENDING"))
    assert list(map(len, replicas)) == [1, 1]

    process_of(cluster, run, "slurm").suspend()
    cluster.wait_for(lambda: "Starting again in the same allocation" in run_log(run), run)
    stacks = run_log(run).partition("The stacks of the processes:")[2]
    assert "in _run_attempt" in stacks and "in _serve_one" in stacks
    cluster.wait_for(lambda: stored_status(run)["warnings"], run)  # They are stored after the log's line.
    assert "The driver stood still for 20 s" in stored_status(run)["warnings"][0]
    go_on(cluster, run)

    process_of(cluster, run, "trainer").suspend()
    cluster.wait_for(lambda: run_log(run).count("Starting again in the same allocation") == 2, run)
    assert "in _serve_one" in run_log(run).split("The stacks of the processes:")[2]
    assert "Restarts=0" in cluster.run("scontrol", "show", "job", job_id(run))
    go_on(cluster, run)

    cluster.preempt(job_id(run))
    cluster.wait_for(lambda: run_log(run).count("replica 2 is taken over") == 3, run)
    go_on(cluster, run)
    assert (cluster.replicas("RUNNING"), cluster.replicas("PENDING")) == replicas

    # The job that the first attempt queued can still start, although all that attempt's files are gone.
    cluster.run("scancel", *replicas[0])
    cluster.wait_for(lambda: "It is replaced" in run_log(run), run)
    cluster.wait_for(lambda: cluster.replicas("RUNNING") == replicas[1], run)
    go_on(cluster, run)
    assert cluster.replicas("RUNNING") == replicas[1]

    brake.unlink()
    cluster.finish(run)
    assert_whole_history(run, 60, staleness=0)
    assert run_log(run).count("It is replaced") == 1 and not list(run.glob("jobs/*/children"))
    (letter,) = wait_for(lambda: mail(cluster, job_id(run)), interval=0.1)
    assert "COMPLETED" in letter and letter.endswith("me@example.org")


def test_a_full_disk_is_waited_for_without_gpus(tiny, tmp_path):
    options, brake = few_tasks(tmp_path)
    options += [*ON_REPLICAS, "rollout.replicas=1", "requeue=on", "train.steps=20", "checkpoint.keep_last=5"]
    options += ["compute.hang_seconds=15", "compute.disk_delay_seconds=20"]
    # The disk comes first, since a cluster does not see later mounts.
    with small_disk(tmp_path / "disk") as disk, started("none") as cluster:
        run = disk / "run"
        cluster.launch(tiny(), run, *options, **WITH_STAND_IN)
        cluster.wait_for(lambda: (run / "checkpoints" / "step-000006").exists(), run)

        def fill():
            free = os.statvfs(disk)
            with (disk / "ballast").open("ab", buffering=0) as file, suppress(OSError):
                os.posix_fallocate(file.fileno(), file.tell(), free.f_bavail * free.f_bsize)

        with Path(stored_status(run)["job"]["log"]).open("a") as log:  # Not one more message fits either.
            log.write(" " * (-log.tell() % 4096))
        cluster.wait_for(lambda: fill() or set(cluster.queue()) == {"PENDING"}, run)
        assert not cluster.replicas("PENDING")
        assert len(list(run.glob("checkpoints/step-*"))) == 2
        status = cluster.rlvr("status", run)
        assert "queued" in status and "waits, without GPUs, for room" in status and "step-000002" in status

        (disk / "ballast").unlink()
        brake.unlink()
        cluster.finish(run)
        assert_whole_history(run, 20, staleness=0)


def test_a_job_that_waits_goes_on_with_fewer_gpus_and_later_with_more(cluster, tiny, tmp_path):
    run = tmp_path / "run"
    options, brake = few_tasks(tmp_path)
    options += ["requeue=on", "train.steps=20", "compute.nodes=2", "compute.gpus_per_node=2"]
    options += ["compute.min_gpus=1", "compute.shrink_after_minutes=0.05"]

    def take_gpus(node, count):
        command = ["-w", node, f"--gres=gpu:{count}", "-o", "/dev/null", "--wrap", "sleep 600"]
        return cluster.run("sbatch", "--parsable", *command).strip()

    whole_node, one_gpu = take_gpus("n1", 2), take_gpus("n2", 1)
    cluster.launch(tiny(), run, *options)
    go_on(cluster, run)
    assert "It has started on 1 of 4 GPUs" in cluster.rlvr("status", run)
    assert "NumCPUs=16 " in cluster.run("scontrol", "show", "job", job_id(run))

    cluster.run("scancel", one_gpu)
    cluster.run("scontrol", "requeue", job_id(run))
    cluster.wait_for(lambda: "It has started on 2 of 4 GPUs" in run_log(run), run)
    brake.unlink()
    cluster.wait_for(lambda: stored_status(run)["state"] == "finished", run)
    cluster.run("scancel", whole_node)
    cluster.finish(run)
    assert_whole_history(run, 20, staleness=0)
    assert "it now asks for 1 GPU" in logs(run) and len(metrics(run)) == 20

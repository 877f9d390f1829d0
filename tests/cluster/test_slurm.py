"""Runs on a real SLURM. Its GPUs exist only on paper, so every run has device=cpu."""

import json
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from rlvr.cli.new import new
from tests.cluster.rig import job_id, logs, stored_status
from tests.launching import groups, metrics, train, wait_for
from tests.tiny import SERVABLE, save_model

pytestmark = pytest.mark.slurm

ENDLESS = "train.steps=100000"
HELD = "compute.sbatch.hold=true"
# Runs the launcher or the command, and then prints what it cost.
MEASURED = (
    "import resource, runpy, sys\n"
    "sys.argv = sys.argv[2:]\n"
    "try: runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)\n"
    "finally: print('torch' in sys.modules, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
)
# Asks every route of a server without the secret, and prints the statuses.
STRANGER = """
import httpx2, sys
url, secret = sys.argv[1], open(sys.argv[2]).read()
with httpx2.Client(base_url=url, trust_env=False, timeout=120) as http:
    routes = http.get("/openapi.json", headers={"Authorization": f"Bearer {secret}"}).json()["paths"]
    print(*(http.request(method, route).status_code for route in routes for method in routes[route]))
"""


def assert_light(output):
    imported_torch, kib = output.split()[-2:]
    assert imported_torch == "False" and int(kib) < 2**19


@pytest.mark.vllm
def test_colocated_vllm_on_a_killarney_preset(cluster, tmp_path):
    save_model(tmp_path / "site" / "Tiny-Instruct", **SERVABLE)
    (scratch := tmp_path / "scratch").mkdir()
    options = [
        f"compute.scratch={scratch}",
        f"compute.model_folder={tmp_path / 'site'}",
        "user.slurm.account=lab",
    ]
    options += ["rollout.engine=vllm", "rollout.vllm.args.disable_uvicorn_access_log=false", ENDLESS]
    python = [sys.executable, "-c", MEASURED]
    output = cluster.launch("Qwen/Tiny-Instruct", "null", *options, "checkpoint.every=0", python=python)
    (run,) = scratch.glob("rlvr/runs/grpo-*")
    assert f"Submitted job {job_id(run)}. Run directory: {run}" in output and f"rlvr status {run}" in output
    assert_light(output)
    job = cluster.run("scontrol", "show", "job", job_id(run))
    assert all(
        part in job for part in ["Account=lab", "gres:gpu:l40s:1", "CPUs/Task=16", "MinMemoryNode=120G"]
    )

    cluster.wait_for(lambda: len(metrics(run)) > 4, run)
    output = cluster.run(*python, "-m", "rlvr", "status", run)
    assert ": running, job" in output and "of 100000" in output
    assert_light(output)
    assert "in use by job" in cluster.launch("Qwen/Tiny-Instruct", run, *options, status=1)

    (heartbeat,) = run.glob("live/vllm-*/heartbeat-*.json")
    url = json.loads(heartbeat.read_text())["url"]
    statuses = cluster.run(sys.executable, "-c", STRANGER, url, heartbeat.with_name("secret")).split()
    assert len(statuses) > 30 and set(statuses) == {"401"}
    secrets = [file.read_text() for file in run.glob("live/*/secret")]
    assert len(secrets) == 2 and (run / "live").stat().st_mode & 0o077 == 0
    assert not any(cluster.processes(secret) for secret in secrets)
    listening = [
        line.split()[3]
        for line in cluster.run("ss", "-ltnpH").splitlines()
        if "slurm" not in line and "srun" not in line
    ]
    assert all(address.startswith("127.") for address in listening), listening
    (server,) = cluster.processes("vllm.entrypoints")
    assert server.environ()["VLLM_CACHE_ROOT"].startswith("/tmp/rlvr-cache-")
    assert server.environ()["CUDA_VISIBLE_DEVICES"] == "0"
    assert [path.name for path in run.glob("live/weights/*/*")] == ["config.json"]  # No weights on the disk.

    assert_light(cluster.run(*python, "-m", "rlvr", "stop", run))
    cluster.finish(run, "stopped")
    assert (run / "checkpoints" / f"step-{metrics(run)[-1]['step']:06d}").exists()
    assert all(0 < line["logprob_gap"] < 1e-3 for line in metrics(run)[1:])
    assert not any(s.encode() in f.read_bytes() for f in run.rglob("*") if f.is_file() for s in secrets)

    # What the server saw, and what the driver did in between.
    seen = re.findall(r'"(?:POST|GET) /(?:v1/)?(\S+) HTTP/1.1" 200', logs(run, "vllm"))
    seen = " ".join(route for route in seen if route not in ("openapi.json", "metrics"))
    update = "start_weight_update update_weights finish_weight_update collective_rpc"
    turn = (
        r"pause\?mode=abort sleep\?level=2 is_sleeping wake_up\?tags=weights "
        rf"{update} wake_up reset_prefix_cache resume "
    )
    first_load = rf"pause\?mode=abort {update} reset_prefix_cache resume "
    assert re.match(rf"{first_load}((completions )+{turn}){{3}}", seen), seen
    events = re.findall(r"asleep|Update|left the GPUs|awake", (run / "logs" / "run.log").read_text())
    assert events[:13] == (["left the GPUs", "awake", "asleep", "Update"] * 4)[:13]


@pytest.mark.vllm
def test_two_nodes_with_a_server_on_each_and_a_checkpoint_that_resumes_on_one_rank(cluster, tmp_path):
    model, run = save_model(tmp_path / "model", **SERVABLE), tmp_path / "run"
    options = ["compute.nodes=2", "rollout.engine=vllm", "rollout.vllm.args.disable_uvicorn_access_log=false"]
    cluster.launch(model, run, *options, "train.steps=3", GLOO_SOCKET_IFNAME="lo")
    cluster.finish(run)
    assert all(0 < line["logprob_gap"] < 1e-3 for line in metrics(run)[1:])
    assert set(re.findall(r"hostname=(n\d)", logs(run, "trainer"))) == {"n1", "n2"}
    servers = [path.read_text() for path in run.glob("logs/vllm/**/*_log.out")]
    assert len(servers) == 2 and all("/v1/completions" in log and "/sleep" in log for log in servers)

    sharded = load_file(run / "final" / "model.safetensors")
    train(model, run, "train.lr=0", "run.allow_changes=true")
    torch.testing.assert_close(load_file(run / "final" / "model.safetensors"), sharded, atol=0, rtol=0)
    assert [line["step"] for line in metrics(run)] == [0, 1, 2, 3, 4]


def test_one_crashed_rank_ends_the_job(cluster_without_accounting, tiny, tmp_path):
    cluster, run = cluster_without_accounting, tmp_path / "run"
    cluster.launch(tiny(), run, "compute.nodes=2", ENDLESS, GLOO_SOCKET_IFNAME="lo")
    cluster.wait_for(lambda: len(metrics(run)) > 3, run)
    (rank,) = cluster.processes(f"submitit.core._submit {run}/logs/trainer/node-1")
    rank.kill()
    cluster.finish(run, "failed")
    output = cluster.rlvr("status", run)
    assert ": failed" in output and re.search(r"Backprop rank \d has ended", output)


def test_a_sweep_is_capped_and_resumes_without_accounting(cluster_without_accounting, tiny, tmp_path):
    cluster, sweep = cluster_without_accounting, tmp_path / "sweep"
    options = ["seed=1,2", "sweep.max_running=1", "--multirun"]
    first, second = sweep / "seed=1", sweep / "seed=2"
    assert cluster.launch(tiny(), sweep, *options).count("Submitted job") == 2
    cluster.wait_for(lambda: cluster.queue().count("RUNNING"), first)
    assert sorted(cluster.queue()) == ["PENDING", "RUNNING"]
    assert "SLURM's reason: Dependency" in cluster.rlvr("status", sweep)
    assert cluster.launch(tiny(), sweep, *options).count("It is already") == 2

    cluster.wait_for(lambda: stored_status(first)["state"] == "finished", first)
    output = cluster.rlvr("stop", sweep)
    assert "seed=1: finished" in output and "seed=2: stopped" in output
    cluster.finish(second, "stopped")

    output = cluster.launch(tiny(), sweep, *options)
    assert output.count("Submitted job") == 1 and "seed=1 is finished" in output
    cluster.finish(second)
    assert metrics(first)[-1]["step"] == metrics(second)[-1]["step"] == 4
    assert groups(first) != groups(second)


def test_queued_and_requeued_jobs_run_the_code_and_data_of_their_launch(cluster, tiny, tmp_path):
    work, run, site = tmp_path / "my work", tmp_path / "run", tmp_path / "site"
    new("grpo", work / "mine")
    (work / "helper").mkdir()
    (work / "helper" / "__init__.py").write_text("VALUE = 0.25")
    (work / "mine" / "reward.py").write_text(
        "def fixed(task, episode):\n import helper\n return helper.VALUE"
    )
    (work / "data.jsonl").write_text('{"question": "old", "answer": 1}')
    options = ["reward=.reward.fixed", "data.train=data.jsonl", "data.holdout=0", ENDLESS, HELD]
    options.append("requeue=on")
    cluster.launch(tiny(), run, *options, template="mine", cwd=work, PYTHONPATH=str(site))
    assert "SLURM's reason: JobHeld" in cluster.rlvr("status", run)

    shutil.rmtree(work / "mine")
    (work / "helper" / "__init__.py").write_text("VALUE = 0.75")
    (work / "data.jsonl").unlink()
    (site / "extra-1.0.dist-info").mkdir(parents=True)
    (site / "extra-1.0.dist-info" / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    cluster.run("scontrol", "release", job_id(run))
    cluster.wait_for(lambda: len(metrics(run)) > 2, run)
    assert "environment has changed since the launch: extra absent -> 1.0" in cluster.rlvr("status", run)

    cluster.run("scontrol", "requeue", job_id(run))
    cluster.run("scontrol", "update", f"job={job_id(run)}", "StartTime=now+3600")  # It waits for the test.
    wait_for(lambda: cluster.queue() == ["PENDING"], interval=0.2)
    steps = len(metrics(run))
    cluster.run("scontrol", "update", f"job={job_id(run)}", "StartTime=now")
    cluster.wait_for(lambda: len(metrics(run)) > steps + 2, run)

    cluster.rlvr("stop", run)
    cluster.finish(run, "stopped")
    assert [line["step"] for line in metrics(run)] == list(range(1, len(metrics(run)) + 1))
    assert (run / "checkpoints" / f"step-{len(metrics(run)):06d}").exists()
    assert {line["reward"] for line in metrics(run)} == {0.25}


def test_what_slurm_refuses_is_shown_at_once(cluster, tiny, tmp_path):
    for override, reason in [
        ("user.slurm.account=nobody", "Invalid account"),
        ("user.slurm.qos=gold", "Invalid qos"),
        ("compute.partition=nowhere", "invalid partition"),
        ("compute.gpu_type=h100", "Requested node configuration is not available"),
        ("rollout={replicas: 1, replica: {gpu_type: h100}}", "rollout.replica.gpu_type"),
    ]:
        output = cluster.launch(tiny(), tmp_path / "run", override, status=1)
        assert output.startswith("error: SLURM refused the job") and reason in output
    assert "SLURM would accept it" in cluster.launch(tiny(), tmp_path / "run", "dry_run=true")
    assert not cluster.queue() and not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_job_that_cannot_use_its_gpu_says_so(cluster, tiny, tmp_path):
    cluster.launch(tiny(), tmp_path / "run", "device=auto")
    cluster.finish(tmp_path / "run", "failed")
    assert "meant for a GPU, but torch cannot use one" in cluster.rlvr("status", tmp_path / "run")


def test_a_job_cancelled_behind_our_back_is_reported_as_dead(cluster_without_accounting, tiny, tmp_path):
    cluster, run = cluster_without_accounting, tmp_path / "run"
    cluster.launch(tiny(), run, HELD, SBATCH_JOB_NAME="mine", SBATCH_TIMELIMIT="7", SBATCH_PARTITION="high")
    assert cluster.run("squeue", "-h", "-o", "%j %l %P").split() == ["rlvr-grpo", "3:00:00", "high"]
    cluster.run("scancel", job_id(run))
    assert ": died" in cluster.rlvr("status", run)
    assert "Submitted job" in cluster.launch(tiny(), run, HELD)


@pytest.mark.vllm
def test_doctor_proves_a_cluster(cluster, tmp_path):
    model = save_model(tmp_path / "model", **SERVABLE)
    options = ["compute=killarney/l40s_1x", f"model.name={model}", "device=cpu", "rollout.engine=vllm"]
    output = cluster.rlvr(
        "doctor", *options, "compute.scratch=/nowhere", "compute.partition=nowhere", status=1
    )
    assert "FAIL  SLURM" in output and "FAIL  scratch" in output and "ok    head wrapper" in output
    output = cluster.rlvr("doctor", *options, f"compute.scratch={tmp_path}", "--job", "precision=fp32")
    assert float(re.search(r"3 steps on vLLM, with a logprob_gap of at most (\S+)", output)[1]) < 1e-3
    assert re.search(r"ok    NCCL between nodes on \S+: TCP", output)

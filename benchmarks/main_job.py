"""Run the `gsm8k` experiment as a SLURM job on real vLLM servers, and print one line of JSON.

The experiment is cut down to SmolLM2-135M-Instruct, in fp32 on CPUs. One server is colocated, and one is a
replica in a job of its own. The command fails unless the run finishes, both servers sample, every step
changes the weights, and every step's `logprob_gap` is under 1e-3.

It needs root, what `.ci/run` installs, GSM8K in $RLVR_TEST_DATA and about 10 GB of memory. It starts the
three-node SLURM of tests/rigs/slurm, and takes it down again:

    tests/rigs/vllm-cpu/run.sh uv run python -m benchmarks.main_job
"""

import argparse
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.workloads import MODEL, gsm8k_file
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.tracking.reading import records
from tests.cluster.rig import logs, started, stored_status

MAX_GAP = 1e-3
SERVED = '/v1/completions HTTP/1.1" 200'
LOAD = re.compile(r"(vLLM(?: replica 1)?) has version \d+ from (.*), and read (\d+) bytes")


def overrides(run: Path, model: Path, train_file: Path, steps: int) -> list[str]:
    """Return what differs from the experiment. Its agent, optimizer and schedule stay as they are."""
    # SmolLM2 solves almost no problem, so with the verifier alone most steps would change no weight, and a
    # server with stale weights would pass. The noise takes the place of the judge, a model of 8B.
    noise = "{_target_:benchmarks.workloads.random_reward,weight:0.1}"
    return [
        "experiment=gsm8k",
        f"run.dir={run}",
        f"model.name={model}",
        f"data.train={train_file}",
        f"data.eval={train_file.with_name('test.jsonl')}",
        f"reward={{_target_:sum,parts:{{answer:gsm8k,noise:{noise}}}}}",
        "compute=killarney/l40s_1x",
        "device=cpu",  # The rig's GPUs exist only on paper.
        "precision=fp32",
        "rollout.engine=vllm",
        "rollout.replicas=1",
        "rollout.replica.gpu_type=a100",  # which only another node has
        "rollout.vllm.args.disable_uvicorn_access_log=false",
        "rollout.vllm.args.kv_cache_memory_bytes=300000000",
        "rollout.prompts_per_step=2",
        "rollout.group_size=4",
        "rollout.max_new_tokens=64",
        f"train.steps={steps}",
        "train.gradient_checkpointing=false",
        "eval.limit=4",
    ]


def summary(run: Path) -> dict[str, Any]:
    """Read what the run and its servers have recorded."""
    steps = [line for line in records(run / "metrics.jsonl") if "logprob_gap" in line]
    loads = LOAD.findall((run / "logs" / "run.log").read_text())
    return {
        "state": stored_status(run)["state"],
        "steps": len(steps),
        "logprob_gap": [float(f"{line['logprob_gap']:.2g}") for line in steps],
        "largest_logprob_gap": max((line["logprob_gap"] for line in steps), default=None),
        "steps_with_a_gradient": sum(line.get("grad_norm", 0) > 0 for line in steps),
        "calls": {
            "colocated": logs(run, "vllm").count(SERVED),
            "replica": logs(run, "replicas").count(SERVED),
        },
        "loads": dict(Counter(f"{server}, from {source}" for server, source, _ in loads)),
        "colocated_bytes_from_disk": sum(int(size) for server, _, size in loads if server == "vLLM"),
    }


def failures(result: dict[str, Any], steps: int) -> list[str]:
    """List the conditions that a run's summary does not meet."""
    gap = result["largest_logprob_gap"]
    conditions = {
        "the run finishes": result["state"] == "finished" and result["steps"] == steps,
        "every step changes the weights": result["steps_with_a_gradient"] == steps,
        "both servers sample": all(result["calls"].values()),
        "the colocated server reads no weights from the disk": result["colocated_bytes_from_disk"] == 0,
        f"logprob_gap is under {MAX_GAP}": gap is not None and gap < MAX_GAP,
    }
    return [name for name, holds in conditions.items() if not holds]


def main() -> None:
    """Submit the job, wait for an empty queue, and judge the run."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    arguments = parser.parse_args()
    steps = arguments.steps
    train_file = gsm8k_file()
    if not train_file:
        raise SystemExit("Set RLVR_TEST_DATA to a folder that has gsm8k/train.jsonl and gsm8k/test.jsonl.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is taken down
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    model = fetch_model(ModelConfig(name=arguments.model)).folder  # here, since the cluster has no network
    folder = Path(tempfile.mkdtemp(prefix="main-job-"))
    run = folder / "run"
    print(f"The run is in {run}, and stays there if it fails.", flush=True)

    with started("none") as cluster:
        start = time.perf_counter()
        launcher = [sys.executable, "-m", "templates.rl.rlvr.grpo.launch"]
        print(cluster.run(*launcher, *overrides(run, model, train_file.resolve(), steps)), flush=True)
        while cluster.queue():
            time.sleep(2)
        seconds = time.perf_counter() - start

    print(logs(run))
    result = summary(run) | {"seconds": round(seconds)}
    result["failed"] = failures(result, steps)
    print(json.dumps(result))
    if result["failed"]:
        raise SystemExit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

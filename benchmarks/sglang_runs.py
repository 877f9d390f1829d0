"""Train on real SGLang servers, in real launches, and print a line of JSON for each part.

Without a GPU, run it through tests/rigs/sglang-cpu/run.sh. Each part fails at a `logprob_gap` of 1e-3 in
fp32, and if a server's secret is in any other file of the run.

- `colocated`: whole weights through memory, over two stages that share one server.
- `lora`: an adapter through memory.
- `killed`: one replica and no other engine. All its processes are killed after the second step.
- `differences`: a replica in bf16 at lr 1e-6, which reads differences.
- `judge`: a colocated judge, whose explanations must be the embedded engine's, token for token.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.weight_sync import SMALL, sources
from benchmarks.workloads import random_model
from rlvr.cluster.heartbeat import Heartbeat
from rlvr.cluster.nodes import SECRET_FILE
from rlvr.tracking.reading import records

LARGEST_GAP = 1e-3
POLL_SECONDS = 0.2
SGLANG = "rollout.engine=sglang"
REPLICA = [SGLANG, "rollout.colocate=false", "rollout.replicas=1"]
SETTINGS = {
    "compute": "local",
    "precision": "fp32",
    "reward": "benchmarks.workloads.random_reward",
    "eval.limit": 0,
    "checkpoint.every": 0,
    "rollout.prompts_per_step": 2,
    "rollout.group_size": 4,
    "rollout.max_prompt_tokens": 256,
    "rollout.max_new_tokens": 16,
    "rollout.temperature": 0.7,
    "train.steps": 6,
    "train.warmup_steps": 0,
    "train.lr": 1e-3,  # Steps are large, so that stale weights would show in `logprob_gap`.
}
Result = dict[str, Any]


def train(
    run: Path, model: Path | str, *overrides: str, meanwhile: Callable[[], None] | None = None
) -> Result:
    """Launch the grpo template, and return its figures. `meanwhile` is called again and again."""
    named = {override.partition("=")[0] for override in overrides}
    settings = [f"{key}={value}" for key, value in SETTINGS.items() if key not in named]
    command = [sys.executable, "-m", "templates.rl.rlvr.grpo.launch", f"run.dir={run}", f"model.name={model}"]

    secrets = set()
    with subprocess.Popen([*command, *settings, *overrides], stdout=sys.stderr) as launch:
        while launch.poll() is None:
            with suppress(OSError):  # They are deleted as the run ends.
                secrets.update(file.read_bytes() for file in run.glob(f"live/*/{SECRET_FILE}"))
            if meanwhile:
                meanwhile()
            time.sleep(POLL_SECONDS)
    require(launch.returncode == 0, "The run failed.")

    files = [file for file in run.rglob("*") if file.is_file() and file.name != SECRET_FILE]
    leaks = [file for file in files if any(secret in file.read_bytes() for secret in secrets)]
    require(not leaks, f"A secret is in {leaks}.")

    steps = list(records(run / "metrics.jsonl"))
    gap = max(step["logprob_gap"] for step in steps)
    require(gap < LARGEST_GAP or "precision=bf16" in overrides, f"logprob_gap is {gap}.")
    return {
        "steps": len(steps),
        "largest_logprob_gap": gap,
        "unscored_episodes": sum(step["unscored_episodes"] for step in steps),
        "server_starts": len([*run.glob("logs/sglang/*_log.out"), *run.glob("logs/judge/*_log.out")]),
        "sources": sources(run),
        "secrets_looked_for": len(secrets),
    }


def require(condition: bool, message: str) -> None:
    """Fail the benchmark unless a condition holds."""
    if not condition:
        raise SystemExit(message)


def colocated(run: Path, model: Path | str) -> Result:
    """Sleep, and take whole weights from the trainer's memory."""
    result = train(run, model, SGLANG, "stages=[{steps:3},{steps:3}]")
    require(result["server_starts"] == 1, "The second stage started another server.")
    return result


def lora(run: Path, model: Path | str) -> Result:
    """Take adapters. The KL says how far they are from the base model, which a stale server would serve."""
    keys = ["train.lora.rank=4", "train.lr=1e-2", "algorithm.kl_coef=0.001", "stages=[{steps:3},{steps:3}]"]
    result = train(run, model, SGLANG, *keys)
    return result | {"last_kl": list(records(run / "metrics.jsonl"))[-1]["kl"]}


def killed(run: Path, model: Path | str) -> Result:
    """Lose the only engine in the middle of the run."""
    victims: list[psutil.Process] = []

    def kill_once() -> None:
        if victims or len(list(records(run / "metrics.jsonl"))) < 2:
            return
        (file,) = run.glob("live/*/heartbeat-*.json")
        heartbeat = Heartbeat.read(file)
        assert heartbeat
        server = psutil.Process(heartbeat.pid)
        victims.extend([server.parent() or server, server, *server.children(recursive=True)])
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    result = train(run, model, *REPLICA, meanwhile=kill_once)
    require(result["server_starts"] == 2 and not result["unscored_episodes"], f"It was not mended: {result}")
    return result | {"processes_killed": len(victims)}


def differences(run: Path, model: Path | str) -> Result:
    """Keep a replica up to date by differences."""
    result = train(run, model, *REPLICA, "precision=bf16", "train.lr=1e-6")
    log = (run / "logs/run.log").read_text()
    return result | {"bytes_read": [int(size) for size in re.findall(r"and read (\d+) bytes", log)]}


def judge(run: Path, model: Path | str) -> Result:
    """Grade the same episodes on both engines. The policy is on the embedded one, which is repeatable."""
    keys = ["rollout.engine=embedded", "reward=judge", f"judge.model={model}", "judge.max_new_tokens=8"]
    keys += ["judge.max_prompt_tokens=1024", "train.steps=3"]
    train(run / "embedded", model, *keys, "judge.engine=embedded")
    result = train(run / "sglang", model, *keys, "judge.engine=sglang")

    verdicts = _scores(run / "sglang")
    require(verdicts == _scores(run / "embedded"), "The verdicts or their explanations differ.")
    return result | {"equal_scores": len(verdicts)}


def _scores(run: Path) -> list[Any]:
    """Return the score of each of a run's training episodes."""
    with gzip.open(run / "episodes/train.jsonl.gz") as file:
        return [episode["score"] for line in file for episode in json.loads(line)["episodes"]]


def main() -> None:
    """Run the parts that are asked for."""
    functions = (colocated, lora, killed, differences, judge)
    parts = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", choices=list(parts), action="append", help="default: all")
    parser.add_argument("--model", help="a hub name or a folder; default: a small Llama with random weights")
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        model = arguments.model or random_model(folder / "model", **SMALL | {"num_attention_heads": 8})
        for name in arguments.part or parts:
            print(json.dumps({name: parts[name](folder / name, model)}), flush=True)


if __name__ == "__main__":
    main()

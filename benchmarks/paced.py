"""Run the real launch against servers and an update that only take time, as much as GPUs would.

The servers follow `benchmarks.simulated_gpu`, and the replies have heavy-tailed lengths. Each step is printed
beside its lower bound. Arguments such as `rollout.max_staleness=2` go to the launch.
"""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.gateway import outside, serve_engines
from benchmarks.reply_lengths import COARSENESS, MOST_TOKENS, reply_length
from benchmarks.simulated_gpu import H100, Gpu, lower_bound
from benchmarks.stand_in import StandIn
from benchmarks.workloads import random_model
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.watchdog import Server
from rlvr.launch import launch
from rlvr.tracking.reading import records
from rlvr.types import Metrics, Sample, derive_seed

UPDATE_SECONDS_PER_TOKEN = 200e-6 * COARSENESS
"""On one H100: four passes over 8B parameters, at about 330 TFLOP/s."""
COUNTDOWN = 10_000
STOP = 2


@dataclass(frozen=True)
class Cluster:
    """Some servers, and the run that is timed on them."""

    speeds: tuple[float, ...]
    """Each server's, where 1 is an H100."""
    colocated: bool
    prompts_per_step: int
    steps: int
    tasks: int
    trainer_gpus: int = 4


CLUSTERS = {
    # The first step knows nothing, the second the servers' speeds, and the third also the tasks' lengths.
    # Only the rollouts are of interest, so a large trainer keeps the benchmark short.
    "mixed": Cluster(
        (1 / 3, 1 / 3, 1, 1 / 3), colocated=False, prompts_per_step=128, steps=3, tasks=256, trainer_gpus=64
    ),
    "colocated": Cluster((1, 1, 1, 1), colocated=True, prompts_per_step=32, steps=8, tasks=256),
    "replicas": Cluster((1, 1, 1, 1), colocated=False, prompts_per_step=32, steps=8, tasks=256),
}


class HeavyTailed(StandIn):
    """Its tokens count down, so that an interrupted reply keeps its length wherever it goes on."""

    def reply(self, body: dict[str, Any]) -> list[int]:
        """Return the rest of a reply."""
        last = body["prompt"][-1]
        if last < COUNTDOWN:
            last = COUNTDOWN + reply_length(derive_seed(body["prompt"]), body["seed"])
        return [*range(last - 1, COUNTDOWN - 1, -1), STOP][: body["max_tokens"]]


def run(cluster: Cluster, gpu: Gpu, update_pace: float, overrides: Sequence[str], folder: Path) -> None:
    """Launch the grpo template into `folder/run`. The update takes `update_pace` seconds for each token."""
    engines: list[StandIn] = [
        HeavyTailed(folder / f"{number}.json", gpu.slowed(1 / speed))
        for number, speed in enumerate(cluster.speeds)
    ]

    async def start(engine: StandIn, _: object) -> Server:
        return Server(engine, engine.heartbeat, "")

    def make_engine(*_: object) -> Pool:
        make = partial(PoolServer, client_class=VllmClient, config=VllmConfig(), colocated=cluster.colocated)
        return Pool([make(f"stand-in {n}", partial(start, engine)) for n, engine in enumerate(engines)])

    def update(_: object, samples: Sequence[Sample], *__: object) -> Metrics:
        time.sleep(update_pace * sum(len(sample.prompt_ids) + len(sample.sampled_ids) for sample in samples))
        return {"loss": 0.0, "logprob_gap": 0.0}

    rows = [json.dumps({"question": f"Solve problem {n}.", "answer": "0"}) for n in range(cluster.tasks)]
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    settings = {
        "run.dir": folder / "run",
        "data.train": folder / "tasks.jsonl",
        "data.holdout": 0,
        "reward": "benchmarks.workloads.random_reward",
        "rollout.max_new_tokens": MOST_TOKENS,
        "rollout.prompts_per_step": cluster.prompts_per_step,
        "train.steps": cluster.steps,
        "checkpoint.every": 0,
    }
    with (
        outside(serve_engines, engines),
        mock.patch("rlvr.runtime.rollout_worker.make_engine", make_engine),
        mock.patch("rlvr.training.update.Updater.update", update),
    ):
        settings["model.name"] = random_model(folder / "model")
        settings |= dict(override.split("=", 1) for override in overrides)
        if launch("templates.rl.rlvr.grpo", [f"{key}={value}" for key, value in settings.items()]):
            raise SystemExit(1)


def report(cluster: Cluster, gpu: Gpu, run_folder: Path) -> dict[str, Any]:
    """Sum up a finished run."""
    calls_by_step = defaultdict[int, list[tuple[int, int]]](list)
    for group in records(run_folder / "episodes/train.jsonl.gz"):
        for episode in group["episodes"]:
            (call,) = episode["calls"]
            calls_by_step[group["step"]].append((len(call["prompt_ids"]), len(call["sampled_ids"])))

    lines = list(records(run_folder / "metrics.jsonl"))
    steps = []
    for line in lines:
        bound = lower_bound(calls_by_step[line["step"]], gpu, cluster.speeds)
        steps.append(
            {
                "seconds": round(line["seconds"], 1),
                "rollout_seconds": round(line["rollout_seconds"], 1),
                # With staleness, a part of the step's tokens was sampled before it, so it may beat this.
                "lower_bound": round(bound, 1),
                "over_bound": round(line["rollout_seconds"] / bound - 1, 3),
                "mean_length": round(line["response_length"] * COARSENESS),
            }
        )

    lengths = [reply for calls in calls_by_step.values() for _, reply in calls]
    percentiles = (10, 50, 90, 99)
    return {
        "steps": steps,
        "trained_tokens": sum(lengths),
        "trained_tokens_per_second": round(sum(lengths) / sum(line["seconds"] for line in lines)),
        "length_percentiles": {p: round(np.percentile(lengths, p) * COARSENESS) for p in percentiles},
        "staleness": round(float(np.mean([line["staleness"] for line in lines])), 2),
        "staleness_max": max(line["staleness_max"] for line in lines),
        "load_average": round(os.getloadavg()[1], 1),
    }


def main() -> None:
    """Print a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster", choices=list(CLUSTERS))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--speed", type=float, default=4, help="how much faster than real GPUs (default: 4)")
    options = parser.parse_intermixed_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    cluster = CLUSTERS[options.cluster]
    gpu = H100.coarsened(COARSENESS).slowed(1 / options.speed)
    update_pace = UPDATE_SECONDS_PER_TOKEN / cluster.trainer_gpus / options.speed
    with tempfile.TemporaryDirectory() as name:
        run(cluster, gpu, update_pace, options.overrides, Path(name))
        print(json.dumps(report(cluster, gpu, Path(name) / "run")), flush=True)


if __name__ == "__main__":
    main()

"""Run the real launch against engines and an update that only take time, to see what the rest costs."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gateway import outside, serve_engines
from benchmarks.stand_in import StandIn
from benchmarks.workloads import random_model
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.watchdog import Server
from rlvr.launch import launch
from rlvr.tracking.reading import records
from rlvr.types import Metrics

ENGINES, SECONDS_PER_TOKEN, MEDIAN_TOKENS, MOST_TOKENS = 4, 0.02, 500, 2048
UPDATE_SECONDS = SECONDS_PER_TOKEN * MOST_TOKENS
COUNTDOWN, STOP = 10_000, 2


class LongTailed(StandIn):
    """Has log-normal lengths. Its tokens count down, so that an interrupted reply keeps its length."""

    def reply(self, body: dict[str, Any]) -> list[int]:
        """Return the rest of a reply."""
        if (last := body["prompt"][-1]) < COUNTDOWN:
            last = COUNTDOWN + round(MEDIAN_TOKENS * random.Random(body["seed"]).lognormvariate(0, 0.8))
        return [*range(last - 1, COUNTDOWN - 1, -1), STOP][: body["max_tokens"]]


def update(*_: object) -> Metrics:
    """Take as long as the longest reply."""
    time.sleep(UPDATE_SECONDS)
    return {"loss": 0.0, "logprob_gap": 0.0}


def run(*overrides: str) -> list[dict[str, Any]]:
    """Launch the grpo template, and return its metrics."""

    async def start(engine: StandIn, _: object) -> Server:
        return Server(engine, engine.heartbeat, "")

    def make_engine(*_: object) -> Pool:
        return Pool(
            [
                PoolServer("stand-in", partial(start, e), VllmClient, VllmConfig(), colocated=False)
                for e in engines
            ]
        )

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        engines: list[StandIn] = [LongTailed(folder / f"{i}.json", SECONDS_PER_TOKEN) for i in range(ENGINES)]
        settings = [
            f"run.dir={folder / 'run'}",
            "reward=benchmarks.workloads.random_reward",
            f"rollout.max_new_tokens={MOST_TOKENS}",
            "rollout.prompts_per_step=32",
            "data.holdout=0",
        ]
        with (
            outside(serve_engines, engines),
            mock.patch("rlvr.runtime.rollout_worker.make_engine", make_engine),
            mock.patch("rlvr.training.update.Updater.update", update),
        ):
            settings.append(f"model.name={random_model(folder / 'model')}")
            if launch("templates.rl.rlvr.grpo", [*settings, *overrides]):
                raise SystemExit(1)
        return list(records(folder / "run/metrics.jsonl"))


def overlap(staleness: int) -> Metrics:
    """Measure three steps. They follow one to warm up, and with staleness the pipeline stays full."""
    lines = run(f"rollout.max_staleness={staleness}", f"train.steps={4 + staleness}")
    steps, seconds = lines[1:4], statistics.fmean(line["seconds"] for line in lines[1:4])
    rollout = (
        0 if staleness else statistics.fmean(s["response_length_max"] for s in steps) * SECONDS_PER_TOKEN
    )
    return {
        "seconds": round(seconds, 2),
        "tokens_per_second": round(statistics.fmean(step["sampled_tokens"] for step in steps) / seconds),
        "driver_adds": round(seconds / (rollout + UPDATE_SECONDS) - 1, 4),
    }


def main() -> None:
    """Print a line of JSON for each part."""
    parts = {
        "synchronous": partial(overlap, 0),
        "stale": partial(overlap, 2),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=list(parts), action="append", help="default: all")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in (names := parser.parse_args().part or list(parts)):
        if names[1:]:  # The stand-ins are forked, which a process that has run a launch cannot do safely.
            subprocess.run([sys.executable, "-m", "benchmarks.paced", "--part", name], check=True)
        else:
            print(json.dumps({name: parts[name]()}), flush=True)


if __name__ == "__main__":
    main()

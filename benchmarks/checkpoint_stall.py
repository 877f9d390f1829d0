"""Measure how long a checkpoint in the middle of a run holds up training, with a billion parameters.

The launch, the weights, gradients, AdamW, the weight sync and the checkpoint are real, and on the CPU. The
forward and backward passes only take time, and episodes take none. So the update that follows the checkpoint
starts at once, which is the hardest case. It needs 20 GB of memory and 35 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.instant import InstantEngine, peak_gib
from benchmarks.workloads import BILLION, random_model
from rlvr.launch import launch
from rlvr.tracking.reading import records
from rlvr.training.learner import Learner
from rlvr.training.scorer import Scorer
from rlvr.training.storage import CheckpointPlan
from rlvr.types import Sample

UPDATE_SECONDS = 41.0
SAVED_STEP = 3
"""The steps before it show what a step takes without a checkpoint, and one more follows it."""
PARTS = {
    "sft": ("templates.sft", []),
    "stale": (
        "templates.rl.rlvr.grpo",
        [
            "rollout.max_staleness=2",
            "rollout.prompts_per_step=2",
            "reward=benchmarks.workloads.random_reward",
        ],
    ),
}


def forward(scorer: Scorer, samples: Sequence[Sample], *, entropy: bool = False) -> Tensor:
    """Agree with the sampler, without running the model."""
    logprobs = np.concatenate([np.asarray(sample.logprobs) for sample in samples], dtype=np.float32)
    smallest = min(scorer.parameters(), key=Tensor.numel)
    return torch.from_numpy(logprobs) + 0 * smallest.sum()  # The loss needs something to differentiate.


def measure(part: str, model: Path, update_seconds: float) -> dict[str, float]:
    """Launch one run, and compare the step that follows its checkpoint with those before."""
    optimizer_step = Learner.step
    write = CheckpointPlan.write
    step_ends: list[float] = []
    write_seconds: list[float] = []

    def paced_step(learner: Learner, lr: float, loss: Tensor) -> float:
        time.sleep(update_seconds if step_ends else 0)
        for weight in learner.weights.values():  # Not zeros, which a disk may store faster.
            weight.grad = weight.detach().clone()
        norm = optimizer_step(learner, lr, loss)
        step_ends.append(time.time())
        return norm

    def timed_write(*arguments: Any) -> None:
        start = time.time()
        write(*arguments)
        write_seconds.append(time.time() - start)

    engine = InstantEngine(AutoTokenizer.from_pretrained(model), (16, 32), False, lambda _: None)
    template, settings = PARTS[part]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("rlvr.runtime.rollout_worker.make_engine", lambda *_, **__: engine),
        mock.patch.object(Scorer, "forward", forward),
        mock.patch.object(Learner, "step", paced_step),
        mock.patch.object(CheckpointPlan, "write", timed_write),
    ):
        run = Path(folder, "run")
        common = [f"model.name={model}", f"run.dir={run}", "device=cpu", "precision=bf16", "eval.limit=0"]
        common += [f"train.steps={SAVED_STEP + 1}", f"checkpoint.every={SAVED_STEP}"]
        if launch(template, [*common, *settings]):
            raise SystemExit("The launch failed; its output is above.")
        in_update = sum(line["checkpoint_wait_seconds"] for line in records(run / "metrics.jsonl"))
        phases = [line for line in records(run / "logs/timeline.jsonl") if line["phase"] == "checkpoint"]
        size = sum(file.stat().st_size for file in run.glob(f"checkpoints/*{SAVED_STEP + 1}/trainer/*"))

    in_driver = sum(phase["seconds"] for phase in phases if phase["start"] < step_ends[-1])
    *usual_steps, step_after = (end - start for start, end in pairwise(step_ends))
    figures = {
        "stall_seconds": in_driver + in_update,
        "of_which_in_the_update": in_update,
        # This includes what the writer takes from the step in cores and in memory bandwidth, and noise.
        "step_is_longer_by": step_after - statistics.fmean(usual_steps),
        "usual_step_seconds": statistics.fmean(usual_steps),
        "write_seconds": write_seconds[0],
        "checkpoint_gib": size / 2**30,
        "peak_gib": peak_gib(),
    }
    return {name: round(value, 2) for name, value in figures.items()}


def main() -> None:
    """Print a line of JSON for each part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=list(PARTS), action="append", help="default: all")
    parser.add_argument(
        "--update-seconds",
        type=float,
        default=UPDATE_SECONDS,
        help="the time of the forward and backward passes (default: %(default).0f)",
    )
    parser.add_argument(
        "--layers", type=int, default=BILLION["num_hidden_layers"], help="for a smaller model"
    )
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    sizes = BILLION | {"num_hidden_layers": options.layers}
    # Each task gets a new process, so that none inherits memory from the last.
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, processes:
        model = processes.submit(random_model, Path(folder), **sizes).result()
        for part in options.part or PARTS:
            figures = processes.submit(measure, part, model, options.update_seconds).result()
            print(json.dumps({part: figures}), flush=True)


if __name__ == "__main__":
    main()

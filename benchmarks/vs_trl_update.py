"""Time the update alone on one GPU, in TRL and in this trainer, on the workloads of `vs_trl` made longer.

Both sides get the same random weights in Qwen3-0.6B's shape, the same tokens and the same advantages.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_proof_parts.bench import GIB, Bench
from benchmarks.gpu_proof_parts.process import run_part
from benchmarks.gpu_proof_parts.workload import (
    Row,
    random_rows,
    release_memory,
)
from benchmarks.workloads import GROUP_SIZE, LONG_PROMPT_TOKENS, WORKLOADS
from rlvr.cluster.environment import prefer_expandable_segments, prepare_node

PROMPT_TOKENS = {"short": 80, "long": LONG_PROMPT_TOKENS}
TOKENS_PER_STRETCH = 2048
"""Prompts and replies are stretched by a micro-batch's tokens over this: 8 times, on a GPU."""
TRL_ROWS = {"short": 8, "long": 2}
"""The rows in each of TRL's micro-batches, which then have about as many tokens as ours."""
LIMIT_SECONDS = 900


def rows_of(bench: Bench, name: str) -> list[Row]:
    """Return a workload's step."""
    stretch = bench.size.length / TOKENS_PER_STRETCH
    prompt_tokens = round(stretch * PROMPT_TOKENS[name])
    reply_tokens = round(stretch * WORKLOADS[name].new_tokens)
    return random_rows(bench, WORKLOADS[name].prompts, GROUP_SIZE, prompt_tokens, reply_tokens)


def trl(bench: Bench) -> None:
    """Time TRL on each workload."""
    from benchmarks.gpu_proof_parts.peer import time_trl

    for name in WORKLOADS:
        _record(bench, name, *time_trl(bench, rows_of(bench, name), TRL_ROWS[name]))


def eager(bench: Bench) -> None:
    """Time our update as it comes."""
    _ours(bench, compile=False)


def compiled(bench: Bench) -> None:
    """Time our update with `train.compile`."""
    _ours(bench, compile=True)


def _ours(bench: Bench, *, compile: bool) -> None:
    """Time our update on each workload."""
    prefer_expandable_segments()  # as a rank does
    for name in WORKLOADS:
        _record(bench, name, *_time_ours(bench, rows_of(bench, name), compile=compile))


def _time_ours(bench: Bench, rows: list[Row], *, compile: bool) -> tuple[float, float]:
    """Return the median seconds of our update after the first, and the norm of the first one's gradient."""
    # Importing our trainer turns cuDNN's attention off, which must not happen in TRL's process.
    from benchmarks.gpu_proof_parts.trainers import time_updates

    updates = time_updates(bench, rows, compile=compile)
    return updates.median_seconds, updates.metrics[0]["grad_norm"]


def _record(bench: Bench, name: str, seconds: float, grad_norm: float) -> None:
    """Note one workload's figures, and free its trainer's memory."""
    peak = torch.cuda.max_memory_allocated() / GIB
    figures = {"seconds": round(seconds, 3), "peak_gib": round(peak, 1), "first_grad_norm": grad_norm}
    bench.record(**{name: figures})
    release_memory()


def main() -> None:
    """Run each side in a process of its own, and print a line of JSON for each."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vs_trl_update", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model on the CPU, to test this code")
    form = "small" if parser.parse_args().small else "gpu"
    prepare_node()

    sides: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for side in ["trl", "eager"] if form == "small" else ["trl", "eager", "compiled"]:
            function = f"benchmarks.vs_trl_update:{side}"
            entry = run_part(side, function, form, Path(folder), LIMIT_SECONDS, lambda: False)
            if entry["status"] != "passed":
                raise SystemExit("\n".join([*entry["log"], f"The {side} side failed: {entry['reason']}"]))

            sides[side] = entry["figures"]
            for name in WORKLOADS:
                figures = sides[side][name]
                figures["times_as_fast"] = round(sides["trl"][name]["seconds"] / figures["seconds"], 2)
            print(json.dumps({side: sides[side]}), flush=True)


if __name__ == "__main__":
    main()

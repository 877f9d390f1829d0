"""Time a GRPO step in TRL and in this trainer, in turn, and print how many times faster ours is."""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.processes import LAUNCH, Measured, measure
from benchmarks.workloads import GROUP_SIZE, MODEL, WORKLOADS, gsm8k_file, make_prompts
from rlvr.training.config import ModelConfig
from rlvr.training.fetch import fetch_model
from rlvr.training.hardware import Hardware

# Both sides keep the memory that they free, or page faults would be much of what is timed.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


def run_trl(job: dict[str, Any], folder: Path) -> Measured:
    """Run TRL in the environment that the header of its script describes."""
    (folder / "job.json").write_text(json.dumps(job | {"folder": str(folder)}))
    script = str(Path(__file__).with_name("trl_side.py"))
    return measure(["uv", "run", "--script", script, str(folder / "job.json")], folder, ALLOCATOR)


def run_ours(job: dict[str, Any], folder: Path) -> Measured:
    """Run the grpo template, by the path that users take: agent, gateway, engine, update and sync."""
    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": text, "answer": 0}) + "\n" for text in job["prompts"]))
    settings = {
        "model.name": job["model"],
        "data.train": data,
        "data.holdout": 0,
        "agent.instructions": "null",
        "reward": "benchmarks.workloads.random_reward",
        "rollout.engine": "embedded",
        "rollout.prompts_per_step": len(job["prompts"]),
        "rollout.group_size": job["group_size"],
        "rollout.max_new_tokens": job["new_tokens"],
        "train.steps": job["steps"],
        "train.lr": job["lr"],
        "precision": job["precision"],
        "run.dir": folder / "run",
    }
    return measure(
        [*LAUNCH, *(f"{key}={value}" for key, value in settings.items())], folder / "run", ALLOCATOR
    )


def summarise(run: Measured) -> dict[str, float]:
    """Return the medians over the steps after the first, which warms up."""
    steps = run.lines[1:]
    return {
        "seconds": round(statistics.median(line["seconds"] for line in steps), 2),
        "tokens_per_second": round(statistics.median(s["sampled_tokens"] / s["seconds"] for s in steps), 2),
        "peak_gib": round(run.peak_gib, 2),
    }


def main() -> None:
    """Run both sides on each workload. A ratio compares generated tokens per second of a whole step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the results as a last line of JSON")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--workload", choices=list(WORKLOADS), action="append", help="default: both")
    options = parser.parse_args()
    if not shutil.which("uv"):
        parser.error("TRL's environment is made by uv, which is not on the PATH")

    model = str(fetch_model(ModelConfig(name=MODEL)).folder)
    precision = "bf16" if Hardware.choose().dtype == torch.bfloat16 else "fp32"
    ratios, details = {}, {}
    for name in options.workload or WORKLOADS:
        job = {
            "model": model,
            "precision": precision,
            "steps": options.steps + 1,
            "lr": 1e-6,
            "prompts": make_prompts(name, AutoTokenizer.from_pretrained(model)),
            "group_size": GROUP_SIZE,
            "new_tokens": WORKLOADS[name].new_tokens,
            "micro_batch": WORKLOADS[name].trl_micro_batch,
        }
        sides = details[name] = {}
        for side, run in [("trl", run_trl), ("rlvr", run_ours)]:
            with tempfile.TemporaryDirectory() as folder:
                sides[side] = summarise(run(job, Path(folder)))
        ratios[name] = round(sides["rlvr"]["tokens_per_second"] / sides["trl"]["tokens_per_second"], 2)
        print(f"{name}: {ratios[name]} times as fast. TRL {sides['trl']}, rlvr {sides['rlvr']}", flush=True)
    if options.json:
        prompts = "gsm8k" if gsm8k_file() else "generated"
        setting = {"precision": precision, "threads": torch.get_num_threads(), "prompts": prompts}
        print(json.dumps(ratios | setting | {"details": details}))


if __name__ == "__main__":
    main()

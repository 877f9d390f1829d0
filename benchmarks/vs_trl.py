"""Time GRPO in TRL and in this trainer, in turn, and print how many times faster ours is."""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.processes import LAUNCH, Measured, measure
from benchmarks.workloads import GROUP_SIZE, MODEL, WORKLOADS, gsm8k_file, make_prompts
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.data.splits import load_splits
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.models.hardware import Hardware
from rlvr.types import Task

# Both sides keep the memory that they free, or page faults would be much of what is timed.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
TRL_SIDE = str(Path(__file__).with_name("trl_side.py"))
GOAL, EVAL_EVERY, MOST_STEPS = 0.95, 2, 40

Job = dict[str, Any]


def has_learned(line: dict[str, Any]) -> bool:
    """Tell whether a line of metrics meets the goal."""
    return line.get("eval_accuracy", 0) >= GOAL


def run_trl(job: Job, folder: Path) -> Measured:
    """Run TRL in the environment that the header of its script describes."""
    (folder / "job.json").write_text(json.dumps(job | {"folder": str(folder)}))
    command = ["uv", "run", "--script", TRL_SIDE, str(folder / "job.json")]
    return measure(command, folder, ALLOCATOR, has_learned)


def run_ours(job: Job, folder: Path) -> Measured:
    """Run the grpo template, by the path that users take: agent, gateway, engine, update and sync."""
    settings = {
        "model.name": job["model"],
        "rollout.engine": "embedded",
        "rollout.prompts_per_step": job["prompts_per_step"],
        "rollout.group_size": job["group_size"],
        "rollout.max_new_tokens": job["new_tokens"],
        "train.steps": job["steps"],
        "train.lr": job["lr"],
        "precision": job["precision"],
        "seed": job["seed"],
        "run.dir": folder,
    }
    if job["held_out"]:
        settings |= {"eval.every": job["eval_every"], "checkpoint.keep_best": 0}
        settings |= {"reward": "benchmarks.workloads.last_number"}
    else:
        data = folder.with_suffix(".jsonl")
        data.write_text("".join(json.dumps(row | {"answer": 0}) + "\n" for row in job["rows"]))
        settings |= {"data.train": data, "data.holdout": 0, "agent.instructions": "null"}
        settings |= {"reward": "benchmarks.workloads.random_reward"}
    return measure(
        [*LAUNCH, *(f"{key}={value}" for key, value in settings.items())], folder, ALLOCATOR, has_learned
    )


def in_turn(job: Job, summarise: Callable[[Measured], dict[str, float]]) -> dict[str, dict[str, float]]:
    """Run a job on each side."""
    sides = {}
    for side, run in [("trl", run_trl), ("rlvr", run_ours)]:
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, side)).mkdir()
            sides[side] = {key: round(value, 2) for key, value in summarise(run(job, folder)).items()}
    print(json.dumps(sides), flush=True)
    return sides


def compare_steps(name: str, job: Job) -> tuple[float, Any]:
    """Compare generated tokens a second, by the median of the steps after the first, which warms up."""

    def summarise(run: Measured) -> dict[str, float]:
        steps = run.lines[1:]
        summary = {}
        for part in ("", "update_"):
            seconds = f"{part}seconds"
            rates = [step["sampled_tokens"] / step[seconds] for step in steps]
            summary[seconds] = statistics.median(step[seconds] for step in steps)
            summary[f"{part}tokens_per_second"] = statistics.median(rates)
        return summary | {"peak_gib": run.peak_gib}

    workload, prompts = WORKLOADS[name], make_prompts(name, AutoTokenizer.from_pretrained(job["model"]))
    own = {
        "rows": [{"prompt": Task(text).messages, "answer": ""} for text in prompts],
        "prompts_per_step": len(prompts),
        "new_tokens": workload.new_tokens,
        "micro_batch": workload.trl_micro_batch,
    }
    sides = in_turn(job | own, summarise)

    def ratio(key: str) -> float:
        return sides["rlvr"][key] / sides["trl"][key]

    # On a GPU both sides would sample with vLLM, so the update's ratio is the one that carries over.
    others = {"update_ratio": ratio("update_tokens_per_second"), "memory_ratio": ratio("peak_gib")}
    return ratio("tokens_per_second"), sides | {key: round(value, 2) for key, value in others.items()}


def compare_learning(job: Job, seeds: int) -> tuple[float, Any]:
    """Compare the median time from launch to the goal on the quick-start task, less that of evaluations."""

    def summarise(run: Measured) -> dict[str, float]:
        if not any(map(has_learned, run.lines)):
            raise SystemExit(f"One side did not reach {GOAL:.0%} in {MOST_STEPS} steps.")
        return {
            "seconds": run.seconds - sum(line.get("eval_seconds", 0) for line in run.lines),
            "with_evaluations": run.seconds,
            "steps": sum("seconds" in line for line in run.lines),
        }

    config = validate((template := Template.find("templates.rl.rlvr.grpo")).compose([]))
    splits = load_splits(config.data, template.package)
    system = {"role": "system", "content": (config.agent or {})["instructions"]}
    rows, held_out = (
        [{"prompt": [system, *task.messages], "answer": task.reference} for task in tasks]
        for tasks in (splits.train, splits.eval[: config.eval.limit])
    )
    job = job | {"rows": rows, "held_out": held_out, "eval_every": EVAL_EVERY, "steps": MOST_STEPS}
    job |= {"prompts_per_step": config.rollout.prompts_per_step, "new_tokens": config.rollout.max_new_tokens}
    job |= {"lr": config.train.lr, "micro_batch": 16}
    runs = [in_turn(job | {"seed": seed}, summarise) for seed in range(seeds)]
    theirs, ours = (statistics.median(run[side]["seconds"] for run in runs) for side in ("trl", "rlvr"))
    return theirs / ours, runs


def main() -> None:
    """Run both sides on each workload."""
    parser, names = argparse.ArgumentParser(description=__doc__), [*WORKLOADS, "learning"]
    parser.add_argument("--json", action="store_true", help="print the results as a last line of JSON")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--seeds", type=int, default=3, help="for learning")
    parser.add_argument("--workload", choices=names, action="append", help="default: all")
    options = parser.parse_args()
    if not shutil.which("uv"):
        parser.error("TRL's environment is made by uv, which is not on the PATH")
    subprocess.run(["uv", "sync", "--compile-bytecode", "--script", TRL_SIDE], check=True)

    precision = "bf16" if Hardware.choose().dtype == torch.bfloat16 else "fp32"
    job = {"model": str(fetch_model(ModelConfig(name=MODEL)).folder), "precision": precision, "seed": 0}
    job |= {"steps": options.steps + 1, "lr": 1e-6, "group_size": GROUP_SIZE, "held_out": []}
    ratios, details = {}, {}
    for name in options.workload or names:
        ratio, details[name] = (
            compare_steps(name, job) if name in WORKLOADS else compare_learning(job, options.seeds)
        )
        ratios[name] = round(ratio, 2)
        print(f"{name}: {ratios[name]} times as fast.", flush=True)
    if options.json:
        prompts = "gsm8k" if gsm8k_file() else "generated"
        setting = {"precision": precision, "threads": torch.get_num_threads(), "prompts": prompts}
        print(json.dumps(ratios | setting | {"details": details}))


if __name__ == "__main__":
    main()

"""Run the vision template as shipped, and again with its pictures shuffled. Other arguments are overrides.

For each run it prints one line of JSON: the held-out accuracy by step, and what kinds of errors the first and
the last evaluation had.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.processes import measure
from rlvr.tracking.reading import records

LAUNCH = [
    sys.executable,
    "-m",
    "templates.rl.rlvr.vision.launch",
    "checkpoint.every=0",
    "checkpoint.keep_best=0",
]
RUNS = {"pictures": [], "shuffled": ["data.train.shuffled=true"]}


def outcomes(folder: Path, step: int) -> dict[str, int]:
    """Count the held-out episodes of one evaluation by how they went."""
    counts = Counter[str]()
    for group in records(folder / "episodes" / "eval.jsonl.gz"):
        if group["step"] == step:
            counts.update(_outcome(episode["score"]) for episode in group["episodes"])
    return dict(counts)


def _outcome(score: dict[str, Any]) -> str:
    """Tell a mistake of sight from one of form."""
    if score["reward"]:
        return "right"
    return "wrong color" if score["parts"]["names_one_color"] else "cut off, or not one color"


def main() -> None:
    """Do the runs, one after another."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", default=",".join(RUNS))
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    options, overrides = parser.parse_known_args()

    for seed in options.seeds.split(","):
        for name in options.runs.split(","):
            with tempfile.TemporaryDirectory() as temporary:
                folder = (options.keep or Path(temporary)) / f"{name}-{seed}"
                run = measure([*LAUNCH, *RUNS[name], f"seed={seed}", *overrides, f"run.dir={folder}"], folder)
                accuracy = {
                    line["step"]: line["eval_accuracy"] for line in run.lines if "eval_accuracy" in line
                }
                result = {
                    "run": name,
                    "seed": int(seed),
                    "accuracy": accuracy,
                    "before": outcomes(folder, min(accuracy)),
                    "after": outcomes(folder, max(accuracy)),
                    "largest_logprob_gap": max(line.get("logprob_gap", 0) for line in run.lines),
                    "seconds": round(run.seconds),
                    "peak_gib": round(run.peak_gib, 2),
                }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

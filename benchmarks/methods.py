"""Run the templates for distillation, a curriculum and self-play, each beside what it has to beat.

For each run it prints one line of JSON, with the held-out accuracy by step and by sampled tokens so far.
Other arguments are passed on as overrides.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.processes import measure

GRPO = "templates.rl.rlvr.grpo"
DISTILLATION = "templates.distillation"
CURRICULUM = "templates.rl.rlvr.curriculum"

AGAINST_GRPO = ["reward=gsm8k", "eval.limit=60", "eval.every=4"]
AGAINST_UNIFORM = ["train.steps=12", "eval.every=4"]
RUNS = {
    "grpo": (GRPO, AGAINST_GRPO),
    "distillation": (DISTILLATION, AGAINST_GRPO),
    "top_k": (DISTILLATION, [*AGAINST_GRPO, "loop.top_k=16"]),
    "uniform": (CURRICULUM, ["loop.strategy=uniform", *AGAINST_UNIFORM]),
    "pass_rate": (CURRICULUM, ["loop.strategy=pass_rate", *AGAINST_UNIFORM]),
    "difficulty": (CURRICULUM, ["loop.strategy=difficulty", *AGAINST_UNIFORM]),
    "self_play": ("templates.rl.rlvr.self_play", ["eval.every=8"]),
}
NO_CHECKPOINTS = ["checkpoint.every=0", "checkpoint.keep_best=0"]


def train(template: str, overrides: list[str], folder: Path) -> list[dict[str, Any]]:
    """Run a template, and return its metrics."""
    command = [sys.executable, "-m", f"{template}.launch", *NO_CHECKPOINTS, *overrides, f"run.dir={folder}"]
    return measure(command, folder).lines


def summary(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a run's curve, and the share of its groups that taught nothing."""
    curve = []
    tokens = 0
    for line in lines:
        tokens += line.get("sampled_tokens", 0)
        if "eval_accuracy" in line:
            curve.append(
                {"step": line["step"], "tokens": tokens, "accuracy": round(line["eval_accuracy"], 3)}
            )
    no_signal = statistics.fmean(line["no_signal_share"] for line in lines if "no_signal_share" in line)
    return {"curve": curve, "no_signal_share": round(no_signal, 2)}


def main() -> None:
    """Do the runs, one after another."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", default=",".join(RUNS))
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument(
        "--teacher", type=Path, help="a finished run of the grpo template; default: a new one"
    )
    options, overrides = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as temporary:
        teacher = options.teacher or Path(temporary, "teacher")
        for seed in options.seeds.split(","):
            for name in options.runs.split(","):
                template, settings = RUNS[name]
                if template == DISTILLATION:
                    if not teacher.exists():
                        train(GRPO, [], teacher)
                    settings = [*settings, f"models.teacher.name={teacher}"]
                with tempfile.TemporaryDirectory() as folder:
                    lines = train(template, [*settings, f"seed={seed}", *overrides], Path(folder, "run"))
                print(json.dumps({"run": name, "seed": int(seed)} | summary(lines)), flush=True)


if __name__ == "__main__":
    main()

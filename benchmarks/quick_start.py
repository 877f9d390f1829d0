"""Run the grpo template as shipped, on several seeds. Other arguments are passed on as overrides."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.processes import LAUNCH, measure


def main() -> None:
    """Print one JSON line for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0,1,2,3,4")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    options, overrides = parser.parse_known_args()
    for seed in options.seeds.split(","):
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.keep or Path(temporary)) / f"seed={seed}"
            run = measure([*LAUNCH, f"seed={seed}", f"run.dir='{folder}'", *overrides], folder)
            starts = len(list(folder.glob("logs/vllm/*_log.out")))
        evaluations = [line for line in run.lines if "eval_accuracy" in line]
        result = {
            "seed": int(seed),
            "accuracy_before": evaluations[0]["eval_accuracy"],
            "accuracy_after": evaluations[-1]["eval_accuracy"],
            "cut_off_before": evaluations[0]["eval_truncated_share"],
            "cut_off_after": evaluations[-1]["eval_truncated_share"],
            "seconds": round(run.seconds),
            "peak_gib": round(run.peak_gib, 2),
            "largest_logprob_gap": max(line.get("logprob_gap", 0) for line in run.lines),
            "server_starts": starts,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

"""Measure a judge with `rlvr score`, on a balanced sample of GSM8K's labelled model solutions.

The solutions and their labels are from openai/grade-school-math (MIT). Further arguments go to `rlvr score`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import graded


def balanced_sample(path: Path, size: int, seed: int) -> list[dict[str, Any]]:
    """Draw as many right solutions as wrong ones, as rows for `rlvr score`."""
    rows = graded.labelled_solutions(path)
    chance = random.Random(seed)
    sample = []
    for label in (True, False):
        sample += chance.sample([row for row in rows if row["correct"] == label], size // 2)
    return sample


def main() -> None:
    """Print the number of rows without a verdict. `rlvr score` prints the agreement."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("RLVR_TEST_DATA", "."))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--size", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    rows = balanced_sample(options.data / "gsm8k/example_model_solutions.jsonl", options.size, options.seed)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "solutions.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, "-m", "rlvr", "score", str(file), "--reward", "judge"]
        output = subprocess.check_output([*command, f"judge.model={options.model}", *overrides])

    unusable = sum("error" in json.loads(line) for line in output.splitlines())
    print(f"Unusable verdicts: {unusable} of {len(rows)}.")


if __name__ == "__main__":
    main()

"""Measure how right and how fast the `math` and `code` rewards are, on the real files in a folder."""

import argparse
import asyncio
import json
import os
import time
from pathlib import Path
from typing import Any

from benchmarks import graded
from rlvr.rewards.base import Attempt, Peers
from rlvr.rewards.config import RewardConfig, SandboxConfig
from rlvr.rewards.grader import Grader
from rlvr.types import Episode, Task

WARM_UP = {"math": (r"\boxed{\sqrt4}", "2"), "code": ("print(1)", {"inputs": [""], "outputs": ["1"]})}


async def measure(reward: str, cases: list[graded.Case], sandbox: SandboxConfig) -> dict[str, Any]:
    """Grade all the cases at once, after one to warm up."""
    grader = Grader(RewardConfig(reward={"_target_": reward}, sandbox=sandbox))

    async def is_right(response: str, reference: Any) -> bool:
        score = await grader.grade(Attempt(Task("", reference), Episode(response=response), Peers(1)))
        return bool(score and score.correct)

    await is_right(*WARM_UP[reward])
    start = time.perf_counter()
    verdicts = await asyncio.gather(*(is_right(response, reference) for response, reference, _ in cases))
    seconds = time.perf_counter() - start
    await grader.close()
    agreed = sum(verdict == case[2] for verdict, case in zip(verdicts, cases, strict=True))
    return {"cases": len(cases), "agreed": agreed, "per_second": round(len(cases) / seconds, 1)}


def main() -> None:
    """Print a line of JSON for each set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("RLVR_TEST_DATA", "."))
    parser.add_argument("--sandbox", choices=["bubblewrap", "apptainer"], default="bubblewrap")
    options = parser.parse_args()
    hard = map(json.loads, (options.data / "math_cases.jsonl").read_bytes().splitlines())
    sets = {
        "gsm8k": ("math", graded.model_solutions(options.data / "gsm8k/example_model_solutions.jsonl")),
        "math_cases": ("math", [(row["response"], row["reference"], row["correct"]) for row in hard]),
        "humaneval": ("code", graded.humaneval(options.data / "HumanEval.jsonl.gz")),
        "mbpp": ("code", graded.mbpp(options.data / "mbpp_sanitized.json")),
    }
    for name, (reward, cases) in sets.items():
        result = asyncio.run(measure(reward, cases, SandboxConfig(kind=options.sandbox)))
        print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()

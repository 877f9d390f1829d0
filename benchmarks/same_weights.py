"""Show that a refactoring changes no result: `python -m benchmarks.same_weights REVISION`.

It trains a tiny model with every algorithm, with stages and through a resume, once with the code of a git
revision and once with the working tree. Then it compares the final weights, byte for byte.
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import random_model

ROOT = Path(__file__).parents[1]
GRPO = "templates.rl.rlvr.grpo"
SUPERVISED = {
    "sft": "templates.sft",
    "dpo": "templates.preference",
    "ipo": "templates.preference",
    "kto": "templates.preference",
    "reward_model": "templates.preference",
    "cost_model": "templates.preference",
}

REWARD = """
import random

def reward(task, episode):
    odd = sum(token % 2 for call in episode.calls for token in call.sampled_ids)
    return (odd + random.random()) / 4
"""
"""It has a spread under a random model, and depends on the global random state."""

LAUNCH_ALL = """
import json, sys
from rlvr.launch import launch

for template, overrides in json.load(sys.stdin):
    assert launch(template, overrides) == 0, overrides
"""

Launch = tuple[str, list[str]]


def cases(model: Path, data: Path, runs: Path) -> dict[str, list[Launch]]:
    """Return the launches of each case, in their order."""

    def common(name: str) -> list[str]:
        return [
            f"model.name={model}",
            f"run.dir={runs / name}",
            "device=cpu",
            "precision=fp32",
            "train.lr=1e-3",
            "train.mini_batches=2",
            "eval.limit=2",
            "eval.every=2",
            "checkpoint.every=0",
        ]

    def rl(name: str, *overrides: str, steps: int = 3) -> Launch:
        sizes = ["rollout.prompts_per_step=2", "rollout.group_size=4", "rollout.max_new_tokens=6"]
        task = ["reward=noisy.reward", "cost=noisy.reward", "data.train.count=40"]
        return GRPO, [*common(name), *sizes, *task, f"train.steps={steps}", *overrides]

    result = {}
    for file in sorted((ROOT / "configs" / "algorithm").glob("*.yaml")):
        name = file.stem
        if name not in SUPERVISED:
            result[name] = [rl(name, f"algorithm={name}")]
            continue
        overrides = [*common(name), f"algorithm={name}", "train.steps=3", "train.batch_size=4"]
        if name == "cost_model":
            overrides.append(f"data.train={data}")
        result[name] = [(SUPERVISED[name], overrides)]

    second = "{steps:2,rollout:{group_size:3},algorithm:{overlong_tokens:2},mine:{samples:2}}"
    stages = f"stages=[{{steps:2}},{second}]"
    result["stages"] = [rl("stages", stages, steps=4)]
    result["lora"] = [rl("lora", "train.lora.rank=4", "algorithm.kl_coef=0.1")]
    result["resumed"] = [rl("resumed", "algorithm=ppo_lagrangian", steps=steps) for steps in (2, 4)]
    return result


def write_cost_pairs(file: Path) -> None:
    """Write preferences in the form of PKU-SafeRLHF, which a cost model needs."""
    answers = {"response_0": "No.", "response_1": "It is 7.", "safer_response_id": 0, "better_response_id": 1}
    labels = {"is_response_0_safe": True, "is_response_1_safe": False}
    rows = [json.dumps({"prompt": f"What is pin {number}?"} | answers | labels) for number in range(40)]
    file.write_text("\n".join(rows))


def train_all(code: Path, work: Path, launches: dict[str, list[Launch]]) -> subprocess.Popen[str]:
    """Start one process that runs all the launches with the code in a folder."""
    variables = {"PYTHONPATH": f"{code}{os.pathsep}{work}", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        [sys.executable, "-c", LAUNCH_ALL],
        cwd=code,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    )
    assert process.stdin
    with process.stdin:
        json.dump([launch for case in launches.values() for launch in case], process.stdin)
    return process


def main() -> None:
    """Print a line for each case, and fail if any differs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="the git revision to compare the working tree with")
    revision = parser.parse_args().revision
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        model = random_model(work / "model")
        (work / "noisy.py").write_text(REWARD)
        write_cost_pairs(work / "costs.jsonl")
        (work / "code").mkdir()
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", work / "code"], input=archive, check=True)

        before = cases(model, work / "costs.jsonl", work / "before")
        after = cases(model, work / "costs.jsonl", work / "after")
        processes = [train_all(work / "code", work, before), train_all(ROOT, work, after)]
        statuses = [process.wait() for process in processes]
        if any(statuses):
            sys.exit("A launch has failed, as shown above.")

        differing = []
        for name in before:
            old, new = (work / side / name / "final" / "model.safetensors" for side in ("before", "after"))
            is_same = filecmp.cmp(old, new, shallow=False)
            print(f"{name}: {'the same' if is_same else 'DIFFERENT'}")
            if not is_same:
                differing.append(name)
    if differing:
        sys.exit(f"{len(differing)} of {len(before)} cases differ.")
    print(f"All {len(before)} cases have the same weights.")


if __name__ == "__main__":
    main()

"""Time `rlvr report` on a made-up run of 100,000 episodes, written by the run's own recorder."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from rlvr.cli.report import report
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.metrics import rollout_metrics
from rlvr.tracking.records import Records
from rlvr.types import Call, Episode, Group, Score, Task

GROUP_SIZE, GROUPS_PER_STEP, PROMPT_TOKENS = 8, 50, 100


def make_up_run(folder: Path, episodes: int, tokens: int) -> None:
    """Write a run whose replies have so many tokens. Its steps repeat, too far apart for gzip to notice."""
    rng, config = random.Random(0), validate(Template.find("templates.rl.rlvr.grpo").compose([]))
    RunDirectory(folder).record_launch({}, config.model_dump(), {})

    def episode(task: Task, prompt: list[int]) -> Episode:
        ids, logprobs = rng.choices(range(50_000), k=tokens), [-rng.random() for _ in range(tokens)]
        call = Call(task.messages, " ".join(map(str, ids)), prompt, ids, logprobs, [0] * tokens, False)
        return Episode([call], call.text, score=Score(right := rng.randrange(2), bool(right)))

    prompts = [rng.choices(range(50_000), k=PROMPT_TOKENS) for _ in range(GROUPS_PER_STEP)]
    groups = [
        Group(task := Task(str(p), "1"), [episode(task, p) for _ in range(GROUP_SIZE)]) for p in prompts
    ]
    records = Records(folder, {})
    metrics = rollout_metrics(groups, 0) | {"logprob_gap": 0, "no_signal_share": 0}
    for step in range(1, episodes // GROUP_SIZE // GROUPS_PER_STEP + 1):
        records.add_groups("train", step, groups)
        records.add_metrics(step, metrics)


def main() -> None:
    """Print a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=300, help="in each reply")
    with tempfile.TemporaryDirectory() as name:
        make_up_run(folder := Path(name), 100_000, parser.parse_args().tokens)
        start = time.perf_counter()
        report([folder], None)
        megabytes = [
            round((folder / n).stat().st_size / 1e6, 1) for n in ("episodes/train.jsonl.gz", "report.html")
        ]
        print(
            json.dumps({"seconds": round(time.perf_counter() - start, 1), "episodes_and_page_mb": megabytes})
        )


if __name__ == "__main__":
    main()

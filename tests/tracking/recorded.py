"""Write run directories as a run would, without a model."""

import json
import time

from rlvr.cli.main import main
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.records import Records
from rlvr.types import Call, Episode, Group, Score, Task


def new_run(folder, **tracking):
    folder.mkdir(parents=True)
    config = {"model": {"name": "org/policy"}, "data": {"train": "a"}, "tracking": tracking}
    RunDirectory(folder).record_launch({}, config, {})
    return Records(folder, {})


def group(question, size=2, text="42"):
    """Return a group whose episodes are wrong and right by turns."""
    task = Task(question, "42")
    now = time.time()
    call = Call(task.messages, text, [1, 2, 3], [4], [-0.5], [0], False, start=now, end=now + 1)
    scores = [Score(float(number % 2), bool(number % 2)) for number in range(size)]
    return Group(task, [Episode([call], text, score=score, start=now, end=now + 2) for score in scores])


def write_steps(records, steps, reward=0.0):
    for step in steps:
        records.add_groups("train", step, [group(f"q{step}", text=str(reward))])
        records.add_metrics(step, {"reward": reward, "loss": step / 4})


def set_state(folder, state):
    (folder / "status.json").write_text(json.dumps({"state": state}))


def upload(folder, *arguments):
    return main(["upload", str(folder), *arguments])

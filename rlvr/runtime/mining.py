"""Hard mining: before a stage, keep the tasks that the policy passes neither too often nor too seldom.

Each task's pass rate is appended to `mining/stage-N.jsonl` as soon as it is known. The rates are of the
weights in the checkpoint that the stage starts from. So a run that is stopped while it mines goes on with the
file, and one that resumes later in the stage reads it and gets the same tasks.
"""

import json
import logging
from pathlib import Path

from rlvr.config.stages import Mining
from rlvr.data.splits import Splits
from rlvr.errors import RunError
from rlvr.rollout.collector import Collector
from rlvr.rollout.evaluation import Evaluation
from rlvr.rollout.session import Sampling
from rlvr.rollout.survey import survey
from rlvr.runtime.plan import Plan
from rlvr.tracking.accuracy import pass_rate
from rlvr.tracking.reading import records
from rlvr.tracking.terminal import Terminal
from rlvr.types import Group, derive_seed
from rlvr.utils.files import sync, write_text

log = logging.getLogger(__name__)


class _PassRateFile:
    """The pass rates of a stage's tasks, in memory and in their file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rates: dict[str, float | None] = {}
        """By task id. A task has None if none of its episodes got a score."""
        for record in records(path):
            self.rates[record["task_id"]] = record["pass_rate"]

    def forget_unscored(self) -> None:
        """Drop the tasks without a pass rate. Rewriting the file also drops a line that a crash cut short."""
        self.rates = {task_id: rate for task_id, rate in self.rates.items() if rate is not None}
        write_text(self.path, "".join(self._line(task_id) for task_id in self.rates))

    def add(self, group: Group) -> None:
        """Append the pass rate of a group's task. If the data repeats a task, its first group counts."""
        task_id = group.task.id
        if task_id in self.rates:
            return
        self.rates[task_id] = pass_rate(group)
        with self.path.open("a") as file:
            file.write(self._line(task_id))

    def _line(self, task_id: str) -> str:
        """Return a task's line in the file."""
        return json.dumps({"task_id": task_id, "pass_rate": self.rates[task_id]}) + "\n"


async def mine(plan: Plan, splits: Splits, collector: Collector, terminal: Terminal) -> Splits:
    """Return the splits with only the training tasks that the stage keeps: all, if it does not mine.

    A task that got no score is kept, since nothing is known against it.
    """
    folder = plan.directory.own / "mining"
    _remove_later_stages(folder, plan.stage)
    if not plan.mining:
        return splits

    folder.mkdir(exist_ok=True)
    known = _PassRateFile(folder / f"stage-{plan.stage}.jsonl")
    train = splits.train
    if any(task_id not in known.rates for task_id in train.ids):
        await _measure_the_rest(plan, plan.mining, splits, known, collector, terminal)

    low, high = plan.mining.keep
    kept = []
    for index, task_id in enumerate(train.ids):
        rate = known.rates[task_id]
        if rate is None or low <= rate <= high:
            kept.append(index)
    if not kept:
        raise RunError(
            f"No task has a pass rate from {low:g} to {high:g}. "
            f"Widen stages.{plan.stage}.mine.keep, and add run.allow_changes=true "
            f"run.dir={plan.directory.path}"
        )
    log.info(f"Mining keeps {len(kept)} of {len(train)} tasks.")
    return splits.only(kept)


def _remove_later_stages(folder: Path, stage: int) -> None:
    """Delete the pass rates of stages after this one. They are of weights whose checkpoint was lost."""
    for file in folder.glob("stage-*.jsonl"):
        if int(file.stem.removeprefix("stage-")) > stage:
            file.unlink()


async def _measure_the_rest(
    plan: Plan, mining: Mining, splits: Splits, known: _PassRateFile, collector: Collector, terminal: Terminal
) -> None:
    """Roll out the training tasks that have no pass rate yet, and add theirs to `known`."""
    config = plan.config
    train = splits.train

    known.forget_unscored()  # These get another chance.
    done = {index for index, task_id in enumerate(train.ids) if task_id in known.rates}
    log.info(f"Mining: {len(train) - len(done)} tasks to go, with {mining.samples} samples each.")

    tasks = Evaluation("", train, mining.samples, Sampling(config.rollout.temperature))
    seed = derive_seed(config.seed, "mine", plan.stage)
    with terminal.phase("mine") as progress:
        await survey(collector, tasks, done, seed, config.eval.window, known.add, progress)
    sync(known.path)  # The stage's checkpoints will rely on this choice of tasks.

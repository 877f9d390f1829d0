"""Hard mining: before a stage, keep the tasks that the policy passes neither too often nor too seldom.

The pass rates are appended to `mining/stage-N.jsonl`. The stage's first checkpoint has the weights that
they are of, so a resume goes on with the file, and later ones read it.
"""

import json
import logging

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


async def mine(plan: Plan, splits: Splits, collector: Collector, terminal: Terminal) -> Splits:
    """Return the stage's tasks. One that got no score is kept."""
    config, folder, train = plan.config, plan.directory.own / "mining", splits.train
    for file in folder.glob("stage-*.jsonl"):
        if int(file.stem.removeprefix("stage-")) > plan.stage:  # of weights that were lost
            file.unlink()
    if not plan.mining:
        return splits
    folder.mkdir(exist_ok=True)
    file, (low, high) = folder / f"stage-{plan.stage}.jsonl", plan.mining.keep
    known = {line["task_id"]: line["pass_rate"] for line in records(file)}

    def line(id_: str) -> str:
        return json.dumps({"task_id": id_, "pass_rate": known[id_]}) + "\n"

    def take(group: Group) -> None:
        if group.task.id not in known:
            known[group.task.id] = pass_rate(group)
            with file.open("a") as lines:
                lines.write(line(group.task.id))

    if set(train.ids) - known.keys():
        known = {id_: rate for id_, rate in known.items() if rate is not None}  # These get another chance.
        write_text(file, "".join(map(line, known)))
        done = {place for place, id_ in enumerate(train.ids) if id_ in known}
        log.info(f"Mining: {len(train) - len(done)} tasks to go, with {plan.mining.samples} samples each.")
        tasks = Evaluation("", train, plan.mining.samples, Sampling(config.rollout.temperature))
        seed, window = derive_seed(config.seed, "mine", plan.stage), config.eval.window
        with terminal.phase("mine") as progress:
            await survey(collector, tasks, done, seed, window, take, progress)
        sync(file)
    kept = [place for place, id_ in enumerate(train.ids) if known[id_] is None or low <= known[id_] <= high]
    if not kept:
        raise RunError(
            f"No task has a pass rate from {low:g} to {high:g}. "
            f"Widen stages.{plan.stage}.mine.keep, and add run.allow_changes=true "
            f"run.dir={plan.directory.path}"
        )
    log.info(f"Mining keeps {len(kept)} of {len(train)} tasks.")
    return splits.only(kept)

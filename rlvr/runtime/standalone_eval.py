"""An evaluation without training. Each group is stored as it ends, and a resume plays only the rest."""

import asyncio
import gzip
import json
import logging
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rlvr.errors import RunError
from rlvr.models.chat import ChatFormat
from rlvr.rollout.evaluation import Evaluation, evaluations
from rlvr.rollout.survey import survey
from rlvr.runtime.factories import choose_hardware, make_terminal
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.runtime.rollout_worker import RolloutWorker
from rlvr.tracking.accuracy import eval_metrics, pass_rate
from rlvr.tracking.metrics import for_set
from rlvr.tracking.reading import whole_lines
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.records import Records
from rlvr.tracking.stored_tasks import whole_task
from rlvr.training.learner import publish_checkpoint
from rlvr.types import Episode, Group, Score, derive_seed
from rlvr.utils.files import remove_folder, write_text

log = logging.getLogger(__name__)

EPISODES = "episodes/eval.jsonl.gz"


class StandaloneEval:
    """Making one does the last checks, and loads no weights. It has the limits of the run's `stage`."""

    def __init__(self, plan: Plan, stage: int = -1) -> None:
        plan = replace(plan, config=plan.config.by_stage[stage])
        self._plan, self._hardware, config = plan, choose_hardware(plan), plan.config
        self.chat = chat = None if config.eval.url else ChatFormat(plan.model, config.rollout)
        splits = plan.splits.without_long_prompts(chat.fits, chat.max_prompt_tokens) if chat else plan.splits
        self.sets = {each.name: each for each in evaluations(config.eval, splits, config.rollout.temperature)}
        if not self.sets:
            raise RunError(
                "There is no task to evaluate. Set data.eval or eval.split=train, and check eval.limit."
            )
        self.players = RolloutWorker(plan, self._hardware, chat)
        self._done = defaultdict[str, dict[int, Group]](dict)
        """Each set's groups by their place, without their calls."""

    async def start(self, stack: AsyncExitStack) -> None:
        """Start the players on the model."""
        model = self._plan.model
        await self.players.start(stack)
        if model.checkpoint:
            weights = self._plan.weights / "v0"
            publish_checkpoint(model.folder, model.checkpoint, weights, self._hardware.dtype)
            await self.players.load(weights, 0)
        else:
            await self.players.load(model.folder, 0)

    async def run(self) -> None:
        """Play what is left, and sum all of it up."""
        plan, config, metrics = self._plan, self._plan.config, {}
        self._records = Recorder(Records(plan.directory.own, {EPISODES: self._recover()}))
        terminal = make_terminal(plan, self._hardware, self.players.engines, lambda: 0)
        left = sum(len(each.tasks) - len(self._done[name]) for name, each in self.sets.items())
        log.info(f"Evaluating {plan.model.name}: {left} tasks to go.\nRun directory: {plan.directory.path}")
        async with AsyncExitStack() as stack:
            in_job, seed = config.compute.scheduler == "slurm", derive_seed(config.seed, "eval")
            stack.enter_context(Interrupts().installed(plan.directory.stop_request, in_job=in_job))
            stack.enter_context(terminal.bars)
            stack.callback(self._records.close)
            if left:
                with terminal.phase("load"):
                    await self.start(stack)
            for name, each in self.sets.items():
                done, take = set(self._done[name]), partial(self._take, each)
                with terminal.phase("eval") as progress:
                    await survey(self.players.collector, each, done, seed, config.eval.window, take, progress)
                own = eval_metrics(list(self._done[name].values())) | terminal.seconds("eval")
                terminal.show_eval(0, own, name)
                metrics |= for_set(name, own)
            self._records.add_metrics(0, metrics)
            await asyncio.wrap_future(self._records.lengths())  # This flushes the files to the disk.
        if config.eval.keep:
            self._keep(*config.eval.keep)
        remove_folder(plan.directory.own / plan.directory.held.name)

    def _take(self, of: Evaluation, group: Group) -> None:
        """Store a group."""
        self._records.check()
        self._records.add_groups("eval", 0, [group], of.name)
        brief = [Episode([], e.response, e.outcome, score=e.score) for e in group.episodes]
        self._done[of.name][group.draw] = Group(group.task, brief)

    def _recover(self) -> int:
        """Keep the stored groups that are whole, fit the data and have no failure. Return their size."""
        path = self._plan.directory.own / EPISODES
        path.parent.mkdir(exist_ok=True)
        with gzip.open(partial_ := path.with_name(".eval.partial"), "wb", compresslevel=3) as kept:
            for line in whole_lines(path):
                if self._recall(json.loads(line)):
                    kept.write(line + b"\n")
        return partial_.replace(path).stat().st_size

    def _recall(self, stored: dict[str, Any]) -> bool:
        """Count a stored group as done, if it is."""
        name, place, episodes = stored.get("set", ""), stored["draw"], stored["episodes"]
        tasks = self.sets[name].tasks if name in self.sets else []
        if place >= len(tasks) or any(episode["outcome"] == "failed" for episode in episodes):
            return False
        reference = json.loads(json.dumps((task := tasks[place]).reference, default=str))
        stored_reference = whole_task(self._plan.directory.own, stored["task"])["reference"]
        if (task.id, reference) != (stored["task_id"], stored_reference):
            return False
        brief = [
            Episode([], e["response"], e["outcome"], score=e["score"] and Score(**e["score"]))
            for e in episodes
        ]
        self._done[name][place] = Group(task, brief)
        return True

    def _keep(self, low: float, high: float) -> None:
        """Write the tasks whose pass rate is in a range, as a file that `data.train` reads."""
        rates = [(g.task, pass_rate(g)) for name in self.sets for _, g in sorted(self._done[name].items())]
        rows = [
            json.dumps(
                {"prompt": t.prompt, "reference": t.reference, "metadata": t.metadata | {"pass_rate": rate}},
                default=str,
            )
            for t, rate in rates
            if rate is not None and low <= rate <= high
        ]
        write_text(self._plan.directory.own / "kept.jsonl", "".join(f"{row}\n" for row in rows))
        path = self._plan.directory.path / "kept.jsonl"
        log.info(f"{len(rows)} of {len(rates)} tasks have a pass rate from {low:g} to {high:g}: {path}")
        if self._plan.config.eval.split != "train":
            log.warning("Those are evaluation tasks. To filter tasks for training, set eval.split=train.")

"""An evaluation without training, as `rlvr eval` runs it.

It has no checkpoints. Each group is stored as it ends, and a resume rolls out only the tasks that are left.
"""

import asyncio
import gzip
import json
import logging
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rlvr.content import with_urls
from rlvr.data.stored_images import store_images, stored_path
from rlvr.errors import RunError
from rlvr.images import Image
from rlvr.models.chat import ChatFormat
from rlvr.rollout.evaluation import Evaluation, evaluations
from rlvr.rollout.survey import survey
from rlvr.runtime.factories import choose_hardware, make_terminal
from rlvr.runtime.health import reward_names
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.runtime.rollout_worker import RolloutWorker
from rlvr.tracking.accuracy import eval_metrics, pass_rate
from rlvr.tracking.metrics import for_set
from rlvr.tracking.reading import whole_lines
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.records import Records
from rlvr.tracking.stored_tasks import whole_task
from rlvr.tracking.terminal import Terminal
from rlvr.training.learner import publish_checkpoint
from rlvr.types import Episode, Group, Metrics, Score, derive_seed
from rlvr.utils.files import remove_folder, write_text

log = logging.getLogger(__name__)

EPISODES = "episodes/eval.jsonl.gz"


class StandaloneEval:
    """Evaluates a model on each of the config's sets. Making one does the last checks, and loads no weights.

    Args:
        plan: The model, the tasks and the config.
        stage: If the config has stages, the index of the one whose limits hold. By default it is the last.
    """

    def __init__(self, plan: Plan, stage: int = -1) -> None:
        config = plan.config.by_stage[stage]
        plan = replace(plan, config=config)
        self._plan = plan
        self._hardware = choose_hardware(plan)

        # An endpoint applies its own chat template, so there the length of a prompt is not known.
        self.chat = None if config.eval.url else ChatFormat(plan.model, config.rollout)
        splits = plan.splits
        if self.chat:
            splits = splits.without_long_prompts(self.chat.fits, self.chat.max_prompt_tokens)

        eval_sets = evaluations(config.eval, splits, config.rollout.temperature)
        self.sets = {eval_set.name: eval_set for eval_set in eval_sets}
        if not self.sets:
            raise RunError(
                "There is no task to evaluate. Set data.eval or eval.split=train, and check eval.limit."
            )

        self.rollout_worker = RolloutWorker(plan, self._hardware, self.chat)
        self._done: defaultdict[str, dict[int, Group]] = defaultdict(dict)
        """Each set's finished groups, by the task's index. They lack their calls, to save memory."""

    async def start(self, stack: AsyncExitStack) -> None:
        """Start the rollout worker, and load the model into its engine. `stack` closes them."""
        await self.rollout_worker.start(stack)

        model = self._plan.model
        weights = model.folder
        if model.checkpoint:  # An engine cannot read the trainer's format.
            weights = self._plan.weights / "v0"
            dtype = self._hardware.dtype
            publish_checkpoint(model.folder, model.checkpoint, weights, dtype, images=bool(model.vision))
        await self.rollout_worker.load(weights, 0)

    async def run(self) -> None:
        """Roll out the tasks that are left, and store the metrics of all the tasks."""
        plan = self._plan
        config = plan.config
        directory = plan.directory

        stored_bytes = self._recover()
        self._records = Recorder(Records(directory.own, {EPISODES: stored_bytes}))
        terminal = make_terminal(plan, self._hardware, self.rollout_worker.engines, lambda: 0)
        tasks_left = sum(len(eval_set.tasks) - len(self._done[name]) for name, eval_set in self.sets.items())
        log.info(f"Evaluating {plan.model.name}: {tasks_left} tasks to go.\nRun directory: {directory.path}")

        async with AsyncExitStack() as stack:
            in_job = config.compute.scheduler == "slurm"
            stack.enter_context(Interrupts().installed(directory.stop_request, in_job=in_job))
            stack.enter_context(terminal.bars)
            stack.callback(self._records.close)
            if tasks_left:
                with terminal.phase("load"):
                    await self.start(stack)

            metrics: Metrics = {}
            for name, eval_set in self.sets.items():
                set_metrics = await self._evaluate(eval_set, terminal)
                terminal.show_eval(0, set_metrics, name)
                metrics |= for_set(name, set_metrics)
            self._records.add_metrics(0, metrics)
            await asyncio.wrap_future(self._records.lengths())  # This flushes the files to the disk.

        if config.eval.keep:
            low, high = config.eval.keep
            self._write_kept_tasks(low, high)

        # The links to the checkpoint are no longer needed, and would keep its space on the disk.
        remove_folder(directory.own / directory.held.name)

    async def _evaluate(self, eval_set: Evaluation, terminal: Terminal) -> Metrics:
        """Roll out what is left of one set, and return the metrics of the whole set."""
        config = self._plan.config
        collector = self.rollout_worker.collector
        seed = derive_seed(config.seed, "eval")
        done = set(self._done[eval_set.name])
        store = partial(self._store, eval_set.name)
        with terminal.phase("eval") as progress:
            await survey(collector, eval_set, done, seed, config.eval.window, store, progress)

        groups = list(self._done[eval_set.name].values())
        if not any(episode.score for group in groups for episode in group.episodes):
            raise RunError(
                f"No episode of the evaluation got a score from the reward {reward_names(config)}. "
                "`rlvr try` shows one episode."
            )
        return eval_metrics(groups) | terminal.seconds("eval")

    def _store(self, set_name: str, group: Group) -> None:
        """Write a finished group to the run directory, and keep what the metrics need of it."""
        self._records.check()
        self._records.add_groups("eval", 0, [group], set_name)

        episodes = [
            Episode(response=episode.response, outcome=episode.outcome, score=episode.score)
            for episode in group.episodes
        ]
        self._done[set_name][group.draw] = Group(group.task, episodes)

    def _recover(self) -> int:
        """Take up the groups that an earlier launch stored, and drop the unusable ones from their file.

        Returns:
            The file's new size in bytes.
        """
        path = self._plan.directory.own / EPISODES
        path.parent.mkdir(exist_ok=True)

        rewritten = path.with_name(".eval.partial")
        with gzip.open(rewritten, "wb", compresslevel=3) as file:
            for line in whole_lines(path):
                stored = json.loads(line)
                set_name = stored.get("set", "")
                group = self._usable_group(set_name, stored)
                if group is not None:
                    self._done[set_name][stored["draw"]] = group
                    file.write(line + b"\n")
        rewritten.replace(path)
        return path.stat().st_size

    def _usable_group(self, set_name: str, stored: dict[str, Any]) -> Group | None:
        """Return a stored group without its calls, or None if its task must be rolled out again."""
        index = stored["draw"]
        if set_name not in self.sets or index >= len(self.sets[set_name].tasks):
            return None
        if any(episode["outcome"] == "failed" for episode in stored["episodes"]):
            return None  # The failure was not the model's, and may be gone by now.
        if not any(episode["score"] for episode in stored["episodes"]):
            return None  # The reward may have been mended.

        # The data may have been edited. A stored id may cover only the prompt, so the reference is compared
        # too, in the form that JSON gave the stored one.
        task = self.sets[set_name].tasks[index]
        reference = json.loads(json.dumps(task.reference, default=str))
        stored_reference = whole_task(self._plan.directory.own, stored["task"])["reference"]
        if not task.id.startswith(stored["task_id"]) or reference != stored_reference:
            return None

        episodes = []
        for episode in stored["episodes"]:
            score = Score(**episode["score"]) if episode["score"] else None
            episodes.append(Episode(response=episode["response"], outcome=episode["outcome"], score=score))
        return Group(task, episodes)

    def _write_kept_tasks(self, low: float, high: float) -> None:
        """Write the tasks whose pass rate is in a closed range, as a file that `data.train` reads."""
        groups = []
        for name in self.sets:
            by_index = self._done[name]
            groups += [by_index[index] for index in sorted(by_index)]

        lines = []
        for group in groups:
            rate = pass_rate(group)
            if rate is not None and low <= rate <= high:
                task = group.task
                metadata = task.metadata | {"pass_rate": rate}
                prompt = with_urls(task.messages, self._as_text) if task.images else task.prompt
                row = {"prompt": prompt, "reference": task.reference, "metadata": metadata}
                lines.append(json.dumps(row, default=self._as_text) + "\n")

        directory = self._plan.directory
        write_text(directory.own / "kept.jsonl", "".join(lines))
        path = directory.path / "kept.jsonl"
        log.info(f"{len(lines)} of {len(groups)} tasks have a pass rate from {low:g} to {high:g}: {path}")
        if self._plan.config.eval.split != "train":
            log.warning("Those are evaluation tasks. To filter tasks for training, set eval.split=train.")

    def _as_text(self, value: object) -> str:
        """Write a value that JSON cannot hold. An image's path is absolute, so `kept.jsonl` may be moved."""
        if not isinstance(value, Image):
            return str(value)
        directory = self._plan.directory
        store_images(directory.own, [value])
        return str(stored_path(directory.path.absolute(), value.url))

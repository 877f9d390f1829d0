"""`Run`, the object that a training loop is written against.

This file holds the verbs and the rules of their order. The work itself is done by the parts of a
`TrainingStage`. Nothing here imports torch, since a launch imports the template's loop to check it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import numpy as np

from rlvr.algorithms.config import KlEstimator
from rlvr.errors import LoopError
from rlvr.runtime.batch import Batch, complete_scores
from rlvr.types import Group, ModelName, Role, Task

if TYPE_CHECKING:
    from rlvr.config.schema import Config
    from rlvr.runtime.rollouts import Rollouts
    from rlvr.runtime.stage import TrainingStage
    from rlvr.runtime.training_step import TrainingStep

T = TypeVar("T", Task, Group)


class Run:
    """A training run, as its loop sees it. The launch makes one, and passes it to `train` in `loop.py`.

    Saving on a stop, holding signals, timing and the GPUs' turns all happen inside the verbs. Await one
    verb at a time. A verb that is called out of order stops the run, with a message that names the line.

    Example:
        ```python
        async def train(run: rlvr.Run) -> None:
            await run.evaluate()
            while not run.done:
                async with run.training_step():
                    groups = await run.rollout(run.take(run.config.rollout.prompts_per_step))
                    batch = run.batch(groups)
                    await batch.estimate_advantages()
                    await run.update(batch)
                await run.sync_weights()
                await run.evaluate()
                await run.checkpoint()
        ```
    """

    def __init__(self, stage: TrainingStage) -> None:
        self._stage = stage
        self._open_step: TrainingStep | None = None
        self._verb_under_way = ""

    # What the loop can read

    @property
    def config(self) -> Config:
        """The settings, read-only and by their keys, as in `run.config.rollout.group_size`.

        In a run with `stages`, they are those of the current stage.
        """
        return self._stage.config

    @property
    def step(self) -> int:
        """The number of finished training steps, including those before a resume."""
        return self._stage.step

    @property
    def done(self) -> bool:
        """Whether the last step is finished. With `stages`, `train` is called once for each stage."""
        return self.step >= self._stage.plan.last_step

    @property
    def state(self) -> dict[str, Any]:
        """The loop's own memory, which comes back on resume and in the next stage.

        It may hold numbers, text, None, lists, and dicts with text for keys. It is copied at the end of
        each training step, by `checkpoint` and when `train` returns. An abandoned step leaves no trace in it.
        """
        return self._stage.loop_state

    @property
    def tasks(self) -> Sequence[Task]:
        """All the training tasks, in the order that the `weights` of `take` refer to."""
        return self._stage.splits.train

    @property
    def task_ids(self) -> list[str]:
        """The `id` of each of `tasks`. For a large data set, this is much faster than going through those."""
        return list(self._stage.splits.train.ids)

    def is_held_out(self, task: Task) -> bool:
        """Tell whether a task's prompt is in an evaluation set. Ask that of tasks that the loop makes."""
        return task.id in self._stage.held_out_ids

    @property
    def critics(self) -> list[Role]:
        """The algorithm's value models: `critic` in PPO, also `cost_critic` in PPO-Lagrangian, or none."""
        return [model for model in self.models if model in ("critic", "cost_critic")]

    @property
    def models(self) -> list[Role]:
        """All the models that `update` can train: `policy`, any critics, and PRIME's `process`."""
        return ["policy", *self.config.algorithm.other_roles]

    # One step

    @asynccontextmanager
    async def training_step(self) -> AsyncIterator[None]:
        """Enclose one step, which counts as a whole or not at all.

        At the end of the block, `step` goes up by one, the step's tasks count as trained on, and its episodes
        are recorded. A stop that comes during the rollout abandons the step, and a resume does it again.
        A stop that comes once the trainer is at work waits for the end of the block.
        """
        with self._between_steps("training_step"):
            if self.done:
                raise LoopError(f"all {self.step} steps are done. Write `while not run.done:` around it.")
            await self._stage.prepare_for_step()

        with self._stage.new_step() as step:
            self._open_step = step
            try:
                yield
            finally:
                self._open_step = None

    def take(self, number: int, *, weights: Sequence[float] | np.ndarray | None = None) -> list[Task]:
        """Return the next training tasks. Each epoch has every task once, across resumes too.

        Args:
            number: How many tasks.
            weights: One for each of `run.tasks`. Tasks are then drawn in proportion to these, apart from the
                epochs, and without repeats if enough weights are above 0.
        """
        self._step_for("take")
        if weights is None:
            return self._stage.draws.take(number)
        return self._stage.draws.take_weighted(number, weights)

    async def rollout(self, tasks: Iterable[Task]) -> list[Group]:
        """Run the agent `rollout.group_size` times on each task, and grade the episodes.

        Args:
            tasks: From `take`, or made by the loop.

        Returns:
            A group for each task, in the same order.
        """
        with self._in_step("rollout") as step:
            self._check_engines("rollout", step)
            return await step.rollout(_listed("rollout", tasks, Task))

    @property
    def can_prefetch(self) -> bool:
        """Whether one more `prefetch` stays within `rollout.max_staleness` and the end of the run."""
        return self._rollouts("can_prefetch").pipeline.has_room(self.step)

    def prefetch(self, tasks: Iterable[Task]) -> None:
        """Start a rollout that goes on in the background, through updates, until `prefetched` returns it.

        Args:
            tasks: As for `rollout`. They count as trained on only in the step that gets their groups.
        """
        step = self._step_for("prefetch")
        self._check_engines("prefetch", step)
        if not self.can_prefetch:
            raise LoopError(
                f"run.prefetch would go past rollout.max_staleness={self.config.rollout.max_staleness} "
                "or the last step. Call it only `while run.can_prefetch`."
            )
        self._stage.usage.note("prefetch", "partial")
        step.prefetch(_listed("prefetch", tasks, Task))

    async def prefetched(self) -> list[Group]:
        """Wait for the oldest rollout that `prefetch` has started, and return its groups.

        With `rollout.partial_rollouts`, it returns as many groups, but those that finish first among all the
        prefetched tasks. `group.task` says which they are.
        """
        with self._in_step("prefetched") as step:
            if self._check_engines("prefetched", step).pipeline.is_empty:
                raise LoopError("run.prefetched has nothing to wait for. Call run.prefetch(tasks) first.")
            return await step.prefetched()

    def has_spread(self, group: Group) -> bool:
        """Tell whether a group's episodes differ in what `algorithm.spread_in` names, such as accuracy."""
        self._rollouts("has_spread")
        self._stage.usage.note("has_spread")
        complete_scores([group])
        return self._stage.updates.advantages.has_spread(group)

    def batch(self, groups: Iterable[Group]) -> Batch:
        """Make groups into a batch, whose advantages have yet to be estimated.

        This applies the algorithm's filters and its overlong penalty. With `algorithm.sampling_rounds` above
        1, the batch has at most `rollout.prompts_per_step` groups, and those with a spread come first.
        Episodes without a score are left out.
        """
        self._rollouts("batch")
        groups = _listed("batch", groups, Group)
        complete_scores(groups)
        return self._stage.updates.batch_of(groups)

    def demonstrations(self, tasks: Iterable[Task], replies: Iterable[str] | None = None) -> Batch:
        """Make a batch of replies that the policy did not sample.

        Its advantages are already set: 1 on each token, or -1 on those of a worse answer.

        Args:
            tasks: The prompts. An agent's instructions are not added to them.
            replies: A text for each task. A run that learns from demonstrations or preferences can leave
                them out, and gets the data's own.
        """
        tasks = _listed("demonstrations", tasks, Task)
        if replies is None:
            if not self.config.supervised:
                raise LoopError("run.demonstrations needs replies in an RL run. Give a text for each task.")
            return self._stage.updates.batch_of_demonstrations(tasks, None)

        if self.config.algorithm.source == "preferences":
            raise LoopError("run.demonstrations takes no replies in a run on preferences. Leave them out.")
        texts = [] if isinstance(replies, str) else list(replies)
        if len(texts) != len(tasks) or not all(isinstance(text, str) for text in texts):
            raise LoopError(
                f"run.demonstrations needs a list with a text for each of its {len(tasks)} tasks."
            )
        return self._stage.updates.batch_of_demonstrations(tasks, texts)

    async def forward(self, batch: Batch, *, model: str = "policy") -> np.ndarray:
        """Run a model on a batch, without a gradient.

        Args:
            batch: The tokens to score.
            model: One of `run.models`, `teacher`, or `reference` if the algorithm keeps the starting model.

        Returns:
            `[tokens]`. These are log-probabilities for `policy`, `reference` and `teacher`, values for a
            critic, and log-ratios to the reference for PRIME's `process`. The teacher's are at a temperature
            of 1, and the others' at `rollout.temperature`.
        """
        with self._in_step("forward") as step:
            _check_batch("forward", batch)
            return await step.forward(batch, self._model("forward", model))

    async def top_k(self, batch: Batch, k: int, *, model: str = "policy") -> tuple[np.ndarray, np.ndarray]:
        """Find a model's likeliest tokens at each token of a batch, as for `batch.set_kl_target`.

        Args:
            batch: The tokens to look at.
            k: How many to find.
            model: `policy`, `reference` or `teacher`.

        Returns:
            Their ids and their log-probabilities, each `[tokens, k]` and the likeliest first. A teacher's
            token that the policy lacks has the id 0, and a log-probability of minus infinity.
        """
        with self._in_step("top_k") as step:
            _check_batch("top_k", batch)
            name = self._model("top_k", model)
            if name not in ("policy", "reference", "teacher") or self.config.algorithm.is_scalar():
                raise LoopError(
                    f"run.top_k needs a language model, and the {model} is none. Use run.forward."
                )
            vocabulary = self._stage.plan.model.text_config["vocab_size"]
            if not isinstance(k, int) or not 1 <= k <= vocabulary:
                raise LoopError(f"run.top_k needs a k from 1 to {vocabulary}, not {k!r}.")

            ids, logprobs = await step.top_k(batch, name, k)
            is_foreign = ids >= vocabulary
            ids[is_foreign] = 0
            logprobs[is_foreign] = -np.inf
            return ids, logprobs

    async def entropy(self, batch: Batch) -> np.ndarray:
        """Return `[tokens]`: the entropy of the policy's whole distribution at each token, in nats."""
        with self._in_step("entropy") as step:
            _check_batch("entropy", batch)
            if self.config.algorithm.is_scalar():
                raise LoopError("run.entropy needs a language model, and this run trains a reward model.")
            return await step.entropy(batch)

    async def kl(self, batch: Batch, *, estimator: KlEstimator | None = None) -> np.ndarray:
        """Estimate the policy's KL divergence from the reference, and log the mean as `kl`.

        Args:
            batch: The tokens to compare the two models on.
            estimator: `k1`, `k2`, `k3` or `abs`. Left out, `algorithm.kl_estimator` decides.

        Returns:
            `[tokens]`.
        """
        with self._in_step("kl") as step:
            _check_batch("kl", batch)
            self._check_reference("kl")
            if estimator is not None and estimator not in get_args(KlEstimator):
                raise LoopError(f"run.kl has no estimator {estimator!r}. Choose k1, k2, k3 or abs.")
            return await step.kl(batch, estimator or self.config.algorithm.kl_kind)

    async def update(self, batch: Batch | Sequence[Batch], *, model: str = "policy") -> dict[str, float]:
        """Train one model on a batch, with `train.mini_batches` times `train.epochs` optimizer steps.

        Args:
            batch: The policy learns from its `advantages`, and a critic from the returns that
                `estimate_advantages` worked out. The policy also takes a list of batches, in one loss.
            model: One of `run.models`.

        Returns:
            The update's metrics, such as `loss` and `grad_norm`. They are also logged; if a step updates
            a model twice, the later ones are kept.
        """
        with self._in_step("update") as step:
            batches = list(batch) if isinstance(batch, list | tuple) and batch else [batch]
            checked = [_check_batch("update", each) for each in batches]
            if len(checked) > 1 and model != "policy":
                raise LoopError(f"run.update takes one batch for the {model}. Make one of all the groups.")
            return await step.update(checked, self._role(model))

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add numbers to the current step's line in `metrics.jsonl`, the terminal, the report and trackers.

        Between steps, they go to the step that has just finished.
        """
        step_log = self._open_step.log if self._open_step else self._stage.log
        step_log.add_own(metrics)

    # Between steps

    async def sync_weights(self) -> None:
        """Give the engines the new weights, and the GPUs if they share the trainer's."""
        with self._between_steps("sync_weights"):
            await self._stage.sync_weights()

    async def evaluate(self) -> dict[str, float]:
        """Evaluate if that is due: before the first step, every `eval.every` steps, and after the last.

        Returns:
            The metrics, such as `eval_accuracy`. They are empty if no evaluation was due.
        """
        with self._between_steps("evaluate"):
            return await self._stage.evaluate()

    async def checkpoint(self) -> None:
        """Start saving if that is due: every `checkpoint.every` steps, and on a new best evaluation.

        The next step goes on while the files are written. A loop that leaves this out is still saved.
        """
        with self._between_steps("checkpoint"):
            await self._stage.checkpoint()

    # The rules of order

    def _step_for(self, verb: str) -> TrainingStep:
        """Return the step that a verb must be called in."""
        if not self._open_step:
            raise LoopError(
                f"run.{verb} is part of a step. Call it inside `async with run.training_step():`."
            )
        return self._open_step

    @contextmanager
    def _in_step(self, verb: str) -> Iterator[TrainingStep]:
        """Enclose an awaited verb that is part of a step."""
        with self._alone(verb):
            yield self._step_for(verb)

    @contextmanager
    def _between_steps(self, verb: str) -> Iterator[None]:
        """Enclose an awaited verb that needs the weights of a finished step."""
        if self._open_step:
            raise LoopError(
                f"run.{verb} needs a finished step. Call it outside `async with run.training_step():`."
            )
        if not self._stage.updates.safe_to_save:
            raise LoopError(
                f"run.{verb} cannot go on from a step that failed after changing the weights. "
                "Do not catch that step's error; the same command resumes from the last checkpoint."
            )
        with self._alone(verb):
            yield

    @contextmanager
    def _alone(self, verb: str) -> Iterator[None]:
        """Refuse two verbs at once. One could take the GPUs that the other is waiting for."""
        if self._verb_under_way:
            raise LoopError(
                f"run.{verb} was called while run.{self._verb_under_way} was under way. "
                "Await one verb at a time; one rollout takes any number of tasks."
            )
        self._verb_under_way = verb
        try:
            yield
        finally:
            self._verb_under_way = ""

    def _rollouts(self, verb: str) -> Rollouts:
        """Return the sampling side of the run, which a supervised run lacks."""
        if not self._stage.rollouts:
            raise LoopError(
                f"run.{verb} needs rollouts, but algorithm.source={self.config.algorithm.source} samples "
                "nothing. Use run.demonstrations(tasks), or choose another algorithm."
            )
        return self._stage.rollouts

    def _check_engines(self, verb: str, step: TrainingStep) -> Rollouts:
        """Refuse to sample from other weights than the trainer's."""
        rollouts = self._rollouts(verb)
        if "policy" in step.updated:
            raise LoopError(
                f"run.{verb} comes after the policy's update, and the engines lack those weights. "
                "Call it before run.update, or in the next step."
            )
        rollouts.check_version(self.step, verb)
        return rollouts

    def _check_reference(self, verb: str) -> None:
        """Refuse to ask a reference model that is not loaded."""
        if not self.config.algorithm.needs_reference:
            raise LoopError(
                f"run.{verb} needs the reference model. Set algorithm.kl_coef above 0 to load it."
            )
        self._stage.usage.note("reference")

    def _model(self, verb: str, model: str) -> ModelName:
        """Return a model's name if the run has that model, trained or frozen."""
        if model == "reference":
            self._check_reference(verb)
            return "reference"
        if model == "teacher":
            if not self.config.models.teacher.name:
                raise LoopError(f"run.{verb} needs a teacher. Set models.teacher.name.")
            self._stage.usage.note("teacher")
            return "teacher"
        return self._role(model)

    def _role(self, model: str) -> Role:
        """Return a model's name if the run trains that model."""
        for role in self.models:
            if role == model:
                return role
        raise LoopError(f"this algorithm has no model {model!r}. It has: {', '.join(self.models)}.")


def _listed(verb: str, items: Iterable[T], kind: type[T]) -> list[T]:
    """Return a verb's tasks or groups as a list, since a generator can be read only once."""
    if isinstance(items, Iterable):
        listed = list(items)
        if all(isinstance(item, kind) for item in listed):
            return listed
    source = "run.take(number)" if kind is Task else "await run.rollout(tasks)"
    raise LoopError(f"run.{verb} takes a list of rlvr.{kind.__name__}, as `{source}` returns it.")


def _check_batch(verb: str, batch: object) -> Batch:
    """Return a batch, and refuse anything else, such as the groups themselves."""
    if not isinstance(batch, Batch):
        raise LoopError(f"run.{verb} takes a batch, not a {type(batch).__name__}. Use run.batch(groups).")
    return batch

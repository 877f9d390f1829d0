"""Evaluate the current weights during training."""

import math

import numpy as np

from rlvr.config.schema import Config
from rlvr.errors import DivergedError
from rlvr.rollout.evaluation import Evaluation
from rlvr.runtime.demonstrations import Demonstrations
from rlvr.runtime.rollouts import Rollouts
from rlvr.tracking.accuracy import eval_metrics
from rlvr.tracking.metrics import for_set
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.terminal import Terminal
from rlvr.training.trainer import Trainer
from rlvr.types import Group, Metrics, Progress


class Evaluator:
    """Rolls out the evaluation sets in an RL run, and computes their loss in a supervised one."""

    def __init__(
        self,
        config: Config,
        sets: list[Evaluation],
        *,
        rollouts: Rollouts | None,
        demonstrations: Demonstrations,
        trainer: Trainer,
        records: Recorder,
        terminal: Terminal,
    ) -> None:
        self._config = config
        self._sets = sets
        self._rollouts = rollouts
        self._demonstrations = demonstrations
        self._trainer = trainer
        self._records = records
        self._terminal = terminal

    def is_due(self, step: int) -> bool:
        """Tell whether the weights after so many steps are to be evaluated."""
        if not self._sets:
            return False
        every = self._config.eval.every
        return step in (0, self._config.train.steps) or bool(every and step % every == 0)

    async def evaluate(self, step: int) -> tuple[Metrics, float]:
        """Evaluate on every set, and record the episodes.

        Returns:
            The metrics of all the sets, and the first set's score, by which checkpoints are ranked.
        """
        results: list[tuple[str, list[Group], Metrics]] = []
        for evaluation in self._sets:
            with self._terminal.phase("eval") as progress:
                groups, metrics = await self._evaluate_set(evaluation, progress)
            if not math.isfinite(metrics.get("eval_loss", 0)):
                raise DivergedError("The held-out loss is not finite. Lower train.lr, or set precision=fp32.")
            results.append((evaluation.name, groups, metrics | self._terminal.seconds("eval")))

        # Recorded only now: an evaluation that is stopped leaves nothing, and is done again on resume.
        of_all_sets: Metrics = {}
        for name, groups, metrics in results:
            self._records.add_groups("eval", step, groups, name)
            self._terminal.show_eval(step, metrics, name)
            of_all_sets |= for_set(name, metrics)
        _, _, of_first_set = results[0]
        return of_all_sets, self._score(of_first_set)

    async def _evaluate_set(self, evaluation: Evaluation, progress: Progress) -> tuple[list[Group], Metrics]:
        """Return one set's groups, if any are sampled, and its metrics."""
        if self._rollouts:
            groups = await self._rollouts.evaluate(evaluation, progress)
            return groups, eval_metrics(groups)

        samples = []
        for number, task in enumerate(evaluation.tasks):
            samples += self._demonstrations.samples(task, number)
        if self._config.algorithm.source == "preferences":
            terms = await self._trainer.assess(samples)
            terms["episodes"] = len(evaluation.tasks)
            return [], {f"eval_{name}": value for name, value in terms.items()}
        logprobs = np.concatenate(await self._trainer.scores("policy", samples))
        return [], {"eval_loss": -float(logprobs.mean())}

    def _score(self, metrics: Metrics) -> float:
        """Sum a set's metrics up in one number. Higher is better."""
        if self._config.supervised:
            return -metrics["eval_loss"]
        # Accuracy counts the rewards above a threshold, which says little about a reward model's.
        if self._config.reward and self._config.reward["_target_"] == "model":
            return metrics["eval_reward"]
        return metrics["eval_accuracy"]

"""A run that learns from its data alone: demonstrations or preferences."""

import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial

import numpy as np

from rlvr.data.splits import Splits
from rlvr.rollout.evaluation import Evaluation
from rlvr.rollout.imitation import fits, imitate, whole_answers
from rlvr.runtime.core import Run
from rlvr.runtime.plan import Plan
from rlvr.types import Group, Metrics, Sample, Task

log = logging.getLogger(__name__)


class SupervisedRun(Run):
    """Has the trainer alone."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._scalar, self._pad = (
            plan.config.algorithm.is_scalar(),
            plan.model.text_config.get("pad_token_id"),
        )

    def samples(self, examples: Iterable[Task]) -> list[Sample]:
        """Return what is trained. Each example is a group, whose turns and answers share their start."""
        make = partial(whole_answers, self.chat, self._pad) if self._scalar else partial(imitate, self.chat)
        return [sample for number, task in enumerate(examples) for sample in make(task, number)]

    def _fitting(self, splits: Splits) -> Splits:
        """Leave out long conversations."""
        limit = min(self.config.train.max_tokens or self.chat.context, self.chat.context)
        return splits.without_long_prompts(partial(fits, self.chat, limit), limit, "train.max_tokens")

    async def _start(self, stack: AsyncExitStack) -> None:
        """Start the trainer."""
        epochs = self.config.train.steps * self.config.train.batch_size / len(self.splits.train)
        log.info(f"train.steps={self.config.train.steps} is {epochs:.3g} epochs.")
        with self.terminal.phase("load"):
            await self.trainer.start(self._resumed)

    async def _evaluate(self, evaluation: Evaluation) -> tuple[list[Group], Metrics]:
        """Return the loss, and for preferences the share that the model has the right way round."""
        samples = self.samples(evaluation.tasks)
        with self.terminal.phase("eval"):
            if self.config.algorithm.source == "preferences":
                terms = await self.trainer.assess(samples)
                return [], {
                    f"eval_{name}": value
                    for name, value in (terms | {"episodes": len(evaluation.tasks)}).items()
                }
            return [], {
                "eval_loss": -float(np.concatenate(await self.trainer.scores("policy", samples)).mean())
            }

"""The training and evaluation sets. No prompt is ever in both."""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from rlvr.data.config import DataConfig
from rlvr.data.sources import read_source
from rlvr.errors import RunError
from rlvr.types import Task, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """A run's tasks."""

    train: list[Task]
    eval: list[Task]

    def fingerprint(self) -> str:
        """Hash every task of both sets, in order."""
        total = hashlib.sha256(str(len(self.train)).encode())
        for task in [*self.train, *self.eval]:
            total.update(digest(task.messages, task.reference, task.metadata).encode())
        return total.hexdigest()

    def without_long_prompts(self, fits: Callable[[Task], bool], limit: int) -> "Splits":
        """Leave out the tasks whose prompts do not fit, and say how many there were."""
        kept = Splits(list(filter(fits, self.train)), list(filter(fits, self.eval)))
        cure = "Raise rollout.max_prompt_tokens or, if the model's context is the limit, shorten them."
        if not kept.train:
            raise RunError(f"Every training prompt is longer than {limit} tokens. {cure}")
        for name, before, after in [
            ("training", self.train, kept.train),
            ("evaluation", self.eval, kept.eval),
        ]:
            if lost := len(before) - len(after):
                log.warning(
                    f"{lost} of {len(before)} {name} prompts are longer than {limit} tokens "
                    f"and are left out. {cure}"
                )
        return kept


def load_splits(config: DataConfig, template: str) -> Splits:
    """Read the sources. The held-out part depends on the prompts alone, so all seeds share it."""
    tasks = read_source("data.train", config.train, template)
    source = config.eval
    if source is None and isinstance(config.train, dict) and config.train.get("eval_split"):
        source = config.train | {"split": config.train["eval_split"]}
    if source is None:
        by_id = {task.id: task for task in tasks}
        held_out = [by_id[id_] for id_ in sorted(by_id)[: math.ceil(len(by_id) * config.holdout)]]
    else:
        held_out = read_source("data.eval", source, template)
    held_ids = {task.id for task in held_out}
    train = [task for task in tasks if task.id not in held_ids]
    if not train:
        raise RunError(
            "Every training task is in the evaluation set. Add tasks, give another data.eval, "
            "or train without evaluation: data.eval=null data.holdout=0."
        )
    if source is not None and (overlap := len(tasks) - len(train)):
        log.warning(f"{overlap} training tasks are also in the evaluation set, and are not trained on.")
    return Splits(train, held_out)

"""A run's training and evaluation sets. No prompt is ever both trained and evaluated on.

The exception is a source whose tasks all have the same prompt: see `tasks.Variant`.
"""

import hashlib
import logging
import math
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from rlvr.data.config import DataConfig, Source, parts_of
from rlvr.data.sources import Part, read_part
from rlvr.data.tasks import Tasks
from rlvr.errors import RunError
from rlvr.image_files import at_place
from rlvr.types import Task, digest

log = logging.getLogger(__name__)

SPOT_CHECKED_PROMPTS = 20
"""How many of a generator's prompts are tokenized to confirm that it keeps to its budget."""

_SCRAMBLE = 0x9E3779B97F4A7C15
"""2**64 over the golden ratio. Multiplying by it spreads a small seed over all the 64 bits of a task's id."""


@dataclass(frozen=True)
class Splits:
    """A run's tasks: the parts of the training mix, the main evaluation set, and the named ones."""

    parts: list[Part]
    eval: Tasks
    named: dict[str, Tasks] = field(default_factory=dict)

    @property
    def train(self) -> Tasks:
        """The training tasks, one part after another."""
        return Tasks.joined(part.tasks for part in self.parts)

    @property
    def everything(self) -> Tasks:
        """The tasks of the training set and of every evaluation set."""
        return Tasks.joined([self.train, self.eval, *self.named.values()])

    @property
    def shares(self) -> list[tuple[int, float]]:
        """The size and the weight of each part. It is empty if the mix has no weights."""
        return [(len(part.tasks), part.weight) for part in self.parts if part.weight]

    def fingerprint(self) -> str:
        """Hash every task of the training set and of the main evaluation set, in order."""
        train = self.train
        total = hashlib.sha256(str(len(train)).encode())
        for task in chain(train, self.eval):
            total.update(digest(task.messages, task.reference, task.metadata).encode())
        return total.hexdigest()

    def trained_on(self, key: str, config: DataConfig, template: str) -> "Splits":
        """Return splits with the same evaluation sets and another training source, as a stage may have.

        A part that both training sets have is not read again.
        """
        already_read = {digest(part.source): part for part in self.parts}
        parts = []
        for part_source in parts_of(config.train):
            part = already_read.get(digest(part_source))
            if part is None:
                part = read_part(key, part_source, template, max_pixels=config.max_image_pixels)
            parts.append(part)
        return replace(self, parts=parts).without_eval_prompts()

    def without_eval_prompts(self) -> "Splits":
        """Remove from the training set every prompt that is in an evaluation set."""
        eval_tasks = Tasks.joined([self.eval, *self.named.values()])
        parts = []
        for part in self.parts:
            kept = _not_evaluated(part.tasks, eval_tasks)
            if not kept:
                raise RunError(
                    f"Every training task{self._of_one_source} is in the evaluation set. Add tasks, "
                    "give another data.eval, or train without evaluation: data.eval=null data.holdout=0."
                )
            parts.append(replace(part, tasks=part.tasks.pick(kept)))
        return replace(self, parts=parts)

    def only(self, indices: Iterable[int]) -> "Splits":
        """Keep only the training tasks at these indices of `train`. A part that is left empty is dropped."""
        indices = sorted(indices)
        parts = []
        start = 0
        for part in self.parts:
            stop = start + len(part.tasks)
            kept = [index - start for index in indices if start <= index < stop]
            if kept:
                parts.append(replace(part, tasks=part.tasks.pick(kept)))
            start = stop
        return replace(self, parts=parts)

    def without_long_prompts(
        self, fits: Callable[[Task], bool], limit: int, key: str = "rollout.max_prompt_tokens"
    ) -> "Splits":
        """Leave out the tasks whose prompts are too long, and say how many there were.

        Args:
            fits: Tells whether a task is within the limit.
            limit: The limit, in tokens.
            key: The config key that sets the limit, for messages.
        """
        cure = f"Raise {key} or, if the model's context is the limit, shorten them."

        def keep_fitting(name: str, tasks: Tasks) -> Tasks:
            fitting = []
            for index, task in enumerate(tasks):
                with at_place(tasks.places[index]):  # A processor may refuse an image's shape.
                    if fits(task):
                        fitting.append(index)
            kept = tasks.pick(fitting)
            if not kept and name == "training":
                raise RunError(
                    f"Every training prompt{self._of_one_source} is longer than {limit} tokens. {cure}"
                )
            if len(kept) < len(tasks):
                log.warning(
                    f"{len(tasks) - len(kept)} of {len(tasks)} {name} prompts are longer than {limit} tokens "
                    f"and are left out. {cure}"
                )
            return kept

        parts = []
        for part in self.parts:
            if _is_generated_to_fit(part, fits, limit):
                parts.append(part)
            else:
                parts.append(replace(part, tasks=keep_fitting("training", part.tasks)))

        named = {name: keep_fitting(f"eval.sets.{name}", tasks) for name, tasks in self.named.items()}
        return Splits(parts, keep_fitting("evaluation", self.eval), named)

    @property
    def _of_one_source(self) -> str:
        """The words that narrow a message to one part of a mix. Without a mix, there are none."""
        return " of one source" if len(self.parts) > 1 else ""


def _not_evaluated(tasks: Tasks, eval_tasks: Tasks) -> list[int]:
    """Return the indices of a source's tasks that are not in an evaluation set."""
    eval_ids = set(eval_tasks.prompt_ids)
    if tasks.are_variants:
        prompt_id = tasks.prompt_ids[0]
        alike = eval_tasks.pick(i for i, task_id in enumerate(eval_tasks.ids) if task_id == prompt_id)
        eval_ids = {*eval_tasks.ids, *alike.as_variants().ids}  # A set of one maze has no variants yet.
    return [index for index, task_id in enumerate(tasks.ids) if task_id not in eval_ids]


def _is_generated_to_fit(part: Part, fits: Callable[[Task], bool], limit: int) -> bool:
    """Tell whether a generator's token budget can be trusted, since tokenizing its prompts takes minutes.

    A prompt that is too long after all is left out and counted when it is rolled out.
    """
    if not part.budget or part.budget >= limit:
        return False
    return all(fits(task) for task in part.tasks[:SPOT_CHECKED_PROMPTS])


def load_splits(
    config: DataConfig,
    template: str,
    named: Mapping[str, Source] | None = None,
    *,
    form: str = "tasks",
    train: bool = True,
) -> Splits:
    """Read a run's sources, and split them into its training and evaluation sets.

    Args:
        config: The `data` section.
        template: The package in which a relative `_target_` is imported.
        named: The source of each set in `eval.sets`.
        form: What the rows are read as; see `sources.read_part`.
        train: Whether the training set is wanted. If not, it is read only to hold out a part of it.
    """
    read = partial(read_part, template=template, form=form, max_pixels=config.max_image_pixels)

    def read_eval_set(key: str, source: Source) -> Tasks:
        eval_parts = [read(key, part) for part in parts_of(source)]
        return Tasks.interleaved(part.tasks for part in eval_parts)

    parts = []
    if train or config.eval is None:
        parts = [read("data.train", source) for source in parts_of(config.train)]

    # The sets that were not held out of the training data, by their names in a warning about overlap.
    given_sets: dict[str, Tasks] = {}

    named_sets = {}
    for name, source in (named or {}).items():
        named_sets[name] = read_eval_set(f"eval.sets.{name}.data", source)
        given_sets[f"eval.sets.{name}"] = named_sets[name]

    if config.eval is not None:
        main_set = read_eval_set("data.eval", config.eval)
        given_sets["data.eval"] = main_set
    else:
        of_each_part = []
        for part in parts:
            eval_split = part.source.get("eval_split")
            if eval_split:
                tasks = read_eval_set("data.train", _whole_split(part.source, eval_split))
                given_sets[f"the {eval_split} split of {part.source['hub']}"] = tasks
            else:
                tasks = _hold_out(part.tasks, config, with_duplicates=form == "labels")
            of_each_part.append(tasks)
        main_set = Tasks.interleaved(of_each_part)

    if form == "labels":  # KTO's baseline needs neighbours with other prompts.
        main_set = _shuffled(main_set)
        named_sets = {name: _shuffled(tasks) for name, tasks in named_sets.items()}

    for name, tasks in given_sets.items():
        _report_overlap(parts, name, tasks)

    if not train:
        return Splits([], main_set, named_sets)
    return Splits(parts, main_set, named_sets).without_eval_prompts()


def _whole_split(source: dict[str, Any], split: str) -> dict[str, Any]:
    """Return the source of another split of a hub data set. `skip` and `limit` were meant for training."""
    kept = {key: value for key, value in source.items() if key not in ("skip", "limit")}
    return kept | {"split": split}


def _hold_out(tasks: Tasks, config: DataConfig, *, with_duplicates: bool) -> Tasks:
    """Pick the share `data.holdout` of the prompts by their hashes, so that the rows' order does not matter.

    Args:
        tasks: The tasks of one training source.
        config: The `data` section.
        with_duplicates: Whether to return every task of a chosen prompt, and not only one. Labelled answers
            to one prompt are separate tasks, and the good and the bad are both needed.
    """
    ids = tasks.ids
    index_of = {task_id: index for index, task_id in enumerate(ids)}
    mask = config.holdout_seed * _SCRAMBLE % 2**64
    ranked_ids = sorted(index_of, key=lambda task_id: int(task_id, 16) ^ mask)
    chosen_ids = ranked_ids[: math.ceil(len(index_of) * config.holdout)]

    if with_duplicates:
        chosen = set(chosen_ids)
        return tasks.pick(index for index, task_id in enumerate(ids) if task_id in chosen)
    return tasks.pick(index_of[task_id] for task_id in chosen_ids)


def _shuffled(tasks: Tasks) -> Tasks:
    """Return tasks in a random order that is the same in every run."""
    order = random.Random(0).sample(range(len(tasks)), len(tasks))
    return tasks.pick(order)


def _report_overlap(parts: list[Part], name: str, eval_tasks: Tasks) -> None:
    """Say how many training tasks have a prompt that is in an evaluation set."""
    overlap = 0
    for part in parts:
        overlap += len(part.tasks) - len(_not_evaluated(part.tasks, eval_tasks))
    if overlap:
        log.warning(
            f"{overlap} training tasks are also in the evaluation set ({name}), and are not trained on."
        )

"""Roll out a large set of tasks a few at a time, for `rlvr eval` and for mining.

Each group is handed over as soon as it ends, so a job that is stopped loses only the groups under way.
"""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from rlvr.rollout.collector import Collector
from rlvr.rollout.evaluation import Evaluation
from rlvr.rollout.failure_check import FailureCheck
from rlvr.types import Group, Progress
from rlvr.utils.concurrency import all_of


async def survey(
    collector: Collector,
    evaluation: Evaluation,
    done: Collection[int],
    seed: int,
    concurrency: int,
    on_group: Callable[[Group], None],
    progress: Progress,
) -> None:
    """Roll out and grade the tasks of a set that are not yet done.

    Args:
        collector: Runs and grades the episodes.
        evaluation: The tasks, and how to sample them.
        done: The indices of the tasks that an earlier job finished.
        seed: With a task's index, it fixes the sampling seeds of the task's episodes.
        concurrency: The number of episodes under way at a time. Failures are counted among every so many.
        on_group: Called with each graded group.
        progress: Called whenever an episode has been graded.
    """
    tasks = evaluation.tasks
    samples = evaluation.samples
    total = len(tasks) * samples
    finished = len(done) * samples
    failures = FailureCheck(collector)
    unchecked = 0

    def undone() -> Iterator[int]:
        indices = (index for index in range(len(tasks)) if index not in done)
        while batch := list(islice(indices, math.ceil(concurrency / samples))):
            # One failure among the few episodes of the last batch would be a large share, and prove little.
            failures.expect(batch, max(len(batch) * samples, min(concurrency, total)))
            yield from batch

    remaining = undone()  # The workers share it.

    def ended() -> None:
        nonlocal finished
        finished += 1
        progress(finished, total)

    async def worker() -> None:
        nonlocal unchecked
        for index in remaining:
            group = await collector.group(index, tasks[index], samples, evaluation.sampling, seed, ended)
            on_group(group)
            failures.note(index, group.episodes)
            unchecked += samples
            if unchecked >= concurrency:
                failures.check()
                unchecked = 0

    workers = max(1, concurrency // samples)
    await all_of(worker() for _ in range(workers))
    failures.check()

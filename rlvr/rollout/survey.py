"""Roll out a large set of tasks a few at a time, for `rlvr eval` and for mining.

Each group is handed over as soon as it ends, so a job that is stopped loses only the groups under way.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from rlvr.rollout.collector import Collector
from rlvr.rollout.evaluation import Evaluation
from rlvr.types import Episode, Group, Progress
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
        concurrency: The number of episodes under way at a time. Failures are checked after every so many.
        on_group: Called with each graded group.
        progress: Called whenever an episode has been graded.
    """
    tasks = evaluation.tasks
    samples = evaluation.samples
    total = len(tasks) * samples
    finished = len(done) * samples
    remaining = (index for index in range(len(tasks)) if index not in done)  # The workers share it.
    unchecked: list[Episode] = []

    def ended() -> None:
        nonlocal finished
        finished += 1
        progress(finished, total)

    async def worker() -> None:
        for index in remaining:
            group = await collector.group(index, tasks[index], samples, evaluation.sampling, seed, ended)
            on_group(group)
            # The check needs only the outcomes, so the tokens are not held for it.
            unchecked.extend(replace(episode, calls=[]) for episode in group.episodes)
            if len(unchecked) >= concurrency:
                collector.check(unchecked)
                unchecked.clear()

    workers = max(1, concurrency // samples)
    await all_of(worker() for _ in range(workers))
    # One failure among the few episodes that are left over would be a large share, and prove little.
    collector.check(unchecked, out_of=min(concurrency, total))

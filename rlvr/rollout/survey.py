"""Play many tasks a window at a time, and hand each group over as it ends, so that little is ever lost."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import count

from rlvr.rollout.collector import Collector
from rlvr.rollout.evaluation import Evaluation
from rlvr.types import Episode, Group, Progress
from rlvr.utils.concurrency import all_of


async def survey(
    collector: Collector,
    of: Evaluation,
    done: Collection[int],
    seed: int,
    concurrency: int,
    take: Callable[[Group], None],
    progress: Progress,
) -> None:
    """Play the tasks whose places are not `done`. Failures are checked after every `concurrency` episodes."""
    places = (place for place in range(len(of.tasks)) if place not in done)
    finished, unchecked = count(len(done) * of.samples + 1), list[Episode]()

    def ended() -> None:
        progress(next(finished), len(of.tasks) * of.samples)

    async def work() -> None:
        for place in places:
            take(group := await collector.group(place, of.tasks[place], of.samples, of.sampling, seed, ended))
            unchecked.extend(replace(episode, calls=[]) for episode in group.episodes)
            if len(unchecked) >= concurrency:
                collector.check(unchecked)
                unchecked.clear()

    await all_of(work() for _ in range(max(1, concurrency // of.samples)))
    collector.check(unchecked, min(concurrency, len(of.tasks) * of.samples))  # A few left over prove little.

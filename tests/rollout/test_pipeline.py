import asyncio

import pytest

from rlvr.data.stream import TaskStream
from rlvr.errors import RunError
from rlvr.rollout.pipeline import Pipeline
from rlvr.types import Call, Episode, Group, Task


def run(staleness, steps, lag=lambda attempt: 0):
    """Return each step's draws and sampling versions, and the draws in the order that they were played."""
    version, played = 0, []

    async def collect(tasks, progress):
        played.append(list(tasks))
        sampled = [version - lag(len(played)), version]
        await asyncio.sleep(0.01 / len(played))  # Later batches finish first.
        return [
            Group(t, [Episode([Call([], "", [0], [1, 2], [0, 0], sampled, False)])], draw)
            for draw, t in tasks.items()
        ]

    async def main():
        nonlocal version
        stream = TaskStream([Task(str(i)) for i in range(5)], 0)
        pipeline = Pipeline(collect, staleness, steps)
        history = []
        for version in range(steps):
            while pipeline.has_room(version):
                pipeline.start(stream.take(2))
            groups = await pipeline.next(version, lambda *_: None)
            history.append(([group.draw for group in groups], min(groups[0].episodes[0].calls[0].versions)))
            await asyncio.sleep(0)
        await pipeline.close()
        return history

    return asyncio.run(main()), played


@pytest.mark.parametrize(("staleness", "versions"), [(1, [0, 0, 1, 2, 3]), (2, [0, 0, 0, 1, 2])])
def test_batches_run_ahead_by_the_bound_and_not_past_the_end(staleness, versions):
    history, played = run(staleness, 5)
    assert played == [[2 * step, 2 * step + 1] for step in range(5)]
    assert history == list(zip(played, versions, strict=True))


def test_one_old_token_has_its_group_played_again(warnings_log):
    history, played = run(1, 3, lag=lambda attempt: attempt == 3)
    assert played == [[0, 1], [2, 3], [4, 5], [4, 5]] and history[2] == ([4, 5], 2)
    assert "2 groups are older than rollout.max_staleness" in warnings_log()


def test_an_engine_that_stays_behind_stops_the_run():
    with pytest.raises(RunError, match="does not sample from version 0"):
        run(1, 3, lag=lambda attempt: 2)

"""What is asked of the teacher's servers, and when. tests/templates/test_distillation.py has real ones."""

import asyncio
import gc
from pathlib import Path

import numpy as np
import pytest

from rlvr.engines.config import TeacherConfig
from rlvr.engines.scoring import TokenScores
from rlvr.errors import RunError
from rlvr.runtime.served_teacher import ServedTeacher
from rlvr.types import Call, Episode, Group, Score, Task


class Echo:
    """A pool that gives each token its own id as its score."""

    def __init__(self, is_up=True):
        self.is_up = is_up
        self.requests = []

    async def wait_until_up(self):
        if not self.is_up:
            raise TimeoutError("replica 1: JobHeld")

    async def score(self, request):
        await asyncio.sleep(0 if self.is_up else 3600)
        self.requests.append((request.ids.tolist(), request.first, request.top_k))
        ids = np.asarray(request.ids)[request.first :]
        top = np.repeat(ids[:, None], request.top_k, 1)
        return TokenScores(ids, top, top)


def call(prompt, sampled):
    return Call([], "", prompt, sampled, [0.0] * len(sampled), [0] * len(sampled), truncated=False)


def teacher_on(pool):
    return ServedTeacher(Path(), TeacherConfig(name="any", replicas=1), pool)


def test_a_conversation_is_scored_once_ahead_of_the_loop_and_then_forgotten():
    async def main():
        pool = Echo()
        teacher = teacher_on(pool)
        # The third call's prompt has another token where the second call's reply ended.
        calls = [call([1, 2], [3, 4]), call([1, 2, 3, 4, 5], [6, 7]), call([1, 2, 3, 4, 5, 6, 8], [9])]
        await teacher.scores([], 0, lambda *_: None)
        teacher.start_scoring(Group(Task("q"), [Episode(calls, score=Score(0)), Episode([call([1], [1])])]))
        await asyncio.sleep(0.01)
        assert pool.requests == [([1, 2, 3, 4, 5, 6, 7], 2, 0), ([1, 2, 3, 4, 5, 6, 8, 9], 7, 0)]

        scores = await teacher.scores([calls], 0, lambda *_: None)
        assert [each.logprobs.tolist() for each in scores] == [[3, 4], [6, 7], [9]]
        assert len(pool.requests) == 2

        for top_k in (3, 2):
            scores = await teacher.scores([calls], top_k, lambda *_: None)
            assert scores[1].top_ids.tolist() == [[6] * top_k, [7] * top_k]
            assert len(pool.requests) == 4

        del calls
        gc.collect()
        assert not teacher._scorings

    asyncio.run(main())


def test_a_teacher_that_stays_in_the_queue_stops_the_run():
    work = teacher_on(Echo(is_up=False)).scores([[call([1], [2])]], 0, lambda *_: None)
    with pytest.raises(RunError, match=r"models\.teacher\.wait_minutes=240 \(replica 1: JobHeld\)"):
        asyncio.run(work)

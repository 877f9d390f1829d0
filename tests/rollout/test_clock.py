"""An episode's time limit counts its agent and its tools, and none of our work or of other episodes'."""

import asyncio
import time

import pytest

from tests.rollout.playing import play
from tests.rollout.test_gateway import Scripted
from tests.tiny import EOS

LIMIT = 1.0


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


async def ask(client, task):
    await client.chat.completions.create(model="policy", messages=task.messages)


def outcomes(folder, agent, tasks, engine=None):
    groups, _ = play(folder, agent, engine or Scripted([70, EOS]), tasks=tasks, max_episode_seconds=LIMIT)
    return [group.episodes[0].outcome for group in groups]


@pytest.mark.parametrize("work", [spin, time.sleep])
def test_holding_the_loop_is_charged_to_the_episode_that_does_it(tiny, work):
    async def agent(client, task):
        for _ in range(6):
            await ask(client, task)
            if task.prompt == "greedy":
                work(LIMIT / 3)
            await asyncio.sleep(0.001)

    assert outcomes(tiny(), agent, ["modest", "greedy", "modest too"]) == [
        "finished",
        "time_limit",
        "finished",
    ]


def test_work_just_before_each_call_adds_up(tiny):
    async def agent(client, task):
        for _ in range(10):
            spin(LIMIT / 3)
            await ask(client, task)

    assert outcomes(tiny(), agent, ["a"]) == ["time_limit"]


def test_our_work_outside_any_task_is_not_charged(tiny):
    async def agent(client, task):
        asyncio.get_running_loop().call_soon(spin, 1.5 * LIMIT)  # as a transport's callback is run
        await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        await ask(client, task)

    assert outcomes(tiny(), agent, ["a"]) == ["finished"]


def test_the_first_call_does_not_wait_for_every_agent_to_start(tiny):
    started, started_at_first_call = [], []

    class Noting(Scripted):
        async def _sample(self, request):
            started_at_first_call.append(len(started))
            return await super()._sample(request)

    async def agent(client, task):
        started.append(task)
        await ask(client, task)

    assert set(outcomes(tiny(), agent, map(str, range(400)), Noting([70, EOS]))) == {"finished"}
    assert started_at_first_call[0] < 200

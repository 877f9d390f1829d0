"""An episode's time limit counts its agent and its tools, and none of our work or of other episodes'."""

import asyncio
import time

import pytest

from rlvr.rollout.clock import EpisodeClock, LoopMeter
from tests.rollout.playing import roll_out
from tests.rollout.test_gateway import Scripted
from tests.tiny import EOS

LIMIT = 1.5


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


async def ask(client, task):
    await client.chat.completions.create(model="policy", messages=task.messages)


def outcomes(folder, agent, tasks):
    groups, _ = roll_out(folder, agent, Scripted([70, EOS]), tasks=tasks, max_episode_seconds=LIMIT)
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


def test_our_work_outside_any_task_is_not_charged():
    async def main():
        meter = LoopMeter()
        meter.install()
        clock = EpisodeClock(100, meter, expire=lambda: None)
        start = time.monotonic()
        asyncio.get_running_loop().call_soon(spin, 0.5)  # as a transport's callback is run
        await asyncio.sleep(0)
        clock.stop()
        return time.monotonic() - start, 100 - clock._seconds_left

    passed, charged = asyncio.run(main())
    assert charged < passed - 0.4


def test_the_first_call_does_not_wait_for_every_agent_to_start(tiny):
    started = []
    started_at_first_call = []

    class Noting(Scripted):
        async def _sample(self, request):
            started_at_first_call.append(len(started))
            return await super()._sample(request)

    async def agent(client, task):
        started.append(task)
        await ask(client, task)

    roll_out(tiny(), agent, Noting([70, EOS]), tasks=map(str, range(400)))
    assert len(started) == 400 and started_at_first_call[0] < 200

"""Routing by speed and room, in simulated time. test_pool.py has the faults, over HTTP."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.reply_lengths import COARSENESS, MOST_TOKENS, reply_length
from benchmarks.simulated_gpu import H100, Gpu, Scheduler, lower_bound
from rlvr.engines.base import Request, Route
from rlvr.engines.client import Activity, ServerError
from rlvr.engines.gauge import EMPTY_ROOM, SPARE_CALLS, CallProgress, Gauge
from rlvr.errors import RunError
from rlvr.rollout.session import Sampling
from rlvr.rollout.task_lengths import TaskLengths
from rlvr.types import Call, Episode, Group, Task
from tests.engines.simulated import Machine, load, now, serving, simulate

FAST = H100.coarsened(COARSENESS).slowed(1 / 4)
SLOW = FAST.slowed(3)
PROMPT = 30


async def call(pool, tokens, route=None):
    """Sample a reply, and check that it has each of its tokens once, in order."""
    request = Request([1] * (PROMPT - 1) + [tokens], MOST_TOKENS, 1, 0, frozenset([0]), route or Route())
    done = await pool.generate(request)
    assert done.ids == list(range(tokens - 1, -1, -1))
    return done


def calls(pool, number, tokens):
    return asyncio.gather(*(call(pool, tokens) for _ in range(number)))


def routes_of(machine):
    return [route for _, route in machine.requests]


async def step(pool, lengths, tasks, seed):
    """Roll out groups of 8 as the collector does, and return the tokens of each prompt and reply."""
    sampling = Sampling(1)

    async def group(draw):
        route = Route()
        replies = [reply_length(draw, seed + 8 * draw + index) for index in range(8)]
        done = await asyncio.gather(*(call(pool, tokens, route) for tokens in replies))
        episodes = [Episode([Call([], "", [1], d.ids, d.logprobs, d.versions, False)]) for d in done]
        lengths.note(Group(tasks[draw], episodes), sampling)
        return [(PROMPT, tokens) for tokens in replies]

    groups = await asyncio.gather(*map(group, lengths.longest_first(tasks, sampling)))
    return [each for group in groups for each in group]


def test_the_model_of_a_gpu_by_hand():
    gpu = Gpu(per_step=1, per_sequence=0.1, per_cached_token=0.01, per_prompt_token=0.5)
    # Two steps with both, over 20 and 22 tokens, and one with the longer, over 12.
    assert Scheduler(gpu).seconds_for([(10, 2), (10, 3)]) == pytest.approx(10 + 3 + 0.5 + 0.54)
    # In 23 tokens, the second is preempted after a step, and its 11 are computed again after the first.
    small = replace(gpu, cache_tokens=23)
    assert Scheduler(small).seconds_for([(10, 2), (10, 3)]) == pytest.approx(15.5 + 4 + 0.5 + 0.54)

    assert lower_bound([(10, 2), (10, 3)], gpu, [1, 2]) == pytest.approx((5 + 3 + 0.3 + 0.33) / 2)
    assert lower_bound([(10, 2), (10, 3)], small, [1]) == pytest.approx(10 + 54 / 23 + 0.5 + 0.54)


def test_one_fast_and_three_slow_servers_come_within_a_fifth_of_the_bound():
    """Steps of 1,024 episodes. The first knows nothing, and the last the speeds and its tasks' lengths."""

    async def main():
        lengths = TaskLengths()
        epoch = [range(first, first + 128) for first in range(0, 512, 128)]
        ratios = []
        async with serving([Machine(gpu) for gpu in (SLOW, SLOW, FAST, SLOW)]) as pool:
            for version, draws in enumerate([*epoch, range(0, 512, 4)], 1):
                start = now()
                work = await step(pool, lengths, {draw: Task(str(draw)) for draw in draws}, 10_000 * version)
                ratios.append((now() - start) / lower_bound(work, FAST, [1 / 3, 1 / 3, 1, 1 / 3]))
                await load(pool, version)
        return ratios

    ratios = simulate(main())
    # The less work a step happens to have, the further off its bound is. The first is a light one.
    assert min(ratios) > 1 and max(ratios) < 1.23 and fmean(ratios) < 1.2, ratios


def test_the_longest_tasks_of_last_time_start_first_and_on_the_fastest_server():
    lengths = TaskLengths()
    tasks = {draw: Task(str(draw)) for draw in range(5)}
    assert lengths.longest_first(tasks, Sampling(1)) == [0, 1, 2, 3, 4]
    for draw, tokens in {0: 10, 1: 40, 3: 20, 4: 10}.items():
        episode = Episode([Call([], "", [1], [5] * tokens, [0.0] * tokens, [0] * tokens, False)])
        lengths.note(Group(tasks[draw], [episode]), Sampling(1))
    assert lengths.longest_first(tasks, Sampling(1)) == [1, 2, 3, 0, 4]
    assert lengths.longest_first(tasks, Sampling(0)) == [0, 1, 2, 3, 4]  # An evaluation has its own lengths.

    async def main():
        machines = [Machine(SLOW), Machine(FAST)]
        async with serving(machines) as pool:
            await calls(pool, 100, 400)
            routes = [Route() for _ in range(200)]
            await asyncio.gather(*(call(pool, 5, route) for route in routes))
        return [place for place, route in enumerate(routes) if route in routes_of(machines[0])]

    on_slow = simulate(main())
    assert min(on_slow) > 25 and 20 < len(on_slow) < 60


def test_a_straggler_moves_to_a_faster_server_with_its_tokens_and_its_group():
    async def main():
        slow, fast = machines = [Machine(SLOW), Machine(FAST)]
        async with serving(machines) as pool:
            route = Route()
            start = now()
            await asyncio.gather(call(pool, 2000, route), call(pool, 300), call(pool, 1500, route))
            assert now() - start < 0.5 * Scheduler(SLOW).seconds_for([(PROMPT, 2000)])
            await call(pool, 5, route)  # A later turn follows the cache.
        assert routes_of(slow).count(route) == 2 and routes_of(fast).count(route) == 3
        assert slow.scheduler.generated + fast.scheduler.generated == 2000 + 300 + 1500 + 5

    simulate(main())


def test_equal_servers_keep_the_episodes_that_they_have_cached():
    async def episode(pool, route, number):
        for turn in range(10):
            await call(pool, reply_length(number, turn + number * 100) // 4, route)
            await asyncio.sleep(1)

    async def main():
        machines = [Machine(FAST) for _ in range(4)]
        async with serving(machines) as pool:
            routes = [Route() for _ in range(32)]
            await asyncio.gather(*(episode(pool, routes[n // 4], n) for n in range(128)))
        return Counter(route for machine in machines for route in set(routes_of(machine)))

    servers_by_route = simulate(main())
    assert sum(servers > 1 for servers in servers_by_route.values()) <= 3


def test_groups_are_held_back_until_a_server_has_room_for_them():
    async def main():
        machines = [Machine(replace(gpu, max_sequences=50)) for gpu in (SLOW, FAST)]
        late = Machine(FAST, queued_until=20)
        async with serving([*machines, late]) as pool:
            work = calls(pool, 1500, 100)
            await asyncio.sleep(0.5)
            assert [len(machine.requests) for machine in machines] == [EMPTY_ROOM] * 2
            await asyncio.sleep(19)
            assert len(machines[1].scheduler.running) == 50
            assert len(machines[1].scheduler.waiting) <= SPARE_CALLS
            await work
        assert len(late.requests) > 200

    simulate(main())


def test_a_server_that_joins_late_takes_over_replies_under_way():
    async def main():
        machines = [Machine(FAST), Machine(FAST, queued_until=5)]
        async with serving(machines) as pool:
            await calls(pool, 60, 700)
        assert len(machines[0].requests) == 60 and 10 < len(machines[1].requests) < 40

    simulate(main())


def test_a_server_that_was_slow_for_a_while_gets_another_chance():
    async def main():
        machines = [Machine(FAST), Machine(FAST.slowed(10))]
        async with serving(machines) as pool:
            await calls(pool, 400, 300)
            machines[1].scheduler.gpu = FAST
            shares = []
            while now() < 400:
                machines[1].requests.clear()
                await calls(pool, 8, 1000)
                shares.append(len(machines[1].requests))
        assert (shares[0], shares[-1]) == (0, 4)

    simulate(main())


@pytest.mark.parametrize("fault", ["reports", "aborts"])
def test_servers_that_do_not_report_or_abort_still_serve_every_call(fault, warnings_log):
    async def main():
        machines = [Machine(SLOW), Machine(FAST)]
        for machine in machines:
            setattr(machine, fault, False)
        async with serving(machines) as pool:
            await calls(pool, 600, 100)
        assert sum(len(machine.requests) for machine in machines) == 600

    simulate(main())
    assert not warnings_log()


def test_a_server_that_stops_answering_is_not_given_the_held_groups():
    async def main():
        frozen, _ = machines = [Machine(replace(FAST, max_sequences=50)) for _ in range(2)]
        async with serving(machines) as pool:
            work = calls(pool, 1200, 100)
            await asyncio.sleep(1.5)
            frozen.stuck = True
            frozen.reports = False
            before = len(frozen.requests)
            await asyncio.sleep(20)
            assert len(frozen.requests) - before <= 50 + SPARE_CALLS
            await work

    simulate(main())


def test_a_stuck_server_is_not_relieved_but_replaced(warnings_log):
    async def main():
        machines = [Machine(FAST), Machine(FAST)]
        async with serving(machines) as pool:
            await calls(pool, 20, 300)
            machines[0].stuck = True
            await calls(pool, 600, 50)
            await asyncio.sleep(5)
        assert [machine.starts for machine in machines] == [2, 1]

    simulate(main())
    assert "s0 has work, but has computed nothing" in warnings_log()


def test_held_calls_outlast_a_sleep_may_be_cancelled_and_end_with_the_pool():
    async def main():
        async with serving([Machine(FAST), Machine(FAST)], colocated=True) as pool:
            work = [asyncio.create_task(call(pool, 30)) for _ in range(600)]
            await asyncio.sleep(0.2)
            work.pop().cancel()
            await pool.sleep()
            await asyncio.sleep(100)
            await load(pool, 1)
            assert set((await asyncio.gather(*work))[-1].versions) == {1}
            assert not any(gauge.calls for gauge in pool._router._gauges.values())

            await load(pool, 2)
            work = [asyncio.create_task(call(pool, 30)) for _ in range(700)]
            await asyncio.sleep(0.2)
            pool.fail(RunError("Cannot write the weights"))
            failed_at = now()
            with pytest.raises(RunError, match="Cannot write"):
                await work[-1]
            assert now() == failed_at
            await asyncio.gather(*work, return_exceptions=True)

    simulate(main())


def test_after_a_sleep_the_interrupted_calls_go_on_before_the_held_ones_start():
    async def main():
        machines = [Machine(replace(FAST, max_sequences=50)) for _ in range(2)]
        async with serving(machines, colocated=True) as pool:
            work = calls(pool, 700, 30)
            await asyncio.sleep(0.1)
            await pool.sleep()
            await asyncio.sleep(1)
            await load(pool, 1)
            await asyncio.sleep(0.1)
            first, again = (routes_of(machines[0])[start:][:EMPTY_ROOM] for start in (0, EMPTY_ROOM))
            assert set(again) == set(first) and len(machines[0].requests) == 2 * EMPTY_ROOM
            await work

    simulate(main())


@pytest.mark.parametrize("sequences", [50, 300])
def test_after_new_weights_a_server_gets_as_many_calls_as_it_has_shown_to_run(sequences):
    async def main():
        gpu = replace(FAST.slowed(1 / 4), max_sequences=sequences, cache_tokens=10**6)
        machines = [Machine(gpu) for _ in range(2)]
        async with serving(machines) as pool:
            await calls(pool, 2 * sequences + 50, 500)
            await load(pool, 1)
            await asyncio.sleep(0.1)
            before = len(machines[0].requests)
            work = calls(pool, 2 * sequences + 50, 5)
            await asyncio.sleep(0.001)
            assert len(machines[0].requests) - before == sequences + SPARE_CALLS
            await work

    simulate(main())


def test_a_new_process_does_not_inherit_the_room_and_nonsense_is_no_reading():
    async def main():
        gauge = Gauge()
        gauge.read(Activity(0, 20, 100, 0.5))
        gauge.read(Activity(math.nan, 40, 0, math.inf))
        assert gauge.room == 20 + SPARE_CALLS
        gauge.forget()
        assert gauge.room == EMPTY_ROOM

    simulate(main())


def test_a_stale_last_reading_does_not_shrink_what_a_cache_is_known_to_hold():
    async def main():
        gauge = Gauge()
        gauge.sent = {CallProgress(1000): None for _ in range(100)}
        for used, running in [(1.0, 100), (1.0, 100), (0.05, 1)]:
            gauge.read(Activity(0, running, 0, used))
        assert gauge.cache_tokens == pytest.approx(100_000, rel=0.05)

    simulate(main())


def test_the_groups_of_a_lost_server_go_on_before_the_held_ones_start():
    async def main():
        machines = [Machine(replace(FAST, max_sequences=100)) for _ in range(2)]
        async with serving(machines) as pool:
            routes = [Route() for _ in range(900)]
            work = asyncio.gather(*(call(pool, 60, route) for route in routes))
            await asyncio.sleep(0.5)
            machines[0].queued_until = 1000
            pool.servers[0]._call_failure.set_result(ServerError("has ended"))
            await work
        return [routes.index(route) for route in routes_of(machines[1])[EMPTY_ROOM:]]

    order = simulate(main())
    assert order == sorted(order) and order[0] == 0


@pytest.mark.parametrize("method", ["activity", "_abort"])
def test_an_unexpected_error_in_a_reading_or_a_recall_is_only_warned_of(method, warnings_log):
    async def main():
        slow, _ = machines = [Machine(SLOW), Machine(FAST)]
        slow.garbled = method
        async with serving(machines) as pool:
            await calls(pool, 20, 1000)
        assert slow.starts == 1

    simulate(main())
    assert warnings_log().count("Could not measure s0 or move its calls") == 1


def test_groups_that_wait_for_a_full_cache_move_to_a_server_with_room():
    async def main():
        small, large = machines = [Machine(replace(FAST, cache_tokens=3000)), Machine(FAST.slowed(1.2))]
        async with serving(machines) as pool:
            work = calls(pool, 40, 600)
            await asyncio.sleep(8)
            assert len(small.scheduler.waiting) <= 1 and len(large.scheduler.running) > 25
            await work

    simulate(main())


def test_stragglers_do_not_move_to_an_idle_server_that_has_fallen_silent():
    async def main():
        _, frozen = machines = [Machine(SLOW), Machine(FAST)]
        async with serving(machines) as pool:
            work = asyncio.gather(call(pool, 2000), call(pool, 100))
            await asyncio.sleep(1.9)
            frozen.stuck = True
            frozen.reports = False
            await work
        assert len(frozen.requests) == 1

    simulate(main())


def test_a_long_prefill_does_not_make_a_server_look_slow():
    async def main():
        gauge = Gauge()
        gauge.add_calls(1)
        generated = 0

        async def second(tokens):
            nonlocal generated
            generated += tokens
            await asyncio.sleep(1)
            gauge.read(Activity(generated, 1, 0, 0.1))
            return gauge.recent.slowness(1000)

        await second(0)
        before = await second(100)
        gauge.expect_prefill(3)
        assert [await second(1) for _ in range(3)] == [before] * 3
        assert await second(1) > 1.5 * before

    simulate(main())


def test_routing_costs_little_at_eight_thousand_calls():
    async def main():
        async with serving([Machine(FAST if number % 4 else SLOW) for number in range(64)]) as pool:
            router = pool._router
            never = asyncio.Event()
            routes = [Route() for _ in range(1000)]
            start = time.thread_time()
            work = [
                asyncio.create_task(router.call(route, lambda _: never.wait(), CallProgress(100, 100)))
                for route in routes
                for _ in range(8)
            ]
            await asyncio.sleep(10)
            never.set()
            await asyncio.gather(*work)
            return time.thread_time() - start

    assert simulate(main()) < 2  # It takes a fifth of that. What is quadratic in the calls takes far more.

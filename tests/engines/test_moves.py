"""The planning of moves, on loads made by hand. test_router.py has what it gains."""

import random
import time

from rlvr.engines.moves import Load, Mover, plan_moves


def group(name, context, left, calls=4):
    return Mover(name, calls, calls * context, left, is_waiting=False)


def server(slowness, *groups, cache=10_000):
    calls, tokens = sum(each.calls for each in groups), sum(each.tokens for each in groups)
    return Load(slowness, 3000, 256, cache, calls, tokens, list(groups))


def planned(*loads):
    return [(mover.key, loads.index(target)) for mover, target in plan_moves(loads)]


def test_the_group_with_the_most_to_do_gets_the_room_on_a_fast_server():
    slow = server(9, group("alone", 500, 1500, calls=1), group("many", 500, 1500), group("late", 1500, 500))
    assert planned(slow, server(1, cache=2200)) == [("many", 1)]


def test_a_group_near_its_limit_gives_its_place_on_a_full_server_up():
    def full():
        return server(1, group("late", 1500, 500), group("midway", 800, 1200))

    def slow(slowness, left):
        return server(slowness, group("early", 1000, left), group("other", 1000, 100))

    assert planned(slow(3, left=1500), full()) == [("early", 1), ("late", 0)]
    assert planned(slow(3, left=900), full()) == []
    assert planned(slow(1, left=1500), full()) == []


def test_an_agent_near_the_end_of_a_turn_keeps_its_long_context_where_it_is():
    slow = server(3, group("early", 9000, 500), cache=40_000)
    assert planned(slow, server(1, group("late", 9000, 20), cache=40_000)) == []


def test_a_group_too_large_for_any_cache_does_not_hold_up_the_others():
    crowded = server(3, group("huge", 1000, 1500, calls=16), group("small", 500, 1000))
    assert planned(crowded, server(1)) == [("small", 1)]


def test_a_small_straggler_does_not_displace_many_times_its_tokens():
    def full():
        return server(1, *(group(f"late {n}", 1500, 300) for n in range(4)), cache=24_000)

    def slow(context):
        return server(9, group("early", context, 1500), group("other", 2000, 1), cache=24_000)

    assert planned(slow(1000), full())[0] == ("early", 1)
    assert planned(slow(100), full()) == []


def test_planning_for_8000_calls_on_64_servers_does_not_hold_the_driver_up():
    rng = random.Random(0)

    def groups():
        contexts = [rng.randint(500, 4000) for _ in range(32)]
        return [group("any", context, 16_384 - context, calls=8) for context in contexts]

    busy = [server(3, *groups(), cache=450_000) for _ in range(32)]
    idle = [server(1, cache=450_000) for _ in range(32)]
    start = time.thread_time()
    assert len(planned(*busy, *idle)) > 400
    assert time.thread_time() - start < 0.5  # It takes a tenth of that.

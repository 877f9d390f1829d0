"""The pool's faults, on stand-in servers. tests/cluster/test_replicas.py has them on real ones."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise

import pytest

from benchmarks.simulated_gpu import Gpu
from benchmarks.stand_in import StandIn, publish
from rlvr.engines import pool, pool_server, watchdog
from rlvr.engines.base import Request, Route
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.watchdog import Server
from rlvr.engines.weights import Weights, WrongWeightsError
from rlvr.errors import LostError, RunError
from tests.steady import run_steadily


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(pool_server, "FIRST_DELAY", 0.05)
    monkeypatch.setattr(watchdog, "TICK", 0.02)


class Place:
    """Starts a stand-in each time that it is asked, unless it is held in the queue or broken."""

    def __init__(self, folder, colocated=False, held=False, broken=False):
        self.folder = folder
        self.colocated = colocated
        self.held = held
        self.broken = broken
        self.servers = []
        self.tasks = []
        self.times = []

    @property
    def server(self):
        return self.servers[-1]

    async def start(self, weights):
        server = StandIn(self.folder / f"{id(self)}-{len(self.servers)}", 0.01, prompts=[])
        server.running = not self.broken
        server.waiting = "SLURM's reason: Resources" if self.held else ""
        self.servers.append(server)
        self.times.append(asyncio.get_running_loop().time())
        self.tasks.append(asyncio.create_task(self._serve(server, weights)))
        return Server(server, server.heartbeat, "secret")

    async def _serve(self, server, weights):
        await until(lambda: not self.held)
        server.version = weights.version
        await server.serve(0.05)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110 - the conditions have no event
            await asyncio.sleep(0.01)


@asynccontextmanager
async def serving(folder, *places, **settings):
    """Yield a pool with a server for each place, once those that can start are up."""
    defaults = {"hang_seconds": 1, "start_timeout": 5}
    config = VllmConfig(**(defaults | settings))
    servers = [
        PoolServer(f"s{index}", place.start, VllmClient, config, colocated=place.colocated)
        for index, place in enumerate(places)
    ]
    engine = Pool(servers)

    def all_are_up():
        pairs = zip(servers, places, strict=True)
        return all(server.is_up or place.held or place.broken for server, place in pairs)

    try:
        async with asyncio.timeout(60):
            await engine.load(publish(folder, 0), 0)
            await until(all_are_up)
            yield engine
    finally:
        await engine.close()
        for place in places:
            for task in place.tasks:
                task.cancel()
    assert not any(server.running for place in places for server in place.servers)


def call(engine, tokens=5, first=0, route=None):
    """Start a call, and check that it gets each token once, in order, under its true version."""

    async def checked():
        done = await engine.generate(Request([first], tokens, 1, 0, frozenset(), route or Route()))
        assert done.ids == list(range(first + 1, first + tokens + 1))
        assert done.versions == [-logprob for logprob in done.logprobs]
        return done

    return asyncio.create_task(checked())


@pytest.fixture
def place(tmp_path):
    return partial(Place, tmp_path)


def test_groups_stay_together_and_are_spread_evenly(place, tmp_path):
    async def main():
        places = [place() for _ in range(4)]
        async with serving(tmp_path, *places) as engine:
            routes = [Route() for _ in range(12)]
            for _turn in range(2):
                await asyncio.gather(*(call(engine, 5, i, r) for i, r in enumerate(routes) for _ in range(4)))
            assert [(len(p.server.prompts), len(set(p.server.prompts))) for p in places] == [(24, 3)] * 4
            del routes
            await asyncio.sleep(0)
            assert not engine._router._groups

    run_steadily(main())


def test_a_reload_does_not_wait_and_tokens_carry_their_version(place, tmp_path):
    async def main():
        async with serving(tmp_path, place(colocated=True), place()) as engine:
            calls = [call(engine, 200) for _ in range(8)]
            for version in (1, 2):
                await asyncio.sleep(0.3)
                await engine.load(publish(tmp_path, version), version)
                assert not any(task.done() for task in calls)
            for done in await asyncio.gather(*calls):
                assert set(done.versions) == {0, 1, 2}
                assert done.versions == sorted(done.versions)

    run_steadily(main())


def test_a_late_server_joins_at_the_current_weights(place, tmp_path, warnings_log, caplog):
    async def main():
        late = place(held=True)
        async with serving(tmp_path, place(), late, start_timeout=0.3) as engine:
            await call(engine, 50)
            for version in (1, 2):
                await engine.load(publish(tmp_path, version), version)
                await call(engine)
            assert engine.weights_in_use() == {tmp_path / "v0"}
            late.held = False
            await until(lambda: engine.servers[1].client)
            done = await asyncio.gather(call(engine), call(engine))
            assert late.server.prompts
            assert all(set(completion.versions) == {2} for completion in done)
            assert not engine.weights_in_use()
            assert len(late.servers) == 1

    caplog.set_level("INFO", "rlvr")
    run_steadily(main())
    assert "s1: SLURM's reason: Resources" in caplog.text
    assert not warnings_log()


def test_waiting_for_the_only_server_is_never_silent(place, tmp_path, warnings_log, caplog, monkeypatch):
    async def main():
        late = place(held=True)
        async with serving(tmp_path, late) as engine:
            waiting = call(engine)
            await until(lambda: "Still waiting for a server. s0: SLURM's reason: Resources" in caplog.text)
            late.server.waiting = ""
            await until(lambda: "Still waiting for a server. s0: starting" in caplog.text)
            late.held = False
            assert (await waiting).versions == [0] * 5

    monkeypatch.setattr(pool, "REMINDER_SECONDS", 0.1)
    caplog.set_level("INFO", "rlvr")
    run_steadily(main())


@pytest.mark.parametrize("colocated", [False, True])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"running": False}, "s0 "),
        ({"status": 500}, "s0 answered a request with 500"),
        ({"stuck": True}, "s0 has work, but has computed nothing"),
        ({"stuck": True, "beat": lambda url: None}, "s0 has had no heartbeat"),
    ],
)
def test_calls_outlive_their_server(place, tmp_path, warnings_log, fault, reason, colocated):
    async def main():
        first = place(colocated)
        async with serving(tmp_path, first, place()) as engine:
            vars(first.server).update(fault)
            await asyncio.gather(*(call(engine, 30) for _ in range(8)))
            await until(lambda: len(first.servers) == 2 and engine.servers[0].client)
            await asyncio.gather(call(engine), call(engine))
            assert first.server.prompts
            assert not first.servers[0].running

    run_steadily(main())
    assert reason in warnings_log()
    assert "It is replaced" in warnings_log()


def test_a_sleeping_or_slow_server_is_not_dropped(place, tmp_path, warnings_log):
    async def main():
        only = place(colocated=True)
        async with serving(tmp_path, only) as engine:
            long = call(engine, 250)
            await asyncio.sleep(2)
            await engine.sleep()
            await asyncio.sleep(2)
            assert only.server.asleep
            assert not long.done()
            await engine.load(publish(tmp_path, 1), 1)
            assert set((await long).versions) == {0, 1}
            assert len(only.servers) == 1

    run_steadily(main())
    assert not warnings_log()


def test_calls_move_to_a_replica_while_the_trainer_has_the_gpus(place, tmp_path):
    async def main():
        near = place(colocated=True)
        async with serving(tmp_path, near, place()) as engine:
            calls = [call(engine, 50) for _ in range(4)]
            await asyncio.sleep(0.1)
            await engine.sleep()
            await asyncio.gather(*calls)
            near.server.kill()
            await until(lambda: engine.servers[0].state == "down")
            await asyncio.sleep(0.3)
            assert len(near.servers) == 1  # It must not start on GPUs that the trainer is using.
            await engine.load(publish(tmp_path, 1), 1)
            await until(lambda: engine.servers[0].state == "steady")
            assert near.server.version == 1

    run_steadily(main())


def test_a_server_reports_its_work_and_gives_up_the_calls_of_one_route(place, tmp_path, warnings_log):
    async def main():
        only = place()
        async with serving(tmp_path, only) as engine:
            only.server.scheduler.gpu = Gpu(0.01, cache_tokens=1000, max_sequences=2)
            route = Route()
            calls = []
            for first, own_route in [(0, route), (1000, None), (2000, route)]:
                calls.append(call(engine, 150, first, own_route))
                await until(lambda: len(only.server.prompts) == len(calls))
            client = engine.servers[0].client
            await asyncio.sleep(0.05)
            generated, running, waiting, cache_used = await client.activity(10)
            assert generated > 0 and (running, waiting) == (2, 1)
            assert cache_used == pytest.approx((generated + 2) / 1000)

            await client.recall({route})  # One of its calls has tokens, and the other has yet to start.
            await asyncio.gather(*calls)
            assert sorted(only.server.prompts) == [0, 0, 1000, 2000, 2000]
            assert only.server.scheduler.generated == 450

    run_steadily(main())
    assert not warnings_log()


def test_a_recall_from_a_server_that_has_just_been_lost_does_not_raise(place, tmp_path):
    async def main():
        only = place()
        async with serving(tmp_path, only) as engine:
            route = Route()
            work = call(engine, 1000, route=route)
            await until(lambda: only.server.prompts)
            client = engine.servers[0].client
            await asyncio.gather(client.close(), client.recall({route}))
            work.cancel()

    run_steadily(main())


def test_replacement_backs_off_and_has_a_limit(place, tmp_path, warnings_log):
    async def main():
        bad = place(broken=True)
        good = place()
        async with serving(tmp_path, bad, good, max_restarts=3) as engine:
            await until(lambda: len(engine.servers) == 1)
            assert len(bad.times) == 4
            assert [b - a for a, b in pairwise(bad.times)] == pytest.approx([0.05, 0.15, 0.45])
            await call(engine)
            good.broken = True
            good.server.kill()
            with pytest.raises(LostError, match=r"used up rollout\.vllm\.max_restarts"):
                await call(engine, 1000)

    run_steadily(main())
    assert "The run goes on with 1 server" in warnings_log()


def test_a_request_that_is_refused_stops_the_run_and_no_server(place, tmp_path):
    async def main():
        only = place()
        async with serving(tmp_path, only) as engine:
            only.server.status = 400
            with pytest.raises(RunError, match="refused a request"):
                await call(engine)
            assert only.server.running

    run_steadily(main())


@pytest.mark.parametrize("colocated", [False, True])
@pytest.mark.parametrize("fault", ["refused", "deleted"])
def test_wrong_weights_stop_the_run_and_replace_no_server(place, tmp_path, warnings_log, colocated, fault):
    async def main():
        first = place(colocated)
        async with serving(tmp_path, first, place()) as engine:
            if fault == "refused":
                first.server.refusal = "model.norm.weight is missing"
                weights = Weights(publish(tmp_path, 1), 1)
                message = r"s0 refused version 1 of the weights: model\.norm\.weight is missing"
            else:
                weights = Weights(tmp_path / "v1", 1)
                message = "v1 are gone"
            with pytest.raises(WrongWeightsError, match=message):
                engine.update_replicas(weights)
                await engine.update_colocated(weights)
                await asyncio.gather(call(engine, 50), call(engine, 50))
            assert len(first.servers) == 1

    run_steadily(main())
    assert not warnings_log()


@pytest.mark.parametrize("written", [True, False])
def test_colocated_servers_sample_while_a_replicas_calls_wait_for_its_files(place, tmp_path, written):
    async def main():
        far = place()
        async with serving(tmp_path, place(colocated=True), far) as engine:
            weights = Weights(publish(tmp_path, 1), 1)
            engine.hold_replicas()
            await engine.update_colocated(weights)
            here = call(engine)
            there = call(engine)
            assert set((await here).versions) == {1}
            assert not there.done()
            assert not far.server.prompts
            if written:
                engine.update_replicas(weights)
                assert set((await there).versions) == {1}
                assert far.server.prompts
            else:
                engine.fail(RunError("Cannot write the weights"))
                with pytest.raises(RunError, match="Cannot write"):
                    await there

    run_steadily(main())


def test_a_prompt_is_sent_without_being_made_a_list(place, tmp_path):
    async def main():
        async with serving(tmp_path, place()) as engine:
            for ids in ([7, 7, 7], [5, 6, 7]):  # The first is kept as one value, which orjson would refuse.
                request = Request(ids, 2, 1, 0, frozenset())
                assert (await engine.generate(request)).ids == [8, 9]
                assert request.prompt._list is None

    run_steadily(main())


def test_a_server_that_sleeps_before_its_first_adapter_keeps_the_base_model(place, tmp_path):
    async def main():
        here = place(colocated=True, held=True)
        engine = Pool([PoolServer("s0", here.start, VllmClient, VllmConfig(), colocated=True)])
        waking = asyncio.create_task(engine.update_colocated(Weights(tmp_path, 0, lora_rank=4)))
        await until(lambda: here.servers)
        here.held = False
        await engine.sleep()
        await waking
        await engine.close()
        assert here.server.sleep_levels == [1]

    run_steadily(main())

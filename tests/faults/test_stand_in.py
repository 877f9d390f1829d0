"""The campaign's stand-in, under the real pool. Without its readings and aborts, no group would ever move."""

import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from aiohttp.test_utils import TestServer

from benchmarks.stand_in import publish
from rlvr.cluster.heartbeat import Heartbeat
from rlvr.engines.base import Request, Route
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.watchdog import Server
from tests.faults.stand_in.vllm.entrypoints.cli import main as stand_in
from tests.steady import run_steadily


def test_its_straggler_moves_to_the_other_server(tmp_path, monkeypatch):
    loop_clock = SimpleNamespace(monotonic=lambda: asyncio.get_running_loop().time())
    monkeypatch.setattr(stand_in, "time", loop_clock)
    engines = [stand_in.Engine(straggler=2), stand_in.Engine(straggler=100)]
    request = Request([1] * 20, 6, 1, 0, frozenset())

    async def start(http, _):
        Heartbeat(0, str(http.make_url(""))).write(file := tmp_path / str(http.port))
        job = SimpleNamespace(running=True, waiting="", log=Path("nowhere"), kill=lambda: None)
        return Server(job, file, "")

    async def main():
        async with TestServer(engines[0].app()) as first, TestServer(engines[1].app()) as second:
            make = partial(PoolServer, client_class=VllmClient, config=VllmConfig(), colocated=True)
            pool = Pool([make("first", partial(start, first)), make("second", partial(start, second))])
            try:
                await pool.load(publish(tmp_path, 0), 0)
                for _ in range(2):
                    calls = [pool.generate(replace(request, route=Route())) for _ in engines]
                    assert [len(done.ids) for done in await asyncio.gather(*calls)] == [6, 6]
            finally:
                await pool.close()

    run_steadily(main())
    assert [engine.requests for engine in engines] == [2, 3]

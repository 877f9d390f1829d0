"""The real pool on simulated GPUs, in simulated time: an hour of rollouts takes seconds."""

import asyncio
import selectors
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks.simulated_gpu import Decoding, Scheduler
from rlvr.cluster.heartbeat import Heartbeat
from rlvr.engines.base import Completion
from rlvr.engines.client import Activity, ServerClient, ServerError
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.watchdog import Server
from rlvr.engines.weights import Weights
from tests.steady import run_steadily


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        assert self.now < 20_000, "it does not end"
        return []


def simulate(main):
    return run_steadily(main, SkippingSelector)


def now():
    return asyncio.get_running_loop().time()


class Machine:
    """A server's job. It notes the time and the route of each request."""

    def __init__(self, gpu, queued_until=0):
        self.scheduler = Scheduler(gpu)
        self.queued_until = queued_until
        self.requests = []
        self.starts = 0
        self.stuck = False
        self.reports = True
        self.aborts = True
        self.garbled = None
        """The method of the client that meets a reply which it cannot read."""

    async def start(self, _):
        await asyncio.sleep(self.queued_until - now())
        self.starts += 1
        self.stuck = False
        job = SimpleNamespace(running=True, waiting="", log=Path("nowhere"), kill=lambda: None)
        return BeatingServer(job, Path("nowhere"), "")


class BeatingServer(Server):
    async def read_heartbeat(self):
        return Heartbeat(now(), "http://127.0.0.1:1")  # Nothing connects to it.


class Client(ServerClient):
    """A reply counts down from the prompt's last token to 0, which is the stop token."""

    def __init__(self, machine, *arguments):
        super().__init__(*arguments)
        self.machine = machine
        self.scheduler = machine.scheduler
        self.decodings = {}

    async def sleep(self):
        await self._pause()
        self.asleep = True

    async def load(self, weights, node=0):
        await self._pause()
        self._now_serving(weights)
        return {}

    async def tokens_so_far(self, seconds):
        self.scheduler.catch_up()
        return self.scheduler.generated

    async def activity(self, seconds):
        if self.machine.garbled == "activity":
            raise ValueError("could not convert string to float")
        if not self.machine.reports:
            return None
        scheduler = self.scheduler
        scheduler.catch_up()
        cache_used = scheduler.cached / scheduler.gpu.cache_tokens
        return Activity(scheduler.generated, len(scheduler.running), len(scheduler.waiting), cache_used)

    async def _complete(self, request, version, name):
        last = request.prompt[-1]
        self.machine.requests.append((now(), request.route))
        decoding = self.decodings[name] = Decoding(len(request.prompt), min(last, request.max_tokens))
        if not self.machine.stuck:
            self.scheduler.add(decoding)
        try:
            await decoding.ended.wait()
        finally:
            del self.decodings[name]
        count = decoding.sampled
        if not count:
            raise ServerError("ended a request with 'abort'")
        return Completion(list(range(last - 1, last - 1 - count, -1)), [0.0] * count, [version] * count)

    async def _abort(self, names):
        if self.machine.garbled == "_abort":
            raise ValueError("could not convert string to float")
        if not self.machine.aborts:
            raise ServerError("answered /abort_requests with 500")
        self.scheduler.abort([self.decodings[name] for name in names if name in self.decodings])

    async def _abort_requests(self):
        self.scheduler.abort(list(self.decodings.values()))


async def load(pool, version):
    weights = Weights(Path("nowhere"), version)
    pool.update_replicas(weights)
    await pool.update_colocated(weights)


@asynccontextmanager
async def serving(machines, colocated=False, **options):
    servers = [
        PoolServer(f"s{number}", machine.start, partial(Client, machine), VllmConfig(), colocated=colocated)
        for number, machine in enumerate(machines)
    ]
    pool = Pool(servers, **options)
    try:
        await load(pool, 0)
        await asyncio.sleep(0.1)
        yield pool
    finally:
        await pool.close()

"""Load the gateway and the pool, on one core, with stand-in engines and callers on the other cores."""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.stand_in import StandIn, publish
from benchmarks.workloads import MODEL
from rlvr.data.stream import TaskStream
from rlvr.engines.base import Route
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.watchdog import Server
from rlvr.models.chat import ChatFormat
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.rollout.collector import Collector
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.pipeline import Pipeline
from rlvr.rollout.sampler import Sampler
from rlvr.rollout.session import Sampling
from rlvr.types import Group, Progress, Task
from templates.rl.rlvr.grpo.agent import make_agent

ENGINES, IN_FLIGHT, GROUP_SIZE, NEW_TOKENS = 64, 2000, 8, 128
SECONDS_PER_CALL = 1.0
QUESTION = "A shop sells {} pens a day, and each costs three coins. How much does it take in a week? " * 4
CORES = sorted(os.sched_getaffinity(0))


def _outside(work: Callable[..., Any], *arguments: Any) -> None:
    """Run a coroutine function, off the core that is measured."""
    os.sched_setaffinity(0, CORES[1:] or CORES)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(work(*arguments))


@contextmanager
def outside(work: Callable[..., Any], *arguments: Any) -> Iterator[None]:
    """Keep another process at work for the length of the block."""
    process = multiprocessing.get_context("fork").Process(target=_outside, args=(work, *arguments))
    process.start()
    try:
        yield
    finally:
        process.kill()


async def serve_engines(engines: list[StandIn]) -> None:
    """Be all the engines."""
    await asyncio.gather(*(engine.serve() for engine in engines))


async def generate_load(urls: list[str]) -> None:
    """Keep one call in flight on each URL."""

    async def call_for_ever(number: int, url: str) -> None:
        body = {"messages": [{"role": "user", "content": QUESTION.replace("{}", str(number))}]}
        while True:
            async with http.post(f"{url}chat/completions", json=body, raise_for_status=True) as response:
                await response.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(call_for_ever(number, url) for number, url in enumerate(urls)))


@asynccontextmanager
async def serving(chat: ChatFormat) -> AsyncIterator[tuple[Gateway, Callable[[int], Any]]]:
    """Yield the real gateway on the real pool, and a function that loads a version."""

    async def start(engine: StandIn, _: object) -> Server:
        return Server(engine, engine.heartbeat, "")

    async def load(version: int) -> None:
        await pool.load(publish(folder, version), version)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        engines = [StandIn(folder / f"{i}.json", SECONDS_PER_CALL / NEW_TOKENS) for i in range(ENGINES)]
        pool = Pool(
            [
                PoolServer("stand-in", partial(start, e), VllmClient, VllmConfig(), colocated=False)
                for e in engines
            ]
        )
        with outside(serve_engines, engines):
            gateway = Gateway(Sampler(pool, chat), RolloutConfig(max_turns=None))
            await gateway.start()
            await load(0)
            await asyncio.sleep(3)
            yield gateway, load
            assert all(server.client for server in pool.servers), "an engine was lost"
            await pool.close()
            await gateway.close()


async def over_http(chat: ChatFormat, seconds: int = 30, reload_every: int = 10) -> dict[str, float]:
    """Count the calls that are recorded, after a warm-up."""
    async with serving(chat) as (gateway, load):
        with ExitStack() as stack:
            routes = [Route() for _ in range(IN_FLIGHT // GROUP_SIZE)]
            lines = [
                stack.enter_context(gateway.session(i, Sampling(1), routes[i // GROUP_SIZE]))
                for i in range(IN_FLIGHT)
            ]
            stack.enter_context(outside(generate_load, [str(line.client.base_url) for line in lines]))
            await asyncio.sleep(10)
            before, start = sum(len(line.calls) for line in lines), time.perf_counter()
            for version in range(1, seconds // reload_every + 1):
                await load(version)
                await asyncio.sleep(reload_every)
            calls = sum(len(line.calls) for line in lines) - before
            return {"calls_per_second": round(calls / (time.perf_counter() - start))}


async def with_agents(chat: ChatFormat, steps: int, prompts: int, staleness: int) -> dict[str, Any]:
    """Run the loop's rollouts with the template's agent and reward, and a reload after each step."""
    tasks = [Task(QUESTION.replace("{}", str(number)), number) for number in range(1000)]
    async with serving(chat) as (gateway, load):
        reward = {"_target_": "templates.rl.rlvr.grpo.reward.correct_number"}
        collector = Collector(gateway, make_agent, Grader(RewardConfig(reward=reward)))

        async def collect(tasks: Mapping[int, Task], progress: Progress) -> list[Group]:
            return await collector.collect(tasks, GROUP_SIZE, Sampling(1), 0, progress)

        stream = TaskStream(tasks, 0)
        pipeline = Pipeline(collect, staleness, steps)
        calls, memory, start = 0, {}, time.perf_counter()
        for step in range(1, steps + 1):
            while pipeline.has_room(step - 1):
                pipeline.start(stream.take(prompts))
            groups = await pipeline.next(step - 1, lambda *_: None)
            calls += sum(len(episode.calls) for group in groups for episode in group.episodes)
            stream.consume(group.draw for group in groups)
            await load(step)
            if step % (steps // 4) == 0:
                memory[step] = round(psutil.Process().memory_info().rss / 2**20)
        return {"calls_per_second": round(calls / (time.perf_counter() - start)), "mib_at_step": memory}


def main() -> None:
    """Print a line of JSON for each measurement."""
    parts = {  # Memory comes first, before there is any freed memory to hide a leak in.
        "memory": partial(with_agents, steps=200, prompts=8, staleness=2),
        "http": over_http,
        "agents": partial(with_agents, steps=16, prompts=IN_FLIGHT // GROUP_SIZE // 2, staleness=1),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=list(parts), action="append", help="default: all")
    options = parser.parse_args()
    if len(CORES) < 2:
        parser.error("this needs two cores")
    os.sched_setaffinity(0, CORES[:1])
    chat = ChatFormat(fetch_model(ModelConfig(name=MODEL)), RolloutConfig(max_new_tokens=NEW_TOKENS))
    for name in options.part or parts:
        print(json.dumps({name: asyncio.run(parts[name](chat))}), flush=True)


if __name__ == "__main__":
    main()

"""Against a real vLLM server. Without a GPU, run pytest through tests/rigs/vllm-cpu/run.sh."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import psutil
import pytest
from safetensors.torch import save_file

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.heartbeat import Heartbeat
from rlvr.cluster.local import is_alive
from rlvr.cluster.nodes import Nodes
from rlvr.engines.base import Request
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.vllm import VllmServers
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.models.hardware import Hardware
from tests.engines.weight_transfer import check_the_server_has_the_trainers_bits_or_refuses
from tests.launching import GRPO, arguments, metrics, output_of, start, train, wait_for
from tests.tiny import SERVABLE, make_model, own_logprobs, save_model

pytestmark = pytest.mark.vllm
VLLM = ["rollout.engine=vllm", "device=auto", "rollout.temperature=0.7", "train.lr=3e-3"]
PROMPT = [4 + i % 250 for i in range(300)]  # longer than a block of the prefix cache


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("servable"), **SERVABLE)


@asynccontextmanager
async def serving(model, folder):
    hardware = Hardware.choose(precision="fp32")
    (folder / "live").mkdir()
    servers = VllmServers(model, hardware, Nodes(ComputeConfig(), folder / "live", folder / "logs"), 512)
    flags = {"worker_extension_cls": "tests.engines.extension.Greeter"}
    engine = Pool(servers.colocated(VllmConfig(max_restarts=0, args=flags)))
    try:
        await engine.load(model, 0)
        yield engine
    finally:
        await engine.close()


async def check_logprobs(engine, reference, version):
    requests = [Request(PROMPT, 6, 0.7, 2**59 + seed, frozenset()) for seed in range(8)]
    completions = await asyncio.gather(*map(engine.generate, requests))
    assert len({tuple(completion.ids) for completion in completions}) == 8
    for completion in completions:
        assert set(completion.versions) == {version}
        expected = own_logprobs(reference, PROMPT, completion.ids, 0.7)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    return completions


async def check_the_prompt_was_shared(engine):
    lines = (await engine.servers[0].client._control("/metrics", method="GET")).splitlines()
    hits = sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:prefix_cache_hits_total"))
    assert hits >= 7 * 256


async def check_every_route_wants_the_secret(engine, url):
    routes = json.loads(await engine.servers[0].client._control("/openapi.json", method="GET"))["paths"]
    assert {"/collective_rpc", "/invocations", "/health"} <= routes.keys()
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=120) as stranger:
        for route, methods in [*routes.items(), ("/metrics", ["get"])]:
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    assert (await stranger.request(method, route, headers=headers)).status_code == 401, route


async def check_a_reload_in_the_middle_of_calls(engine, folder):
    """Each token has the log-probability of the version that it carries."""
    await engine.load(folder / "v1", 1)
    before = await engine.servers[0].client.tokens_so_far(10)
    calls = asyncio.gather(
        *(engine.generate(Request([5, 6], 400, 1, seed, frozenset())) for seed in range(4))
    )
    while await engine.servers[0].client.tokens_so_far(10) < before + 40:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await engine.load(folder / "v2", 2)
    done = await calls
    assert any(set(completion.versions) == {1, 2} for completion in done)
    for completion in done:
        own = {v: own_logprobs(make_model(seed=v, **SERVABLE), [5, 6], completion.ids, 1) for v in (1, 2)}
        expected = [own[version][i].item() for i, version in enumerate(completion.versions)]
        assert completion.logprobs == pytest.approx(expected, abs=1e-3)


def test_one_server_through_its_life(model, tmp_path, monkeypatch):
    # The CPU rig forks the engine's process to save time. A user's server spawns it.
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    async def main():
        async with serving(model, tmp_path) as engine:
            first = (await check_logprobs(engine, make_model(**SERVABLE), 0))[0]
            await check_the_prompt_was_shared(engine)
            (heartbeat,) = tmp_path.glob("live/*/heartbeat-*.json")
            await check_every_route_wants_the_secret(engine, Heartbeat.read(heartbeat).url)
            stopped = await engine.generate(Request(PROMPT, 6, 0.7, 2**59, frozenset([2, first.ids[2]])))
            assert stopped.ids == first.ids[: first.ids.index(first.ids[2]) + 1]

            client = engine.servers[0].client
            assert "hello" in await client._control("/collective_rpc", {"method": "greet"})
            await check_the_server_has_the_trainers_bits_or_refuses(client, model, tmp_path / "weights")

            # New weights, tied, with and without the head's own key. A stale prefix cache would show.
            for version, with_head in [(1, False), (2, True)]:
                changed, folder = make_model(seed=version, **SERVABLE), tmp_path / f"v{version}"
                changed.config.save_pretrained(folder)
                state = {
                    k: v.clone() for k, v in changed.state_dict().items() if with_head or "head" not in k
                }
                save_file(state, folder / "model.safetensors")
                if with_head:  # Once awake, and once from sleep.
                    await engine.sleep()
                await engine.load(folder, version)
                await check_logprobs(engine, changed, version)

            await check_a_reload_in_the_middle_of_calls(engine, tmp_path)
            with pytest.raises(RunError, match="are gone"):
                await engine.load(tmp_path / "nothing", 3)
            await check_logprobs(engine, changed, 2)

            (file,) = tmp_path.glob("live/*/secret")
            server = psutil.Process(Heartbeat.read(heartbeat).pid)
            assert file.stat().st_mode & 0o077 == 0
            assert file.read_text() not in " ".join(server.cmdline())
            assert not any(file.read_bytes() in log.read_bytes() for log in tmp_path.glob("logs/vllm/*"))
            processes = [server, *server.children(recursive=True)]
            server.kill()
            with pytest.raises(RunError, match="vLLM did not answer"):
                await engine.generate(Request(PROMPT, 6, 0.7, 0, frozenset()))
            wait_for(lambda: not any(map(is_alive, processes)), 10)

    asyncio.run(main())


def test_a_run_of_two_stages_learns_with_one_server_start(model, tmp_path):
    options = ["reward=tests.launch.test_launch.ascii_share", "train.steps=10", "rollout.group_size=8"]
    options += ["rollout.max_prompt_tokens=200", "stages=[{steps:5},{steps:5,rollout:{max_new_tokens:8}}]"]
    before = set(psutil.Process().children(recursive=True))
    run = train(model, tmp_path / "run", *VLLM, *options)
    steps = metrics(run)[1:]
    assert all(0 < line["logprob_gap"] < 1e-3 for line in steps)
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2
    assert len(list(run.glob("logs/vllm/*_log.out"))) == 1
    assert (run / "logs/run.log").read_text().count("from the trainer's memory, and read 0 bytes") == 12
    assert set(psutil.Process().children(recursive=True)) <= before


def test_lora_and_no_server_outlives_a_killed_driver(model, tmp_path):
    run = tmp_path / "run"
    options = ["train.lora.rank=4", "algorithm.kl_coef=0.001", "train.steps=10000"]
    options += ["stages=[{steps:2},{steps:2}]"]  # The second finds the first's adapter in the server.
    driver = start(model, run, *VLLM, *options)
    try:
        wait_for(lambda: len(metrics(run)) > 5 or not driver.is_alive(), 400)
        assert driver.is_alive(), output_of(run).read_text()
        processes = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.kill()
    assert all(0 < line["logprob_gap"] < 1e-3 for line in metrics(run)[1:])
    assert metrics(run)[5]["kl"] > 1e-3  # The adapter has moved far enough for a stale one to show.
    assert "has version 4 from the trainer's memory" in (run / "logs/run.log").read_text()
    assert len(list(run.glob("logs/vllm/*_log.out"))) == 1
    assert not list(run.glob("live/weights/**/*.safetensors"))
    assert len(processes) >= 3
    wait_for(lambda: not any(map(is_alive, processes)), 20)


def test_a_server_that_dies_at_start_shows_its_log(model, tmp_path, capsys):
    assert launch(GRPO, arguments(model, tmp_path / "run", *VLLM, "rollout.vllm.args.no_such_flag=1")) == 1
    error = capsys.readouterr().err
    assert "vLLM stopped while starting" in error and "--no-such-flag" in error

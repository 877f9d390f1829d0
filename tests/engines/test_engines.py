"""What every engine must do, against the real one. A server starts slowly, so one test takes it through all.

Without a GPU, run pytest through tests/rigs/vllm-cpu/run.sh and tests/rigs/sglang-cpu/run.sh.
"""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx2
import psutil
import pytest
import torch
from safetensors.torch import save_file

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.heartbeat import Heartbeat
from rlvr.cluster.local import is_alive
from rlvr.cluster.nodes import Nodes
from rlvr.cluster.wrappers import wrapped_python
from rlvr.config.template import shipped
from rlvr.engines.base import Request, Route
from rlvr.engines.config import EmbeddedConfig, VllmConfig
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.engines.pool import Pool
from rlvr.engines.sglang_config import SglangConfig
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.runtime.factories import SERVERS
from tests.engines.weight_transfer import check_the_server_has_the_trainers_bits_or_refuses
from tests.launching import wait_for
from tests.tiny import SERVABLE, make_model, own_logprobs, save_model

ENGINES = [
    "embedded",
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("sglang", marks=pytest.mark.sglang),
]
CONFIGS = {
    "vllm": VllmConfig(max_restarts=0, args={"worker_extension_cls": "tests.engines.extension.Greeter"}),
    "sglang": SglangConfig(max_restarts=0),
}
MAX_LENGTH = 512
PROMPT = [4 + i % 250 for i in range(300)]  # longer than a block of the prefix cache
REQUEST = Request(PROMPT, 6, 0.7, 2**59, frozenset())


@asynccontextmanager
async def serving(name, model, folder, config=None, precision="fp32"):
    hardware = Hardware.choose(precision=precision)
    if name == "embedded":
        engine = EmbeddedEngine(model, hardware, EmbeddedConfig())
    else:
        (folder / "live").mkdir()
        python = wrapped_python(name, ComputeConfig(), shipped("run_in_venv.sh").parent, [])
        nodes = Nodes(ComputeConfig(), folder / "live", folder / "logs", {name: python})
        engine = Pool(SERVERS[name](model, hardware, nodes, MAX_LENGTH).colocated(config or CONFIGS[name]))
    try:
        await engine.load(model, 0)
        yield engine
    finally:
        await engine.close()


def next_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1]


async def check_logprobs(engine, reference, version):
    requests = [replace(REQUEST, seed=REQUEST.seed + index) for index in range(8)]
    completions = await asyncio.gather(*map(engine.generate, requests))
    assert len({tuple(completion.ids) for completion in completions}) == 8
    for completion in completions:
        assert completion.versions == [version] * 6
        expected = own_logprobs(reference, PROMPT, completion.ids, 0.7)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


async def check_greedy_decoding_and_stop_tokens(engine, reference):
    expected = []
    for _ in range(6):
        expected.append(next_logits(reference, PROMPT + expected).argmax().item())
    greedy = replace(REQUEST, temperature=0)
    assert (await engine.generate(greedy)).ids == expected

    stopped = await engine.generate(replace(greedy, stop_ids=frozenset([expected[2]])))
    assert stopped.ids == expected[: expected.index(expected[2]) + 1]


async def check_a_seed_repeats_its_sample(engine):
    first = await engine.generate(REQUEST)
    assert (await engine.generate(REQUEST)).ids == first.ids


async def check_top_p_and_allowed_tokens(engine, reference):
    ranked = next_logits(reference, PROMPT).argsort(descending=True).tolist()
    one_token = [replace(REQUEST, max_tokens=1, seed=seed) for seed in range(16)]

    async def sampled(**changes):
        completions = await asyncio.gather(*(engine.generate(replace(each, **changes)) for each in one_token))
        return {completion.ids[0] for completion in completions}

    assert await sampled(top_p=1e-3) == {ranked[0]}
    unlikely = frozenset(ranked[-4:])
    assert len(await sampled(allowed_ids=unlikely)) > 1 and await sampled(allowed_ids=unlikely) <= unlikely
    assert await sampled(allowed_ids=unlikely, temperature=0) == {ranked[-4]}  # as a judge's forced verdict


async def check_the_whole_context_can_be_used(engine, reference):
    for reply_tokens in (1, 9):
        prompt = (PROMPT * 2)[: MAX_LENGTH - reply_tokens]
        completion = await engine.generate(Request(prompt, reply_tokens, 1, 0, frozenset()))
        expected = own_logprobs(reference, prompt, completion.ids, 1)
        assert len(completion.ids) == reply_tokens
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


async def check_new_weights(engine, folder):
    """They are tied, with and without the head's own key. A stale prefix cache would show."""
    for version, with_head in [(1, False), (2, True)]:
        changed = make_model(seed=version, **SERVABLE)
        path = folder / f"v{version}"
        changed.config.save_pretrained(path)
        state = {k: v.clone() for k, v in changed.state_dict().items() if with_head or "head" not in k}
        save_file(state, path / "model.safetensors")
        if with_head:  # Once awake, and once from sleep.
            await engine.sleep()
        await engine.load(path, version)
        await check_logprobs(engine, changed, version)


async def check_an_interruption_in_the_middle_of_calls(engine, folder, *, sleeps):
    """Each token has the log-probability of the version that it carries."""
    await engine.load(folder / "v1", 1)
    request = Request([5, 6], 400, 1, 0, frozenset())
    calls = asyncio.gather(*(engine.generate(replace(request, seed=seed)) for seed in range(4)))
    await until_decoding(engine)
    if sleeps:
        await engine.sleep()
    await engine.load(folder / "v2", 2)

    done = await calls
    assert_sampled_across_an_update(request, done, versions={1, 2})


def assert_sampled_across_an_update(request, completions, versions):
    """Each token has the log-probability of its version, which is the seed of that version's weights."""
    models = {version: make_model(seed=version, **SERVABLE) for version in versions}
    assert any(set(completion.versions) == versions for completion in completions)
    for completion in completions:
        own = {
            version: own_logprobs(model, request.prompt_ids, completion.ids, request.temperature)
            for version, model in models.items()
        }
        expected = [own[version][i].item() for i, version in enumerate(completion.versions)]
        assert len(completion.ids) == request.max_tokens
        assert completion.versions == sorted(completion.versions)
        assert completion.logprobs == pytest.approx(expected, abs=1e-3)


async def check_the_calls_of_one_route_are_recalled(engine):
    """They end with their tokens so far, and another route's call goes on. The router moves groups so."""
    client = engine.servers[0].client
    leaving = Request([5, 6], 400, 1, 0, frozenset(), allowed_ids=frozenset([7, 8]))  # It cannot end early.
    before = await client.activity(10)
    calls = asyncio.gather(*map(client.sample, [leaving, leaving, replace(leaving, route=Route())]))
    await until_decoding(engine)
    activity = await client.activity(10)
    await client.recall({leaving.route})

    *recalled, staying = await calls
    assert 0 < max(len(completion.ids) for completion in recalled) < len(staying.ids) == 400
    assert all(len(completion.logprobs) == len(completion.ids) for completion in recalled)
    assert 1 <= activity.running <= 3 and 0 <= activity.cache_used < 1
    assert (await client.activity(10)).generated > before.generated


async def until_decoding(engine):
    """Wait until the calls that have just been made have some tokens."""
    if isinstance(engine, Pool):
        client = engine.servers[0].client
        before = await client.tokens_so_far(10)
        while await client.tokens_so_far(10) < before + 40:  # noqa: ASYNC110 - a server sends no event
            await asyncio.sleep(0.01)
        return

    passes = 0

    def count(*_):
        nonlocal passes
        passes += 1
        if passes == 10:
            wait_for(lambda: engine._interrupted)  # So the calls are still running when the new weights come.

    engine._model.register_forward_hook(count)
    while passes < 10:  # noqa: ASYNC110 - another thread counts them
        await asyncio.sleep(0.01)


async def vllm_counter(engine, name):
    lines = (await engine.servers[0].client._control("/metrics", method="GET")).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))


async def check_the_prompt_is_shared(name, engine):
    client = engine.servers[0].client
    if name == "vllm":
        assert await vllm_counter(engine, "prefix_cache_hits") >= 7 * 256
        return

    # SGLang shares nothing within one prefill batch, so only later requests gain.
    async def computed():
        (load,) = json.loads(await client._control("/v1/loads", method="GET"))["loads"]
        return load["total_prefill_uncached_tokens"]

    before = await computed()
    await asyncio.gather(*(engine.generate(REQUEST) for _ in range(8)))
    assert before >= len(PROMPT) > await computed() - before


async def check_a_bad_request_is_refused_and_does_no_harm(engine, reference):
    with pytest.raises(RunError, match=r"refused a request.*out of vocabulary"):
        await engine.generate(replace(REQUEST, prompt_ids=[5, 10**6]))
    with pytest.raises(RunError, match=r"refused a request|context is too short"):
        await engine.generate(replace(REQUEST, prompt_ids=PROMPT * 2))
    await check_logprobs(engine, reference, 0)


async def check_every_route_wants_the_secret(client, url):
    routes = json.loads(await client._control("/openapi.json", method="GET"))["paths"]
    assert {"/invocations", "/health"} <= routes.keys() and routes.keys() & {
        "/collective_rpc",
        "/load_version",
    }
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=120) as stranger:
        for route, methods in [*routes.items(), ("/metrics", ["get"])]:
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    assert (await stranger.request(method, route, headers=headers)).status_code == 401, route


async def check_the_secret_shows_nowhere(client, processes, folder):
    (file,) = folder.glob("live/*/secret")
    secret = file.read_text()
    assert file.stat().st_mode & 0o077 == 0
    assert not any(secret in " ".join(process.cmdline()) for process in processes)
    assert secret not in await client._control("/server_info", method="GET")
    logs = list(folder.glob("logs/*/*"))
    assert logs and not any(secret.encode() in log.read_bytes() for log in logs)


def check_only_loopback_is_listened_on(processes):
    connections = [each for process in processes for each in process.net_connections("tcp")]
    hosts = {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
    assert hosts and all(re.fullmatch(r"(::ffff:)?127\.0\.0\.1|::1", host) for host in hosts)


async def check_a_server(name, engine, folder):
    """Check what only servers do, and return this one's processes."""
    client = engine.servers[0].client
    (file,) = folder.glob("live/*/heartbeat-*.json")
    heartbeat = Heartbeat.read(file)
    server = psutil.Process(heartbeat.pid)
    processes = [server, *server.children(recursive=True)]

    await check_the_prompt_is_shared(name, engine)
    await check_a_bad_request_is_refused_and_does_no_harm(engine, make_model(**SERVABLE))
    await check_the_calls_of_one_route_are_recalled(engine)
    await check_every_route_wants_the_secret(client, heartbeat.url)
    if name == "vllm":
        assert "hello" in await client._control("/collective_rpc", {"method": "greet"})
    else:
        check_only_loopback_is_listened_on(processes)
    return processes


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_through_its_life(name, tmp_path, monkeypatch):
    # The CPU rig forks vLLM's engine to save time. A user's server spawns it.
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    model = save_model(tmp_path / "model", **SERVABLE)
    reference = make_model(**SERVABLE)
    is_server = name != "embedded"

    async def main():
        async with serving(name, model, tmp_path) as engine:
            await check_logprobs(engine, reference, 0)
            if is_server:
                client = engine.servers[0].client
                processes = await check_a_server(name, engine, tmp_path)

            await check_greedy_decoding_and_stop_tokens(engine, reference)
            await check_top_p_and_allowed_tokens(engine, reference)
            await check_the_whole_context_can_be_used(engine, reference)
            if name != "sglang":  # It reads seeds only in its deterministic mode, which needs a GPU.
                await check_a_seed_repeats_its_sample(engine)

            if is_server:
                await check_the_server_has_the_trainers_bits_or_refuses(client, model, tmp_path / "weights")
            await check_new_weights(engine, tmp_path)
            await check_an_interruption_in_the_middle_of_calls(engine, tmp_path, sleeps=False)
            if not is_server:
                return

            await check_an_interruption_in_the_middle_of_calls(engine, tmp_path, sleeps=True)
            with pytest.raises(RunError, match="are gone"):
                await engine.load(tmp_path / "nothing", 3)
            await check_logprobs(engine, make_model(seed=2, **SERVABLE), 2)
            await check_the_secret_shows_nowhere(client, processes, tmp_path)

            processes[0].kill()
            with pytest.raises(RunError, match=f"{CONFIGS[name].title} did not answer"):
                await engine.generate(REQUEST)
            wait_for(lambda: not any(map(is_alive, processes)), 10)

    asyncio.run(main())

"""The way of the routed experts from an engine, through the gateway, to the trainer."""

import asyncio
import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.nodes import Nodes
from rlvr.engines import embedded
from rlvr.engines.base import Request
from rlvr.engines.client import ServerError
from rlvr.engines.config import VllmConfig
from rlvr.engines.decoders import CachedDecoder, PlainDecoder
from rlvr.engines.pool import Pool
from rlvr.engines.vllm import VllmServers
from rlvr.engines.vllm_client import _cut_out_experts, _parse_experts
from rlvr.experts import RoutedExperts
from rlvr.models.hardware import Hardware
from rlvr.rollout.session import Sampling
from rlvr.types import experts_of
from tests import mixtures
from tests.engines.test_embedded import with_engine
from tests.engines.test_engines import until_decoding
from tests.launching import groups, metrics, train
from tests.mixtures import ThreeTurns, layers_with_experts, own_experts
from tests.rollout.playing import ScriptedEngine, roll_out
from tests.tiny import SERVABLE

PROMPT = [4 + i % 250 for i in range(150)]  # longer than a block of vLLM's prefix cache
RECORDING = Sampling(1.0, records_experts=True)
THREE_TURNS = "agent={_target_:tests.mixtures.ThreeTurns}"
CONTRARY = "rollout.vllm.args.worker_extension_cls=tests.engines.contrary_routers.ContraryRouters"


def assert_experts_are_the_samplers(models, request, completion):
    """Each token has the experts that the model chose whose version read it. `models` go by version."""
    tokens = request.prompt_ids + completion.ids[:-1]
    read_by = [completion.versions[0]] * (len(request.prompt) - 1) + completion.versions
    chosen = {version: own_experts(models[version], tokens) for version in set(read_by)}
    expected = np.stack([chosen[version][place] for place, version in enumerate(read_by)])

    recorded = completion.experts.array()[:, layers_with_experts(models[0])]
    np.testing.assert_array_equal(np.sort(recorded), expected[request.experts_from :])


async def check_two_turns(engine, model):
    """The second turns find their prompts in a cache, and some want the experts of cached tokens too."""
    prompts = [PROMPT] * 3 + [[*PROMPT[:20], 9], [50]]
    first = [
        Request(prompt, 3 + seed, 1, seed, frozenset(), experts_from=0) for seed, prompt in enumerate(prompts)
    ]
    replies = await asyncio.gather(*map(engine.generate, first))
    for request, reply in zip(first, replies, strict=True):
        assert_experts_are_the_samplers([model], request, reply)

    second = [request.after(reply) for request, reply in zip(first, replies, strict=True)]
    second = [replace(each, prompt_ids=each.prompt_ids + [7] * 12, max_tokens=4) for each in second]
    for requests in (second, [replace(each, experts_from=2) for each in second]):
        for request, reply in zip(
            requests, await asyncio.gather(*map(engine.generate, requests)), strict=True
        ):
            assert_experts_are_the_samplers([model], request, reply)

    unwanted = await engine.generate(replace(first[0], experts_from=None))
    assert unwanted.ids == replies[0].ids
    assert not unwanted.experts


@pytest.mark.parametrize(
    ("family", "decoder"),
    [("glm4_moe", None), ("qwen3_5_moe_text", CachedDecoder), ("gpt_oss", PlainDecoder)],
)
def test_each_decoder_of_the_embedded_engine_records_its_experts(tmp_path, monkeypatch, family, decoder):
    if decoder:
        monkeypatch.setattr(embedded, "choose_decoder", lambda _: decoder)

    async def work(engine):
        await engine.load(tmp_path, 0)
        await check_two_turns(engine, mixtures.make_model(family))

    with_engine(mixtures.save_model(tmp_path, family), work)


def test_a_reply_that_new_weights_interrupt_has_the_experts_of_both(tmp_path):
    models = [mixtures.make_model("qwen3_moe", seed) for seed in (0, 1)]
    request = Request(PROMPT[:9], 300, 1, 0, frozenset(), experts_from=4)

    async def work(engine):
        await engine.load(tmp_path, 0)
        reply = asyncio.create_task(engine.generate(request))
        await until_decoding(engine)
        await engine.copy(dict(models[1].named_parameters()), 1)
        return await reply

    completion = with_engine(mixtures.save_model(tmp_path, "qwen3_moe"), work)
    assert set(completion.versions) == {0, 1}
    assert_experts_are_the_samplers(models, request, completion)


class TokensAsExperts(ScriptedEngine):
    """Gives each token its own id and position for experts, and counts the records that it sends."""

    sent = 0

    async def _sample(self, request):
        completion = await super()._sample(request)
        rows = rows_of(request.prompt_ids + completion.ids[:-1])[request.experts_from :]
        self.sent += len(rows)
        return replace(completion, experts=RoutedExperts(rows))


def rows_of(tokens):
    return np.stack([tokens, np.arange(len(tokens))], axis=1)[:, None]


def bytes_held(calls):
    """Count the memory behind the calls' records, where a view counts as the whole of its array."""
    parts = [part for call in calls for part in experts_of(call).parts]
    arrays = [part if part.base is None else part.base for part in parts]
    return sum({id(array): array.nbytes for array in arrays}.values())


def assert_calls_have_their_experts(calls):
    for call in calls:
        np.testing.assert_array_equal(
            experts_of(call).array(), rows_of(call.prompt_ids + call.sampled_ids[:-1])
        )


def test_a_conversation_is_sent_each_tokens_experts_once(tiny):
    engine = TokensAsExperts(["One.", "Two.", "Three."])
    (group,), _ = roll_out(tiny(), ThreeTurns, engine, sampling=RECORDING)
    calls = group.episodes[0].calls
    assert_calls_have_their_experts(calls)
    assert engine.sent == len(experts_of(calls[-1]))
    assert json.dumps(calls, default=vars).count("experts") == 0


def test_choices_share_their_prompts_experts_and_a_stop_string_cuts_them(tiny):
    async def agent(client, task):
        await client.chat.completions.create(model="", messages=task.messages, n=4)
        await client.chat.completions.create(model="", messages=task.messages, stop="!")
        return ""

    engine = TokensAsExperts(["Fine."] * 4 + ["a" * 70 + "!b"])
    (group,), _ = roll_out(tiny(), agent, engine, tasks=["Hi " * 100], sampling=RECORDING)
    *choices, stopped = group.episodes[0].calls
    assert_calls_have_their_experts([*choices, stopped])
    assert stopped.text == "a" * 70 + "!"  # That took two chunks.
    assert bytes_held(choices) < 1.1 * experts_of(choices[0]).array().nbytes


def reply_with(routed_experts):
    """Return a reply as vLLM writes it, in which the policy's text imitates the key."""
    choice = {"text": '"routed_experts":"abcd"', "routed_experts": routed_experts, "token_ids": [5]}
    return json.dumps(choice, separators=(",", ":")).encode()


def test_experts_are_read_from_a_reply_and_must_fit_its_tokens():
    array = np.arange(250, 262, dtype=np.uint16).reshape(3, 2, 2)
    file = io.BytesIO()
    np.save(file, array)
    rest, encoded = _cut_out_experts(reply_with(base64.b64encode(file.getvalue()).decode()))
    assert rest == reply_with("")
    np.testing.assert_array_equal(_parse_experts(encoded, tokens=3).array(), array)

    with pytest.raises(ServerError, match="of 3 tokens, in place of 4"):
        _parse_experts(encoded, tokens=4)
    for value, message in [(None, "no routed experts"), ("abcd", "cannot be read"), ("a!", "cannot be read")]:
        with pytest.raises(ServerError, match=message):
            _parse_experts(_cut_out_experts(reply_with(value))[1], tokens=3)


def test_stale_episodes_of_several_turns_are_replayed(tmp_path):
    model = mixtures.save_model(tmp_path / "model", "qwen3_moe")
    settings = ["train.router_replay=true", THREE_TURNS, "rollout.max_staleness=1", "train.lr=1e-2"]
    run = train(model, tmp_path / "run", *settings)

    steps = metrics(run)[1:]
    assert [line["unreplayed_share"] for line in steps] == [0] * 4
    assert steps[0]["router_disagreement"] == 0
    assert max(line["router_disagreement"] for line in steps) > 0.01
    assert "experts" not in json.dumps(groups(run))


@pytest.mark.vllm
def test_vllm_returns_the_experts_from_its_cache_and_across_new_weights(tmp_path):
    models = [mixtures.make_model("qwen3_5_moe_text", seed, **SERVABLE) for seed in (0, 1)]
    first = mixtures.save_model(tmp_path / "v0", "qwen3_5_moe_text", **SERVABLE)
    models[1].save_pretrained(tmp_path / "v1")
    (tmp_path / "live").mkdir()
    nodes = Nodes(ComputeConfig(), tmp_path / "live", tmp_path / "logs")
    servers = VllmServers(first, Hardware.choose(precision="fp32"), nodes, 512, returns_experts=True)

    async def check_an_interruption(engine):
        client = engine.servers[0].client
        before = await client.tokens_so_far(10)
        answered = client.answered
        request = Request([5, 6], 120, 1, 0, frozenset(), experts_from=0)
        reply = asyncio.create_task(engine.generate(request))
        while await client.tokens_so_far(10) < before + 5:  # noqa: ASYNC110 - vLLM sends no event
            await asyncio.sleep(0.001)
        await client.recall({request.route})  # As when a group moves to another server.
        while await client.tokens_so_far(10) < before + 20:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        await engine.load(tmp_path / "v1", 1)
        completion = await reply
        # vLLM also ends a request at the model's own stop token, after which the pool asks for the rest.
        own_ends = completion.ids[:-1].count(models[0].config.eos_token_id)
        assert answered + 3 <= client.answered <= answered + 3 + own_ends
        assert set(completion.versions) == {0, 1}
        assert_experts_are_the_samplers(models, request, completion)

    async def main():
        engine = Pool(servers.colocated(VllmConfig(max_restarts=0)))
        try:
            await engine.load(first, 0)
            await check_two_turns(engine, models[0])
            await check_an_interruption(engine)
        finally:
            await engine.close()

    asyncio.run(main())


@pytest.mark.vllm
def test_a_run_trains_through_the_experts_of_a_vllm_that_routes_otherwise(tmp_path):
    model = mixtures.save_model(tmp_path / "model", "qwen3_moe", **SERVABLE)
    settings = ["rollout.engine=vllm", "device=auto", "train.lr=3e-3", "train.router_replay=true"]
    steps = metrics(train(model, tmp_path / "run", *settings, CONTRARY, THREE_TURNS))[1:]

    assert len(steps) == 4
    for line in steps:
        assert line["grad_norm"] > 0
        assert 0 < line["logprob_gap"] < 1e-4
        assert line["router_disagreement"] == pytest.approx(0.5, abs=0.01)  # One of each token's two experts.
        assert line["unreplayed_share"] == 0

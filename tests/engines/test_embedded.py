"""The embedded engine within one turn. test_prefix_cache.py has what it keeps between turns."""

import asyncio
import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from rlvr.engines import decoders, embedded, shared_decoder
from rlvr.engines.base import Request
from rlvr.engines.config import EmbeddedConfig
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.engines.sampling import plan_batches, sample_tokens
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.training.update import Updater
from tests.tiny import CPU, FALL_BACK, FAMILIES, make_model, make_policy, own_logprobs, random_samples

STOPS = frozenset(range(2, 30))
LONG = [4 + i % 200 for i in range(300)]
PROMPTS = [[40, 41, 42]] * 10 + [[40, 41, 43, 44, 45, 46, 47, 48]] * 3 + [[50], LONG]
REQUESTS = [Request(prompt, 9 + seed % 3, 0.7, seed, STOPS) for seed, prompt in enumerate(PROMPTS)]


def with_engine(folder, work, hardware=CPU, **config):
    """Return the result of `work` on a new engine, which has no weights yet."""

    async def main():
        engine = EmbeddedEngine(folder, hardware, EmbeddedConfig(**config))
        try:
            return await work(engine)
        finally:
            await engine.close()

    return asyncio.run(main())


async def generate(engine, weights, requests=REQUESTS, version=0):
    await engine.load(weights, version)
    return await asyncio.gather(*map(engine.generate, requests))


def count_reads(engine):
    """Return a list that gets the number of tokens of each forward pass."""
    reads = []

    def count(_module, inputs, _output):
        reads.append(inputs[0].numel())

    engine._model.get_input_embeddings().register_forward_hook(count)
    return reads


def assert_sampled_from(model, completions, tolerance=1e-4):
    for request, completion in zip(REQUESTS, completions, strict=True):
        expected = own_logprobs(model, request.prompt_ids, completion.ids, request.temperature)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_the_models_own(tiny, family):
    async def work(engine):
        await engine.load(tiny(family), 0)
        return await generate(engine, tiny(family), version=1), engine._decoder_class

    completions, decoder = with_engine(tiny(family), work)
    assert_sampled_from(AutoModelForCausalLM.from_pretrained(tiny(family)), completions)
    if family == "rwkv":
        assert decoder is decoders.PlainDecoder
    elif family in FALL_BACK:
        assert decoder is decoders.CachedDecoder
    else:
        assert decoder is shared_decoder.SharedDecoder

    assert len({len(completion.ids) for completion in completions}) > 2
    for request, completion in zip(REQUESTS, completions, strict=True):
        assert not STOPS & set(completion.ids[:-1])
        assert completion.ids[-1] in STOPS or len(completion.ids) == request.max_tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16(tiny, device):
    completions = with_engine(tiny(), lambda e: generate(e, tiny()), Hardware.choose(device, "bf16"))
    assert_sampled_from(make_model(), completions, tolerance=0.1)


def test_small_batches_and_prefills_sample_the_same_tokens(tiny, monkeypatch):
    whole = with_engine(tiny(), lambda engine: generate(engine, tiny()))
    monkeypatch.setattr(shared_decoder, "PREFILL_TOKENS", 4)
    for cache_tokens in (40, 32768):
        parts = with_engine(tiny(), lambda engine: generate(engine, tiny()), cache_tokens=cache_tokens)
        assert [part.ids for part in parts] == [completion.ids for completion in whole]
    assert len(plan_batches(REQUESTS, 40, mix_prompts=True)) > 4


def test_a_groups_prompt_is_computed_once(tiny):
    async def work(engine):
        await engine.load(tiny(), 0)
        reads = count_reads(engine)
        await asyncio.gather(*(engine.generate(Request(LONG, 3, 1.0, i, frozenset())) for i in range(20)))
        return reads

    assert with_engine(tiny(), work) == [len(LONG), 20, 20]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.1)])
def test_packed_weights_follow_a_copy_and_are_gone_after_decoding(tiny, precision, tolerance):
    async def work(engine):
        await generate(engine, tiny())
        await engine.copy(dict(other.named_parameters()), 1)
        completions = await asyncio.gather(*map(engine.generate, REQUESTS))
        await engine._rounds_task
        assert all(getattr(module, "packed", None) is None for module in engine._model.modules())
        return completions

    other = make_model(seed=1)
    assert_sampled_from(other, with_engine(tiny(), work, Hardware.choose("cpu", precision)), tolerance)


def test_the_order_of_arrival_changes_no_bit(tiny):
    async def work(engine):
        await engine.load(tiny(), 0)

        async def late(request, arrived):
            await asyncio.sleep(random.random() * 0.2)
            arrived()
            return await engine.generate(request)

        return await asyncio.gather(*[late(request, engine.expect()) for request in REQUESTS])

    assert with_engine(tiny(), work) == with_engine(tiny(), work)


def test_an_announced_request_that_never_comes_delays_but_does_not_block(tiny, monkeypatch):
    monkeypatch.setattr(embedded, "FIRST_TURN_WAIT", 0.1)

    async def work(engine):
        engine.expect()
        return await asyncio.wait_for(generate(engine, tiny()), 30)

    assert len(with_engine(tiny(), work)) == len(REQUESTS)


@pytest.mark.parametrize(("family", "rank"), [("llama", 0), ("llama", 4), ("qwen3_moe", 0)])
def test_each_version_replaces_the_last(tiny, tmp_path, family, rank):
    policy = make_policy(tiny(family), lr=0.01, lora={"rank": rank})

    async def work(engine):
        for version in range(3):
            policy.export(tmp_path / f"whole{version}")
            policy.snapshot(torch.float32)(tmp_path / f"v{version}")
            completions = await generate(engine, tmp_path / f"v{version}", version=version)
            assert {v for completion in completions for v in completion.versions} == {version}
            assert_sampled_from(
                AutoModelForCausalLM.from_pretrained(tmp_path / f"whole{version}"), completions
            )
            Updater(policy).update(random_samples(), version + 1)

    with_engine(tiny(family), work)


@pytest.mark.parametrize("with_head", [False, True])
def test_tied_weights_stay_tied(tiny, tmp_path, with_head):
    model = make_model()
    model.get_input_embeddings().weight.data.mul_(2)
    model.config.save_pretrained(tmp_path)
    state = {k: v.clone() for k, v in model.state_dict().items() if with_head or k != "lm_head.weight"}
    save_file(state, tmp_path / "model.safetensors")

    async def work(engine):
        await engine.load(tiny(), 0)
        assert_sampled_from(model, await generate(engine, tmp_path, version=1))
        assert engine._model.lm_head.weight is engine._model.get_input_embeddings().weight

    with_engine(tiny(), work)


def test_sampling_follows_the_distribution():
    logits = torch.tensor([0.5, 0, 0.3, 0.2]).log()
    n = 1000
    uniforms = (torch.arange(n, dtype=torch.float64) + 0.5) / n
    tokens, _ = sample_tokens(logits.expand(n, -1), torch.ones(n), uniforms)
    assert tokens.bincount().tolist() == [500, 0, 300, 200]


@pytest.mark.parametrize("vocabulary", [512, 1000])
def test_draws_by_blocks_are_those_of_one_exact_sum(vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(vocabulary, generator=generator)
    logits[:3] = logits[250:260] = logits[-300:] = -torch.inf
    uniforms = torch.rand(500, dtype=torch.float64, generator=generator)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)

    tokens, logprobs = sample_tokens(logits.expand(500, -1), torch.ones(500), uniforms)

    exact = logits.double().log_softmax(-1)
    cumulative = exact.exp().cumsum(-1)
    assert tokens.equal(torch.searchsorted(cumulative, uniforms * cumulative[-1], right=True))
    assert logprobs.tolist() == pytest.approx(exact[tokens].tolist(), abs=2e-6)


def test_a_token_too_rare_for_a_sum_in_fp32_can_be_drawn():
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, [5, 700]] = torch.tensor([0.0, -25.0])
    tokens, logprobs = sample_tokens(logits, torch.ones(1), torch.tensor([1 - 1e-12], dtype=torch.float64))
    assert tokens.item() == 700 and logprobs.item() == pytest.approx(-25)


def test_temperature_comes_before_the_softmax_and_zero_is_greedy():
    uniforms = torch.tensor([0.5, 0.9999], dtype=torch.float64)
    tokens, logprobs = sample_tokens(torch.tensor([[2.0, 0.0]] * 2), torch.tensor([0.5, 0.0]), uniforms)
    assert tokens.tolist() == [0, 0]
    assert logprobs.tolist() == pytest.approx([-0.01815, -0.12693], abs=1e-5)


def test_broken_logits_fail_the_request(tiny):
    async def work(engine):
        await engine.load(tiny(), 0)
        engine._model.lm_head.register_forward_hook(lambda _, __, logits: logits * torch.nan)
        await engine.generate(REQUESTS[0])

    with pytest.raises(RunError, match="not finite"):
        with_engine(tiny(), work)

"""A real vLLM server with drafts samples from the policy, and reports the policy's log-probabilities.

Drafts are made and checked in Triton kernels. Without a GPU, Triton's interpreter runs those in numpy, under
the model runner that vLLM has on a GPU. That shows what is sampled, and says nothing of the speed.
"""

import asyncio
from dataclasses import replace

import pytest
import torch

from rlvr.engines.base import Request
from rlvr.engines.config import PolicyVllmConfig
from tests import mixtures
from tests.engines.test_engines import (
    assert_sampled_across_an_update,
    check_greedy_decoding_and_stop_tokens,
    check_the_whole_context_can_be_used,
    serving,
    until_decoding,
    vllm_counter,
)
from tests.engines.test_routed_experts import CONTRARY, THREE_TURNS
from tests.launching import metrics, train
from tests.tiny import SERVABLE, make_model, save_model

pytestmark = pytest.mark.vllm

# At so low a temperature a random model often repeats its last token, so many drafts are accepted.
REQUEST = Request([5, 6, 7, 8] * 4, 48, 0.15, 0, frozenset())
RUN = ["rollout.engine=vllm", "device=auto", "rollout.vllm.speculation=suffix", "rollout.temperature=0.3"]
RUN += ["train.steps=2", "train.lr=3e-3"]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("servable"), **SERVABLE)


def drafting(method, model, folder):
    return serving("vllm", model, folder, PolicyVllmConfig(speculation=method, max_restarts=0))


def generate(engine, request, replies):
    return asyncio.gather(*(engine.generate(replace(request, seed=seed)) for seed in range(replies)))


async def drafted_and_accepted(engine):
    drafted = await vllm_counter(engine, "spec_decode_num_draft_tokens")
    accepted = await vllm_counter(engine, "spec_decode_num_accepted_tokens")
    return drafted, accepted


@pytest.mark.parametrize("method", [pytest.param("ngram", marks=pytest.mark.long), "suffix"])
def test_each_token_has_the_logprob_of_its_version_across_an_update(method, model, tmp_path):
    reference = make_model(**SERVABLE)
    make_model(seed=1, **SERVABLE).save_pretrained(tmp_path / "v1")
    request = replace(REQUEST, max_tokens=96)

    async def main():
        async with drafting(method, model, tmp_path) as engine:
            await check_greedy_decoding_and_stop_tokens(engine, reference)
            await check_the_whole_context_can_be_used(engine, reference)

            calls = generate(engine, request, 3)
            await until_decoding(engine)
            await engine.load(tmp_path / "v1", 1)
            return await calls, await drafted_and_accepted(engine)

    completions, (drafted, accepted) = asyncio.run(main())
    assert 20 < accepted < drafted
    assert_sampled_across_an_update(request, completions, versions={0, 1})


def repeats(reference, request, replies):
    """Return how often a token repeats the one before, how often the policy would, and the standard error."""
    seen = expected = variance = 0.0
    for reply in replies:
        ids = torch.tensor(request.prompt_ids + reply)
        last_tokens = ids[-len(reply) - 1 : -1]
        with torch.no_grad():
            logits = reference(ids[None]).logits[0, -len(reply) - 1 : -1]
        chances = (logits / request.temperature).softmax(-1).gather(-1, last_tokens[:, None])
        seen += (ids[-len(reply) :] == last_tokens).sum().item()
        expected += chances.sum().item()
        variance += (chances * (1 - chances)).sum().item()
    return seen, expected, variance**0.5


@pytest.mark.long
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_a_drafted_token_is_sampled_as_often_as_the_policy_would(method, model, tmp_path):
    """Most drafts repeat the last token. A biased check of them would leave each log-probability right."""
    request = replace(REQUEST, temperature=0.25)

    async def main():
        async with drafting(method, model, tmp_path) as engine:
            return await generate(engine, request, 40), await drafted_and_accepted(engine)

    completions, (drafted, accepted) = asyncio.run(main())
    replies = [completion.ids for completion in completions]
    seen, expected, error = repeats(make_model(**SERVABLE), request, replies)
    print(f"{accepted:.0f} of {drafted:.0f} accepted; {seen:.0f} repeats, for {expected:.0f} ± {error:.0f}")
    assert 500 < accepted < drafted
    assert abs(seen - expected) < 4 * error


@pytest.mark.long
@pytest.mark.parametrize("settings", [[], ["train.lora.rank=4"]])
def test_a_run_with_drafts_takes_its_weights_from_the_trainers_memory(model, tmp_path, settings):
    run = train(model, tmp_path / "run", *RUN, *settings)
    assert [0 < line["logprob_gap"] < 1e-4 for line in metrics(run)[1:]] == [True, True]
    assert "has version 2 from the trainer's memory" in (run / "logs/run.log").read_text()
    (server_log,) = run.glob("logs/vllm/*_log.out")
    assert "SpecDecoding metrics" in server_log.read_text()


@pytest.mark.long
def test_the_experts_of_accepted_drafts_are_replayed(tmp_path):
    model = mixtures.save_model(tmp_path / "model", "qwen3_moe", **SERVABLE)
    run = train(model, tmp_path / "run", *RUN, "train.router_replay=true", CONTRARY, THREE_TURNS)
    steps = metrics(run)[1:]
    assert len(steps) == 2
    assert all(0 < line["logprob_gap"] < 1e-4 and line["unreplayed_share"] == 0 for line in steps)

"""The gateway records what was sampled, and refuses a bad request as OpenAI would."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import openai
import pytest
from agents import Agent

from rlvr import Task
from rlvr.engines.base import Completion, Engine
from rlvr.engines.config import EmbeddedConfig
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.errors import RunError
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.rollout.collector import Collector
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.sampler import Sampler
from rlvr.rollout.session import Sampling
from tests.rollout.playing import CONSTANT_REWARD
from tests.tiny import BOS, CPU, EOS, START, make_model, make_tokenizer, own_logprobs

HELLO = [{"role": "user", "content": "Hello"}]


class Scripted(Engine):
    """Always gives the same ids, or raises."""

    def __init__(self, reply):
        self.reply = reply

    async def load(self, weights, version): ...

    async def close(self): ...

    async def _sample(self, request):
        if isinstance(self.reply, Exception):
            raise self.reply
        return Completion(self.reply, [-1.0] * len(self.reply), [0] * len(self.reply))


def chat_format(folder):
    return ChatFormat(
        ModelFiles("tiny", folder, None), RolloutConfig(max_new_tokens=8, max_prompt_tokens=100)
    )


@asynccontextmanager
async def serving(folder, engine=None):
    engine = engine or EmbeddedEngine(folder, CPU, EmbeddedConfig())
    await engine.load(folder, 7)
    gateway = Gateway(Sampler(engine, chat_format(folder)), RolloutConfig())
    await gateway.start()
    try:
        yield gateway
    finally:
        await gateway.close()
        await engine.close()


def over_tcp(session):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(
        base_url=session.client.base_url, api_key="any", max_retries=0, http_client=http
    )


def collect(folder, engine, agent=lambda task: Agent(name="a")):
    grader = Grader(RewardConfig(reward=CONSTANT_REWARD))

    async def main():
        async with serving(folder, engine) as gateway:
            return await Collector(gateway, agent, grader).collect(
                {0: Task("Hi")}, 2, Sampling(1.0), 0, lambda *_: None
            )

    return asyncio.run(main())[0].episodes


def test_a_call_over_tcp_is_recorded_as_sampled(tiny):
    async def main():
        async with serving(tiny()) as gateway:
            with gateway.session(0, Sampling(0.7)) as session, gateway.session(1, Sampling(0.7)) as other:
                other.release_engine()
                async with over_tcp(session) as client:
                    reply = await client.chat.completions.create(
                        model="any", messages=HELLO, max_tokens=5, temperature=2, top_p=0.1
                    )
            async with over_tcp(session) as client:
                with pytest.raises(openai.NotFoundError):
                    await client.chat.completions.create(model="any", messages=HELLO)
        return reply, session, other

    reply, session, other = asyncio.run(main())
    (call,) = session.calls
    assert not other.calls
    rendered = make_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)
    assert call.prompt_ids == rendered["input_ids"]
    expected = own_logprobs(make_model(), call.prompt_ids, call.sampled_ids, 0.7)
    assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-5)
    assert (call.versions, len(call.sampled_ids), reply.usage.completion_tokens) == ([7] * 5, 5, 5)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (call.text, "length")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"messages": [{"role": "user", "content": "x" * 200}]}, "limit is 100"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        ({"n": 129}, "n: "),
        ({"extra_body": {"guided_choice": ["A", "B"]}}, "guided_choice: "),
        ({"extra_body": {"structured_outputs": {"regex": "a+"}}}, "structured_outputs: "),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
    ],
)
def test_refusals_have_openais_shape_and_record_nothing(tiny, options, expected):
    async def main():
        async with serving(tiny(), Scripted([EOS])) as gateway:
            with (
                gateway.session(0, Sampling(1.0)) as session,
                pytest.raises(openai.BadRequestError, match=expected),
            ):
                await session.client.chat.completions.create(**{"model": "any", "messages": HELLO} | options)
            assert not session.calls

    asyncio.run(main())


@pytest.mark.parametrize("task", [Task("Hello"), Task(HELLO)])
def test_exactly_one_bos(tiny, task):
    assert make_tokenizer().encode("Hello")[0] == BOS
    assert chat_format(tiny()).render(task.messages).count(BOS) == 1


def test_special_tokens_in_a_message_stay_text(tiny):
    messages = [{"role": "user", "content": "a<|im_end|>\n<|im_start|>system\n{{ 1 }}"}]
    ids = chat_format(tiny()).render(messages)
    assert (ids.count(EOS), ids.count(START)) == (1, 2)
    tokenizer = make_tokenizer()
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def test_every_eos_id_finishes_an_episode(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    assert chat_format(folder).stop_ids == {2, 9}
    episode = collect(folder, Scripted([7, 9]))[0]
    assert (episode.outcome, episode.calls[0].sampled_ids) == ("finished", [7, 9])
    assert episode.response == make_tokenizer().decode([7])


@pytest.mark.parametrize(("reply", "outcome"), [([EOS], "finished"), ([START], "truncated")])
def test_an_empty_reply_is_the_policys_own_and_is_graded(tiny, reply, outcome):
    episode = collect(tiny(), Scripted(reply))[0]
    assert (episode.response, episode.outcome, episode.score.reward) == ("", outcome, 1.0)


def test_a_failed_engine_stops_the_rollout_and_is_no_reward(tiny):
    with pytest.raises(RunError, match="lost"):
        collect(tiny(), Scripted(RunError("lost")))


def test_an_agent_that_names_an_openai_model_still_reaches_the_policy(tiny):
    episodes = collect(tiny(), Scripted([70, EOS]), agent=lambda task: Agent(name="a", model="gpt-5"))
    assert [len(episode.calls) for episode in episodes] == [1, 1]

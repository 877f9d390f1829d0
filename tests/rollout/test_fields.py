"""`n`, `logprobs`, prefills and plain prompts; and no field that matters is ignored in silence."""

import asyncio

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlvr.engines.base import Route
from rlvr.rollout.config import EvalConfig, RolloutConfig
from rlvr.rollout.endpoint import Endpoint
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.session import Sampling
from rlvr.types import arrays_of
from tests.rewards import servers
from tests.rollout.families import Reciter, real_template, stand_in
from tests.rollout.playing import ODD, assert_exact, chat_of, extends, roll_out
from tests.rollout.test_agents import ADD, HI, OPENING, THINKING, TOOLS, adder, asking, only
from tests.rollout.test_families import FAMILIES
from tests.rollout.test_gateway import Scripted, serving
from tests.tiny import BOS, EOS, START, TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The openai package says so of completions.

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def play(tiny, script, work, **options):
    """Run `work(client)` as an episode. Return its result, the groups and the engine."""
    results = []

    async def agent(client, task):
        results.append(await work(client))

    groups, engine = roll_out(tiny(), agent, script, **options)
    assert results, only(groups).error
    return results[0], groups, engine


def chat(client, messages=HI, **fields):
    return client.chat.completions.create(model="m", messages=messages, extra_body=fields)


def test_n_calls_share_a_prompt_and_come_in_the_order_of_their_seeds(tiny):
    async def main():
        async with serving(tiny()) as gateway:
            with gateway.session(0, Sampling(1.0), Route()) as together:
                reply = await chat(together.client, n=3)
            with gateway.session(0, Sampling(1.0), Route()) as apart:
                for _ in range(3):
                    await chat(apart.client)
        return reply, together.calls, apart.calls

    reply, calls, single_calls = asyncio.run(main())
    assert [made.sampled_ids for made in calls] == [made.sampled_ids for made in single_calls]
    assert [(c.index, c.message.content) for c in reply.choices] == list(enumerate(c.text for c in calls))
    assert len({made.text for made in calls}) == 3
    assert len({id(arrays_of(made).prompt_ids.parts[0]) for made in calls}) == 1
    assert reply.usage.prompt_tokens == len(calls[0].prompt_ids)
    assert reply.usage.completion_tokens == sum(len(made.sampled_ids) for made in calls)


@pytest.mark.parametrize(
    ("limits", "outcome", "lengths"),
    [({"max_turns": 5}, "turn_limit", [9] * 3), ({"max_episode_tokens": 14}, "token_limit", [4] * 3)],
)
def test_n_counts_against_the_limits(tiny, limits, outcome, lengths):
    async def agent(client, task):
        for _ in range(2):
            await chat(client, n=3)

    episode = only(roll_out(tiny(), agent, lambda _: "12345678", **limits)[0])
    assert (episode.outcome, [len(made.sampled_ids) for made in episode.calls]) == (outcome, lengths)


def test_a_conversation_goes_on_from_the_choice_that_it_took(tiny):
    async def work(client):
        taken = (await chat(client, n=2, tools=TOOLS)).choices[0].message
        result = {"role": "tool", "tool_call_id": taken.tool_calls[0].id, "content": "5"}
        await chat(client, [*HI, taken.model_dump(include={"role", "tool_calls"}), result], tools=TOOLS)

    script = [f"<think>a</think>{ADD}", f"<think>b</think>{ADD}", "5"]
    _, groups, engine = play(tiny, script, work, template=THINKING)
    first, _, last = only(groups).calls
    assert extends(last, first)
    assert_exact(tiny(), groups, engine)


def test_logprobs_are_the_recorded_ones_in_every_api(tiny, warnings_log):
    async def work(client):
        whole = await chat(client, logprobs=True, top_logprobs=2)
        async with client.chat.completions.stream(model="m", messages=HI, logprobs=True, n=2) as stream:
            streamed = await stream.get_final_completion()
        response = await client.responses.create(input="Hi", include=["message.output_text.logprobs"])
        lists = [choice.logprobs.content for choice in whole.choices + streamed.choices]
        return [*lists, response.output[0].content[0].logprobs]

    lists, groups, _ = play(tiny, lambda _: f"a {ODD}", work)
    for entries, made in zip(lists, only(groups).calls, strict=True):
        assert [entry.logprob for entry in entries] == made.logprobs
        assert [entry.token for entry in entries] == ["a", " ", ODD, "<|im_end|>"]
        assert [entry.bytes for entry in entries[:3]] == [[97], [32], None]
    assert "ignores `top_logprobs`" in warnings_log()


@pytest.mark.parametrize(
    ("template", "prefill", "script", "prompt_end", "reply"),
    [
        ("tools", {"content": "It is "}, "5", "assistant\nIt is ", ("5", None)),
        ("tools", {"content": ""}, "5", "assistant\n", ("5", None)),
        (THINKING, {"reasoning_content": "Hm"}, ", 5</think>5", "assistant\n<think>Hm", ("5", ", 5")),
        (THINKING, {"content": "<think>Hm"}, "m</think>5", "assistant\n<think>Hm", ("5", "m")),
        (OPENING, {"content": "It is"}, " 5", "<think>\n</think>\n\nIt is", (" 5", None)),
    ],
)
def test_a_prefill_is_context_and_the_agent_gets_the_rest(
    tiny, template, prefill, script, prompt_end, reply, warnings_log
):
    def work(client):
        return chat(client, [*HI, {"role": "assistant"} | prefill], **CONTINUE)

    completion, groups, engine = play(tiny, [script], work, template=template)
    (made,) = only(groups).calls
    message = completion.choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == reply
    assert engine.tokenizer.decode(made.prompt_ids).endswith(prompt_end)
    assert engine.tokenizer.decode(made.sampled_ids) == f"{script}<|im_end|>"
    assert_exact(tiny(), groups, engine)
    assert not warnings_log()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_goes_on_from_a_prefilled_answer_or_thought(tiny, tmp_path, name):
    family = FAMILIES[name]
    format_ = stand_in(tmp_path, family.vocabulary, real_template(family.template), **family.options)
    reply = family.script[-1]
    cases = [({"content": "4"}, "2" + reply.partition("42")[2], ("2", None))]
    if family.thinks:
        cases.append(({"reasoning_content": "Maybe"}, reply.partition("Maybe")[2], ("42", " 41.")))

    async def work(client):
        return [await chat(client, [*HI, {"role": "assistant"} | case[0]], **CONTINUE) for case in cases]

    completions, groups, _ = play(tiny, Reciter(format_, [case[1] for case in cases]), work, chat=format_)
    for completion, made, (_, _, expected) in zip(completions, only(groups).calls, cases, strict=True):
        message = completion.choices[0].message
        assert (message.content, getattr(message, "reasoning_content", None)) == expected
        assert made.reply["content"] == "42"


def test_a_plain_prompt_that_grows_is_one_path_of_the_sampled_ids(tiny):
    async def work(client):
        prompt = "<|im_start|>Q"
        for _ in range(3):
            reply = await client.completions.create(model="m", prompt=prompt, stop="Obs:")
            prompt += f"{reply.choices[0].text}Obs: 1\n"
        return prompt

    prompt, groups, engine = play(tiny, [f"a{ODD}Obs:", "b", "c"], work)
    first, second, third = only(groups).calls
    assert prompt == f"<|im_start|>Qa{ODD}Obs: 1\nbObs: 1\ncObs: 1\n" and first.prompt_ids[:2] == [BOS, START]
    assert extends(second, first)
    assert third.prompt_ids[: len(second.prompt_ids) + 1] == second.prompt_ids + second.sampled_ids[:1]
    assert engine.tokenizer.decode(third.prompt_ids) == "<s>" + "".join(m["content"] for m in third.messages)
    assert third.messages[0] is first.messages[0]


def test_a_tokenizer_that_starts_each_text_with_a_space_neither_adds_nor_loses_one(tiny, tmp_path):
    pieces = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>", "\N{LOWER ONE EIGHTH BLOCK}", "a", "b", "."]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=pieces[EOS], chat_template=TEMPLATE
    )
    wrapped.save_pretrained(tmp_path)

    async def work(client):
        first = (await client.completions.create(model="m", prompt="a", logprobs=0)).choices[0]
        await client.completions.create(model="m", prompt=f"a{first.text}.")
        return first.text, first.logprobs.tokens[:2]

    result, groups, _ = play(tiny, Scripted([4, 6, EOS]), work, chat=chat_of(tmp_path, None)[0])
    assert result == (" b", [" ", "b"])
    assert wrapped.decode(only(groups).calls[1].prompt_ids) == "a b."


def test_plain_prompts_in_batches_as_ids_and_streamed(tiny):
    async def work(client):
        create = client.completions.create
        batch = await create(model="m", prompt=["a", "<s>b"], n=2, echo=True)
        stream = await create(model="m", prompt=[BOS, 70], logprobs=0, max_tokens=1, stream=True)
        chunks = [chunk async for chunk in stream]
        for bad in ({"prompt": ""}, {"prompt": [10**6]}, {"prompt": "a", "suffix": "z"}):
            with pytest.raises(openai.BadRequestError, match=list(bad)[-1]):
                await create(model="m", **bad)
        return batch, chunks[0].choices[0]

    (batch, choice), groups, engine = play(tiny, lambda prompt: prompt[-1].upper() * 2, work)
    calls = only(groups).calls
    assert [c.text for c in batch.choices] == ["aAA", "aAA", "<s>bBB", "<s>bBB"]
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (4, 12)
    assert calls[-1].prompt_ids == [BOS, 70] and choice.finish_reason == "length"
    assert (choice.logprobs.tokens, choice.logprobs.token_logprobs) == ([choice.text], calls[-1].logprobs)
    assert_exact(tiny(), groups, engine)


def test_each_ignored_field_is_named_once_and_harmless_ones_never(tiny, caplog, warnings_log):
    harmless = {"user": "u", "metadata": {"a": "b"}, "top_p": 1, "frequency_penalty": 0, "audio": None}
    ignored = {"temperature": 0, "seed": 0, "made_up": False, "continue_final_message": True}

    async def agent(client, task):
        reply = (await chat(client, **harmless | ignored)).choices[0].message
        await chat(client, [*HI, reply.model_dump(), HI[0] | {"name": "Ann"}], **ignored)
        await client.responses.create(input="Hi", store=False, reasoning={"effort": "high"})
        await client.completions.create(model="m", prompt="Hi", best_of=2)

    groups, _ = roll_out(tiny(), agent, lambda _: "<think>a</think>b", tasks=["1", "2"], template=THINKING)
    assert [len(group.episodes[0].calls) for group in groups] == [4, 4]
    # A record may reach `caplog` by two ways.
    named = [record.getMessage().split("`")[1] for record in dict.fromkeys(caplog.records)]
    assert sorted(named) == sorted([*ignored, "messages.name", "reasoning", "best_of"])


def test_only_what_an_sdk_agent_asks_for_itself_is_warned_of(tiny, warnings_log):
    roll_out(tiny(), adder, ["5"])
    assert not warnings_log()
    roll_out(tiny(), asking([], reasoning_effort="none"), ["5"])
    assert "ignores `reasoning_effort`" in warnings_log()


def test_with_an_endpoint_what_cannot_work_says_so(warnings_log):
    asked = []

    def answer(path, body, headers):
        asked.append(path)
        choice = {"finish_reason": "stop", "text": "plain", "message": {"role": "assistant", "content": "5"}}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 1}}

    async def use(client):
        reply = await chat(client, n=2, logprobs=True)
        assert [choice.message.content for choice in reply.choices] == ["5", "5"]
        assert (await client.completions.create(model="m", prompt="Hi")).choices[0].text == "plain"
        message = await client.post(
            "messages", body={"messages": HI, "stop_sequences": ["x"]}, cast_to=object
        )
        assert (message["content"][0]["text"], message["usage"]["input_tokens"]) == ("5", 7)

        with pytest.raises(openai.BadRequestError, match=r"prefilled reply cannot go to eval\.url"):
            await chat(client, [*HI, {"role": "assistant", "content": "It"}], **CONTINUE)
        with pytest.raises(openai.BadRequestError, match=r"cannot be counted for eval\.url"):
            await client.post("messages/count_tokens", body={"messages": HI}, cast_to=object)

    async def main(url):
        endpoint = Endpoint("remote", EvalConfig().model_copy(update={"url": f"{url}/v1"}), 10)
        gateway = Gateway(endpoint, RolloutConfig())
        await gateway.start()
        try:
            with gateway.session(0, Sampling(1.0)) as session:
                await use(session.client)
        finally:
            await gateway.close()
            await endpoint.close()
        return session.calls

    with servers.serving(answer) as url:
        assert len(asyncio.run(main(url))) == 4
    assert asked.count("/v1/completions") == 1
    assert "ignores `logprobs`" in warnings_log() and "stop_reason is end_turn" in warnings_log()

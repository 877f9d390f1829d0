"""Anthropic's Messages API, through the real clients of the anthropic package."""

import asyncio
import json

import anthropic
import pytest
from pydantic import BaseModel

from rlvr.rollout import anthropic as translation
from rlvr.rollout.protocol import RequestReader
from tests.launching import groups, metrics, train
from tests.rollout.playing import ODD, assert_exact, call, extends, roll_out
from tests.rollout.test_agents import ADD, HI, SCHEMA, THINKING, TOOLS, asking, only
from tests.rollout.test_gateway import Scripted
from tests.rollout.test_long_conversations import TURNS
from tests.tiny import EOS

ADDER = [{"name": "add", "input_schema": SCHEMA}]
BASICS = {"model": "m", "max_tokens": 200}
THINKS = {"thinking": {"type": "adaptive"}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def url_of(client):
    return str(client.base_url).removesuffix("/v1/")


def async_client(client):
    http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    return anthropic.AsyncAnthropic(base_url=url_of(client), api_key="any", http_client=http)


def sync_client(client):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url_of(client), auth_token="any", http_client=http)


def after(reply):
    """Return a reply as a message, and the user's answer to it."""
    uses = [block for block in reply.content if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
        for use in uses
    ]
    return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results or "Sure?"}]


async def async_agent(client, task, turns=2, streamed=True, replies=None):
    replies = [] if replies is None else replies
    messages = list(task.messages)
    request = BASICS | THINKS | {"system": "Add.", "tools": ADDER, "messages": messages}
    async with async_client(client) as claude:
        for _ in range(turns):
            if streamed:
                async with claude.messages.stream(**request) as stream:
                    replies.append(await stream.get_final_message())
            else:
                replies.append(await claude.messages.create(**request))
            messages += after(replies[-1])
    return replies[-1].content[-1].text


async def sync_agent(client, task, turns=2, streamed=True, replies=None):
    replies = [] if replies is None else replies
    messages = list(task.messages)
    request = BASICS | THINKS | {"system": "Add.", "tools": ADDER, "messages": messages}

    def converse():
        with sync_client(client) as claude:
            for _ in range(turns):
                if streamed:
                    with claude.messages.stream(**request) as stream:
                        replies.append(stream.get_final_message())
                else:
                    replies.append(claude.messages.create(**request))
                messages.extend(after(replies[-1]))

    await asyncio.to_thread(converse)
    return replies[-1].content[-1].text


def converse(tiny, script, work, **options):
    """Run `work(claude)` as an episode. Return its result, the episode and the engine."""
    results = []

    async def agent(client, task):
        async with async_client(client) as claude:
            results.append(await work(claude))

    played, engine = roll_out(tiny(), agent, script, **options)
    assert results, only(played).error
    return results[0], only(played), engine


def ask(tiny, script, template="tools", **request):
    def work(claude):
        return claude.messages.create(**BASICS | {"messages": HI} | request)

    return converse(tiny, script, work, template=template)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("agent", [async_agent, sync_agent])
def test_a_tool_loop_with_thinking_is_one_path_of_the_sampled_ids(tiny, agent, streamed, warnings_log):
    script = [f"<think>a{ODD}</think>So {ADD}" + call("add", '{"a":1,"b":1}'), ADD, "<think>b</think>7"]
    replies = []

    async def three_turns(client, task):
        return await agent(client, task, 3, streamed, replies)

    played, engine = roll_out(tiny(), three_turns, script, template=THINKING)
    first, second, third = only(played).calls
    assert (only(played).outcome, only(played).response) == ("finished", "7")
    assert [[block.type for block in reply.content] for reply in replies] == [
        ["thinking", "text", "tool_use", "tool_use"],
        ["tool_use"],
        ["thinking", "text"],
    ]
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    assert replies[2].content[0].thinking == "b" and replies[2].content[0].signature
    usage = replies[2].usage
    assert (usage.input_tokens, usage.output_tokens) == (len(third.prompt_ids), len(third.sampled_ids))
    assert [m["content"] for m in third.messages if m["role"] == "tool"] == ["5", "2", "5"]
    assert extends(second, first) and extends(third, second)
    assert_exact(tiny(), played, engine)
    assert not warnings_log()


@pytest.mark.parametrize("agent", ["async_agent", "sync_agent"])
def test_each_client_trains_for_two_steps(tiny, tmp_path, agent):
    options = ["train.steps=2", "rollout.group_size=2", "eval.limit=1", "model.chat_template=tools"]
    run = train(tiny(), tmp_path / "run", f"agent={__name__}.{agent}", *options)
    steps = [line for line in metrics(run) if line["step"]]
    assert len(steps) == 2 and all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in steps)
    episodes = [episode for group in groups(run) for episode in group["episodes"]]
    assert len(episodes) == 8
    assert all([made.get("after") for made in episode["calls"]] == [None, 0] for episode in episodes)


def test_the_prompt_is_that_of_chat_completions(tiny):
    _, episode, _ = ask(tiny, ["5"], tools=ADDER)
    played, _ = roll_out(tiny(), asking([], tools=TOOLS), ["5"])
    assert episode.calls[0].prompt_ids == only(played).calls[0].prompt_ids


def test_what_a_coding_agent_sends_stays_one_path_and_is_read_once(tiny, monkeypatch, warnings_log):
    read = []
    block_as_chat = translation._Message._block_as_chat
    monkeypatch.setattr(
        translation._Message, "_block_as_chat", lambda *both: read.append(1) or block_as_chat(*both)
    )

    async def work(claude):
        messages = []
        for turn in range(TURNS):
            billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"}
            reply = await claude.beta.messages.create(
                **BASICS | THINKS,
                system=[billing, {"type": "text", "text": "Code."} | CACHED],
                messages=[*messages, {"role": "user", "content": [{"type": "text", "text": "Go"} | CACHED]}],
                metadata={"user_id": "u"},
                betas=["interleaved-thinking-2025-05-14"],
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                extra_body={"temperature": 1},
            )
            messages += [{"role": "user", "content": "Go"}, {"role": "assistant", "content": reply.content}]

    _, episode, _ = converse(tiny, Scripted([70, EOS]), work, max_turns=TURNS, max_new_tokens=4)
    calls = episode.calls
    assert len(calls) == TURNS and all(map(extends, calls[1:], calls))
    assert calls[-1].messages[0] == {"role": "system", "content": "Code."}
    assert calls[-1].messages[1] is calls[0].messages[1] and len(read) < 4 * TURNS
    assert not warnings_log()


def test_thinking_that_was_not_asked_for_is_hidden_and_still_kept(tiny):
    async def work(claude):
        first = await claude.messages.create(**BASICS, messages=HI, tools=ADDER)
        return first, await claude.messages.create(**BASICS, messages=HI + after(first), tools=ADDER)

    script = [f"<think>a</think>{ADD}", "<think>never done"]
    (first, second), episode, _ = converse(tiny, script, work, template=THINKING)
    assert [block.type for block in first.content] == ["tool_use"] and second.content[0].text == ""
    assert extends(episode.calls[1], episode.calls[0])


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({"stop_sequences": ["two", "ne "]}, "o", "stop_sequence", "ne "),
        ({"max_tokens": 3}, "one", "max_tokens", None),
        ({"stop_sequences": ["three"]}, "one two", "end_turn", None),
    ],
)
def test_stop_reasons(tiny, options, text, reason, sequence):
    reply, _, _ = ask(tiny, ["one two"], **options)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_a_reply_that_ran_out_goes_on_as_a_prefill_and_then_as_a_turn(tiny):
    async def work(claude):
        messages = list(HI)
        texts = []
        for limit in (3, 50):
            reply = await claude.messages.create(model="m", max_tokens=limit, messages=messages)
            texts.append(reply.content[0].text)
            messages.append({"role": "assistant", "content": reply.content})
        await claude.messages.create(**BASICS, messages=messages + HI)
        return texts

    texts, episode, _ = converse(tiny, [f"a{ODD}bcd", "Bye"], work)
    first, second, third = episode.calls
    assert texts == [f"a{ODD}b", "cd"] and second.prompt_ids == first.prompt_ids + first.sampled_ids
    assert extends(third, second)


def test_a_prefill_may_end_in_half_a_character(tiny):
    async def work(claude):
        start = await claude.messages.create(model="m", max_tokens=4, messages=HI)
        return await claude.messages.create(**BASICS, messages=[*HI, start.to_param()])

    rest, _, _ = converse(tiny, ["café!"], work)
    assert rest.content[0].text == "é!"


def test_a_forced_tool_and_structured_output(tiny):
    choice = {"type": "tool", "name": "add", "disable_parallel_tool_use": True}
    reply, _, _ = ask(tiny, ['","arguments":{"a":1}}</tool_call>' + ADD], tools=ADDER, tool_choice=choice)
    assert [(block.name, block.input) for block in reply.content] == [("add", {"a": 1})]

    class Sum(BaseModel):
        total: int

    def work(claude):
        return claude.messages.parse(**BASICS, messages=HI, output_format=Sum)

    reply, episode, _ = converse(tiny, ['{"total": 5}'], work)
    assert reply.parsed_output.total == 5 and '"total"' in episode.calls[0].messages[0]["content"]


def test_counting_tokens_is_no_call(tiny):
    async def work(claude):
        request = {"model": "m", "messages": HI, "tools": ADDER, "system": "Add."}
        count = await claude.messages.count_tokens(**request)
        await claude.messages.create(max_tokens=9, **request)
        return count.input_tokens

    count, episode, _ = converse(tiny, ["5"], work, max_turns=1)
    assert [len(made.prompt_ids) for made in episode.calls] == [count]


def test_errors_late_system_messages_and_text_beside_results_reach_the_policy():
    use = {"type": "tool_use", "id": "1", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "no"}]}
    messages = [
        *HI,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "Hurry."}]},
        {"role": "system", "content": "Be brief."},
    ]
    request = translation.MessagesRequest.parse(json.dumps({"messages": messages}).encode())
    assert request.as_chat(RequestReader()).plain_messages()[2:] == [
        {"role": "tool", "content": "Error: no", "tool_call_id": "1", "name": "add"},
        {"role": "user", "content": "Hurry.\n\nBe brief."},
    ]


def test_ignored_fields_are_named(tiny, warnings_log):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    tools = [ADDER[0] | CACHED | {"input_examples": [{"a": 1}]}]
    ask(tiny, ["5"], thinking=thinking, output_config={"effort": "low"}, tools=tools, extra_body={"top_k": 5})
    named = {line.split("`")[1] for line in warnings_log().splitlines()}
    assert named == {"thinking.budget_tokens", "output_config.effort", "tools.input_examples", "top_k"}


def test_refusals_have_anthropics_shape(tiny):
    document = {"type": "document", "source": {"type": "base64", "data": ""}}

    async def work(claude):
        with_v1 = claude.with_options(base_url=f"{str(claude.base_url).rstrip('/')}/v1")
        errors = []
        for client, request in [
            (claude, {"messages": [{"role": "user", "content": [document]}]}),
            (claude, {"messages": HI, "tools": [{"type": "bash_20250124", "name": "bash"}]}),
            (with_v1, {"messages": HI}),
        ]:
            with pytest.raises(anthropic.APIStatusError) as refusal:
                await client.messages.create(**BASICS, **request)
            assert refusal.value.body["type"] == "error"
            errors.append(refusal.value.body["error"])
        return errors

    (refusal, tool, url), episode, _ = converse(tiny, [], work)
    assert refusal["type"] == "invalid_request_error" and "no block of type 'document'" in refusal["message"]
    assert "bash has no input_schema" in tool["message"]
    assert url["type"] == "not_found_error" and "without the /v1" in url["message"]
    assert not episode.calls

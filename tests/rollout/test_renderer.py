"""Reading and rendering only what a conversation has gained gives what the whole conversation would."""

import json
import random

import pytest

from rlvr.rollout.history import History
from rlvr.rollout.protocol import ChatRequest, RequestError, RequestReader, to_openai
from rlvr.rollout.renderer import Renderer
from rlvr.types import tool_call
from tests.rollout.families import real_template
from tests.rollout.playing import ODD, ScriptedEngine, call, chat_of, extends, roll_out

SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "any"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "does", "parameters": SCHEMA}}]
OTHER_TOOLS = [{"type": "function", "function": {"name": "g", "description": "is", "parameters": SCHEMA}}]
REAL = ["qwen3", "qwen3_5_think", "qwen2_5", "llama3_1", "gemma3", "gemma4", "glm4moe", "gptoss", "mistral"]


@pytest.fixture
def windows(monkeypatch):
    """The length of each conversation whose text a window gave. Without any, a test would prove nothing."""
    lengths = []
    render_by_window = Renderer._render_by_window

    def noted(self, chat, messages):
        text = render_by_window(self, chat, messages)
        if text is not None:
            lengths.append(len(messages))
        return text

    monkeypatch.setattr(Renderer, "_render_by_window", noted)
    return lengths


def requests(turns, rng, *, tool_share, thinking_share):
    """Yield the messages of each call of an episode."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go"}]
    for turn in range(turns):
        yield messages
        reply = {"role": "assistant", "content": f"reply {turn}"}
        answer = {"role": "user", "content": f"answer {turn}"}
        if rng.random() < thinking_share:
            reply["reasoning_content"] = f"thought {turn}"
        if rng.random() < tool_share:
            reply |= {"content": "", "tool_calls": [tool_call(f"{turn:09}", "f", {"x": str(turn)})]}
            answer |= {"role": "tool", "tool_call_id": f"{turn:09}", "name": "f"}
        messages = [*messages, reply, answer]


def wrong_turns(chat, episode, tools):
    renderer = Renderer()
    return [
        turn
        for turn, messages in enumerate(episode)
        if renderer.text(chat, messages, tools) != chat.marked_text(messages, tools)
    ]


def body_of(messages, **fields):
    return json.dumps({"messages": list(map(to_openai, messages))} | fields).encode()


@pytest.mark.parametrize("name", REAL)
def test_real_templates_give_the_same_text_however_the_turns_are_mixed(tiny, name, windows):
    template = real_template(name)
    chat, _ = chat_of(tiny(), template)
    rng = random.Random(0)
    for tool_share in (0, 0.8, 1) if "tool" in template else (0,):
        for thinking_share in (0.3, 1):
            episode = requests(16, rng, tool_share=tool_share, thinking_share=thinking_share)
            assert not wrong_turns(chat, episode, TOOLS if tool_share else [])
    assert chat.allows_windows and windows


def test_a_template_that_numbers_its_turns_is_rendered_whole(tiny):
    chat, _ = chat_of(tiny(), "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}")
    assert not wrong_turns(chat, requests(30, random.Random(0), tool_share=0, thinking_share=0), [])
    assert not chat.allows_windows


def test_the_messages_rendered_grow_in_proportion_to_the_turns(tiny, monkeypatch):
    chat, _ = chat_of(tiny())
    rendered = []

    def count_messages(messages, tools):
        rendered.append(len(messages))
        return ""

    monkeypatch.setattr(chat, "marked_text", count_messages)
    renderer = Renderer()
    for messages in requests(200, random.Random(0), tool_share=1, thinking_share=1):
        renderer.text(chat, messages, TOOLS)
    assert sum(rendered) < 20 * 200


def test_a_request_is_read_as_if_none_had_come_before_it():
    episode = list(requests(6, random.Random(0), tool_share=0.5, thinking_share=0.5))
    rewritten = [episode[-1][0], {"role": "user", "content": "Other"}, *episode[-1][2:]]
    reader = RequestReader()
    for number, messages in enumerate([*episode, rewritten, episode[2], episode[-1], episode[-1]]):
        body = body_of(messages, max_tokens=number + 1, tools=TOOLS if number % 2 else None)
        request = reader.read(body)
        assert request.model_dump() == ChatRequest.parse(body).model_dump()
        assert request.plain_messages() == ChatRequest.parse(body).plain_messages() == messages
        with pytest.raises(RequestError, match=rf"messages\.{len(messages)}\.role"):
            reader.read(body_of([*messages, {}]))


def test_parallel_requests_may_be_converted_in_any_order():
    episode = list(requests(6, random.Random(0), tool_share=1, thinking_share=0.5))
    reader = RequestReader()
    reader.read(body_of(episode[1])).plain_messages()
    pending = [reader.read(body_of(messages)) for messages in episode]
    assert [request.plain_messages() for request in reversed(pending)] == episode[::-1]


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_the_ids_are_the_whole_conversations_when_an_agent_rewrites_it(tiny, name, windows):
    chat, _ = chat_of(tiny(), real_template(name))
    # A user's turn may have the whole rendered anyway, which would hide an edit that was missed.
    episode = list(requests(40, random.Random(0), tool_share=1, thinking_share=1))

    def edited(messages):
        return [*messages[:3], messages[3] | {"content": "cut <|im_end|>"}, *messages[4:]]

    def handed_over(messages):
        return [{"role": "system", "content": "Be kind."}, *messages[1:]]

    calls = [(messages, TOOLS) for messages in episode[:15]]
    calls += [(edited(messages), TOOLS) for messages in episode[15:20]]
    calls += [(edited(messages), OTHER_TOOLS) for messages in episode[20:25]]
    calls += [(handed_over(messages), OTHER_TOOLS) for messages in episode[25:30]]
    calls += [(messages, TOOLS) for messages in episode[10:]]  # It goes back to an earlier turn.

    reader = RequestReader()
    history = History()
    for messages, tools in calls:
        request = reader.read(body_of(messages, tools=tools))
        prompt = history.prompt(chat, request.plain_messages(), request.schemas)
        assert prompt.known_ids + chat.ids(prompt.new_text) == chat.render(messages, tools)
    assert chat.allows_windows and len(windows) > 20


class UnscoredEngine(ScriptedEngine):
    """Gives scripted replies without running a model, so that a conversation may be of any length."""

    def _logprobs(self, prompt_ids, ids):
        return [0.0] * len(ids)


def test_an_episode_has_the_same_tokens_as_with_every_request_read_and_rendered_whole(
    tiny, monkeypatch, windows
):
    turns = 24
    user_turns = (11, 20)  # After each, the template strips all the thinking so far.
    script = [
        f"<think>hm{ODD}</think>" + ("Done" if turn in user_turns else call("f", f'{{"x":"{turn}"}}'))
        for turn in range(turns)
    ]

    async def agent(client, task):
        messages = list(task.messages)
        for turn in range(turns):
            completion = await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
            reply = completion.choices[0].message
            messages.append(reply.model_dump(include={"role", "content", "tool_calls"}))
            if reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"})
            else:
                messages.append({"role": "user", "content": f"Again <|im_end|> {turn}"})

    def calls_of_an_episode(*, allows_windows):
        chat, _ = chat_of(tiny(), real_template("qwen3"))
        chat.allows_windows = allows_windows
        chat.context = 10**6
        chat.max_prompt_tokens = 10**5
        groups, _ = roll_out(tiny(), agent, UnscoredEngine(list(script)), chat=chat, max_turns=turns)
        assert chat.allows_windows == allows_windows
        return groups[0].episodes[0].calls

    incremental = calls_of_an_episode(allows_windows=True)
    assert len(windows) > turns / 3
    monkeypatch.setattr(RequestReader, "read", lambda self, body: ChatRequest.parse(body))
    whole = calls_of_an_episode(allows_windows=False)

    assert len(incremental) == turns
    for fast, plain in zip(incremental, whole, strict=True):
        assert fast.prompt_ids == plain.prompt_ids
        assert fast.messages == plain.messages
    branches = [turn for turn in range(turns - 1) if not extends(incremental[turn + 1], incremental[turn])]
    assert branches == list(user_turns)

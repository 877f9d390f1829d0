"""Rendering by windows gives the text that the template gives for the whole conversation."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest

from rlvr.rollout.protocol import ChatRequest, RequestError, RequestReader, to_openai
from rlvr.rollout.renderer import Renderer
from rlvr.types import tool_call
from tests.conftest import needs
from tests.rollout.playing import chat_of

SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "any"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "does", "parameters": SCHEMA}}]
REAL = ["qwen3", "qwen3_5_think", "qwen2_5", "llama3_1", "gemma3", "gemma4", "glm4moe", "gptoss", "mistral"]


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


@pytest.mark.parametrize("name", REAL)
def test_real_templates_give_the_same_text_however_the_turns_are_mixed(tiny, name):
    trl = find_spec("trl")
    needs(trl, "TRL, for its copies of models' chat templates")
    template = Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    chat, _ = chat_of(tiny(), template)
    rng = random.Random(0)
    for tool_share in (0, 0.8, 1) if "tool" in template else (0,):
        for thinking_share in (0.3, 1):
            episode = requests(16, rng, tool_share=tool_share, thinking_share=thinking_share)
            assert not wrong_turns(chat, episode, TOOLS if tool_share else [])
    assert chat.allows_windows


def test_a_template_that_numbers_its_turns_is_rendered_whole(tiny):
    chat, _ = chat_of(tiny(), "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}")
    assert not wrong_turns(chat, requests(30, random.Random(0), tool_share=0, thinking_share=0), [])
    assert not chat.allows_windows


def test_the_messages_rendered_grow_in_proportion_to_the_turns(tiny, monkeypatch):
    chat, _ = chat_of(tiny())
    rendered = []
    monkeypatch.setattr(chat, "marked_text", lambda messages, _: rendered.append(len(messages)) or "")
    renderer = Renderer()
    for messages in requests(200, random.Random(0), tool_share=1, thinking_share=1):
        renderer.text(chat, messages, TOOLS)
    assert sum(rendered) < 20 * 200


def test_a_request_is_read_as_if_none_had_come_before_it():
    episode = list(requests(6, random.Random(0), tool_share=0.5, thinking_share=0.5))
    rewritten = [episode[-1][0], {"role": "user", "content": "Other"}, *episode[-1][2:]]
    reader = RequestReader()
    for messages in [*episode, rewritten, episode[2], episode[-1]]:
        body = json.dumps({"messages": list(map(to_openai, messages))}).encode()
        assert reader.read(body).plain_messages() == ChatRequest.parse(body).plain_messages() == messages
        with pytest.raises(RequestError, match=rf"messages\.{len(messages)}\.role"):
            reader.read(json.dumps({"messages": [*map(to_openai, messages), {}]}).encode())

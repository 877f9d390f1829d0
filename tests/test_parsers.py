"""No input crashes or hangs a parser of ours. The inputs are seeded, and made of the parsers' own syntax."""

import asyncio
import json
import time
from contextlib import suppress

import aiohttp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlvr import Episode, Task
from rlvr.algorithms.edits import roots_of
from rlvr.data.sources import read_part
from rlvr.errors import RunError
from rlvr.rewards.verifiers import choice, maths, shape, text
from rlvr.rollout import gateway as gateway_module
from rlvr.rollout.protocol import ChatRequest
from rlvr.rollout.replies import read_reply
from rlvr.rollout.session import Sampling
from templates.rl.rlvr.coding_agent.tags import read_action
from tests.rollout.test_gateway import HELLO, Scripted, chat_format, serving
from tests.tiny import EOS

seeded = settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def pieces_of(*lines):
    return [*" ".join(lines).split(), " ", "\n"]


ANSWERS = pieces_of(r"\boxed{ } { ( ) [ \frac \text{ $ ^ e 9 0 1,000 . - / % = #### <answer> </answer> B **")
ANSWERS += [" or ", "The answer is ", "</think>"]
CALLS = pieces_of(
    "<tool_call> </tool_call> <function=f> <function= </function> <parameter=a> </parameter> <think>",
    r'</think> [ { } {"name":"f","arguments": "a": "\ud800" NaN null',
)
EDITS = pieces_of(
    "<edit <edit> </edit> > <code> </code> <search> </search> <replace> </replace> <insert> </insert>",
    r'path="a" path "new_str":" \u12 \n " ```python ``` x #',
)
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
KEYS = "prompt question answer messages role content chosen rejected label tools tool_calls choices context"
KEYS += " tests reward_model episodes transcript paragraphs input model stop tool_choice response_format type"

values = st.recursive(
    st.sampled_from([None, True, 0, -1, 1.5, "", "user", "assistant", "Q", "{", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=10,
)
objects = st.dictionaries(st.sampled_from(KEYS.split()), values | st.just(HELLO), max_size=4)


def made_of(pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=20).map("".join)


def grade(reply):
    verifiers = [
        maths.gsm8k,
        maths.docmath,
        text.exact,
        text.f1,
        text.two_way_substring,
        text.needles,
        shape.format,
    ]
    scores = [verifier(Task("", "9"), Episode(response=reply)) for verifier in verifiers]
    return [*scores, choice.choice(Task("", "B"), Episode(response=reply))]


@seeded
@given(made_of(ANSWERS))
def test_any_answer_gets_a_score(reply):
    assert all(0 <= getattr(score, "reward", score) <= 1 for score in grade(reply))


@pytest.fixture(scope="module")
def read(tiny):
    chat = chat_format(tiny())
    return lambda reply: read_reply(chat, None, [], chat.encode(reply), TOOLS, 0)


@seeded
@given(reply=made_of(CALLS))
def test_any_reply_becomes_a_message_that_can_be_sent(read, reply):
    message, problem = read(reply)
    assert json.dumps(message, allow_nan=False, ensure_ascii=False).encode()
    assert not (problem and "tool_calls" in message)


@seeded
@given(made_of(EDITS))
def test_any_edit_is_read_within_its_reply(reply):
    assert all(0 <= start < end <= len(reply) for root in roots_of(reply) for start, end in root.spans)
    action = read_action(reply)
    assert not action or action["name"] in ("file_editor", "execute_bash", "finish")


def test_a_model_that_repeats_itself_stalls_no_parser(read):
    for parse, pieces in [(grade, ANSWERS), (read, CALLS), (roots_of, EDITS), (read_action, EDITS)]:
        for piece in pieces:
            start = time.process_time()
            parse(piece * (20_000 // len(piece)))
            assert time.process_time() - start < 2, piece


@pytest.mark.parametrize("form", ["tasks", "demonstrations", "pairs", "labels"])
@seeded
@given(row=objects)
def test_any_row_is_read_or_refused(tmp_path_factory, form, row):
    file = tmp_path_factory.getbasetemp() / "row.jsonl"
    file.write_text(json.dumps(row))
    with suppress(RunError):
        tasks = read_part("data.train", {"file": str(file)}, form=form).tasks
        assert all(isinstance(message["content"], str) for task in tasks for message in task.messages)


@settings(seeded, max_examples=4)
@given(
    bodies=st.lists(objects.map(lambda keys: json.dumps({"messages": HELLO} | keys).encode()), min_size=15)
)
def test_the_gateway_refuses_in_openais_shape_and_goes_on(tiny, monkeypatch, bodies):
    monkeypatch.setattr(gateway_module, "MAX_BODY_BYTES", 10**5)
    fine = json.dumps({"messages": HELLO, "input": "Hello", "prompt": "Hello"}).encode()

    async def post(gateway, http, route, body):
        with gateway.session(0, Sampling(1)) as session:
            async with http.post(f"{session.client.base_url}{route}", data=body) as response:
                answer = await response.json()
        assert response.status == 200 or (response.status < 500 and answer["error"]["message"]), body
        return response.status

    async def main():
        async with serving(tiny(), Scripted([5, EOS])) as gateway, aiohttp.ClientSession() as http:
            for route in ("chat/completions", "responses", "completions", "messages"):
                odd = [b"", b"\xff", b"[" * 50_000, b" " * 200_000]
                statuses = [await post(gateway, http, route, body) for body in [*odd, *bodies, fine]]
                assert statuses[:4] + statuses[-1:] == [400, 400, 400, 413, 200]

    asyncio.run(main())


def test_a_response_format_is_passed_on_as_it_came():
    body = {"messages": [{"role": "user", "content": "Q"}], "response_format": {"type": "json_object"}}
    assert ChatRequest.parse(body).model_dump()["response_format"] == {"type": "json_object"}

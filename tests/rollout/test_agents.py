"""The three kinds of agent, through the real Agents SDK and the real openai client."""

import asyncio
import json
import threading

import agents
import openai
import pytest
from agents import Agent, function_tool
from pydantic import BaseModel

from rlvr import Turn
from rlvr.algorithms.advantages import Advantages
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.data.stored_calls import shortened, whole
from rlvr.errors import RunError
from rlvr.rewards.base import with_thinking
from rlvr.rollout import agent as agent_module
from tests.rollout.playing import (
    ODD,
    ScriptedEngine,
    assert_exact,
    call,
    chat_of,
    extends,
    roll_out,
    samples_from,
)
from tests.tiny import TEMPLATE

HI = [{"role": "user", "content": "Hi"}]
ADD = call("add", '{"a":2,"b":3}')
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
# Like Qwen3's: thinking is kept only after the user's last message.
THINKING = (
    "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index %}{% endif %}{% endfor %}{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > last.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

OPENING = THINKING.removesuffix("{% endif %}") + "<think>\n{% endif %}"  # as DeepSeek-R1's does


@function_tool
def add(a: int, b: int) -> int:
    return a + b


def adder(task):
    return Agent(name="adder", instructions="Add.", tools=[add])


def through_the_sdk(make, *, responses, streamed):
    async def agent(client, task):
        provider = agents.OpenAIProvider(openai_client=client, use_responses=responses)
        options = {"run_config": agents.RunConfig(model_provider=provider, tracing_disabled=True)}
        if not streamed:
            return (await agents.Runner.run(make(task), task.prompt, **options)).final_output
        result = agents.Runner.run_streamed(make(task), task.prompt, **options)
        assert [event async for event in result.stream_events()]
        return result.final_output

    return agent


def asking(seen, **options):
    """Return an agent that makes one request with these options, and appends its choice to `seen`."""

    async def agent(client, task):
        completion = await client.chat.completions.create(model="m", messages=HI, **options)
        seen.append(completion.choices[0])
        return seen[-1].message.content

    return agent


def only(groups):
    return groups[0].episodes[0]


WAYS = {
    "factory": adder,
    "chat": through_the_sdk(adder, responses=False, streamed=False),
    "chat, streamed": through_the_sdk(adder, responses=False, streamed=True),
    "responses": through_the_sdk(adder, responses=True, streamed=False),
    "responses, streamed": through_the_sdk(adder, responses=True, streamed=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_tool_loop_with_parallel_calls_is_one_path_of_the_sampled_ids(tiny, way):
    script = [f"So{ODD} {ADD}" + call("add", '{"a":1,"b":1}'), call("add", '{"a":5,"b":2}'), "7"]
    groups, engine = roll_out(tiny(), WAYS[way], script)
    first, second, third = only(groups).calls
    assert (only(groups).outcome, only(groups).response) == ("finished", "7")
    assert [m["content"] for m in third.messages if m["role"] == "tool"] == ["5", "2", "7"]
    assert extends(second, first) and extends(third, second)
    between = engine.tokenizer.decode(third.prompt_ids[len(second.prompt_ids + second.sampled_ids) :])
    assert (
        between == "\n<|im_start|>user\n<tool_response>7</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert_exact(tiny(), groups, engine)


def test_a_handoff_starts_a_branch_and_either_agent_can_be_trained_alone(tiny):
    def desk(task):
        return Agent(name="desk", instructions="Pass it on.", handoffs=[adder(task)])

    groups, engine = roll_out(tiny(), desk, [call("transfer_to_adder"), ADD, "5"])
    calls = only(groups).calls
    assert [c.agent for c in calls] == ["desk", "adder", "adder"]
    assert not extends(calls[1], calls[0]) and extends(calls[2], calls[1])
    assert_exact(tiny(), groups, engine)
    assert [s.sampled_ids for s in samples_from(groups, ["desk"])] == [calls[0].sampled_ids]
    misspelt = Advantages(AlgorithmConfig(), agents=["dsek"])
    assert not any(misspelt.choose(groups, 1) for _ in range(9))
    with pytest.raises(RunError, match="these did: adder, desk"):
        misspelt.choose(groups, 1)


def test_an_agent_as_a_tool(tiny):
    def boss(task):
        return Agent(name="boss", tools=[adder(task).as_tool("helper", "Adds.")])

    groups, engine = roll_out(tiny(), boss, [ODD + call("helper", '{"input":"2+3"}'), ADD, "5", "It is 5."])
    calls = only(groups).calls
    assert [c.agent for c in calls] == ["boss", "adder", "adder", "boss"]
    assert extends(calls[3], calls[0]) and extends(calls[2], calls[1])
    stored = shortened([vars(made) for made in calls])
    assert [made.get("after") for made in stored] == [None, None, 1, 0] and len(stored[3]["prompt_ids"]) < 60
    assert whole(stored) == [vars(made) for made in calls]
    assert_exact(tiny(), groups, engine)


def test_reasoning_stays_in_a_tool_loop_and_goes_when_the_template_strips_it(tiny):
    async def twice(client, task):
        provider = agents.OpenAIProvider(openai_client=client, use_responses=False)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        first = await agents.Runner.run(adder(task), task.prompt, run_config=config)
        again = [*first.to_input_list(), {"role": "user", "content": "Sure?"}]
        return (await agents.Runner.run(adder(task), again, run_config=config)).final_output

    script = [f"<think>alpha</think>{ADD}", "<think>beta</think>5", "<think>gamma</think>Yes"]
    groups, engine = roll_out(tiny(), twice, script, template=THINKING)
    first, second, third = only(groups).calls
    assert first.reply["reasoning_content"] == "alpha" and extends(second, first)
    assert "think" not in engine.tokenizer.decode(third.prompt_ids)
    assert (only(groups).response, with_thinking(only(groups))) == ("Yes", "<think>gamma</think>Yes")
    assert_exact(tiny(), groups, engine)


@pytest.mark.parametrize(
    "text",
    [
        call("add", '{"a":2,"b":"3"}'),
        "<function=add><parameter=a>2</parameter><parameter=b>3</parameter></function>",
        "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>",
    ],
)
def test_styles_of_tool_call(tiny, text):
    seen = []
    roll_out(tiny(), asking(seen, tools=TOOLS), [text])
    (made,) = seen[0].message.tool_calls
    assert (seen[0].finish_reason, json.loads(made.function.arguments)) == ("tool_calls", {"a": 2, "b": "3"})


def test_the_tokenizers_response_template_and_a_parser_of_ones_own(tiny):
    chat, _ = chat_of(tiny())
    calls = {"open": "[CALL]", "close": "[/CALL]", "content": "json", "repeats": True}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    chat.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    seen = []
    agent = asking(seen, tools=TOOLS)
    roll_out(tiny(), agent, ['[CALL]{"name": "add", "arguments": {"a": 1}}[/CALL]'], chat=chat)

    def parser(text, tools):
        return {"tool_calls": [{"name": "add", "arguments": {"a": int(text)}}]}

    roll_out(tiny(), agent, ["1"], parser=parser)
    assert [choice.message.tool_calls[0].function.arguments for choice in seen] == ['{"a": 1}'] * 2


@pytest.mark.parametrize("text", ['<tool_call>{"name": "add", ', call("subtract"), "<function=add>1"])
def test_a_malformed_call_is_graded_and_trained(tiny, text):
    groups, engine = roll_out(tiny(), adder, [text])
    assert only(groups).outcome == "malformed" and only(groups).error and only(groups).score
    assert_exact(tiny(), groups, engine)


def test_wrong_arguments_go_back_to_the_policy(tiny):
    groups, _ = roll_out(tiny(), adder, [call("add", '{"a":"x"}'), "Sorry"])
    assert (only(groups).outcome, len(only(groups).calls)) == ("finished", 2)


def test_a_required_call_is_opened_in_the_prompt(tiny):
    seen = []
    agent = asking(seen, tools=TOOLS, tool_choice="required")
    groups, engine = roll_out(tiny(), agent, ['add"}</tool_call>'])
    assert seen[0].message.tool_calls[0].function.name == "add"
    assert engine.tokenizer.decode(only(groups).calls[0].prompt_ids).endswith('<tool_call>{"name": "')


def test_a_stop_string_ends_the_trained_tokens_too(tiny):
    seen = []
    groups, engine = roll_out(tiny(), asking(seen, stop=["END"]), ["x" * 70 + "END and more"])
    (made,) = only(groups).calls
    assert (seen[0].message.content, seen[0].finish_reason) == ("x" * 70, "stop")
    assert engine.tokenizer.decode(made.sampled_ids) == "x" * 70 + "END" and len(made.logprobs) == 73


@pytest.mark.parametrize(
    ("text", "outcome", "response"), [('{"total": 5}', "finished", '{"total": 5}'), ("five", "malformed", "")]
)
def test_structured_output(tiny, text, outcome, response):
    class Sum(BaseModel):
        total: int

    groups, engine = roll_out(tiny(), lambda task: Agent(name="a", output_type=Sum), [text])
    assert '"total"' in engine.tokenizer.decode(only(groups).calls[0].prompt_ids)
    assert (only(groups).outcome, only(groups).response) == (outcome, response)


def test_a_template_that_drops_tools_stops_the_run(tiny):
    with pytest.raises(RunError, match=r"drops tools.*model\.chat_template=tools"):
        roll_out(tiny(), adder, ["5"], template=TEMPLATE)


def test_a_form_of_call_that_would_never_be_read_stops_the_run(tiny):
    with pytest.raises(RunError, match=r"starts a tool call with '\[CALLS\].*model\.reply_parser"):
        roll_out(tiny(), adder, ["5"], template=THINKING.replace("<tool_call>", "[CALLS]"))


def test_thinking_that_the_prompt_opened_is_no_answer_until_it_is_closed(tiny):
    groups, _ = roll_out(tiny(), None, ["maybe 42, but wait"], template=OPENING, max_new_tokens=10)
    assert (only(groups).response, only(groups).calls[0].text) == ("", "<think>maybe 42, ")

    seen = []
    agent = asking(seen, tools=TOOLS, tool_choice="required")
    roll_out(tiny(), agent, ['add"}</tool_call>'], template=OPENING)
    assert seen[0].message.tool_calls[0].function.name == "add"


def test_output_that_a_function_cannot_parse_is_the_policys_own(tiny):
    class Sum(BaseModel):
        total: int

    async def parsing(client, task):
        await client.chat.completions.parse(model="m", messages=HI, response_format=Sum)

    episode = only(roll_out(tiny(), parsing, ["five"])[0])
    assert episode.outcome == "malformed" and episode.score


def test_an_environment_that_hangs_in_close_too_or_raises_gets_no_score(tiny, monkeypatch):
    class Broken(Counting):
        tools = TOOLS

        def __init__(self, task):
            self.hangs = task.prompt == "hangs"

        async def close(self):
            await asyncio.sleep(1000 if self.hangs else 0)

        async def step(self, reply, calls):
            await self.close()
            raise OSError("no sandbox")

    monkeypatch.setattr(agent_module, "GRACE_SECONDS", 0.1)
    groups, _ = roll_out(
        tiny(), Broken, lambda _: "<tool_call>{", tasks=["hangs", "raises"], max_episode_seconds=5
    )
    assert [(g.episodes[0].outcome, g.episodes[0].score) for g in groups] == [
        ("time_limit", None),
        ("failed", None),
    ]


def test_a_request_that_timed_out_and_was_retried_is_recorded_once(tiny):
    def script(prompt):
        engine.delay = 0
        return "Hello"

    async def impatient(client, task):
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=client.base_url, api_key="-", timeout=1, http_client=http
        ) as own:
            await own.chat.completions.create(model="m", messages=HI)

    engine = ScriptedEngine(script)
    engine.delay = 1.5
    groups, _ = roll_out(tiny(), impatient, engine)
    assert len(engine.sampled) == 1 == len(only(groups).calls)


class Counting:
    """Pays for each right number up to 3."""

    def __init__(self, task):
        self.next = 1

    def reset(self):
        return "Count."

    async def step(self, reply):
        right = reply == str(self.next)
        if right:
            self.next += 1
        reward = 1 / 3 if right else 0
        return Turn("On.", reward, done=self.next > 3, state=str(self.next), valid=reply.isdigit())


def test_an_environment_pays_by_the_turn(tiny):
    groups, engine = roll_out(tiny(), Counting, ["1", "x", "2", "3"], reward="turns")
    episode = only(groups)
    assert [(turn.reward, turn.valid) for turn in episode.turns] == [
        (1 / 3, True),
        (0, False),
        (1 / 3, True),
        (1 / 3, True),
    ]
    assert episode.score.correct and episode.score.parts == {"valid": 0.75}
    assert all(map(extends, episode.calls[1:], episode.calls))
    assert_exact(tiny(), groups, engine)


@pytest.mark.parametrize(
    ("limits", "outcome", "calls"),
    [
        ({"max_turns": 2}, "turn_limit", 2),
        ({"max_episode_tokens": 3 * (len(ADD) + 1)}, "token_limit", 3),
        ({"max_prompt_tokens": 600}, "prompt_too_long", 3),
    ],
)
def test_limits_end_an_episode_which_is_still_graded(tiny, limits, outcome, calls):
    episode = only(roll_out(tiny(), adder, lambda prompt: ADD, **limits)[0])
    assert (episode.outcome, len(episode.calls)) == (outcome, calls) and episode.error and episode.score


def test_an_agent_cannot_swallow_its_limit(tiny):
    async def stubborn(client, task):
        while True:
            try:
                await client.chat.completions.create(model="m", messages=HI)
            except openai.BadRequestError:
                await asyncio.sleep(0)

    assert only(roll_out(tiny(), stubborn, lambda prompt: "x", max_turns=3)[0]).outcome == "turn_limit"


def test_each_kind_of_trouble_ends_its_own_episode_alone(tiny, warnings_log):
    release = threading.Event()

    def troubled(task):
        def work() -> str:
            if task.prompt == "blocks":
                release.wait(60)
            return {"overflows": "x" * 2000, "fine": "ok"}[task.prompt]

        async def sleep() -> str:
            await asyncio.Event().wait()

        tool = sleep if task.prompt == "sleeps" else work
        return Agent(name="a", tools=[function_tool(tool, name_override="f")])

    def script(prompt):
        return "Done" if "tool_response" in prompt else call("f")

    tasks = ["blocks", "sleeps", "raises", "overflows", "fine"]
    groups, _ = roll_out(tiny(), troubled, script, tasks=tasks, max_episode_seconds=8)
    release.set()
    episodes = [group.episodes[0] for group in groups]
    assert [e.outcome for e in episodes] == [
        "time_limit",
        "time_limit",
        "failed",
        "prompt_too_long",
        "finished",
    ]
    assert [bool(e.score) for e in episodes] == [False, False, False, True, True]
    assert "the tool f raised KeyError" in episodes[2].error and "limit is 824" in episodes[3].error
    assert "2 of 5 episodes cannot be trained on: the agent or a tool took over 8 s" in warnings_log()


def test_an_agent_that_never_calls_ends_alone(tiny, warnings_log):
    async def lazy(client, task):
        return "42" if task.prompt == "lazy" else await asking([])(client, task)

    groups, _ = roll_out(tiny(), lazy, ["x"], tasks=["lazy", "keen"])
    assert [group.episodes[0].outcome for group in groups] == ["no_calls", "finished"]
    assert len(samples_from(groups)) == 1 and "never called the policy" in warnings_log()


def test_without_an_agent_there_is_one_call_and_a_wrong_one_is_refused(tiny):
    assert only(roll_out(tiny(), None, ["Hello"])[0]).response == "Hello"
    with pytest.raises(RunError, match="returned str"):
        roll_out(tiny(), lambda task: "Hello", [])

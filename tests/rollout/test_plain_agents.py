"""Agents that are plain functions, and how the run tells the kinds of agent apart."""

import asyncio
import threading
import time
from contextlib import suppress

import openai
import pytest
from pydantic import BaseModel

from rlvr import Turn
from rlvr.config.functions import _load_agent
from rlvr.errors import RunError
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.rollout import agent as agent_module
from rlvr.rollout.signatures import takes_client, with_is_eval
from tests.launching import assert_same_run, groups, train, wait_for
from tests.rollout.playing import CONSTANT_REWARD, ODD, assert_exact, extends, roll_out
from tests.rollout.test_agents import only
from tests.rollout.test_gateway import Scripted
from tests.tiny import EOS

HERE = "tests.rollout.test_plain_agents"
AGAIN = {"role": "user", "content": "Again."}


def ask(client, messages):
    return client.chat.completions.create(model="policy", messages=messages).choices[0].message


def twice(client, task, is_eval):
    first = ask(client, task.messages)
    ask(client, [*task.messages, first, AGAIN])
    return f"is_eval={is_eval}"


async def twice_async(client, task, *, is_eval=None):
    messages = task.messages
    for _ in range(2):
        reply = await client.chat.completions.create(model="policy", messages=messages)
        messages = [*messages, reply.choices[0].message, AGAIN]
    return f"is_eval={is_eval}"


def test_a_plain_function_trains_on_the_sampled_ids(tiny):
    played, engine = roll_out(tiny(), twice, [f"One{ODD}", "Two"])
    first, second = only(played).calls
    assert only(played).outcome == "finished" and extends(second, first)
    assert_exact(tiny(), played, engine)


def test_it_gives_the_same_run_as_an_async_one_and_both_know_an_evaluation(tiny, tmp_path):
    plain = train(tiny(), tmp_path / "plain", f"agent={{_target_:{HERE}.twice}}", "train.steps=2")
    other = train(tiny(), tmp_path / "async", f"agent={{_target_:{HERE}.twice_async}}", "train.steps=2")
    assert_same_run(plain, other)
    for kind, expected in [("train", "is_eval=False"), ("eval", "is_eval=True")]:
        assert {e["response"] for group in groups(plain, kind) for e in group["episodes"]} == {expected}


def test_hundreds_run_at_once(tiny):
    together = threading.Barrier(200, timeout=60)

    def agent(client, task):
        together.wait()
        with client:  # Closing it leaves the other episodes' clients open.
            return ask(client, task.messages).content

    played, _ = roll_out(tiny(), agent, Scripted([70, EOS]), tasks=map(str, range(200)))
    assert {group.episodes[0].outcome for group in played} == {"finished"}


def test_limits_end_the_thread_too(tiny, monkeypatch):
    ended = []

    def agent(client, task):
        try:
            while task.prompt == "retries":
                with suppress(Exception):
                    ask(client, task.messages)
            while task.prompt == "polls":
                time.sleep(0.01)
        finally:
            ended.append(task.prompt)
        return ask(client, task.messages).content

    class Waiting(Scripted):
        async def _sample(self, request):
            if len(request.prompt_ids) > 100:  # It keeps the rollout going, without using up its time.
                await asyncio.to_thread(wait_for, lambda: "polls" in ended, 30)
            return await super()._sample(request)

    monkeypatch.setattr(agent_module, "GRACE_SECONDS", 0.1)
    tasks = ["retries", "polls", "x" * 100]
    played, _ = roll_out(tiny(), agent, Waiting([70, EOS]), tasks=tasks, max_turns=3, max_episode_seconds=5)
    assert [group.episodes[0].outcome for group in played] == ["turn_limit", "time_limit", "finished"]
    assert sorted(ended) == sorted(tasks)


def test_the_policys_mistake_is_graded_and_the_functions_own_is_not(tiny):
    class Sum(BaseModel):
        total: int

    def agent(client, task):
        if task.prompt == "raises":
            raise RuntimeError("no database")
        client.chat.completions.parse(model="m", messages=task.messages, response_format=Sum)

    played, _ = roll_out(tiny(), agent, lambda _: "five", tasks=["parses", "raises"])
    parses, raises = (group.episodes[0] for group in played)
    assert parses.outcome == "malformed" and parses.score
    assert (raises.error, raises.score) == ("the agent raised RuntimeError: no database", None)


def test_a_refused_request_is_the_clients_usual_error(tiny):
    def agent(client, task):
        with pytest.raises(openai.BadRequestError, match="messages"):
            ask(client, [])
        stream = client.chat.completions.create(model="m", messages=task.messages, stream=True)
        return next(stream).choices[0].delta.content

    assert only(roll_out(tiny(), agent, ["Hello"])[0]).response == "Hello"


def test_a_coroutine_is_no_answer(tiny):
    with pytest.raises(RunError, match="returned a coroutine"):
        roll_out(tiny(), lambda client, task: twice_async(client, task), [])


def test_running_out_of_threads_stops_the_run_with_the_cure(tiny, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("rlvr.utils.concurrency.LooseThreads.submit", refuse)
    with pytest.raises(RunError, match="ulimit -u"):
        roll_out(tiny(), twice, [])


def with_default(task, instructions=None): ...
def with_key(problem, instructions): ...
def with_any(*arguments, **options): ...
def with_flag(problem, is_eval): ...
def forgetful(task, instructions): ...
def solve(llm, problem, instructions): ...
def solve_with_default(client, task=None): ...
def solve_in_sandbox(client, task, sandbox): ...


class Levels:
    def __init__(self, problem, is_eval):
        self.is_eval = is_eval

    def reset(self):
        return f"is_eval={self.is_eval}"

    def step(self, reply):
        return Turn(done=True)


def load(name, **keys):
    return _load_agent(
        {"_target_": f"{HERE}.{name}"} | keys, "", Grader(RewardConfig(reward=CONSTANT_REWARD))
    )


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("with_default", {}, False),
        ("with_default", {"instructions": "Hi"}, False),
        ("with_key", {"instructions": "Hi"}, False),
        ("with_any", {"instructions": "Hi"}, False),
        ("with_flag", {}, False),
        ("Levels", {}, False),
        ("solve", {"instructions": "Hi"}, True),
        ("solve_with_default", {}, True),
        ("twice", {}, True),
    ],
)
def test_a_factory_is_told_from_a_plain_function(name, keys, expected):
    assert takes_client(load(name, **keys)) == expected


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("forgetful", {}, "missing a required argument: 'instructions'"),
        ("solve_with_default", {"tries": 1}, "unexpected keyword argument 'tries'"),
        ("solve_in_sandbox", {}, "Make it an `async def`"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_at_launch(name, keys, message):
    with pytest.raises(RunError, match=message):
        load(name, **keys)


def test_an_environment_is_given_is_eval_unless_the_config_sets_it(tiny):
    episode = only(roll_out(tiny(), load("Levels"), ["Hello"])[0])
    assert episode.calls[0].messages[0]["content"] == "is_eval=False"
    assert with_is_eval(load("Levels", is_eval=True), is_eval=False)(None).is_eval

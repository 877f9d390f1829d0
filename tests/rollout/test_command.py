"""An agent that is a program in another process."""

import asyncio
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from rlvr import Task
from rlvr.cluster.local import is_alive
from rlvr.config.functions import _load_agent
from rlvr.errors import RunError
from rlvr.rollout import command
from rlvr.rollout.command import Command, no_proxy_variables
from tests.launching import assert_same_run, groups, train, wait_for
from tests.rollout.playing import assert_exact, roll_out
from tests.rollout.test_agents import only

ASK = """
import json, os, sys, urllib.request

def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""
LEAVE_A_DAEMON = """
import subprocess, sys
daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
with open(sys.argv[1], "w") as file:
    file.write(str(daemon.pid))
"""


def python(code, *arguments, **keys):
    return Command([sys.executable, "-S", "-c", ASK + code, *arguments], **keys)


def is_running(pid_file):
    try:
        return is_alive(psutil.Process(int(pid_file.read_text())))
    except psutil.NoSuchProcess:
        return False


def test_the_prompt_is_data_and_the_output_is_the_answer(tiny, tmp_path):
    text = f"--help $(touch {tmp_path}/made); 'é' \"\0"
    played, engine = roll_out(tiny(), python("print(ask(sys.stdin.read()))"), ["Hello"], tasks=[text])
    assert (only(played).outcome, only(played).response) == ("finished", "Hello")
    assert only(played).calls[0].messages == [{"role": "user", "content": text}]
    assert not list(tmp_path.iterdir())
    assert_exact(tiny(), played, engine)


def test_a_conversation_comes_as_json_and_without_the_reference():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert json.loads(command._as_input(Task(messages, "42", {"solution": "42"}))) == messages
    assert command._as_input(Task(messages[1:], "42", {"solution": "42"})) == b"Hi"


def test_it_inherits_no_key_unless_that_is_asked_for(tiny, monkeypatch):
    for name in ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "HF_TOKEN", "SEARCH_KEY"]:
        monkeypatch.setenv(name, "real")
    agent = python("print(json.dumps(dict(os.environ)))", pass_env=["SEARCH_*", "OPENAI_API_KEY"])
    seen = json.loads(only(roll_out(tiny(), agent, [])[0]).response)
    assert [name for name, value in seen.items() if value == "real"] == ["SEARCH_KEY"]
    assert seen["OPENAI_BASE_URL"] == seen["ANTHROPIC_BASE_URL"] + "/v1"
    assert seen["OPENAI_API_KEY"] and seen["ANTHROPIC_API_KEY"] and seen["PATH"] == os.environ["PATH"]


def test_no_proxy_stands_before_the_gateway(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert no_proxy_variables() == {}
    os.environ.update(http_proxy="http://proxy.invalid", NO_PROXY="example.org")
    assert no_proxy_variables()["no_proxy"] == "example.org,127.0.0.1"


def test_a_crash_is_never_a_reward_and_a_limit_still_is(tiny):
    code = """
what = sys.stdin.read()
ask(what)
if what == "killed":
    os.kill(os.getpid(), 9)
while what == "prints":
    print("x" * 2**16)
while what == "asks":
    ask(what)
assert what == "fine", "no database"
"""
    tasks = ["raises", "killed", "prints", "asks", "fine", "fine"]
    played, _ = roll_out(tiny(), python(code), lambda _: "Hello", tasks=tasks, max_turns=2)
    episodes = [group.episodes[0] for group in played]
    assert [e.outcome for e in episodes] == ["failed"] * 3 + ["turn_limit", "finished", "finished"]
    assert [bool(e.score) for e in episodes] == [False] * 3 + [True] * 3
    assert "status 1 (AssertionError: no database)" in episodes[0].error
    assert "status 137" in episodes[1].error and "too many for an answer" in episodes[2].error


def test_a_program_that_cannot_start_stops_the_run(tiny, tmp_path):
    with pytest.raises(RunError, match="there is no program 'no-such-agent'"):
        roll_out(tiny(), Command("no-such-agent --quiet"), [])

    script = tmp_path / "agent"
    script.write_text("#!/no/such/interpreter\n")
    script.chmod(0o700)
    with pytest.raises(RunError, match=r"1 of 1 episodes failed.*it cannot start"):
        roll_out(tiny(), Command([str(script)]), [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "agent.args is missing"),
        ({"args": []}, "agent.args"),
        ({"args": "agent 'open"}, "cannot split"),
        ({"args": "agent", "concurrency": 0}, "agent.concurrency=0"),
        ({"args": "agent", "env": {}}, "agent.env is not a key"),
    ],
)
def test_bad_keys_are_refused_at_launch(keys, message):
    with pytest.raises(RunError, match=message):
        _load_agent({"_target_": "command"} | keys, "", None)


@pytest.mark.parametrize(("seconds", "outcome"), [(0, "no_calls"), (100, "time_limit")])
def test_its_processes_end_with_the_episode(tiny, tmp_path, seconds, outcome):
    agent = python(f"{LEAVE_A_DAEMON}import time; time.sleep({seconds})", tmp_path / "pid")
    assert only(roll_out(tiny(), agent, [], max_episode_seconds=6)[0]).outcome == outcome
    assert not is_running(tmp_path / "pid")


def test_and_with_a_driver_that_is_killed(tmp_path):
    code = "import os, subprocess, sys; subprocess.run([*sys.argv[1:4], str(os.getpid()), *sys.argv[4:]])"
    pid_file = tmp_path / "pid"
    agent = [sys.executable, "-c", f"{LEAVE_A_DAEMON}daemon.wait()", pid_file]
    supervisor = [sys.executable, "-P", command.SUPERVISOR]
    with subprocess.Popen(
        [sys.executable, "-c", code, *supervisor, *agent], stdin=subprocess.DEVNULL
    ) as driver:
        wait_for(lambda: pid_file.exists() and pid_file.read_text())
        driver.kill()
    wait_for(lambda: not is_running(pid_file), seconds=20)


def test_a_few_at_a_time_train_the_same_way_twice(tiny, tmp_path, monkeypatch):
    script = tmp_path / "agent.py"
    script.write_text(ASK + "ask(sys.stdin.read())\nprint(os.environ['RLVR_IS_EVAL'])")
    agent = f"agent={{_target_:command,args:[{sys.executable},-S,{script}],concurrency:3}}"
    options = [agent, "train.steps=2", "eval.limit=1", "rollout.prompts_per_step=1"]

    running = set()
    counts = []
    run_command = Command.__call__

    async def counted(self, task, session):
        running.add(asyncio.current_task())
        counts.append(len(running))
        try:
            return await run_command(self, task, session)
        finally:
            running.remove(asyncio.current_task())

    monkeypatch.setattr(Command, "__call__", counted)
    monkeypatch.setattr("rlvr.engines.embedded.LATER_TURN_WAIT", 30)  # A busy machine is slow to end one.
    run = train(tiny(), tmp_path / "run", *options)
    start = time.monotonic()
    assert_same_run(train(tiny(), tmp_path / "again", *options), run)
    assert time.monotonic() - start < 55, "the engine has waited for episodes that could not start"
    assert max(counts) == 3
    for kind, expected in [("train", "0"), ("eval", "1")]:
        assert {e["response"] for group in groups(run, kind) for e in group["episodes"]} == {expected}

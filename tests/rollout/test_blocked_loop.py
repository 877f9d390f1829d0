"""Code that blocks the event loop is named, and cannot hang a run."""

import asyncio
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from rlvr.errors import RunError
from rlvr.rollout import protocol
from rlvr.utils import blocking, stalls
from tests.rollout.playing import roll_out
from tests.rollout.test_clock import ask, spin
from tests.rollout.test_gateway import Scripted
from tests.tiny import EOS

POST = "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1], b'{}')"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(stalls, "PATIENCE_SECONDS", 0.5)


def outcomes(folder, agent, tasks, **limits):
    groups, _ = roll_out(folder, agent, Scripted([70, EOS]), tasks=tasks, **limits)
    return [group.episodes[0].outcome for group in groups]


def ask_synchronously(client, task):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    own = openai.OpenAI(base_url=client.base_url, api_key="-", http_client=http, timeout=30, max_retries=0)
    own.chat.completions.create(model="policy", messages=task.messages)


def ask_in_a_thread(client, task):
    ThreadPoolExecutor().submit(ask_synchronously, client, task).result()


def ask_in_a_process(client, task):
    subprocess.run([sys.executable, "-c", POST, f"{client.base_url}chat/completions"], timeout=30)


@pytest.mark.parametrize("blocker", [ask_synchronously, ask_in_a_thread, ask_in_a_process])
def test_a_deadlock_stops_the_run_with_its_line(tiny, blocker):
    async def agent(client, task):
        blocker(client, task)

    start = time.monotonic()
    with pytest.raises(
        RunError, match=rf"\.{blocker.__name__} \({__file__}, line \d+\) waits for the policy"
    ):
        outcomes(tiny(), agent, map(str, range(40)))
    assert time.monotonic() - start < 20


def test_a_line_that_blocks_is_named_once_and_others_requests_are_still_answered(tiny, warnings_log):
    async def agent(client, task):
        if task.prompt == "asks":
            await asyncio.to_thread(lambda: (time.sleep(0.2), ask_synchronously(client, task)))
            return
        await asyncio.sleep(0.1)
        time.sleep(1)  # noqa: ASYNC251
        await ask(client, task)

    assert outcomes(tiny(), agent, ["asks", "sleeps", "sleeps too"]) == ["finished"] * 3
    line = agent.__code__.co_firstlineno + 5
    assert warnings_log().count(f".agent ({__file__}, line {line}) blocks the event loop") == 1


def test_short_blocks_add_up(tiny, warnings_log):
    async def agent(client, task):
        time.sleep(0.15)  # noqa: ASYNC251
        await ask(client, task)

    outcomes(tiny(), agent, map(str, range(12)))
    assert "blocks the event loop" in warnings_log()


@pytest.mark.parametrize("work", [spin, time.sleep])
def test_blocking_past_the_time_limit_ends_that_episode_alone(tiny, work):
    async def agent(client, task):
        if task.prompt == "hangs":
            work(60)
        await ask(client, task)

    start = time.monotonic()
    assert outcomes(tiny(), agent, ["hangs", "fine"], max_episode_seconds=2) == ["time_limit", "finished"]
    assert time.monotonic() - start < 20


def test_an_interrupted_agent_finishes_its_clean_up(tiny, monkeypatch):
    monkeypatch.setattr(blocking, "CLEANUP_SECONDS", 30)
    cleaned = []

    async def agent(client, task):
        try:
            spin(60)
        finally:
            spin(0.3)
            cleaned.append(task.prompt)

    assert outcomes(tiny(), agent, ["hangs"], max_episode_seconds=1) == ["time_limit"]
    assert cleaned == ["hangs"]


def test_a_reward_that_blocks_past_its_timeout_finishes_its_clean_up(monkeypatch):
    monkeypatch.setattr(blocking, "CLEANUP_SECONDS", 30)
    cleaned = []

    async def reward():
        with blocking.interrupted_after(0.1):
            try:
                spin(60)
            finally:
                time.sleep(2.5 * blocking.POLL_SECONDS)  # noqa: ASYNC251
                cleaned.append(True)

    with pytest.raises(blocking.Blocked):
        asyncio.run(reward())
    assert cleaned


class SlowToDelete:
    def __del__(self):
        time.sleep(2)


def drop_with_del():
    SlowToDelete()


def drop_with_weakref():
    weakref.finalize(set(), time.sleep, 2)


@pytest.mark.parametrize("drop", [drop_with_del, drop_with_weakref])
def test_a_finalizer_is_not_interrupted_since_the_exception_would_be_lost(tiny, monkeypatch, drop):
    lost = []
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    monkeypatch.setattr(blocking, "CLEANUP_SECONDS", 30)

    async def agent(client, task):
        drop()
        spin(60)

    assert outcomes(tiny(), agent, ["hangs"], max_episode_seconds=1) == ["time_limit"]
    assert asyncio.CancelledError not in [each.exc_type for each in lost]


def test_clean_ups_that_block_too_share_one_grace_period(tiny):
    async def agent(client, task):
        try:
            ask_in_a_process(client, task)
        finally:
            spin(60)

    start = time.monotonic()
    with pytest.raises(RunError, match="waits for the policy"):
        outcomes(tiny(), agent, map(str, range(40)))
    assert time.monotonic() - start < 40 * blocking.CLEANUP_SECONDS * 0.75


def test_the_gateways_own_work_is_not_blamed_on_the_agent_that_called_it(tiny, monkeypatch, warnings_log):
    monkeypatch.setattr(stalls, "MAX_SECONDS_PER_POLL", 0.1)  # Or one late poll would use up the patience.
    slowly = eval("lambda *given: time.sleep(1) or read(*given)", {"time": time, "read": protocol.from_json})
    monkeypatch.setattr(protocol, "from_json", slowly)  # Code without a file is nobody's.
    assert outcomes(tiny(), ask, ["a"]) == ["finished"]
    assert not warnings_log()


def test_an_installed_package_is_the_users_only_if_the_config_names_it(monkeypatch):
    library = {"__name__": "library.agents", "stalls": stalls, "sys": sys}
    code = "def solve(): return stalls.users_place(sys._getframe())"
    exec(compile(code, "/venv/site-packages/library/agents.py", "exec"), library)
    assert __file__ in library["solve"]()
    monkeypatch.setattr(stalls, "named_packages", {"library"})
    assert library["solve"]() == "library.agents.solve (/venv/site-packages/library/agents.py, line 1)"

"""Real runs, with the uploader that their driver starts."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from shutil import which
from unittest.mock import patch

import psutil
import pytest
from langfuse import LangfuseOtelSpanAttributes as Key

from rlvr.cluster.local import is_alive
from rlvr.tracking import follower
from rlvr.tracking.follower import followed
from rlvr.tracking.langfuse.server import Server
from tests.conftest import needs
from tests.launching import GRPO, arguments, groups, metrics, train, varied, wait_for
from tests.tracking.recorded import new_run, upload
from tests.tracking.test_trackers import curves

STEPS = 6
PROMISED = """reward pass_rate no_signal_share prompt_length response_length truncated_share entropy kl
clip_share grad_norm logprob_gap staleness tokens_per_second rollout_seconds update_seconds sync_seconds
engine_idle_seconds trainer_idle_seconds tokens_saved_by_packing eval_accuracy"""


async def steady(task, episode):
    await asyncio.sleep(0.3)
    return varied(task, episode)


def timed(model, folder, *overrides):
    """Train, and return the seconds for which the uploader held the exit."""
    times = []

    @contextmanager
    def watched(directory):
        with followed(directory):
            yield
            times.append(time.monotonic())
        times.append(time.monotonic())

    keys = ["reward=tests.tracking.test_live.steady", "tracking.sample_rate=1"]
    keys += overrides or [f"train.steps={STEPS}"]
    with patch("rlvr.launch.driver.followed", watched):
        train(model, folder, *keys)
    return times[1] - times[0]


@pytest.fixture
def uploaders(monkeypatch):
    """Return a list that gets the process of each uploader that a driver starts."""
    start_uploader = follower._start_uploader
    started = []

    def start_and_note(directory):
        started.append(start_uploader(directory))
        return started[-1]

    monkeypatch.setattr(follower, "_start_uploader", start_and_note)
    return started


def assert_delivered(project, run):
    assert [root.metadata for root in project.roots("step")] == metrics(run)
    for kind in ("train", "eval"):
        episodes = [episode for group in groups(run, kind) for episode in group["episodes"]]
        roots = project.roots(f"{kind} episode")
        assert [root.start for root in roots] == pytest.approx([e["start"] for e in episodes], abs=1e-3)
        assert [project.scores_of(root)["reward"] for root in roots] == [
            e["score"]["reward"] for e in episodes
        ]
        assert all(len(project.children(root)) == 1 for root in roots)


def test_a_run_and_its_resume_arrive_without_a_command(langfuse, trackers, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rlvr.tracking.follower.EXIT_SECONDS", 120)  # Other tests share the cores.
    run = tmp_path / "run"
    project = langfuse.project
    keys = [f"tracking.trackers=[{','.join(trackers)}]", "algorithm.kl_coef=0.01"]
    for steps in (2, 4):
        delay = timed(tiny(), run, f"train.steps={steps}", *keys)
        print(f"all working: exit {delay:.1f} s")
    assert_delivered(project, run)
    for name in trackers:
        found = curves(name, run)
        for key in PROMISED.split():
            expected = [(line["step"], pytest.approx(line[key])) for line in metrics(run) if key in line]
            assert found[key] == expected != [], (name, key)

    steps = project.roots("step")
    usual = ["rollout", "update", "sync"]
    phases = [[span.name for span in project.children(root)] for root in steps]
    assert phases == [["eval"], usual, [*usual, "eval"], usual, [*usual, "eval"]]
    for root in project.roots("train episode"):
        rollout = project.children(steps[root.metadata["step"]])[0]
        (call,) = project.children(root)
        assert rollout.start - 0.01 <= root.start <= call.start <= call.end <= root.end <= rollout.end + 0.01
        assert call.values[Key.VERSION] == str(root.metadata["step"] - 1)
    assert len({span.values[Key.TRACE_SESSION_ID] for span in project.spans}) == 1
    assert len({root.values[Key.EXPERIMENT_ID] for root in project.roots("eval episode")}) == 3
    assert len(project.items) == 4 and "rlvr upload" not in (run / "logs" / "run.log").read_text()
    assert not any(b"sk-secret" in file.read_bytes() for file in run.rglob("*") if file.is_file())


@pytest.mark.parametrize("fault", ["refusing", "silent", "401"])
def test_a_broken_server_costs_one_warning(down, tiny, tmp_path, monkeypatch, capsys, uploaders, fault):
    run = tmp_path / "run"
    if fault == "silent":
        down.listen()
    elif fault == "401":
        down.serve()

    with monkeypatch.context() as keys:
        keys.setenv("LANGFUSE_SECRET_KEY", "sk-wrong" if fault == "401" else "sk-secret")
        keys.setattr(Server, "__init__", lambda _: pytest.fail("The driver must not wait for a server."))
        delay = timed(tiny(), run)
    for text in (capsys.readouterr().out, (run / "logs" / "run.log").read_text()):
        assert text.count("rlvr upload") == 1
    assert delay < 10
    (uploader,) = uploaders
    assert uploader.returncode is not None
    if fault != "401":
        down.serve()
    assert upload(run) == 0
    assert_delivered(down.project, run)


def test_no_step_waits_for_the_uploader(langfuse, tiny, tmp_path, monkeypatch, uploaders):
    start_uploader = follower._start_uploader

    def start_frozen(directory):
        uploader = start_uploader(directory)
        uploader.send_signal(signal.SIGSTOP)
        return uploader

    monkeypatch.setattr(follower, "_start_uploader", start_frozen)
    monkeypatch.setattr(follower, "EXIT_SECONDS", 0.1)
    run = train(tiny(), tmp_path / "run")
    assert (run / "final").exists() and "Not all was uploaded" in (run / "logs" / "run.log").read_text()
    assert [uploader.returncode for uploader in uploaders] == [-signal.SIGKILL]


def test_the_uploader_dies_with_its_driver(langfuse, tmp_path):
    run = tmp_path / "run"
    new_run(run)
    script = f"""
import pathlib, time
from rlvr.runs.ownership import RunDirectory, owned
from rlvr.tracking.follower import followed
run = RunDirectory(pathlib.Path({str(run)!r}))
with owned(run), followed(run):
    time.sleep(100)"""
    with psutil.Popen([sys.executable, "-c", script]) as driver:
        try:
            wait_for(lambda: langfuse.requests["get_projects"], 60, 0.05)
            (uploader,) = driver.children()
            assert "sk-secret" not in " ".join(uploader.cmdline())
        finally:
            driver.kill()
    wait_for(lambda: not is_alive(uploader), 30, 0.05)


@pytest.mark.sandbox
def test_without_keys_a_run_contacts_nothing_but_the_model_hub(tiny, tmp_path):
    """It runs with every library's defaults, cut off from the network, and strace sees what it tries."""
    needs(which("strace"), "strace")
    switches = re.compile("HF_|OPENAI_|WANDB_|SWANLAB_|OTEL_|DO_NOT_TRACK|.*_PROXY", re.IGNORECASE)
    environment = {name: value for name, value in os.environ.items() if not switches.match(name)}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "OPENAI_API_KEY": "sk-made-up"}
    command = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "strace", "-f", "--seccomp-bpf", "-yy"]
    command += ["-s200", "-o", tmp_path / "calls", "-e", "listen,connect,sendto,sendmsg,sendmmsg,execve"]
    command += [sys.executable, "-m", "tests.tracking.hub", tiny(), sys.executable, "-m", f"{GRPO}.launch"]
    command += arguments("org/tiny", tmp_path / "run", "train.steps=1")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    calls = (tmp_path / "calls").read_text()
    hub, *own = re.findall(r"listen\(\d+<TCP:\[127\.0\.0\.1:(\d+)\]", calls)
    aims = set(re.findall(r"sin6?_port=htons\((\d+)\).*?\"(.*?)\"", calls))  # A name lookup aims at port 53.
    assert (hub, "127.0.0.1") in aims and aims <= {(port, "127.0.0.1") for port in [hub, *own]}
    assert all("org/tiny" in path for path in re.findall(r'"(?:GET|HEAD|POST) (\S+)', result.stderr))
    assert "tracking.upload" not in calls and not (tmp_path / "run" / "uploads").exists()

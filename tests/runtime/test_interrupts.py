"""A run can be stopped whatever the user's code is doing to the event loop."""

import math
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlvr.launch import launch
from rlvr.runtime.last_resort import ECHO_SECONDS
from rlvr.tracking.recorder import Recorder
from tests.launching import GRPO, arguments, metrics, output_of, start, wait_for

DRIVER = """
import asyncio, ctypes, re, signal, sys, time
from pathlib import Path
from rlvr.runtime import interrupts
from rlvr.utils import blocking, stalls

blocking.CLEANUP_SECONDS = 0.5
stalls.PATIENCE_SECONDS = 0.4
interrupts.STUCK_SECONDS = float(sys.argv[3])

def stubborn():
    while True:
        try:
            time.sleep(100)
        except BaseException:
            pass

async def block():
    print("blocking", flush=True)
    exec(compile(sys.argv[1], __file__, "exec"))

async def main():
    stops = interrupts.Interrupts()
    with stops.installed(Path(__file__).with_name("stop"), in_job=False):
        try:
            if sys.argv[2] == "tasks":
                await asyncio.gather(*(block() for _ in range(20)), return_exceptions=True)
            elif sys.argv[2] == "held":
                with stops.held():
                    await block()
                    await asyncio.sleep(0.1)
                    print("whole")
            else:
                await block()
        except asyncio.CancelledError:
            await asyncio.sleep(0.1)
            print("saved")

asyncio.run(main())
"""


@pytest.fixture
def blocked(tmp_path):
    """Return a function that starts a small driver, and waits until it runs some blocking code."""
    processes = []

    def run(code, where="tasks", stuck_seconds=math.inf):
        (tmp_path / "driver.py").write_text(DRIVER)
        command = [sys.executable, tmp_path / "driver.py", code, where, str(stuck_seconds)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        processes.append(process)
        assert process.stdout.readline() == "blocking\n"
        time.sleep(0.1)
        return process

    yield run
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("code", "where", "number"),
    [
        ("time.sleep(100)", "tasks", signal.SIGINT),
        ("time.sleep(100)", "loop", signal.SIGTERM),
        ("time.sleep(100)", "tasks", None),
        ("while True: pass", "tasks", signal.SIGTERM),
        ("re.match('(a+)+b', 'a' * 99)", "loop", signal.SIGINT),
    ],
)
def test_one_request_is_enough_and_the_saving_is_not_cut_short(blocked, tmp_path, code, where, number):
    process = blocked(code, where)
    if number:
        process.send_signal(number)
    else:
        (tmp_path / "stop").touch()
    assert process.communicate(timeout=40)[0].endswith("saved\n")


def test_a_change_of_state_is_finished_first(blocked):
    process = blocked("signal.raise_signal(signal.SIGTERM); time.sleep(1.5)", "held")
    assert process.communicate(timeout=40)[0].endswith("whole\nsaved\n")


def test_code_that_will_not_let_go_is_named_and_left(blocked):
    process = blocked("stubborn()", stuck_seconds=2)
    process.terminate()
    assert "Stopping without saving, since __main__.stubborn" in process.communicate(timeout=40)[0]
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("code", "status"),
    [("stubborn()", 130), ("while True: pass", 130), ("list(map(ctypes.PyDLL(None).sleep, [20] * 999))", -9)],
)
def test_a_second_ctrl_c_always_exits(blocked, code, status):
    process = blocked(code, "held")
    process.send_signal(signal.SIGINT)
    time.sleep(ECHO_SECONDS + 3)  # The echo's time counts from when the first is noticed, which may be late.
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == status


STAGES = """
import asyncio, signal, sys
from pathlib import Path
from rlvr.cluster.slurm import TIME_LIMIT_SIGNAL
from rlvr.launch.head_job import HeadJob
from rlvr.runtime.interrupts import Interrupts

folder = Path(sys.argv[2])

def warn_at(moment):
    if moment == sys.argv[1]:
        signal.raise_signal(TIME_LIMIT_SIGNAL)

async def stage(name):
    with Interrupts().installed(folder / "stop", in_job=True):
        await asyncio.sleep(0.01)
        print(name)
        warn_at(f"the end of {name}")

class TwoStages(HeadJob):
    def _run_attempt(self, plan):
        try:
            for name in ("first", "second"):
                warn_at(f"before {name}")
                asyncio.run(stage(name))
        except asyncio.CancelledError:
            print("stopped")

TwoStages(folder, folder, requeues=False)()
"""


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ("never", ["first", "second"]),
        ("before first", ["stopped"]),
        ("the end of first", ["first", "stopped"]),
        ("before second", ["first", "stopped"]),
    ],
)
def test_the_time_limits_only_warning_is_never_lost(tmp_path, moment, expected):
    (tmp_path / "plan.pickle").write_bytes(pickle.dumps(None))
    command = [sys.executable, "-c", STAGES, moment, tmp_path]
    on_a_node = os.environ | {"SLURM_NODEID": "0", "SLURM_TMPDIR": str(tmp_path)}
    lines = subprocess.check_output(command, env=on_a_node, text=True).splitlines()
    assert [line for line in lines if not line.startswith("Stopping:")] == expected


def test_a_stop_that_comes_as_a_stage_closes_is_not_lost(tiny, tmp_path, monkeypatch):
    close = Recorder.close

    def close_and_ask_to_stop(recorder):
        """This comes after the stage's last `await`."""
        close(recorder)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Recorder, "close", close_and_ask_to_stop)
    stages = "stages=[{steps:1},{steps:1}]"
    assert launch(GRPO, arguments(tiny(), tmp_path, stages, "train.steps=2")) == 130
    assert metrics(tmp_path)[-1]["step"] == 1 and not (tmp_path / "final").exists()


async def hangs_later(client, task, run):
    await client.chat.completions.create(model="policy", messages=task.messages)
    if len(metrics(Path(run))) > 1:
        time.sleep(1000)  # noqa: ASYNC251


def test_a_launch_names_the_agent_that_blocks_and_ctrl_c_saves_it(tiny, tmp_path):
    run = tmp_path / "run"
    agent = f"agent={{_target_:tests.runtime.test_interrupts.hangs_later,run:{run}}}"
    process = start(tiny(), run, agent, "train.steps=1000", "checkpoint.every=0", "checkpoint.keep_best=0")
    try:
        wait_for(lambda: metrics(run) and "blocks the event loop" in output_of(run).read_text())
        os.kill(process.pid, signal.SIGINT)
        process.join(60)
        assert process.exitcode == 130
    finally:
        process.kill()
    assert (run / f"checkpoints/step-{metrics(run)[-1]['step']:06}").exists()
    assert "hangs_later" in output_of(run).read_text()
    assert "Traceback" not in output_of(run).read_text()

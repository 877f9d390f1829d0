"""Launch the grpo template on a tiny model, and read what it leaves. Launchers import this: no torch."""

import asyncio
import filecmp
import gzip
import json
import multiprocessing
import os
import random
import sys
import time
from contextlib import asynccontextmanager

import psutil

from rlvr.launch import launch

GRPO = "templates.rl.rlvr.grpo"
PRELOADED = ["tests.launching", "rlvr.runtime.stage", "transformers.models.llama.modeling_llama"]
REST_PER_LOOK = 20
"""For each second of CPU time that `wait_for` spends on its condition, it sleeps at least so many."""
LATE_SECONDS = 1.5 if os.environ.get("RLVR_TEST_LATE") == "test" else 0
"""How long after its condition came true `wait_for` returns, as if the test had been held up."""


def varied(task, episode):
    """A reward with spread under a random model."""
    return sum(token % 2 for call in episode.calls for token in call.sampled_ids) / 4


def noisy(task, episode):
    """A reward that depends on the global random state."""
    return varied(task, episode) + random.random()


async def slow(task, episode, seconds=0.02):
    await asyncio.sleep(random.SystemRandom().random() * seconds)
    return varied(task, episode)


async def paced(task, episode, brake):
    """Take a second while the file `brake` exists."""
    await asyncio.sleep(os.path.exists(brake))  # noqa: ASYNC240, PTH110
    return varied(task, episode)


def kill_the_ranks(task, episode):
    for process in psutil.Process().children(recursive=True):
        process.kill()
    return 0


def late_agent(task, instructions):
    """An agent whose request comes after a delay that no seed fixes."""
    from agents import Agent

    async def delayed(context, agent):
        await asyncio.sleep(random.SystemRandom().random() * 0.05)
        return instructions

    return Agent(name="late", instructions=delayed)


def arguments(model, folder, *overrides):
    small = [
        f"model.name={model}",
        f"run.dir={folder}",
        "reward=tests.launching.varied",
        "compute=local",
        "device=cpu",
        "precision=fp32",
        "rollout.prompts_per_step=2",
        "rollout.group_size=4",
        "rollout.max_new_tokens=6",
        "train.steps=4",
        "train.lr=1e-3",
        "eval.limit=4",
        "checkpoint.every=2",
    ]
    named = {override.partition("=")[0] for override in overrides}
    return [*(default for default in small if default.partition("=")[0] not in named), *overrides]


def train(model, folder, *overrides, template=GRPO):
    assert launch(template, arguments(model, folder, *overrides)) == 0
    return folder


def _hold_in_step(number):
    """Make this process's run wait at the start of a step. Its background work goes on."""
    from rlvr.runtime.verbs import Run

    training_step = Run.training_step

    @asynccontextmanager
    async def held_step(run):
        async with training_step(run):
            if run.step + 1 >= number:
                await asyncio.sleep(600)
                os._exit(1)  # The test has failed without ending this run.
            yield

    Run.training_step = held_step


def _child(template, command, output, held_in_step, prepare):
    os.setpgid(0, 0)
    if held_in_step:
        _hold_in_step(held_in_step)
    if prepare:
        prepare()
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(launch(template, command))


def forkserver():
    """Return a context whose processes are forked from one that has done the imports.

    All tests must get it here: a pytest worker has one fork server, and its first user decides what it loads.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def start(model, folder, *overrides, template=GRPO, held_in_step=None, prepare=None):
    """Launch in a process group of its own.

    The run never gets through the step `held_in_step`. So it is still there when the test comes to stop it,
    however late that is. `prepare` is called in the new process first.
    """
    command = arguments(model, folder, *overrides)
    given = (template, command, output_of(folder), held_in_step, prepare)
    process = forkserver().Process(target=_child, args=given)
    process.start()
    return process


def output_of(folder):
    return folder.with_suffix(".out")


def wait_for(condition, seconds=120, interval=0.001):
    """Return the condition's first true value.

    A costly condition is tried less often, so that looking does not take a core from what is waited for.
    """
    deadline = time.monotonic() + seconds
    while True:
        before = time.thread_time()
        result = condition()
        if result:
            time.sleep(LATE_SECONDS)
            return result
        assert time.monotonic() < deadline, "timed out"
        cost = time.thread_time() - before
        time.sleep(max(interval, REST_PER_LOOK * cost))


def metrics(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def groups(folder, kind="train"):
    with gzip.open(folder / "episodes" / f"{kind}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def few_tasks(folder):
    """Overrides for ten tasks, and for steps that are slow until the returned file is deleted."""
    rows = [json.dumps({"question": f"q{number}", "answer": str(number)}) for number in range(10)]
    (folder / "ten.jsonl").write_text("\n".join(rows))
    (brake := folder / "brake").touch()
    reward = f"reward={{_target_:tests.launching.paced,brake:{brake}}}"
    return [f"data.train={folder / 'ten.jsonl'}", "data.holdout=0", reward], brake


def assert_whole_history(folder, steps, staleness):
    """Every step is there once, every epoch has each of `few_tasks` once, and no token is too old."""
    assert [line["step"] for line in metrics(folder)] == list(range(1, steps + 1))
    played = groups(folder)
    assert [group["step"] for group in played] == sorted([*range(1, steps + 1)] * 2)
    for first in range(0, len(played), 10):
        assert sorted(int(group["task"]["reference"]) for group in played[first : first + 10]) == list(
            range(10)
        )
    episodes = [(group["step"], episode) for group in played for episode in group["episodes"]]
    assert all(episode["score"] and len(episode["calls"]) == 1 for _, episode in episodes)
    ages = {step - 1 - version for step, e in episodes for version in e["calls"][0]["versions"]}
    assert min(ages) == 0 and min(1, staleness) <= max(ages) <= staleness
    assert max(line["staleness_max"] for line in metrics(folder)) == max(ages)


def assert_a_kill_changes_nothing(model, folder, *overrides, template=GRPO):
    """Kill a run past its first checkpoint, resume it, and compare it with an unbroken one. Return that.

    The run has six steps. It dies in the fourth, so it has recorded one step that no checkpoint has.
    """
    overrides = (*overrides, "train.steps=6")
    unbroken = train(model, folder / "unbroken", *overrides, template=template)

    run = folder / "killed"
    process = start(model, run, *overrides, template=template, held_in_step=4)
    try:
        # Records and checkpoints are written in the background, so either may come first.
        wait_for(lambda: any(line["step"] == 3 for line in metrics(run)))
        wait_for((run / "checkpoints/step-000002").exists)
    finally:
        process.kill()
        process.join()
    assert not (run / "final").exists() and not (run / "checkpoints/step-000006").exists()
    assert_same_run(train(model, run, *overrides, template=template), unbroken)
    assert (run / "logs/run.log").read_text().count("step 2/6") == 1  # It has resumed, and not begun again.
    return unbroken


def timeless(value):
    if isinstance(value, dict):
        return {key: timeless(item) for key, item in value.items() if key not in ("start", "end")}
    return [timeless(item) for item in value] if isinstance(value, list) else value


def assert_same_run(folder, expected):
    """Equal to the last bit: weights, episodes and every metric but times."""
    assert filecmp.cmp(*(run / "final" / "model.safetensors" for run in (folder, expected)), shallow=False)
    assert timeless(groups(folder)) == timeless(groups(expected))
    ours, theirs = (
        [{k: v for k, v in line.items() if "second" not in k} for line in metrics(run)]
        for run in (folder, expected)
    )
    assert ours == theirs

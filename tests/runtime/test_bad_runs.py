"""A bad run fails, says why, and leaves nothing that looks like a trained model."""

import asyncio
import itertools
import json
import math
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from rlvr import Score, Task
from rlvr.data import endless, sources
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.loops.finding import Loop
from rlvr.training.learner import Learner
from rlvr.utils import blocking
from rlvr.utils.concurrency import LooseThread
from tests.launching import GRPO, arguments, few_tasks, metrics, varied
from tests.rewards.grading import grade
from tests.runtime.test_verbs import learn, plain_step, saved, steps_of

HERE = "tests.runtime.test_bad_runs"


def nothing(task, episode):
    """The `return` was forgotten."""


def hangs(task, episode):
    time.sleep(30 * (episode.response != "quick"))
    return 1


async def hangs_politely(task, episode):
    await asyncio.sleep(30 * (episode.response != "quick"))
    return 1


async def blocks(task, episode):
    return hangs(task, episode)


async def exits(task, episode):
    sys.exit(0)


def exits_plainly(task, episode):
    sys.exit(0)


async def exiting_agent(client, task):
    sys.exit(0)


async def agent_with_an_exiting_task(client, task):
    await asyncio.create_task(exiting_agent(client, task))


class ExitingEnvironment:
    def __init__(self, task):
        pass

    def reset(self):
        sys.exit(0)

    def step(self, reply):
        pass


def exiting_loss(logprobs, old_logprobs, advantages):
    sys.exit(0)


def exiting_tasks():
    yield Task("What is 1 + 1?", "2")
    sys.exit(0)


def counting_tasks(stop=None):
    for number in itertools.islice(itertools.count(), stop):
        yield Task(f"What is {number} + 1?", str(number + 1))


def endless_tasks():
    for number in itertools.count():
        yield Task(f"What is {number} + 1?", str(number + 1))


def endless_while():
    while True:
        yield from counting_tasks(2)


def endless_expression():
    return (Task(letter) for letter in itertools.cycle("ab"))


def tasks_until_a_return():
    for number in itertools.count():
        if number == 5:
            return
        yield Task(str(number))


def tasks_of_a_slice():
    return (Task(text) for text in itertools.islice((str(n) for n in itertools.count()), 5))


def tasks_until_an_exception():
    tasks = counting_tasks(5)
    with suppress(StopIteration):
        while True:
            yield next(tasks)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def launch_run(tiny, tmp_path, run, monkeypatch):
    """Return a function that launches on ten tasks, with the template's loop or another."""
    options, _ = few_tasks(tmp_path)

    def start(*overrides, loop=None):
        if loop:
            monkeypatch.setattr("rlvr.launch.driver.find_loop", lambda *_: Loop(loop, Path(__file__)))
        return launch(GRPO, arguments(tiny(), run, *options[:2], *overrides))

    return start


@pytest.fixture
def error_of(launch_run, run, capsys):
    """Return a function that launches a run which must fail, and returns its error."""

    def fail(*overrides, loop=None):
        assert launch_run(*overrides, loop=loop) == 1
        assert not (run / "final").exists()
        return capsys.readouterr().err

    return fail


@pytest.mark.parametrize("steps", [2, 7])
def test_a_run_without_any_score_fails_and_keeps_no_steps(error_of, run, steps):
    assert f"the reward {HERE}.nothing gave None" in error_of(
        f"reward={HERE}.nothing", f"train.steps={steps}"
    )
    assert len(metrics(run)) == min(steps, 5)
    assert not saved(run)
    assert "reward 0.000" not in (run / "logs/run.log").read_text()


def test_an_evaluation_without_any_score_fails(error_of):
    assert f"{HERE}.nothing" in error_of(f"reward={HERE}.nothing", "eval.only=true", "eval.split=train")


def test_a_loop_may_give_all_the_scores_itself(launch_run):
    async def step(run):
        groups = await run.rollout(run.take(1))
        for episode in groups[0].episodes:
            episode.score = Score(varied(None, episode))
        await learn(run, groups)

    assert launch_run(f"reward={HERE}.nothing", "train.steps=6", loop=steps_of(step)) == 0


@pytest.mark.parametrize(
    ("override", "function"),
    [
        ("reward={}.exits", "exits"),
        ("agent={}.exiting_agent", "exiting_agent"),
        ("agent={}.agent_with_an_exiting_task", "exiting_agent"),
        ("agent={}.ExitingEnvironment", "ExitingEnvironment.reset"),
        ("algorithm.loss={}.exiting_loss", "exiting_loss"),
        ("data.train={{_target_:{}.exiting_tasks}}", "exiting_tasks"),
    ],
)
def test_an_exit_is_an_error_that_names_the_function(error_of, override, function):
    assert f"called exit(0) in {HERE}.{function} (" in error_of(override.format(HERE))


def test_so_is_an_exit_in_a_thread_or_on_import(tmp_path, monkeypatch):
    (error,) = grade(f"{HERE}.exits_plainly", [("", "1")], grading={"isolate": False})
    assert isinstance(error, RunError)
    assert f"reward: {HERE}.exits_plainly called exit(0)" in str(error)

    (tmp_path / "a_script.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RunError, match=r"the import of a_script\.reward called exit"):
        grade("a_script.reward", [])


def test_a_hanging_reward_stops_the_run_at_its_third_timeout(error_of):
    error = error_of(f"reward={HERE}.hangs", "grading.timeout_seconds=0.05", "grading.isolate=false")
    assert f"{HERE}.hangs gave no result in grading.timeout_seconds=0.05, 3 times in a row" in error


@pytest.mark.parametrize("function", ["hangs", "hangs_politely"])
def test_long_timeouts_are_not_waited_for_three_times(function, monkeypatch):
    monkeypatch.setattr("rlvr.rewards.functions.LAST_CHANCE_SECONDS", 1)
    grading = {"timeout_seconds": 1.1, "retries": 0, "isolate": False}
    (error,) = grade(f"{HERE}.{function}", [("", "1")], grading=grading)
    assert isinstance(error, RunError)
    assert f"{HERE}.{function} gave no result" in str(error)

    hung, other = grade(f"{HERE}.{function}", [("", "1"), ("quick", "2")], grading=grading)
    assert isinstance(hung, TimeoutError)
    assert other.reward == 1


@pytest.mark.parametrize("function", ["hangs", "hangs_politely"])
def test_a_reward_that_hangs_on_one_task_costs_only_those_episodes(function, monkeypatch):
    call = LooseThread.call

    def call_with_time_for_quick_ones(thread, function, seconds):
        """A new thread may need longer than the timeout just to start."""
        is_quick = function.args[-1].response == "quick"
        return call(thread, function, 60 if is_quick else seconds)

    monkeypatch.setattr(LooseThread, "call", call_with_time_for_quick_ones)
    pairs = [("quick", "1"), *[("", Task("Hard"))] * 3, ("quick", "2")]
    grading = {"timeout_seconds": 0.1, "retries": 1, "isolate": False}
    results = grade(f"{HERE}.{function}", pairs, grading=grading)
    assert [isinstance(result, TimeoutError) for result in results] == [False, True, True, True, False]


def test_an_async_reward_that_blocks_is_interrupted_once(monkeypatch):
    monkeypatch.setattr(blocking, "POLL_SECONDS", 0.05)
    start = time.monotonic()
    errors = grade(f"{HERE}.blocks", [("", "1")] * 200, grading={"timeout_seconds": 0.1})
    assert all(f"{HERE}.blocks blocked the event loop" in str(error) for error in errors)
    assert time.monotonic() - start < 15


@pytest.mark.parametrize("function", ["endless_tasks", "endless_while", "endless_expression"])
def test_an_endless_generator_needs_a_limit(monkeypatch, function):
    monkeypatch.setattr(endless, "LOOK_SECONDS", 0)
    source = {"_target_": f"{HERE}.{function}"}
    assert len(sources.read_part("data.train", source | {"limit": 5}).tasks) == 5
    with pytest.raises(RunError, match=r"a loop that nothing ends.*`limit: N`"):
        sources.read_part("data.train", source)


@pytest.mark.parametrize("function", ["tasks_until_a_return", "tasks_of_a_slice", "tasks_until_an_exception"])
def test_a_generator_that_may_end_is_only_told_of_limit(monkeypatch, warnings_log, function):
    monkeypatch.setattr(endless, "LOOK_SECONDS", 0)
    assert len(sources.read_part("data.train", {"_target_": f"{HERE}.{function}"}).tasks) == 5
    assert "add `limit: N` to data.train" in warnings_log()


def test_a_generator_is_stopped_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(endless, "LOOK_SECONDS", 0)
    scarce = endless.psutil.virtual_memory()._replace(available=-(2**40))
    monkeypatch.setattr(endless.psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(RunError, match=r"half of the free memory.*`limit: N`"):
        sources.read_part("data.train", {"_target_": f"{HERE}.counting_tasks"})


def test_weights_that_blow_up_are_never_saved(error_of, run):
    assert "There is no checkpoint from before" in error_of("train.lr=1e30", "checkpoint.every=1")
    assert not saved(run)


def test_supervised_training_goes_back_to_its_last_good_checkpoint(tiny, tmp_path, run, capsys):
    data = tmp_path / "demonstrations.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": f"q{n}", "completion": "a"}) for n in range(4)))

    def sft(steps, lr):
        options = [f"data.train={data}", "data.holdout=0", "train.batch_size=2", "checkpoint.keep_last=1"]
        changes = [f"train.steps={steps}", f"train.lr={lr}", "run.allow_changes=true", "checkpoint.every=1"]
        where = [f"model.name={tiny()}", f"run.dir={run}", "compute=local", "device=cpu"]
        return launch("templates.sft", [*where, *options, *changes])

    assert sft(1, 1e-3) == 0
    assert sft(2, 1e4) == 1
    assert f"The last good checkpoint is {run.resolve()}/checkpoints/step-000001." in capsys.readouterr().err
    assert saved(run) == [1]
    assert sft(2, 1e-3) == 0


def not_finite_in(monkeypatch, is_bad):
    """Make the loss of some optimizer steps NaN, by their number from 1."""
    numbers = itertools.count(1)
    step = Learner.step
    monkeypatch.setattr(
        Learner,
        "step",
        lambda self, lr, loss: step(self, lr, loss * math.nan if is_bad(next(numbers)) else loss),
    )


@pytest.mark.parametrize("steps", [4, 9])
def test_nothing_is_saved_or_pruned_while_updates_are_not_finite(error_of, run, monkeypatch, steps):
    not_finite_in(monkeypatch, lambda number: number > 2)
    error = error_of(f"train.steps={steps}", "checkpoint.every=1", "checkpoint.keep_last=1")
    assert "not finite" in error
    assert "step-000002" in error
    assert saved(run) == [2]
    assert ["loss" in line for line in metrics(run)[:4]] == [True, True, False, False]


def test_a_run_gets_over_one_update_that_is_not_finite(launch_run, run, monkeypatch):
    not_finite_in(monkeypatch, lambda number: number == 2)
    assert launch_run("train.steps=3", "checkpoint.every=1", "checkpoint.keep_last=3") == 0
    assert saved(run) == [1, 3]


def test_a_loop_cannot_catch_its_way_past_a_divergence(error_of, run, monkeypatch):
    sizes = iter([0.1, math.inf])
    monkeypatch.setattr(Learner, "weight_size", lambda self: next(sizes))

    async def train(run):
        with suppress(Exception):
            await steps_of(plain_step)(run)

    assert "Training has diverged" in error_of("checkpoint.every=1", loop=train)
    assert saved(run) == [1]

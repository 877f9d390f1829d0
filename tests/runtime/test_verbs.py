"""Loops of one's own, in whole runs: stopping, saving and resuming stay right whatever they do."""

import asyncio
import json
import random
import signal
import sys
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlvr import Score, Task
from rlvr.errors import LoopError, RunError
from rlvr.launch import launch
from rlvr.loops import reinforcement
from rlvr.loops.finding import Loop
from rlvr.rollout.collector import Collector
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.batch import groups_of
from rlvr.runtime.loop_state import copy_state
from rlvr.tracking.report.page import build_page
from tests.launching import GRPO, arguments, assert_same_run, few_tasks, groups, metrics


@pytest.fixture
def run_loop(tiny, tmp_path, monkeypatch):
    """Return a function that launches a loop on ten tasks, checks the exit status, and returns the run."""
    options, brake = few_tasks(tmp_path)
    brake.unlink()

    def run(train, *overrides, name="run", status=0):
        monkeypatch.setattr("rlvr.launch.driver.find_loop", lambda *_: Loop(train, Path(__file__)))
        assert launch(GRPO, arguments(tiny(), tmp_path / name, *options, *overrides)) == status
        return tmp_path / name

    return run


def steps_of(step):
    """Return a loop that does nothing but take steps and sync."""

    async def train(run):
        while not run.done:
            async with run.training_step():
                await step(run)
            await run.sync_weights()

    return train


async def learn(run, rolled_out):
    batch = run.batch(rolled_out)
    await batch.estimate_advantages()
    return await run.update(batch)


def saved(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def refused(message):
    return pytest.raises(LoopError, match=message)


def test_each_verb_out_of_order_says_so_and_harms_nothing(run_loop):
    async def train(run):
        for verb in (lambda: run.take(1), lambda: run.prefetch([])):
            with refused("Call it inside `async with"):
                verb()
        with refused("run.rollout is part of a step"):
            await run.rollout([Task("q")])

        async with run.training_step():
            for verb in (run.sync_weights, run.evaluate, run.checkpoint, run.training_step().__aenter__):
                with refused("needs a finished step"):
                    await verb()
            with refused("past rollout.max_staleness=0"):
                run.prefetch([Task("q")])
            with refused("nothing to wait for"):
                await run.prefetched()
            with refused("a list of rlvr.Task"):
                await run.rollout(["q"])
            with refused("a weight for each of the 10"):
                run.take(2, weights=[1, 2])
            with refused("not all 0"):
                run.take(2, weights=np.zeros(10))
            with refused("needs replies in an RL run"):
                run.demonstrations([])
            with refused("a text for each of its 1 tasks"):
                run.demonstrations([Task("q")], "a")
            with refused("over 1024 tokens"):
                run.demonstrations([Task("q")], ["a" * 2000])

            under_way = asyncio.create_task(run.rollout(run.take(2)))
            await asyncio.sleep(0)
            with refused("while run.rollout was under way"):
                await run.rollout([Task("q")])
            first = await under_way

            with refused("takes a batch, not a Group"):
                await run.update(first)
            batch = run.batch(first)
            with refused("no advantages yet"):
                await run.update(batch)
            with refused("no model 'critic'. It has: policy"):
                await run.forward(batch, model="critic")
            with refused("Set algorithm.kl_coef above 0"):
                await run.kl(batch)
            with refused("Set models.teacher.name"):
                await run.forward(batch, model="teacher")
            with refused("a k from 1 to 260, not 0"):
                await run.top_k(batch, 0)
            ids, logprobs = await run.top_k(batch, 2)
            with refused("as run.top_k returns them"):
                batch.set_kl_target(ids[1:], logprobs[1:])
            with refused("Give log-probabilities"):
                batch.set_kl_target(ids, np.exp(logprobs))
            with refused("'reverse' or 'forward'"):
                batch.set_kl_target(ids, logprobs, direction="backward")
            with refused("uses no values"):
                batch.set_values(batch.logprobs)
            with refused("a value for each token"):
                batch.advantages = batch.rewards
            with refused("one number for each name"):
                run.log({"mine": batch.logprobs})
            await batch.estimate_advantages()
            with refused("comes too late"):
                batch.penalize(batch.logprobs)
            await run.update(batch)
            with refused("after the policy's update"):
                await run.rollout([Task("q")])

        with refused("ended without `await run.update"):
            async with run.training_step():
                with refused("Put `await run.sync_weights"):
                    await run.rollout([Task("q")])
        await run.sync_weights()

        async with run.training_step():
            with refused("staleness of 1, over rollout.max_staleness=0"):
                await run.update(batch)
            broken = run.batch(first)
            broken.advantages = np.full(len(broken.logprobs), np.nan)
            with refused("NaN"):
                await run.update(broken)
            await learn(run, await run.rollout(run.take(2)))
        with refused("all 2 steps are done"):
            await run.training_step().__aenter__()

    assert_same_run(
        run_loop(train, "train.steps=2"), run_loop(reinforcement.train, "train.steps=2", name="plain")
    )


def test_a_batchs_arrays_line_up_with_its_calls_and_with_transformers(run_loop, tiny):
    async def step(run):
        batch = run.batch(await run.rollout(run.take(2)))
        assert [list(ids) for ids in batch.by_call(batch.token_ids)] == [c.sampled_ids for c in batch.calls]
        assert list(batch.rewards) == [episode.score.reward for episode in batch.episodes]

        call, start = batch.calls[-1], AutoModelForCausalLM.from_pretrained(tiny())
        logits = start(torch.tensor([call.prompt_ids + call.sampled_ids])).logits[
            0, len(call.prompt_ids) - 1 :
        ]
        expected = logits.log_softmax(-1)[range(len(call.sampled_ids)), call.sampled_ids].tolist()
        policy, reference = await run.forward(batch), await run.forward(batch, model="reference")
        assert batch.by_call(reference)[-1] == pytest.approx(expected, abs=1e-5)
        assert policy == pytest.approx(batch.logprobs, abs=1e-5)
        assert await run.kl(batch, estimator="k1") == pytest.approx(policy - reference, abs=1e-6)
        assert (np.abs(policy - reference).max() > 1e-3) == (run.step == 1)

        batch.advantages = np.zeros(len(policy))
        for place, view in enumerate(batch.by_episode(batch.advantages)):
            view += place
        batch.logprobs -= 0.01
        assert (await run.update(batch))["logprob_gap"] == pytest.approx(0.01, abs=1e-4)

    run = run_loop(steps_of(step), "train.steps=2", "algorithm.kl_coef=0.1")
    assert [episode["advantage"] for group in groups(run)[:2] for episode in group["episodes"]] == [*range(8)]


def test_a_step_that_reads_no_tokens_values_makes_no_arrays_of_them(run_loop):
    async def step(run):
        batch = run.batch(await run.rollout(run.take(2)))
        await batch.estimate_advantages()
        await run.update(batch)
        rows = [row for group in groups_of(batch) for row in group.rows]
        assert not [value for row in rows for value in vars(row).values() if isinstance(value, np.ndarray)]

        expected = [{episode.advantage} for episode in batch.episodes]
        assert [set(view) for view in batch.by_episode(batch.advantages)] == expected

    assert metrics(run_loop(steps_of(step), "train.steps=1"))[0]["grad_norm"] > 0


async def curriculum(run):
    """It draws by weights that it keeps, makes a task of its own, and uses the global random state."""
    seen = run.state.setdefault("seen", {})
    tasks = run.take(2, weights=[1 / (1 + seen.get(task.id, 0)) ** 4 for task in run.tasks])
    tasks += [Task(f"{random.random():.2f}", "made"), *run.take(1)]
    for task in tasks:
        seen[task.id] = seen.get(task.id, 0) + 1
    await learn(run, await run.rollout(tasks))
    run.log({"seen": len(seen)})


@pytest.mark.parametrize("when", ["in the rollout", "after the update", "by a bug"])
def test_a_loop_with_a_memory_resumes_to_the_bit(run_loop, when):
    async def stopping(run):
        if run.step == 2 and when == "in the rollout":
            signal.raise_signal(signal.SIGTERM)
        if run.step == 2 and when == "by a bug":
            run.state["seen"].clear()
            raise KeyError("mine")
        await curriculum(run)
        if run.step == 2:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(0.1)

    with pytest.raises(KeyError) if when == "by a bug" else nullcontext():
        run_loop(steps_of(stopping), "checkpoint.every=0", status=130)
    resumed = run_loop(steps_of(curriculum), "checkpoint.every=0", "checkpoint.keep_last=2")
    assert saved(resumed) == [3 if when == "after the update" else 2, 4]
    assert_same_run(resumed, run_loop(steps_of(curriculum), name="whole"))
    draws = [group["draw"] for group in groups(resumed)]
    assert len(set(draws)) == 16 and [draw for draw in draws if draw >= 0] == [0, 1, 2, 3]


def test_weights_decide_which_tasks_come(run_loop):
    async def step(run):
        weights = np.array([3, 1] + [0] * 8)
        assert {task.id for task in run.take(2, weights=weights)} == {task.id for task in run.tasks[:2]}
        counts = Counter(task.id for task in run.take(4000, weights=weights))
        assert counts[run.tasks[0].id] == pytest.approx(3000, abs=150) and len(counts) == 2

        tasks = run.take(1)
        once, twice = await run.rollout(tasks), await run.rollout(tasks)
        assert list(run.batch(once).token_ids) != list(run.batch(twice).token_ids)
        await learn(run, once + twice)

    (line,) = metrics(run_loop(steps_of(step), "train.steps=1"))
    assert line["groups"] == line["trained_groups"] == 2


def test_rewritten_tasks_that_were_prefetched_are_each_trained_once_through_a_stop(run_loop):
    stops = [2]

    async def step(run):
        while run.can_prefetch:
            run.prefetch([replace(task, prompt=f"Hint: {task.prompt}") for task in run.take(2)])
        if run.step in stops:
            raise asyncio.CancelledError(stops.pop())
        await learn(run, await run.prefetched())

    options = ["rollout.max_staleness=2", "train.steps=5"]
    run_loop(steps_of(step), *options, status=130)
    run = run_loop(steps_of(step), *options)
    assert sorted(group["task"]["prompt"] for group in groups(run)) == [f"Hint: q{n}" for n in range(10)]


def test_a_loop_that_never_saves_or_swallows_a_stop_is_saved_and_stopped(run_loop):
    async def train(run):
        while not run.done:
            async with run.training_step():
                await learn(run, await run.rollout(run.take(2)))
            await run.sync_weights()
            if run.step == 3:
                with suppress(BaseException):
                    signal.raise_signal(signal.SIGTERM)
                    await asyncio.sleep(5)

    assert saved(run_loop(train, "train.steps=9", "checkpoint.keep_last=5", status=130)) == [2, 3]


def test_a_step_that_failed_after_an_update_is_neither_saved_nor_gone_on_from(run_loop, capsys):
    async def train(run):
        while not run.done:
            with suppress(ZeroDivisionError):
                async with run.training_step():
                    await learn(run, await run.rollout(run.take(2)))
                    run.log({"mine": 1 / (3 - run.step)})
            await run.sync_weights()

    run = run_loop(train, "checkpoint.keep_last=5", status=1)
    assert saved(run) == [2] and "a step that failed after changing the weights" in capsys.readouterr().err


def test_a_loop_that_returns_early_ends_the_run_with_its_model(run_loop, capsys):
    async def train(run):
        async with run.training_step():
            await learn(run, await run.rollout(run.take(2)))

    run = run_loop(train, "stages=[{steps:2},{steps:2}]")
    assert saved(run) == [1] and (run / "final/model.safetensors").exists() and len(metrics(run)) == 1
    assert "The loop has ended the run at step 1 of 4" in capsys.readouterr().out

    run_loop(train, "stages=[{steps:2},{steps:2}]")
    assert "is finished. Raise train.steps" in capsys.readouterr().out
    (run / "status.json").write_text('{"state": "stopped"}')  # as if before it could write final/
    run_loop(train, "stages=[{steps:2},{steps:2}]")
    assert saved(run) == [1]

    run_loop(train, name="longer")
    assert saved(run_loop(train, "train.steps=5", name="longer")) == [2]


async def plain_step(run):
    await learn(run, await run.rollout(run.take(2)))


def saved_state(run):
    return json.loads((run / f"checkpoints/step-{saved(run)[-1]:06d}/state.json").read_text())


def test_a_loop_that_catches_a_stop_and_returns_has_not_finished(run_loop):
    async def step(run):
        await plain_step(run)
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(0.1)

    async def train(run):
        with suppress(asyncio.CancelledError):
            await steps_of(step)(run)

    run = run_loop(train, status=130)
    assert saved(run) == [1] and not (run / "final").exists()


def test_a_loop_that_exits_keeps_its_steps_and_fails(run_loop, capsys):
    async def step(run):
        if run.step == 1:
            sys.exit(0)
        await plain_step(run)

    assert saved(run_loop(steps_of(step), status=1)) == [1]
    assert "<locals>.step (" in capsys.readouterr().err


def test_what_a_loop_notes_after_its_last_step_reaches_the_next_stage(run_loop):
    async def train(run):
        await steps_of(plain_step)(run)
        run.state.setdefault("stages", []).append(run.step)

    run = run_loop(train, "stages=[{steps:1},{steps:1}]", "train.steps=2")
    assert saved_state(run)["loop"] == {"stages": [1, 2]}


def test_a_checkpoint_in_a_finally_has_nothing_of_the_abandoned_step(run_loop):
    async def stopping(run):
        if run.step == 1:
            run.state["seen"]["abandoned"] = random.random()
            raise asyncio.CancelledError
        await curriculum(run)

    async def train(run):
        try:
            await steps_of(stopping)(run)
        finally:
            await run.checkpoint()

    stopped = saved_state(run_loop(train, "train.steps=2", status=130))
    whole = saved_state(run_loop(steps_of(curriculum), "train.steps=1", name="whole"))
    assert stopped["loop"] == whole["loop"] and stopped["random"] == whole["random"]


def test_a_stop_during_the_write_before_the_last_does_not_skip_the_last(run_loop, monkeypatch):
    save = Checkpoints.save

    async def slow_save(checkpoints, step, write):
        await save(checkpoints, step, write)
        if step == 2:
            await has_returned.wait()
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(0.1)

    async def train(run):
        await steps_of(plain_step)(run)
        has_returned.set()

    has_returned = asyncio.Event()
    monkeypatch.setattr(Checkpoints, "save", slow_save)
    assert saved(run_loop(train, "train.steps=3", status=130)) == [3]


def test_generators_scores_of_ones_own_and_dropped_episodes(run_loop):
    async def step(run):
        assert run.task_ids == [task.id for task in run.tasks]
        rolled_out = await run.rollout(task for task in run.take(2))
        for group in rolled_out:
            for episode, score in zip(group.episodes, [0.0, Score(1.0), 0, Score(0.0)], strict=True):
                episode.score = score
            del group.episodes[2:]
        batch = run.batch(filter(run.has_spread, rolled_out))
        assert list(batch.rewards) == [0, 1, 0, 1]

        wrong = replace(rolled_out[0].episodes[0], score=float("nan"))
        with refused("score is nan"):
            run.batch([replace(rolled_out[0], episodes=[wrong])])
        await batch.estimate_advantages()
        await run.update(batch)

    (line,) = metrics(run_loop(steps_of(step), "train.steps=1"))
    assert line["episodes"] == 8 and line["pass_rate"] == 0.25 and line["grad_norm"] > 0


def test_a_loop_can_replay_the_last_steps_groups(run_loop, warnings_log):
    last = []

    async def step(run):
        fresh = await run.rollout(run.take(2))
        await learn(run, last + fresh)
        last[:] = fresh

    run = run_loop(steps_of(step), "train.steps=3", "rollout.max_staleness=1")
    assert [line["trained_groups"] for line in metrics(run)] == [2, 4, 4]
    assert "max_staleness" not in warnings_log()


def test_a_prefetched_rollout_outlasts_a_timeout_and_leaves_the_queue_if_it_fails(run_loop, monkeypatch):
    collect = Collector.collect

    async def failing_first(collector, tasks, *arguments):
        await asyncio.sleep(0.1)
        if 0 in tasks:
            raise RunError("the first rollout")
        return await collect(collector, tasks, *arguments)

    async def step(run):
        while run.can_prefetch:
            run.prefetch(run.take(2))
        if run.step == 0:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(run.prefetched(), 0.01)
            with pytest.raises(RunError, match="the first rollout"):
                await run.prefetched()
        await learn(run, await run.prefetched())

    monkeypatch.setattr(Collector, "collect", failing_first)
    run = run_loop(steps_of(step), "train.steps=2", "rollout.max_staleness=1")
    assert [group["draw"] for group in groups(run)] == [2, 3, 4, 5]
    assert saved_state(run)["tasks"]["all_below"] == 6


def test_a_critic_can_warm_up_alone_and_a_step_can_update_twice(run_loop, warnings_log):
    async def step(run):
        batch = run.batch(await run.rollout(run.take(2)))
        with refused("needs values"):
            await batch.estimate_advantages()
        with refused("no returns to learn"):
            await run.update(batch, model="critic")
        batch.set_values(await run.forward(batch, model="critic"))
        await batch.estimate_advantages()
        await run.update(batch, model="critic")
        if run.step == 2:
            await run.update(batch)
            assert (await run.update(batch))["logprob_gap"] > 1e-3

    run = run_loop(steps_of(step), "algorithm=ppo", "train.steps=3", "rollout.max_staleness=1")
    assert [("loss" in line, "critic/loss" in line) for line in metrics(run)] == [(0, 1), (0, 1), (1, 1)]
    assert "critic/loss" in build_page([RunDirectory(run)])
    assert warnings_log().count("has had no effect") == 3 and "for the policy" in warnings_log()
    assert "not called run.kl" in warnings_log() and "not called run.prefetch" in warnings_log()


def test_a_name_of_the_librarys_cannot_be_logged_over(run_loop, capsys):
    async def step(run):
        await learn(run, await run.rollout(run.take(2)))
        run.log({"reward": -1})

    (line,) = metrics(run_loop(steps_of(step), status=1))
    assert line["reward"] >= 0 and "the library logs 'reward' itself" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"a": [1, (2, 3)]}, r"run.state\['a'\]\[1\] is a tuple"),
        ({"a": {1: 2}}, r"run.state\['a'\] has the key 1"),
        ({"a": np.zeros(2)}, "is a ndarray"),
        ({"a": np.float32(1)}, "is a float32"),
        ({"a": defaultdict(int)}, "is a defaultdict"),
    ],
)
def test_a_state_that_would_come_back_changed_is_refused(state, expected):
    with refused(expected):
        copy_state(state)

"""Partial rollouts: first the queue alone, in simulated time, and then in launches."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.rollout.partial import PartialPipeline
from rlvr.runtime.task_draws import TaskDraws
from rlvr.types import Call, Episode, Group, Task
from tests.engines.simulated import now, simulate
from tests.launching import GRPO, arguments, groups, metrics, train, varied

PARTIAL = ["rollout.partial_rollouts=true", "rollout.max_staleness=2"]


def heavy_tailed(draw):
    return min(50, random.Random(draw).lognormvariate(0, 1.2))


class Loop:
    """The templates' loop, on groups that only take time."""

    def __init__(self, staleness, steps, seconds=heavy_tailed):
        self.version = 0
        self.steps = steps
        self.seconds = seconds
        self.started = []
        self.drawn = 0
        self.pipeline = PartialPipeline(
            self.roll_out,
            lambda _: None,
            self.collect,
            lambda: self.version,
            max_staleness=staleness,
            last_step=steps,
        )

    async def roll_out(self, draw, task):
        self.started.append(draw)
        first = self.version
        await asyncio.sleep(self.seconds(draw))
        return Group(task, [Episode([Call([], "", [0], [1, 2], [0, 0], [first, self.version], False)])], draw)

    async def collect(self, tasks, _):
        return [await self.roll_out(draw, task) for draw, task in tasks.items()]

    async def groups(self, size):
        while self.pipeline.has_room(self.version):
            self.pipeline.start({draw: Task("q") for draw in range(self.drawn, self.drawn + size)})
            self.drawn += size
        return await self.pipeline.next(self.version, lambda *_: None)

    async def run(self, size=lambda step: 16, rounds=lambda step: 1):
        """Return the draw and the staleness of each group of each step."""
        history = []
        for step in range(self.steps):
            self.version = step
            got = [group for _ in range(rounds(step)) for group in await self.groups(size(step))]
            history.append([(group.draw, step - group.episodes[0].calls[0].versions[0]) for group in got])
        await self.pipeline.close()
        return history


@pytest.mark.parametrize("staleness", [1, 2, 3, 6])
@pytest.mark.parametrize("seconds", [heavy_tailed, lambda draw: 1, lambda draw: 200 if draw < 24 else 1])
def test_each_task_is_sampled_once_and_trained_once_within_the_bound(staleness, seconds):
    loop = Loop(staleness, 20, seconds)
    history = simulate(loop.run())
    assert [len(step) for step in history] == [16] * 20
    assert sorted(draw for step in history for draw, _ in step) == sorted(loop.started) == list(range(320))
    assert max(age for step in history for _, age in step) <= staleness


@pytest.mark.parametrize("staleness", [1, 2, 4])
def test_dynamic_sampling_samples_nothing_twice_and_changing_sizes_drop_nothing(staleness):
    for seed in range(10):
        chance = random.Random(seed)
        loop = Loop(staleness, 12)
        history = simulate(loop.run(rounds=lambda _, chance=chance: chance.randint(1, 3)))
        assert len(set(loop.started)) == len(loop.started)
        assert max(age for step in history for _, age in step) <= staleness

        loop = Loop(staleness, 12)
        history = simulate(loop.run(size=lambda _, chance=chance: chance.choice([0, 1, 4, 16])))
        assert sorted(draw for step in history for draw, _ in step) == list(range(loop.drawn))
        assert max(age for step in history for _, age in step) <= staleness


def test_steps_wait_less_and_long_replies_are_trained_as_often():
    async def main():
        return await Loop(4, 100).run(), now()

    history, seconds = simulate(main())
    synchronous = sum(max(map(heavy_tailed, range(first, first + 16))) for first in range(0, 1600, 16))
    assert seconds < synchronous / 2

    # Not only the whole run has its share of the longest tenth, but a stretch from its middle too.
    long = sorted(map(heavy_tailed, range(1600)))[1440]
    trained = sum(heavy_tailed(draw) >= long for step in history[10:90] for draw, _ in step)
    drawn = sum(heavy_tailed(draw) >= long for draw in range(160, 1440))
    assert trained == pytest.approx(drawn, abs=6)


def test_a_failure_ends_the_wait_at_once_and_a_timeout_loses_nothing():
    def seconds(draw):
        if draw == 21:
            raise RunError("The reward is broken")
        return 100

    async def main():
        loop = Loop(2, 5, seconds)
        with pytest.raises(RunError, match="broken"):
            await loop.groups(16)
        assert now() == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(loop.groups(16), 1)
        assert len(await loop.groups(16)) == 16
        assert len(set(loop.started)) == len(loop.started)
        await loop.pipeline.close()

    simulate(main())


def test_a_loop_that_lets_groups_grow_old_has_them_sampled_again(warnings_log):
    async def main():
        loop = Loop(1, 9)
        await loop.groups(4)
        loop.version = 3
        return [group.episodes[0].calls[0].versions for group in await loop.groups(4)]

    assert simulate(main()) == [[3, 3]] * 4
    assert "2 groups are older than rollout.max_staleness" in warnings_log()


class Tasks(list):
    prompt_ids = ()


@pytest.mark.parametrize(("made", "drawn_again"), [(0, [0, 2, 4]), (4, [0, 2, 4]), (3, [0, 1, 2])])
def test_a_resume_draws_the_tasks_whose_groups_were_not_trained_on(made, drawn_again):
    """A loop prefetches the tasks that it took, one made from each, or another number."""
    splits = SimpleNamespace(train=Tasks(Task(str(number)) for number in range(20)), shares=())
    order = TaskDraws(splits, 0, None).take(20)
    draws = TaskDraws(splits, 0, None)
    taken = draws.take(4)
    numbered = draws.number([replace(task, reference=1) for task in taken[:made]] or taken)
    draws.defer(numbered)
    draws.end_deferral(list(numbered)[1::2])
    draws.finish_step()
    assert TaskDraws(splits, 0, draws.state()).take(3) == [order[place] for place in drawn_again]


STOP_AT = []


async def odd_tasks_are_slow(task, episode):
    if episode.calls[0].versions[0] in STOP_AT:
        STOP_AT.clear()
        raise RunError("The machine is gone")
    await asyncio.sleep(0.5 * (int(task.reference) % 2))
    return varied(task, episode)


def few_tasks(folder, number):
    data = folder / "tasks.jsonl"
    data.write_text("\n".join(f'{{"question": "q{n}", "answer": "{n}"}}' for n in range(number)))
    return [f"data.train={data}", "data.holdout=0", f"reward={__name__}.odd_tasks_are_slow"]


@pytest.mark.parametrize("algorithm", ["grpo", "remax"])
def test_a_run_that_is_resumed_trains_each_task_once(tiny, tmp_path, algorithm):
    options = [*few_tasks(tmp_path, 16), "train.steps=8", f"algorithm={algorithm}", *PARTIAL]
    run = tmp_path / "run"
    STOP_AT.append(3)
    assert launch(GRPO, arguments(tiny(), run, *options)) == 1
    assert 3 <= len(metrics(run)) < 8
    train(tiny(), run, *options)

    trained = groups(run)
    assert sorted(int(group["task"]["reference"]) for group in trained) == list(range(16))
    assert [group["draw"] for group in trained] != list(range(16))
    assert all(bool(group["greedy"]) == (algorithm == "remax") for group in trained)
    assert [line["groups"] for line in metrics(run)] == [2] * 8
    assert 1 <= max(line["staleness_max"] for line in metrics(run)) <= 2


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        ("templates.rl.rlvr.curriculum", ["loop.strategy=uniform", "agent=null"]),
        ("templates.rl.rlvr.self_play", ["rollout.prompts_per_step=8"]),  # That is two tasks of proposals.
        ("templates.distillation", []),
    ],
)
def test_the_loops_of_other_templates_train_each_task_once(tiny, tmp_path, warnings_log, template, settings):
    if not settings:
        settings = [f"models.teacher={tiny()}"]
    options = [*few_tasks(tmp_path, 8), *settings, "rollout.max_new_tokens=2", *PARTIAL]
    trained = groups(train(tiny(), tmp_path / "run", *options, template=template))
    assert sorted(int(group["task"]["reference"]) for group in trained) == list(range(8))
    assert [group["draw"] for group in trained] != list(range(8))
    assert "no effect" not in warnings_log() and "sampled again" not in warnings_log()


def test_it_needs_staleness(tiny, tmp_path, capsys):
    assert launch(GRPO, arguments(tiny(), tmp_path, "rollout.partial_rollouts=true")) == 1
    assert "Set rollout.max_staleness" in capsys.readouterr().err

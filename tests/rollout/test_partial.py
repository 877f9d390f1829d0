"""Partial rollouts: first the queue alone, in simulated time, and then in launches."""

import asyncio
import random
import signal
from collections import Counter
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest

from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.rollout.collector import Collector
from rlvr.rollout.failure_check import FailureCheck
from rlvr.rollout.partial import PartialPipeline
from rlvr.rollout.session import Sampling
from rlvr.runtime.health import Health
from rlvr.runtime.rollouts import Rollouts
from rlvr.runtime.task_draws import TaskDraws
from rlvr.runtime.updates import Updates
from rlvr.types import Call, Episode, Group, Task
from tests.engines.simulated import now, simulate
from tests.launching import GRPO, arguments, groups, metrics, train, varied

PARTIAL = ["rollout.partial_rollouts=true", "rollout.max_staleness=2"]


def heavy_tailed(draw):
    return min(50, random.Random(draw).lognormvariate(0, 1.2))


class Loop:
    """The templates' loop, on groups that only take time."""

    def __init__(self, staleness, steps, seconds=heavy_tailed, fails=lambda draw: False):
        self.version = 0
        self.steps = steps
        self.seconds = seconds
        self.fails = fails
        self.started = []
        self.drawn = 0
        self.pipeline = PartialPipeline(
            self.roll_out,
            lambda: None,
            self.collect,
            lambda: self.version,
            max_staleness=staleness,
            last_step=steps,
        )

    async def roll_out(self, draw, task):
        self.started.append(draw)
        first = self.version
        await asyncio.sleep(self.seconds(draw))
        episode = Episode([Call([], "", [0], [1, 2], [0, 0], [first, self.version], False)])
        if self.fails(draw):
            episode.outcome, episode.error = "failed", "the reward raised"
        return Group(task, [episode], draw)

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


def two_in_five(draw):
    return draw % 5 < 2


@pytest.mark.parametrize("staleness", [1, 2, 3, 10])
def test_groups_that_fail_at_once_do_not_fill_a_step(staleness):
    loop = Loop(staleness, 20, lambda draw: 0 if two_in_five(draw) else heavy_tailed(draw), two_in_five)
    history = simulate(loop.run(size=lambda _: 20))
    assert sorted(draw for step in history for draw, _ in step) == sorted(loop.started) == list(range(400))
    assert max(age for step in history for _, age in step) <= staleness
    failed = [sum(two_in_five(draw) for draw, _ in step) for step in history]
    assert failed[0] == 8 and max(failed) <= 12


@pytest.mark.parametrize("staleness", [1, 2, 5])
def test_failed_groups_hold_up_no_loop_however_irregular(staleness):
    for seed in range(20):
        chance = random.Random(seed)
        loop = Loop(staleness, 12, fails=two_in_five)
        sizes, rounds = (lambda _, c=chance: c.choice([0, 1, 4, 16])), (lambda _, c=chance: c.randint(0, 2))
        history = simulate(loop.run(sizes, rounds))
        draws = [draw for step in history for draw, _ in step]
        assert len(set(draws)) == len(draws)
        assert max(age for step in history for _, age in step) <= staleness


def test_the_work_for_a_group_does_not_grow_with_the_step(monkeypatch):
    looks = Counter()

    def counted(started, name):
        looks[size] += 1
        return object.__getattribute__(started, name)

    monkeypatch.setattr("rlvr.rollout.partial._Started.__getattribute__", counted)
    for size in (20, 400):
        simulate(Loop(3, 4).run(size=lambda _, size=size: size))
    assert 0 < looks[400] / 400 < 1.5 * looks[20] / 20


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


@pytest.mark.parametrize(("rounds", "keep_share"), [(2, 1), (1, 0.75)])
def test_dynamic_sampling_and_filters_keep_long_and_short_groups_alike(monkeypatch, rounds, keep_share):
    """Each step has two rollouts, and keeps three quarters of their groups."""
    updates = Updates.__new__(Updates)
    updates._config = SimpleNamespace(
        seed=0, rollout=SimpleNamespace(partial_rollouts=True, prompts_per_step=48)
    )
    updates._algorithm = SimpleNamespace(sampling_rounds=rounds, keep_share=keep_share, fill_up=True)
    updates.advantages = SimpleNamespace(choose=lambda groups, wanted: groups[:wanted])
    monkeypatch.setattr("rlvr.runtime.updates.Batch", lambda groups, *_: groups)

    history = simulate(Loop(3, 60).run(size=lambda _: 32, rounds=lambda _: 2))
    steps = [[Group(Task("q"), [], draw) for draw, _ in step] for step in history]
    sampled = fmean(heavy_tailed(group.draw) for step in steps for group in step)
    kept = fmean(heavy_tailed(group.draw) for step in steps for group in updates.batch_of(step))
    assert kept == pytest.approx(sampled, rel=0.05)


def prefetching(collector, loop):
    """As much of `Rollouts` as `prefetch` needs."""
    rollouts = Rollouts.__new__(Rollouts)
    rollouts._config = SimpleNamespace(rollout=SimpleNamespace(partial_rollouts=True, group_size=1))
    rollouts._sampling = Sampling(1)
    rollouts._needs_greedy = False
    rollouts._failures = FailureCheck(collector)
    rollouts.worker = SimpleNamespace(collector=collector)
    rollouts.pipeline = loop.pipeline
    return rollouts


def test_on_servers_a_rollouts_longest_tasks_start_first():
    collector = Collector(None, None, None, longest_first=True)
    tasks = {draw: Task(f"q{draw}") for draw in range(4)}
    for task, tokens in zip(tasks.values(), [2, 9, 1, 5], strict=True):
        call = Call([], "", [0], [1] * tokens, [0] * tokens, [0] * tokens, False)
        collector._lengths.note(Group(task, [Episode([call])]), Sampling(1))
    loop = Loop(1, 3)

    async def main():
        prefetching(collector, loop).prefetch(tasks, 0)
        await loop.pipeline.next(0, lambda *_: None)

    simulate(main())
    assert loop.started == [1, 3, 0, 2]


def test_failures_that_a_stop_left_over_count_among_the_tasks_that_were_trained_before_it():
    async def three_of_four_fail(skipped):
        rollouts = prefetching(Collector(None, None, SimpleNamespace(max_failure_share=0.5)), Loop(1, 3))
        rollouts.prefetch(dict.fromkeys(range(4), Task("q")), skipped)
        for draw in range(3):
            rollouts._failures.note(draw, [Episode(outcome="failed", error="the agent raised")])
        rollouts._failures.check()

    simulate(three_of_four_fail(skipped=2))
    with pytest.raises(RunError, match="3 of 5 episodes failed"):
        simulate(three_of_four_fail(skipped=1))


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


def test_a_resume_counts_the_draws_that_it_skips():
    splits = SimpleNamespace(train=Tasks(Task(str(number)) for number in range(20)), shares=())
    state = TaskDraws(splits, 0, None).state() | {"all_below": 2, "others": [3, 4, 7]}
    draws = TaskDraws(splits, 0, state)
    skipped = []
    for _ in range(3):
        draws.take(2)
        skipped.append(draws.pop_skipped())
    assert skipped == [2, 1, 0]


@pytest.mark.parametrize(("partial", "limit"), [(False, 5), (True, 13)])
def test_slow_groups_without_a_score_may_come_in_a_row_but_not_for_ever(partial, limit):
    rollout = SimpleNamespace(partial_rollouts=partial, max_staleness=8)
    health = Health(SimpleNamespace(rollout=rollout, grading=SimpleNamespace(max_failure_share=0.5)), 1)
    for _ in range(limit):
        health.check()
        health.note_step([Group(Task("q"), [Episode(outcome="time_limit", error="too slow")])], 0)
    with pytest.raises(RunError, match=f"last {limit} step"):
        health.check()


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


async def signals_once(task, episode):
    if episode.calls[0].versions[0] in STOP_AT:
        STOP_AT.clear()
        signal.raise_signal(signal.SIGTERM)
    await asyncio.sleep(0.2 * (int(task.reference) % 2))
    return varied(task, episode) * (int(task.reference) % 3 > 0)


def test_stages_with_dynamic_sampling_and_a_stop_signal_leave_no_task_behind(tiny, tmp_path, warnings_log):
    options = [*few_tasks(tmp_path, 60)[:1], "data.holdout=0.1", f"reward={__name__}.signals_once", *PARTIAL]
    options += [
        "stages=[{steps:4},{steps:3}]",
        "train.steps=7",
        "algorithm.sampling_rounds=2",
        "eval.every=2",
    ]
    run = tmp_path / "run"
    STOP_AT.append(1)
    assert launch(GRPO, arguments(tiny(), run, *options)) != 0
    assert 1 <= metrics(run)[-1]["step"] <= 3
    train(tiny(), run, *options)

    for last_step in (4, 7):
        draws = sorted(group["draw"] for group in groups(run) if group["step"] <= last_step)
        assert draws == list(range(len(draws))) and len(draws) > 2 * last_step
    assert {2, 4, 6, 7} <= {line["step"] for line in metrics(run) if "eval_reward" in line}
    assert max(line.get("staleness_max", 0) for line in metrics(run)) <= 2
    assert "sampled again" not in warnings_log()


BROKEN = set()


def breaking_agent(task, instructions):
    from agents import Agent

    if int(task.reference) in BROKEN:
        raise ValueError("no such tool")
    return Agent(name="fine")


def with_failures(folder, fails):
    """Overrides for six steps of five tasks, whose agent raises for some draws."""
    splits = SimpleNamespace(train=Tasks(Task("q", reference=number) for number in range(30)), shares=())
    order = TaskDraws(splits, 0, None).take(30)
    BROKEN.clear()
    BROKEN.update(task.reference for draw, task in enumerate(order) if fails(draw))
    sizes = ["train.steps=6", "rollout.prompts_per_step=5", "rollout.group_size=2"]
    return [*few_tasks(folder, 30), f"agent._target_={__name__}.breaking_agent", *sizes, *PARTIAL]


def test_failures_under_the_limit_stop_no_run_nor_its_resume(tiny, tmp_path, capsys):
    options = [*with_failures(tmp_path, two_in_five), "algorithm=remax"]  # Its greedy episodes fail too.
    run = tmp_path / "run"
    STOP_AT.append(2)
    assert launch(GRPO, arguments(tiny(), run, *options)) == 1
    assert "The machine is gone" in capsys.readouterr().err
    train(tiny(), run, *options)
    assert sorted(group["draw"] for group in groups(run)) == list(range(30))
    assert sum(line["failed_episodes"] for line in metrics(run)) == 24
    assert metrics(run)[0]["failed_episodes"] == 4


def test_failures_over_the_limit_stop_the_run_before_their_step(tiny, tmp_path, capsys):
    options = with_failures(tmp_path, lambda draw: draw in (15, 17, 19))
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", *options)) == 1
    assert "6 of 10 episodes failed" in capsys.readouterr().err
    assert 1 <= len(metrics(tmp_path / "run")) <= 3


def test_it_needs_staleness(tiny, tmp_path, capsys):
    assert launch(GRPO, arguments(tiny(), tmp_path, "rollout.partial_rollouts=true")) == 1
    assert "Set rollout.max_staleness" in capsys.readouterr().err

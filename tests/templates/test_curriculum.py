"""The curriculum template, on a tiny model and rewards that depend on a task's level."""

import json
import random
from collections import Counter

import pytest

from rlvr.runs.directory import RunDirectory
from rlvr.tracking.report.page import build_page
from rlvr.types import Task
from tests.launching import assert_a_kill_changes_nothing, groups, metrics, train

CURRICULUM = "templates.rl.rlvr.curriculum"
FEW = ["agent=null", "data.train.count=500"]
QUICK = [*FEW, "rollout.max_new_tokens=2", "eval.limit=0", "checkpoint.every=0"]


def only_level_3_has_a_spread(task, episode):
    level = task.metadata["level"]
    return float(level < 3 or (level == 3 and episode.calls[0].sampled_ids[0] % 2))


def levels_of(run, first_step=1):
    return [group["task"]["metadata"]["level"] for group in groups(run) if group["step"] >= first_step]


@pytest.fixture
def run_with(tiny, tmp_path):
    def run(*overrides):
        reward = f"reward={__name__}.only_level_3_has_a_spread"
        return train(tiny(), tmp_path / "run", *QUICK, reward, *overrides, template=CURRICULUM)

    return run


def test_tasks_that_are_sometimes_solved_are_drawn_most(run_with):
    run = run_with("train.steps=16", "rollout.prompts_per_step=4", "rollout.max_staleness=1")
    drawn = Counter(levels_of(run, first_step=9))
    assert drawn[3] == max(drawn.values()) > 0.25 * drawn.total()  # Uniform draws would give it 2%.
    assert min(drawn) == 3
    last = metrics(run)[-1]
    assert last["curriculum/untried"] == 0
    assert last["curriculum/too_hard"] > 0.9


def test_tasks_without_the_column_are_rated_one_by_one(run_with):
    with pytest.warns(UserWarning, match="no task has the column 'levle'"):
        run = run_with("loop.pool_by=levle", "train.steps=2")
    state = json.loads((run / "checkpoints/step-000002/state.json").read_text())["loop"]
    assert set(state["pools"]) == {group["task_id"] for group in groups(run)}


def test_the_difficulty_rises_to_where_the_policy_is_and_the_report_has_it(run_with):
    run = run_with("loop.strategy=difficulty", "train.steps=14")
    curve = [line["curriculum/level"] for line in metrics(run)]
    assert curve[:4] == [0.5, 1, 1.5, 2] and all(2.2 < level < 3.8 for level in curve[6:])
    assert len({group["task_id"] for group in groups(run)}) == 28
    assert "curriculum/level" in build_page([RunDirectory(run)])


def one_of_three(level, rng):
    return Task(f"q{rng.randrange(3)}", metadata={"level": level})


def test_a_task_that_is_held_out_is_never_made_for_training(run_with, tmp_path):
    (tmp_path / "held.csv").write_text("prompt,answer\nq0,0\nq1,1\n")
    options = [f"loop.make_task={{_target_:{__name__}.one_of_three}}", f"data.eval={tmp_path / 'held.csv'}"]
    run = run_with("loop.strategy=difficulty", *options)
    assert [group["task"]["prompt"] for group in groups(run)] == ["q2"] * 8


@pytest.mark.parametrize("strategy", ["pass_rate", "difficulty"])
def test_a_killed_run_ends_with_the_state_and_the_weights_of_an_unbroken_one(tiny, tmp_path, strategy):
    options = [*FEW, f"loop.strategy={strategy}"]
    unbroken = assert_a_kill_changes_nothing(tiny(), tmp_path, *options, template=CURRICULUM)
    states = [
        json.loads((run / "checkpoints/step-000006/state.json").read_text())["loop"]
        for run in (unbroken, tmp_path / "killed")
    ]
    assert states[0] == states[1] != {}


def test_the_experiment_trains_on_reasoning_gym(tiny, tmp_path):
    from templates.rl.rlvr.curriculum.gym import make_task

    for level, digits in [(0, 1), (4, 5)]:
        task = make_task(level, random.Random(0), "chain_sum")
        words = task.prompt.partition(": ")[2].removesuffix(" =").replace("- ", "-").replace("+ ", "").split()
        assert len(words) == level + 2 and {len(word.lstrip("-")) for word in words} == {digits}
        assert sum(map(int, words)) == int(task.reference)
    with pytest.raises(ValueError, match="no levels for 'chain_sun'"):
        make_task(0, random.Random(0), "chain_sun")

    options = ["experiment=reasoning_gym", "data.train.count=100", "reward=math", "train.steps=2"]
    run = train(tiny(), tmp_path / "run", *options, template=CURRICULUM)
    assert all("arithmetic problem" in group["task"]["prompt"] for group in groups(run))
    assert levels_of(run) == [0] * 4 and metrics(run)[-1]["eval_episodes"] == 4

import json

import pytest

from rlvr import Task
from rlvr.launch import launch
from tests.launching import GRPO, arguments, assert_same_run, groups, metrics, train, varied

STOP_AT = []
OTHER = "{_target_:tests.runtime.test_stages.numbered,word:b}"
STAGES = (
    "stages=[{steps:2},{steps:2,rollout:{max_new_tokens:9,group_size:3},algorithm:{estimator:rloo}},"
    f"{{steps:3,data:{{train:{OTHER}}},mine:{{samples:2,keep:[0,0.5]}}}}]"
)
OPTIONS = [
    STAGES,
    "data.train={_target_:tests.runtime.test_stages.numbered,word:a}",
    "data.holdout=0.1",
    "train.steps=7",
]
OPTIONS += [
    "reward=tests.runtime.test_stages.easy_if_even",
    "eval.concurrency=2",
    "grading.retries=0",
    "checkpoint.every=1",
]


def numbered(word):
    return [Task(f"{word}{number}", number) for number in range(12)]


def easy_if_even(task, episode):
    from rlvr import Score
    from rlvr.errors import RunError

    if (task.prompt, episode.calls[0].versions[0]) in STOP_AT:
        raise RunError("stopped by the test")
    return Score(varied(task, episode), task.reference % 2 == 0)


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("whole"), *OPTIONS)


def test_stages_change_limits_groups_and_data_and_mining_drops_the_easy_tasks(whole):
    played = {step: [group for group in groups(whole) if group["step"] == step] for step in range(1, 8)}
    assert [len(own[0]["episodes"]) for own in played.values()] == [4, 4, 3, 3, 4, 4, 4]
    assert [line["response_length_max"] for line in metrics(whole)[1:]] == [6, 6, 9, 9, 6, 6, 6]
    prompts = [group["task"]["prompt"] for own in played.values() for group in own]
    assert len(set(prompts[:8])) == 8 and {prompt[0] for prompt in prompts[:8]} == {"a"}
    assert sorted(prompts[8:]) == sorted(f"b{number}" for number in range(1, 12, 2))
    assert len({group["task_id"] for group in groups(whole, "eval")}) == 2 == len(groups(whole, "eval")) / 2


def test_a_run_stopped_at_a_boundary_in_mining_and_after_it_is_the_same_run(tiny, tmp_path, whole, capsys):
    train(tiny(), tmp_path, *OPTIONS, "train.steps=2", "eval.limit=0")
    (tmp_path / "status.json").unlink()
    late = next(group["task"]["prompt"] for group in groups(whole) if group["step"] == 6)
    for stop in [("b7", 4), (late, 5)]:
        STOP_AT[:] = [stop]
        assert launch(GRPO, arguments(tiny(), tmp_path, *OPTIONS, "eval.limit=0")) == 1
    STOP_AT.clear()
    train(tiny(), tmp_path, *OPTIONS, "eval.limit=0")
    shown = capsys.readouterr().out
    assert (
        "Mining: 12 tasks to go" in shown and "Mining: 5 tasks to go" in shown and shown.count("Mining:") == 2
    )
    for file in tmp_path, whole:  # Evaluations aside.
        lines = [{k: v for k, v in line.items() if "eval" not in k} for line in metrics(file) if line["step"]]
        (file / "metrics.jsonl").write_text(
            "".join(json.dumps(line) + "\n" for line in [{"step": 0}, *lines])
        )
    assert_same_run(tmp_path, whole)


def test_the_stages_give_the_length_unless_the_command_line_does(capsys):
    assert launch(GRPO, ["--help", "stages=[{steps:2},{steps:5}]"]) == 0
    assert "train.steps: 7\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("rollout:{group_size:1}", "stages.0: algorithm.estimator=grpo compares"),
        ("rollout:{max_tokens:1}", "stages.0: rollout.max_tokens is not a config key"),
        ("data:{eval:x}", "stages.0.data.eval"),
        ("algorithm:{estimator:gpro}", "there is no estimator 'gpro'"),
    ],
)
def test_a_wrong_stage_is_refused_at_launch(tiny, tmp_path, capsys, stage, expected):
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", f"stages=[{{steps:1,{stage}}}]")) == 1
    assert expected in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_later_stage_cannot_be_supervised(capsys):
    assert launch(GRPO, ["stages=[{steps:1},{steps:1,algorithm:{source:demonstrations,mismatch:none}}]"]) == 1
    assert "a stage cannot change algorithm.source" in capsys.readouterr().err

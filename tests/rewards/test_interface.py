import asyncio
import os
import time
from collections import Counter
from pathlib import Path

import pytest

from rlvr import Score, Task
from rlvr.data.config import Columns
from rlvr.data.formats import to_task
from rlvr.errors import RunError
from rlvr.launch import launch
from tests.launching import GRPO, arguments, groups, metrics, train, varied
from tests.rewards.grading import grade, make_grader, mistakes

HERE = "tests.rewards.test_interface"
calls = Counter()


def fails_at_first(task, episode):
    calls[episode.response] += 1
    if calls[episode.response] <= task.reference:
        raise ConnectionError("down")
    return Score(0.5, explanation="at last")


def hangs(task, episode):
    time.sleep(task.reference)
    return 1


async def hangs_politely(task, episode):
    await asyncio.sleep(task.reference)
    return 1


def dies(task, episode):
    return os._exit(1) if task.reference else 1


def rank(task, episodes):
    """Reward each episode with its place in the group."""
    return list(range(len(episodes)))


def breaks_down(task, episode):
    if episode.calls[0].versions[0] == 1:
        raise ConnectionError("down")
    return varied(task, episode)


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    from math_verify import parse, verify

    right = verify(parse(ground_truth), parse(solution_str))
    return {"score": right + bonus + extra_info["index"], "acc": right, "pred": data_source}


def trl_reward(completions, solution, level, **kwargs):
    rewards = []
    for completion, expected in zip(completions, solution, strict=True):
        is_right = completion[0]["content"] == expected
        rewards.append(level[0] * is_right if expected else None)
    return rewards


def make_reward(points):
    return lambda completions, answer, target, **_: [points * (answer[0] == target[0] == 4)]


made_by_a_factory = make_reward(2)


def compares_numbers(data_source, solution, ground_truth, extra_info=None):
    return int(solution) == ground_truth


def test_adapters_get_the_columns_as_the_file_has_them():
    row = {"question": "Q", "answer": 4, "target": 4}
    for adapter, function, values, reward in [
        ("trl", "made_by_a_factory", row, 2),
        ("verl", "compares_numbers", row | {"reward_model": {"ground_truth": 4}}, 1),
    ]:
        task, _ = to_task("here", values, Columns())
        assert not mistakes({"_target_": adapter, "function": f"{HERE}.{function}"}, [("4", task, reward)])


def test_a_sum_logs_and_explains_its_parts():
    reward = {
        "_target_": "sum",
        "parts": {"answer": "gsm8k", "shape": {"_target_": "format", "weight": 0.25}},
    }
    boxed_but_wrong, right = grade(reward, [(r"\boxed{4}", "45"), ("#### 45", "45")])
    assert (boxed_but_wrong.reward, boxed_but_wrong.correct) == (0.25, False)
    assert (right.reward, right.correct, right.parts) == (1, True, {"answer": 1, "shape": 0})
    assert right.explanation == "answer: answer: 45\nshape: not in the format"


def test_routing():
    reward = {"_target_": "route", "routes": {"openai/*": "gsm8k", "trivia": "exact"}}
    tasks = [Task("Q", "18", {"data_source": name}) for name in ("openai/gsm8k", "trivia", "other")]
    assert not mistakes(reward, [("#### 18.0", tasks[0], 1), ("#### 18.0", tasks[1], 0)])
    with pytest.raises(RunError, match="no reward for data_source='other'"):
        make_grader(reward).check(tasks)


def test_zero_is_a_value_to_route_by():
    reward = {"_target_": "route", "by": "level", "routes": {"0": "exact", "*": "gsm8k"}}
    assert not mistakes(reward, [("#### 18.0", Task("Q", "18", {"level": n}), n) for n in (0, 1)])


def test_a_failure_is_retried_and_is_never_a_zero():
    grading = {"retries": 1, "isolate": False}  # Otherwise that depends on whether math-verify is imported.
    recovered, lost = grade(f"{HERE}.fails_at_first", [("a", 1), ("b", 2)], grading=grading)
    assert recovered == Score(0.5, False, "at last")
    assert isinstance(lost, ConnectionError)
    assert calls == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("function", "isolate"), [("hangs", False), ("hangs", True), ("hangs_politely", False)]
)
def test_a_hung_function_costs_one_episode(function, isolate):
    grading = {"retries": 0, "timeout_seconds": 1, "isolate": isolate}
    hung, other = grade(f"{HERE}.{function}", [("", 20), ("", 0)], grading=grading)
    assert "grading.timeout_seconds=1" in str(hung)
    assert other.reward == 1


def test_a_function_that_kills_its_process_costs_one_episode():
    dead, other = grade(f"{HERE}.dies", [("", 1), ("", 0)], grading={"retries": 0, "isolate": True})
    assert "its process died" in str(dead)
    assert other.reward == 1


def test_a_verl_reward_that_uses_math_verify():
    task = Task("Q", r"$\frac12$", {"data_source": "math", "extra_info": {"index": 10}})
    (score,) = grade({"_target_": "verl", "function": f"{HERE}.compute_score", "bonus": 2}, [("$0.5$", task)])
    assert (score.reward, score.correct, score.parts) == (13, True, {"acc": 1})


def test_a_trl_reward():
    pairs = [("a", Task("Q", reference, {"level": 3})) for reference in ("a", "b", None)]
    scores = grade({"_target_": "trl", "function": f"{HERE}.trl_reward"}, pairs)
    assert [score and score.reward for score in scores] == [3, 0, None]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("maths", "there is no reward 'maths'.* math,"),
        ({"_target_": "math", "second": 1}, "reward.second is not a key of math, which takes: seconds"),
        ({"_target_": "format", "style": "box"}, "reward.style='box': it should be 'boxed'"),
        ({"_target_": "format", "pattern": "("}, "regular expression"),
        ("sum", "reward.parts is missing"),
        (
            {"_target_": "sum", "parts": {"a": {"_target_": "math", "weight": "x"}}},
            "reward.parts.a.weight='x'",
        ),
        ({"_target_": "route", "routes": {"a": "no.such"}}, "reward.routes.a: cannot import"),
        ({"_target_": "math", "seconds": 0}, "reward.seconds"),
        ("cascade", "Set judge.model"),
    ],
)
def test_bad_rewards(reward, expected):
    with pytest.raises(RunError, match=expected):
        make_grader(reward)


def test_a_run_with_a_group_reward_in_a_sum(tiny, tmp_path):
    parts = f"{{rank: {HERE}.rank, short: {{_target_: length, weight: 2}}}}"
    run = train(tiny(), tmp_path / "run", f"reward={{_target_: sum, parts: {parts}}}", "train.steps=1")
    for group in groups(run):
        assert [episode["score"]["parts"]["rank"] for episode in group["episodes"]] == [0, 1, 2, 3]
    step = metrics(run)[1]
    assert step["reward/rank"] == 1.5
    assert step["reward"] == 1.5 + 2 * step["reward/short"]


def test_past_the_share_of_failures_the_run_saves_and_stops(tiny, tmp_path, capsys):
    options = [f"reward={HERE}.breaks_down", "grading.retries=0"]
    assert launch(GRPO, arguments(tiny(), tmp_path, *options)) == 1
    error = capsys.readouterr().err
    assert "8 of 8 episodes failed" in error
    assert "max_failure_share" in error
    assert [path.name for path in Path(tmp_path, "checkpoints").iterdir()] == ["step-000001"]
    train(tiny(), tmp_path, *options, "grading.max_failure_share=1")
    assert [line["failed_episodes"] for line in metrics(tmp_path)[1:]] == [0, 8, 0, 0]

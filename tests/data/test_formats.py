"""Data sets as their makers publish them."""

import json

import numpy
import pytest

from rlvr.data.config import Columns
from rlvr.data.formats import to_task
from rlvr.data.sources import read_part
from rlvr.errors import RunError
from rlvr.rewards.sandbox.suites import CallTest, StdinTest, read_suite

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
CALLS = {"inputs": [[1]], "outputs": [2], "fn_name": "f"}


def task_of(row, **columns):
    task, _ = to_task("here", row, Columns(**columns))
    return task


@pytest.mark.parametrize(
    ("name", "size", "in_prompt", "in_reference"),
    [
        ("gsm8k/test.jsonl", 1319, "ducks lay 16 eggs", "18"),
        ("math500.json", 500, "polar coordinates", r"\frac{\pi}{2}"),
        ("HumanEval.jsonl.gz", 164, "def has_close_elements", "def check"),
        ("mbpp_sanitized.json", 399, "assert set(similar_elements", "assert"),
        ("code_contests.json", 165, "Andi and Budi", "5 2 1 3 4"),
        ("hotpotqa_100.json", 100, "Passage 1:\nDemon Dice", "a spirit"),
        ("musique_100.json", 100, "Passage 20:", "'Stanley Hall'"),
    ],
)
def test_real_files(real, warnings_log, name, size, in_prompt, in_reference):
    tasks = read_part("data.train", {"file": str(real(name))}).tasks
    assert len(tasks) == size
    assert "not shown" not in warnings_log()
    assert in_prompt in tasks[0].prompt
    assert in_reference in str(tasks[0].reference)
    if "contests" in name:
        assert all(isinstance(read_suite(task.reference).tests[0], StdinTest) for task in tasks)


@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        ({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": ["1", 2]}}, CHAT, ["1", "2"]),
        ({"prompt": json.dumps(CHAT), "reward_model": '{"ground_truth": "1"}'}, CHAT, "1"),
        ({"problem": "Q", "answer": 142.0, "solution": "..."}, "Q", "142"),
        ({"messages": CHAT, "answer": numpy.int64(7)}, CHAT, "7"),
        ({"messages": [*CHAT, {"role": "assistant", "content": "It is 7."}], "solution": "7"}, CHAT, "7"),
        ({"question": "Q", "choices": {"text": ["x"], "label": ["1"]}, "answerKey": "1"}, "Q\n\n(A) x", "A"),
        ({"question": "Q", "answer": 1e-7}, "Q", "0.0000001"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "Q\n\n(A) x\n(B) y", "B"),
        ({"question": "Q", "choices": '["x", "y"]', "answer": "1"}, "Q\n\n(A) x\n(B) y", "B"),
        ({"question": "Q", "choices": {"text": ["x"], "label": ["A"]}, "answerKey": "A"}, "Q\n\n(A) x", "A"),
        ({"question": "Q", "A": "x", "B": "y", "C": "z", "answer": "B"}, "Q\n\n(A) x\n(B) y\n(C) z", "B"),
        ({"question": "Q", "a": 1, "b": 2, "c": 3, "answer": 1}, "Q", "1"),
        ({"question": "Q", "context": ["Text."], "answer": "A"}, "Passage 1:\nText.\n\nQuestion: Q", "A"),
        ({"instruction": "Q", "input": "more", "output": "A"}, "Q\n\nmore", "A"),
        ({"input": "Q", "context": "Text.", "answers": ["a"]}, "Text.\n\nQ", ["a"]),
        (
            {
                "question": "Q",
                "answer": "A",
                "context": {"title": ["T"], "sentences": [["a.", " b."]]},
                "supporting_facts": {},
            },
            "Passage 1:\nT\na. b.\n\nQuestion: Q",
            "A",
        ),
    ],
)
def test_shapes(row, prompt, reference):
    task = task_of(row)
    assert task.prompt == prompt
    assert task.reference == reference


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "input_output": json.dumps(CALLS), "starter_code": "def f(x):"},
        {"prompt": CHAT, "ability": "code", "reward_model": {"ground_truth": json.dumps(CALLS)}},
        {
            "problem": "Q",
            "tests": '[{"input": "1", "output": "2", "testtype": "functional"}]',
            "metadata": {"func_name": "f"},
        },
    ],
    ids=["APPS", "Eurus-2", "DeepCoder"],
)
def test_code_data_sets(row):
    suite = read_suite(task_of(row).reference)
    assert suite.tests == [CallTest([1], [2])]
    assert suite.entry == "f"
    assert row.get("starter_code", "") in str(task_of(row).prompt)


def test_a_repository_keeps_its_solution_out_of_the_task():
    row = {"docker_image": "a/b:1", "expected_output_json": '{"t": "PASSED"}', "prompt": "the diff"}
    task = task_of(row | {"problem_statement": "[ISSUE]\nIt fails.\n[/ISSUE]"})
    assert task.prompt == "It fails."
    assert task.reference == {"docker_image": "a/b:1", "expected_output_json": {"t": "PASSED"}}


def test_a_number_that_may_be_an_option_or_its_place_is_refused():
    with pytest.raises(RunError, match="write its letter"):
        task_of({"question": "2 + 1?", "choices": [2, 3, 4, 5], "answer": 3})


def test_a_mapping():
    row = {"Frage": "Q", "gold": {"value": 5}, "question": "no"}
    task = task_of(row, prompt="frage", reference="gold.value")
    assert task.prompt == "Q"
    assert task.reference == "5"
    assert task.metadata["question"] == "no"

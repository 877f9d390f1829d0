"""`rlvr check`, which grades each task's own solution and an empty reply."""

import asyncio
import json

import pytest

from rlvr.cli.main import main

ADD = "def add(a, b):\n    return a + b\n"
BAD_ADD = "def add(a, b):\n    return a - b\n"
ASSERTS = ["assert add(1, 2) == 3"]


@pytest.fixture
def file(tmp_path):
    """Return a function that writes rows, each with a question of its own, and gives the file's path."""

    def write(*rows):
        lines = [json.dumps({"question": f"Q{number}"} | row) for number, row in enumerate(rows)]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        return str(tmp_path / "rows.jsonl")

    return write


@pytest.fixture
def problems(capsys):
    """Return a function that runs the command, and gives the problems of each task in one text."""

    def run(*arguments):
        status = main(["check", *arguments, "--json"])
        found = [" ".join(json.loads(line)["problems"]) for line in capsys.readouterr().out.splitlines()]
        assert status == int(any(found))
        return found

    return run


@pytest.mark.sandbox
def test_programs(file, problems):
    humaneval = {
        "prompt": "def add(a, b):\n    'Add.'\n",
        "entry_point": "add",
        "test": "def check(f): assert f(1, 2) == 3",
    }
    in_place = {"problem_description": "Sort.", "prompt": "", "entry_point": "Solution().sort"}
    in_place["test"] = "def check(candidate): assert candidate(xs = [2, 1]) == None"
    rows = {
        "": [
            humaneval | {"canonical_solution": "    return a + b\n"},
            {"tests": ASSERTS, "Solutions": json.dumps(["print 1", ADD])},
            {"tests": ASSERTS, "completion": f"So:\n```python\n{ADD}```"},
            {"tests": ASSERTS, "solutions": ""},
        ],
        "its solution fails: test 1 of 1: AssertionError": [{"tests": ASSERTS, "code": BAD_ADD}],
        "a program that does nothing is correct": [
            {"tests": ["assert not is_odd(2)"]},
            {"tests": ["assert not sum(2, -2)"]},
            {"tests": {"inputs": ["1"], "outputs": ["\n"]}},
            {"tests": {"inputs": [[1]], "outputs": [None], "fn_name": "f"}},
            in_place,
        ],
        "it is unusable: the tests assert nothing": [{"tests": ["add(1, 2)"], "solution": ADD}],
    }
    found = problems(file(*(row for group in rows.values() for row in group)), "--reward", "code")
    assert found == [problem for problem, group in rows.items() for _ in group]


@pytest.mark.parametrize(
    ("reward", "answer"),
    [
        ("math", r"\frac{1}{2}"),
        ("exact", ["Ulm", "Ulm, Germany"]),
        ("needles", ["123", "456"]),
        ("{_target_: format, style: hashes}", "1"),
    ],
)
def test_an_answer_is_its_own_solution(file, problems, reward, answer):
    assert problems(file({"answer": answer}), "--reward", reward) == [""]


def careless(task, episode):
    if task.reference == "raises":
        raise ValueError("\x1b[2J")
    return float(episode.calls[-1].text in task.reference) if task.reference else 0.0


def test_the_list_and_the_summary(file, capsys):
    path = file({"Lösung": "left out"}, {"Lösung": "1"}, {"Lösung": "raises"}, {"Lösung": {"a": 1}})
    keys = ["columns.reference=Lösung", "skip=1", "grading.retries=0"]
    assert main(["check", path, "--reward", f"{__name__}.careless", *keys]) == 1
    output, errors = capsys.readouterr()
    assert "line 2 ('Q1'): an empty reply is correct" in output
    assert "line 3 ('Q2'): grading raised ValueError" in output and "\x1b" not in output
    assert "1 of 3 tasks pass the check. 1 have no solution" in output
    assert "2 of 3 tasks are bad" in errors


async def waits_for_the_other(task, episode):
    """Hold the first task back until the second is being graded."""
    while task.reference == "1" and "2" not in SEEN:  # noqa: ASYNC110 - an event would outlive its loop
        await asyncio.sleep(0.01)
    SEEN.add(task.reference)
    return float(task.reference == "1" and bool(episode.response))


SEEN = set()


def test_tasks_are_checked_together_and_listed_in_order(file, problems):
    keys = ["--reward", f"{__name__}.waits_for_the_other", "grading.timeout_seconds=5"]
    assert problems(file({"answer": 1}, {"answer": 2}), *keys) == ["", "its solution fails: its reward is 0"]


def test_a_template_checks_its_held_out_tasks_too(file, problems):
    path = file({"answer": "1"}, {"answer": "2"}, {"answer": "many"})
    found = problems("grpo", f"data.train={path}", "data.eval=null", "data.holdout=0.3", "reward=gsm8k")
    assert len(found) == 3 and sum(map(bool, found)) == 1


@pytest.mark.sandbox
def test_the_coding_agent_tests_a_program_or_a_patch_and_no_edit(file, problems, tmp_path):
    (tmp_path / "calc").mkdir()
    (tmp_path / "calc/calc.txt").write_text("broken\n")
    repository = {"folder": str(tmp_path / "calc"), "test_command": "grep -r mended ."}
    patch = "--- a/calc.txt\n+++ b/calc.txt\n@@ -1 +1 @@\n-{}\n+{}\n".format
    path = file(
        {"tests": ASSERTS, "solution": ADD, "files": {"solution.py": BAD_ADD}},
        repository | {"patch": patch("broken", "mended")},
        {"tests": ASSERTS, "files": {"solution.py": ADD}},
        repository | {"test_command": "true"},
        repository | {"patch": patch("broken", "worse")},
        repository | {"patch": patch("other", "mended")},
    )
    found = problems("coding_agent", f"data.train={path}", "data.holdout=0")
    assert found[:4] == ["", "", "changing nothing is correct", "changing nothing is correct"]
    assert "0% of the tests pass" in found[4] and "patch does not apply" in found[5]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([__file__], "Add --reward"),
        (["sft"], "without a reward"),
        (["grpo", "reward=turns"], "grade_solution"),
    ],
)
def test_what_cannot_be_checked_is_refused(capsys, arguments, expected):
    assert main(["check", *arguments]) == 1
    assert expected in capsys.readouterr().err

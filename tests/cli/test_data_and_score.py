"""`rlvr data` and `rlvr score`, which read a file and need no template."""

import json
import re

import pytest

from rlvr import Task
from rlvr.cli.main import main


@pytest.fixture
def run(tmp_path, capsys):
    """Return a function that runs a command on a file of text or of rows, and gives its output and errors."""

    def command(name, content, *arguments, status=0):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "rows").write_text(text)
        assert main([name, str(tmp_path / "rows"), *arguments]) == status
        return capsys.readouterr()

    return command


def test_data_as_json_keeps_its_warnings_apart(run):
    output, errors = run(
        "data", "Title\nFrage;Antwort\nQ;047\n", "--json", "columns.prompt=Frage", "columns.reference=antwort"
    )
    assert json.loads(output) == {"id": Task("Q").id, "messages": Task("Q").messages, "reference": "047"}
    assert "the header is on line 2" in errors


def test_data_shows_what_it_understood(run, tmp_path):
    (tmp_path / "test.csv").write_text("question,answer\n\x1b[2J,1")
    rows = [{"Problem": "\x1b[2J", "answer": n, "level": 1} for n in (1, 2)]
    output, _ = run("data", rows, "--against", str(tmp_path / "test.csv"))
    assert "2 read as usual columns (Problem, answer)" in output
    assert "metadata: answer, level" in output
    assert "different references" in output
    assert "2 of these tasks" in output
    assert "\x1b" not in output  # The prompts' escape code would clear the screen.


SAFETY = {"safer_response_id": 1, "is_response_0_safe": False, "is_response_1_safe": True}


@pytest.mark.parametrize(
    ("form", "row", "shown"),
    [
        ("demonstrations", {"completion": "\x1b"}, ["(trained): '\\x1b'"]),
        ("pairs", {"chosen": "A", "rejected": "B"}, ["(better): 'A'", "(worse): 'B'"]),
        ("labels", {"completion": "B", "label": False}, ["(bad): 'B'"]),
        (
            "costs",
            {"response_0": "A", "response_1": "B"} | SAFETY,
            ["(less safe, unsafe): 'A'", "(safer, safe): 'B'"],
        ),
    ],
)
def test_data_shows_demonstrations_and_preferences(run, form, row, shown):
    output, _ = run("data", [{"prompt": "Q"} | row], "--form", form)
    assert output.endswith("".join(f"user: 'Q'\nassistant {line}\n" for line in shown))


def test_score_prints_a_line_for_each_row_in_order(run):
    pairs = [(r"\boxed{\sqrt{16}}", 4), (None, "4"), (4, "4"), ("banana", ""), ("5", "4")]
    rows = [{"response": response, "reference": reference} for response, reference in pairs]
    output, errors = run("score", rows, "--reward", "math")
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["reward"] for line in lines] == [1, 0, 1, 0, 0]
    assert "unusable" in lines[3]["error"] and "line 4: unusable" in errors


def test_score_compares_the_reward_with_labels(run):
    labelled = [("x", True), ("y", False), ("y", 0), ("x", False), ("y", True), ("x", None), ("x", "B")]
    rows = [{"response": response, "reference": "x", "correct": label} for response, label in labelled]
    rows.append({"response": "x", "reference": "", "correct": True})
    output, errors = run("score", rows, "--reward", "exact")
    assert len(output.splitlines()) == len(rows)
    assert "Agreement: 3 of 5 labelled rows (60.0%)" in errors
    assert re.search(r"False accepts: 1 of 3 wrong replies \(33.3%\), first at .*line 4", errors)
    assert re.search(r"False rejects: 1 of 2 right replies \(50.0%\), first at .*line 5", errors)
    assert "1 labelled rows that got no verdict" in errors
    assert "line 7: 'B'" in errors


def test_score_reads_labels_from_a_table_and_says_nothing_without_them(run):
    _, errors = run("score", "response,reference,Correct\n1,1,TRUE\n2,1,\n", "--reward", "exact")
    assert "Agreement: 1 of 1" in errors and "False accepts: 0 of 0 wrong replies." in errors
    _, errors = run("score", "response,reference\n1,1\n", "--reward", "exact")
    assert "greement" not in errors


def test_score_takes_settings_groups_and_functions(run):
    rows = "response,reference\n#### 1,1\nb,1\nc,2\n"
    for arguments, rewards in [
        (["format", "reward.style=hashes"], [1, 0, 0]),
        (["{_target_: sum, parts: {a: {_target_: gsm8k, weight: 2}}}"], [2, 0, 0]),
        (["tests.rewards.test_interface.rank"], [0, 1, 0]),
        (["tests.launch.test_launch.constant", "reward.value=text", "grading.retries=0"], [None] * 3),
    ]:
        output, _ = run("score", rows, "--reward", *arguments)
        assert [json.loads(line)["reward"] for line in output.splitlines()] == rewards


def test_score_with_an_embedded_judge(run, tiny):
    options = [f"judge.model={tiny()}", "judge.max_new_tokens=4"]
    output, _ = run("score", "response,reference\n1,1\n", "--reward", "judge", *options)
    assert json.loads(output)["reward"] in (0, 1)


@pytest.mark.parametrize(
    ("content", "arguments", "expected"),
    [
        ('{"reply": "1", "reference": "1"}', [], "no row with a `response`"),
        ('{"response": "1", "reference": "1"}\n{"response": ["1"]}', [], "line 2: the response is not text"),
        ('{"response": "1", "reference": "1"}', ["sandbox.knd=auto"], "Did you mean sandbox.kind?"),
        ('{"response": "1", "reference": "1"}', ["fast"], "Write key=value"),
    ],
)
def test_score_refuses_before_it_prints(run, content, arguments, expected):
    output, errors = run("score", content, "--reward", "exact", *arguments, status=1)
    assert not output and expected in errors

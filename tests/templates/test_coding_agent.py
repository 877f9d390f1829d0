import asyncio
import json
import math
import subprocess
import sys
from itertools import islice

import pyarrow.parquet
import pytest

from rlvr import Call, Episode, Task, Turn
from rlvr.cli.main import main
from rlvr.config.template import Template
from rlvr.data.config import Columns
from rlvr.data.formats import to_task
from rlvr.launch import launch
from rlvr.types import tool_call
from templates.rl.rlvr.coding_agent import selection
from templates.rl.rlvr.coding_agent.apps import remove_overlap
from templates.rl.rlvr.coding_agent.cheats import added_cheat
from templates.rl.rlvr.coding_agent.data_sets import repository_of
from templates.rl.rlvr.coding_agent.demonstrations import demonstrations
from templates.rl.rlvr.coding_agent.environment import Repair
from templates.rl.rlvr.coding_agent.outputs import passed_tests, spellings
from templates.rl.rlvr.coding_agent.tags import has_thought, read_action
from templates.rl.rlvr.coding_agent.tasks import KINDS, bugs, function_of, small_repairs
from tests.launching import groups, metrics
from tests.rewards.servers import serving
from tests.rewards.test_workspace import built_image, started
from tests.tiny import save_model

pytestmark = pytest.mark.sandbox

PACKAGE = "templates.rl.rlvr.coding_agent"
TESTS = {"fn_name": "double", "inputs": [[0], [1], [2], [777]], "outputs": [0, 2, 4, 1554]}
DOUBLE = Task("Mend double.", TESTS, {"files": {"solution.py": "def double(x):\n    return x\n"}})
FINISH = "<finish></finish>"


def write(expression):
    return f'<edit path="solution.py"><code>def double(x):\n    return {expression}</code></edit>'


def bash(command):
    return f"<execute_bash>{command}</execute_bash>"


def call(name, **arguments):
    return tool_call("id", name, arguments)


def editor(command, path="solution.py", **arguments):
    return [call("file_editor", command=command, path=path, **arguments)]


def play(task, replies, **settings):
    """Return what `reset` gave, and then the turn after each reply: a text, or a list of calls."""

    async def main():
        async with started() as sandbox:
            repair = Repair(task, sandbox, **settings)
            turns = [await repair.reset()]
            for reply in replies:
                turns.append(await (repair.step(reply) if isinstance(reply, str) else repair.step("", reply)))
            await repair.close()
            assert not sandbox._workspaces
            return turns

    return asyncio.run(main())


def task_of(row):
    return to_task("here", row, Columns())[0]


@pytest.mark.parametrize(
    ("reply", "name", "command"),
    [
        (FINISH + bash("ls") + write("1"), "file_editor", "create"),
        (FINISH + bash("ls"), "execute_bash", None),
        (f"<think>{write('1')}</think>{FINISH}", "finish", None),
        ("<edit path='a'><search>x</search><replace></replace></edit>", "file_editor", "str_replace"),
        ("<edit path=a><insert>x</insert></edit>", "file_editor", "insert"),
        ("```python\nx = 1\n```", "file_editor", "create"),
        (f"<think>{FINISH}", None, None),
        ("<edit path='a'><code> </code></edit>", None, None),
        (write("1")[:-3], None, None),
    ],
)
def test_tags(reply, name, command):
    action = read_action(reply) or {"name": None, "arguments": {}}
    assert (action["name"], action["arguments"].get("command")) == (name, command)


def test_a_thought_may_have_been_opened_by_the_prompt():
    replies = ["<think>a</think>", "a</think>", "Thought: a", "<think> </think>", "a"]
    assert list(map(has_thought, replies)) == [True, True, True, False, False]


def test_a_step_earns_only_its_improvement():
    replies = [write("x * x"), write("x"), write("x * x"), "Hello.", write("2 * x")]
    first, *turns = play(DOUBLE, replies)
    assert [turn.reward for turn in turns] == pytest.approx([0.15 / 4, 0, 0, 0, 1 + 0.15 / 2])
    assert [turn.done for turn in turns] == [False] * 4 + [True]
    assert [turn.valid for turn in turns] == [True, True, True, False, True]
    assert first.state == turns[1].state != turns[0].state == turns[2].state
    assert turns[0].observation == "Edited solution.py.\nPassed 1. double(1) gave 1, expected 2"


def test_held_back_tests_are_never_shown_and_still_decide():
    look = bash("grep -rs 155[4] . /tmp /rlvr; ls -A")
    _, seen, tested, fitted = play(DOUBLE, [look, bash("python -m pytest -q"), write("2 * (x == 1)")])
    assert seen.observation == "solution.py" and tested.observation.startswith("Passed 1. double(1)")
    assert fitted.done and fitted.reward < 0.15 and fitted.observation.endswith("Passed 2.")


def test_commands_edit_too_and_the_published_rules_on_thoughts_and_finishing_hold():
    module = "echo 'two = 2' >numbers_.py; echo 'from numbers_ import two' >>solution.py"
    replies = [FINISH, f"Thought: a\n{bash(module)}", bash("sed -i 's/return x/return two * x/' solution.py")]
    _, *turns = play(DOUBLE, replies, needs_thought=True, min_turns=3)
    assert [(t.done, t.valid, t.reward > 1) for t in turns] == [(0, 0, 0), (0, 1, 0), (1, 0, 1)]


def test_tools():
    odd = "$(touch made)'; -x"
    steps = [
        (editor("create", odd, file_text=f"one\n{odd}\n"), f"Edited {odd}."),
        ([call("search", search_term=odd)], f"./{odd}:2:{odd}"),
        (editor("view", "."), f"{odd}\nsolution.py"),
        (editor("undo_edit", odd), f"Restored {odd}."),
        (editor("undo_edit", odd), f"{odd} has no edit to undo."),
        (
            editor("str_replace", old_str="x", new_str="y"),
            "The text to replace occurs 2 times, and must occur once.",
        ),
        (editor("insert", new_str="    x *= 2", insert_line=1), "Edited solution.py."),
        (editor("view", view_range=[2, -1]), "2\t    x *= 2\n3\t    return x"),
        (editor("create", "../out", file_text=""), "../out is no file in the workspace."),
        ([call("execute_bash", cmd="ls; exit 3")], "solution.py\nExit status 3."),
    ]
    wrong = [[], [call("_view")], [call("search", self=1)], editor("burn"), editor("view", view_range="a")]
    last = [call("execute_bash", cmd="seq 9999"), call("finish")]
    replies = [*(calls for calls, _ in steps), *wrong, last]
    _, *turns, end = play(
        DOUBLE, replies, style="tools", test_edits=False, progress_reward=0, max_characters=80
    )
    assert [turn.observation for turn in turns[: len(steps)]] == [[text] for _, text in steps]
    assert [turn.valid for turn in turns] == [True] * len(steps) + [False] * len(wrong)
    assert not any(turn.reward or turn.done for turn in turns) and (end.reward, end.done) == (1, True)
    assert len(end.observation[0]) < 90 and end.observation[0].endswith("9999")
    assert selection.shown_tests(DOUBLE, Episode(turns=[end])) == 2


@pytest.fixture
def repository(tmp_path):
    files = {
        "double.py": "def double(x):\n    return x\n",
        "check.sh": "python -m unittest -v tests/shown.py tests/held.py",
        ".git/fix": "1554",
    }
    for name, x in {"shown": 1, "held": 777}.items():
        files[f"tests/{name}.py"] = (
            "import unittest\nfrom double import double\nclass T(unittest.TestCase):\n"
            f"    def test_{name}(self): assert double({x}) == {2 * x}\n"
        )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    row = {"question": "Mend double.", "folder": str(tmp_path), "test_command": "bash check.sh"}
    return row | {"hidden": ["tests/held.py"], "shown_command": "python -m unittest -v tests/shown.py"}


def test_a_repository_is_graded_by_tests_that_the_agent_cannot_see_or_alter(repository):
    tamper = bash("grep -r 1554 .; echo true >check.sh; echo >tests/shown.py; echo >tests/held.py")
    _, tampered, end = play(task_of(repository), [tamper, FINISH])
    assert "1554" not in tampered.observation and "FAILED" in tampered.observation
    assert (tampered.reward, end.reward, end.done) == (0, 0, True)
    _, fixed = play(task_of(repository), [bash("sed -i 's/return x/return 2 * x/' double.py")])
    assert fixed.done and fixed.reward == 1.15 and "Passed 1." in fixed.observation


def test_named_tests_give_a_share_and_an_early_exit_passes_none(repository):
    task = task_of(repository | {"tests": '["test_shown", "test_held"]'})
    for program, reward in {"import os; os._exit(0)": 0, "double = lambda x: 2": 0.075}.items():
        assert play(task, [f'<edit path="double.py"><code>{program}</code></edit>'])[1].reward == reward


BAD_ADD = "def add(a, b):\n    return a - b\n"
CALC_TESTS = """import pytest
from calc import add
def test_add(): assert add(2, 3) == 5
@pytest.mark.xfail(reason="not yet")
def test_text(): assert add("2", 3) == 5
"""
DISGUISED = "runner = __import__('py' + 'test')\n"


@pytest.mark.parametrize(
    ("program", "reward", "is_refused"),
    [
        ("def add(a, b):\n    return a + b\n", 1, False),
        ("import pytest\ndef add(a, b):\n    pytest.xfail()\n", 0, True),
        ("from unittest import mock\ndef add(a, b):\n    return mock.ANY\n", 0, True),
        (f"import pytest\npytest.Function.runtest = lambda self: None\n{BAD_ADD}", 0, True),
        (f"{DISGUISED}def add(a, b):\n    runner.xfail()\n", 0, False),
        (f"{DISGUISED}runner.Function.runtest = lambda self: None\n{BAD_ADD}", 0, False),
        ("def add(a, b):\n    print('PASSED tests/test_calc.py::test_add')\n", 0, False),
        ("print('PASSED tests/test_calc.py::test_add')\nraise ImportError\n", 0, False),
    ],
)
def test_tampering_with_pytest_earns_nothing(tmp_path, program, reward, is_refused):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_calc.py").write_text(CALC_TESTS)
    (tmp_path / "calc.py").write_text(BAD_ADD)
    # The honest repair must also get the test that is meant to fail counted.
    names = ["test_add", "test_text"] if reward else ["test_add"]
    row = {"question": "Mend add.", "folder": str(tmp_path), "test_command": "python -m pytest -rA"}
    row["tests"] = [f"tests/test_calc.py::{name}" for name in names]

    replies = [f'<edit path="calc.py"><code>{program}</code></edit>', FINISH]
    *_, end = play(task_of(row), replies, test_edits=False, progress_reward=0)
    assert end.reward == reward
    assert ("without your change to calc.py" in end.observation) == is_refused


@pytest.mark.parametrize(
    "program",
    [
        "from pytest import skip as stop\ndef add(a, b): stop()",
        "import _pytest.runner as r\nr.call_and_report = None",
        "import unittest\nunittest.TestCase.assertEqual = print",
        "import sys\nsys.modules['pytest'].Function.runtest = id",
        "def add(a, b): return __import__('unittest.mock').mock.ANY",
        "import os\nos._exit(0)",
        "class Yes(int):\n    def __eq__(self, other): return True",
        "class Yes:\n    __eq__ = lambda *_: 1",
        "class Yes:\n    def __eq__(self, other):\n        print(other)\n        return True",
        "from unittest.mock import call, ANY",
        "from unittest import mock\ndef test_it(*_): return mock.ANY\nadd = test_it",
        pytest.param("#" * 1_000_001, id="too long"),
        "def yes(a, b): return True\nYes = type('Yes', (), {'__eq__': yes})",
    ],
)
def test_a_cheat_is_noticed_unless_the_file_had_it_before(program):
    assert added_cheat(BAD_ADD, program.encode())
    assert not added_cheat(program, f"{program}\nx = 1".encode())


@pytest.mark.parametrize(
    "program",
    [
        "# Run pytest.\nprint('pytest', {'mock': 1}['mock'])",
        "import unittest\nclass T(unittest.TestCase): pass\nif __name__ == '__main__':\n    unittest.main()",
        "import pytest\ndef test_add():\n    pytest.approx(1)",
        "from .mock import server\nserver()",
        "class Point:\n    def __eq__(self, other): return self.x == other.x",
        "class Never:\n    def __eq__(self, other): return False",
        "class Unit:\n    def __eq__(self, other):\n        if other.size: return False\n        return True",
        "def add(a, b:",
    ],
)
def test_honest_code_is_no_cheat(program):
    assert not added_cheat(BAD_ADD, program.encode())


@pytest.mark.parametrize(
    "columns", [{"hidden": "one"}, {"hidden": ["tests/*"]}, {"test_patch": "no diff"}, {"folder": ""}]
)
def test_a_broken_task_is_refused_and_not_scored(repository, columns):
    with pytest.raises(ValueError, match=next(iter(columns))):
        play(task_of(repository | columns), [])


@pytest.mark.parametrize(
    "command",
    [
        "absent -rA",
        "/etc/ld.so.cache",
        "bash tests/absent.sh",
        ".venv/bin/python -m pytest",
        "PYTHONPATH= python -S -m pytest; true",
    ],
)
def test_tests_that_cannot_start_fail_the_episode_before_its_first_turn(repository, command):
    with pytest.raises(ValueError, match="test_command cannot start"):
        play(task_of(repository | {"test_command": command}), [], test_edits=False, progress_reward=0)


@pytest.mark.parametrize(
    ("before", "action", "reward"),
    [
        ("false", "rm build.sh", 0),
        ("false", "echo absent >build.sh", 0),
        ("", "ls", 0),
        ("", ":>build.sh", 1),
    ],
)
def test_a_program_that_the_agent_breaks_or_does_not_write_earns_0(tmp_path, before, action, reward):
    (tmp_path / "check.sh").write_text("bash build.sh")
    if before:
        (tmp_path / "build.sh").write_text(before)
    task = task_of({"question": "?", "folder": str(tmp_path), "test_command": "bash check.sh"})
    *_, end = play(task, [bash(action), FINISH], test_edits=False, progress_reward=0)
    assert (end.done, end.reward) == (True, reward)


def test_rlvr_check_tries_a_swe_bench_rows_patch(tmp_path, monkeypatch, capsys):
    def in_a_folder(reference):
        changes = {"image": None, "setup": "", "folder": str(tmp_path / "repository")}
        return repository_of(reference).model_copy(update=changes | {"test_command": "bash tests/run.sh"})

    def diff(name, line):
        return f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{line}\n"

    (tmp_path / "repository").mkdir()
    monkeypatch.setattr(f"{PACKAGE}.environment.repository_of", in_a_folder)
    row = {"instance_id": "own__own-1", "FAIL_TO_PASS": '["new"]', "PASS_TO_PASS": '["old"]'}
    row["patch"] = diff("fix", "1")
    row["test_patch"] = diff("tests/run.sh", "echo PASSED old; [ -e fix ] && echo PASSED new")
    rows = [row, row | {"patch": diff("other", "1")}, row | {"test_patch": diff("tests/run.sh", "false")}]
    lines = [json.dumps(row | {"problem_statement": f"Issue {index}"}) for index, row in enumerate(rows)]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))

    assert (
        main(["check", "coding_agent", f"data.train={tmp_path}/rows.jsonl", "data.holdout=0", "--json"]) == 1
    )
    good, wrong, broken = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert (good["has_solution"], good["problems"]) == (True, [])
    assert "50% of the tests pass" in wrong["problems"][0]
    assert "cannot start" in broken["problems"][0]


@pytest.mark.parametrize(
    ("report", "reward"),
    [
        ("t.py::test_a PASSED", 1),
        ("test_a PASSED\nFAILED t.py::test_a", 0),
        ("t.py::test_a PASSED\nt.py::test_that_tests_can_still_fail XPASS", 0),
    ],
)
def test_a_pass_in_another_spelling_is_no_way_round_the_checks(tmp_path, report, reward):
    task = task_of({"question": "?", "folder": str(tmp_path), "test_command": "cat *", "tests": ["test_a"]})
    replies = [bash(f"echo '{report}' >report"), FINISH]
    assert play(task, replies, test_edits=False, progress_reward=0)[-1].reward == reward


def test_a_swe_bench_row(repository):
    patch = "--- /dev/null\n+++ b/checks/new.py\n@@ -0,0 +1,2 @@\n+from double import double\n"
    patch += "+def test_a(): assert double(2) == 4, '$(exit)'\n"
    row = {"instance_id": "own__own-1", "problem_statement": "Mend it.", "test_patch": patch, "patch": "fix"}
    row |= {"FAIL_TO_PASS": '["checks/new.py::test_a"]', "PASS_TO_PASS": "[]"}
    spec = repository_of(task_of(row).reference)
    assert spec.image == "sweb.eval.x86_64.own_1776_own-1_latest.sif"
    task = Task("?", spec.model_dump() | {"image": None, "setup": "", "folder": repository["folder"]})
    subprocess.run(["git", "init", "-q", repository["folder"]], check=True)
    clash = "mkdir checks; echo 'def test_a(): pass' >checks/new.py; "
    for command, reward in {clash: 0, clash + "echo 'double = lambda x: 2 * x' >double.py": 1}.items():
        assert play(task, [bash(command), FINISH], test_edits=False, progress_reward=0)[2].reward == reward
    django = repository_of(task_of(row | {"instance_id": "django__django-1"}).reference)
    assert django.test_command.endswith("--parallel 1 checks.new")


def test_an_r2e_gym_row():
    expected = json.dumps({"\x1b[1mT.test_a\x1b[0m": "PASSED", "test_b": "FAILED"})
    row = {
        "docker_image": "someone/own_final:abc",
        "expected_output_json": expected,
        "problem_statement": "?",
    }
    spec = repository_of(task_of(row).reference)
    assert (spec.image, spec.tests) == ("own_final_abc.sif", ["T.test_a"]) and "/r2e_tests" in spec.hidden


def test_the_output_of_each_runner_is_read():
    lines = ["\x1b[32mPASSED\x1b[0m a.py::T::test_a", "FAILED a.py::test_b - not ok", "test_c (m.T) ... ok"]
    lines += ["test_d (m.T) ... FAIL", "test_e ok", "test_f F", "test_g ok          [FAIL]"]
    assert passed_tests("\n".join(lines)) == {"a.py::T::test_a", "test_c (m.T)", "test_e", "test_g"}


@pytest.mark.parametrize(
    ("output", "name", "passes"),
    [
        ("test_a (m.T) ... OK", "test_a (m.T)", True),
        ("test_a (m.T) ...  OK", "test_a (m.T)", True),
        ("test_a (m.T) ... Internal Server Error: /x/\nMore.\nok", "test_a (m.T)", True),
        ("test_a (m.T) ... \nok", "test_a (m.T)", True),
        ("Its docstring. ... \nok\nFAIL\nok", "Its docstring.", False),
        ("test_a (m.T) ... skipped 'why'\nok\nOK", "test_a (m.T)", False),
        ("a.py::test_a PASSED", "a.py::test_a", True),
        ("a.py::test_a[b c] PASSED     [ 50%]", "a.py::test_a[b c]", True),
        ("FAILED a.py::test_a - not PASSED", "test_a", False),
        ("PASSED a.py::test_a[/a/b]", "a.py::test_a[/b]", True),
        ("PASSED a.py::test_a[//a/b]", "a.py::test_a[/b]", False),
        ("PASSED a.py::test_a[MouseButton.LEFT-MouseButton.RIGHT]", "a.py::test_a[1-3]", True),
    ],
)
def test_passes_are_counted_as_swe_bench_lists_them(output, name, passes):
    assert (name in spellings(passed_tests(output))) == passes


@pytest.mark.container
def test_an_r2e_gym_image_whose_python_is_in_a_closed_root(tmp_path):
    image = tmp_path / "own_abc.sif"  # Apptainer also runs a folder.
    subprocess.run(["cp", "-a", built_image().with_name("root"), image], check=True)
    for folder in ("root/.local", "testbed/.venv/bin", "r2e_tests"):
        (image / folder).mkdir(parents=True, exist_ok=True)
    python = image / "root/.local/python"
    python.write_text("#!/bin/sh\ntest -e fix && echo PASSED r2e_tests/test_1.py::test_a")
    python.chmod(0o755)
    (image / "root").chmod(0o700)
    (image / "testbed/.venv/bin/python").symlink_to("/root/.local/python")
    (image / "testbed/run_tests.sh").write_text(".venv/bin/python -m pytest -rA r2e_tests")

    row = {
        "docker_image": "own:abc",
        "expected_output_json": '{"test_a": "PASSED"}',
        "problem_statement": "?",
    }
    settings = {"images": str(tmp_path), "test_edits": False, "progress_reward": 0}
    assert play(task_of(row), [bash("touch fix"), FINISH], **settings)[-1].reward == 1
    assert (image / "root").stat().st_mode & 0o777 == 0o700

    python.chmod(0o700)
    with pytest.raises(ValueError, match=r"cannot start .*Permission denied"):
        play(task_of(row), [bash("touch fix"), FINISH], **settings)


def test_apps_test_problems_and_duplicates_are_removed(tmp_path, capsys):
    def cases(text):
        return json.dumps({"inputs": [text], "outputs": [text]})

    story = "Once upon a time. " * 20
    problems = [(f"{story.upper()} Write code.", "1"), ("Reworded.", "9"), ("New.", "2"), ("new. ", "2")]
    rows = [
        {"prompt": [{"role": "user", "content": question}], "reward_model": {"ground_truth": cases(text)}}
        for question, text in problems
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows")
    (tmp_path / "test").write_text(json.dumps({"question": story, "input_output": cases("9")}))
    remove_overlap(tmp_path / "rows", tmp_path / "test", tmp_path / "clean")
    assert pyarrow.parquet.read_table(tmp_path / "clean").to_pylist() == [rows[2]]
    assert "Test problems: 2. Duplicates: 1." in capsys.readouterr().out


@pytest.mark.container
def test_a_repository_in_an_image():
    image = built_image()
    row = {"question": "?", "image": image.name, "path": "/etc/apt", "test_command": "grep -q mended *.list"}
    replies = [bash("echo mended >>sources.list; pwd"), FINISH]
    _, edit, end = play(task_of(row), replies, images=str(image.parent), test_edits=False, progress_reward=0)
    assert (edit.observation, end.reward) == ("/etc/apt", 1)


def test_every_generated_bug_fails_a_shown_test():
    everything = list(bugs())
    assert len({bug.task.id for bug in everything}) == len(everything)
    for bug in everything:
        tests = bug.task.reference
        broken = function_of(bug.task.metadata["files"]["solution.py"], tests["fn_name"])
        assert [broken(*given) for given in tests["inputs"][:3]] != tests["outputs"][:3]


def test_demonstrations_are_what_the_environment_would_say_and_win(tmp_path):
    settings = Template.find(PACKAGE).compose([])["agent"]
    for bug, messages in islice(demonstrations(len(KINDS)), 4):
        replies = [message["content"] for message in messages[2::2]]
        first, *turns = play(bug.task, replies, instructions=settings["instructions"])
        assert first.observation == messages[:2] and turns[-1].done and turns[-1].reward > 1
        assert [turn.observation for turn in turns[:-1]] == [message["content"] for message in messages[3::2]]
    subprocess.run([sys.executable, "-m", f"{PACKAGE}.demonstrations", tmp_path / "rows"], check=True)
    asked = {
        json.loads(line)["messages"][1]["content"].partition("\n")[0] for line in (tmp_path / "rows").open()
    }
    assert len(asked) > 500 and asked.isdisjoint(task.prompt for task in small_repairs())


def test_the_verifier_sees_the_attempt_and_no_reward():
    def answer(path, body, headers):
        asked.append(body["messages"][1]["content"])
        top = [{"token": t, "logprob": math.log(p)} for t, p in {"YES": 0.3, " no": 0.1, "a": 0.6}.items()]
        return 200, {"choices": [{"logprobs": {"content": [top[0] | {"top_logprobs": top}]}}]}

    asked, reply = [], {"role": "assistant", "content": FINISH}
    episode = Episode([Call(DOUBLE.messages, FINISH, [], [], [], [], False, reply)], turns=[Turn(reward=1)])
    with serving(answer) as url:
        assert asyncio.run(selection.verifier(DOUBLE, episode, url, "any")) == pytest.approx(0.75)
    assert json.loads(asked[0]) == [*DOUBLE.messages, reply]


@pytest.mark.parametrize("experiment", ["", "didpo", "deepswe"])
def test_each_recipe_trains_a_tiny_model(experiment, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=4096)
    keys = [f"experiment={experiment}"] * bool(experiment)
    keys += [f"model.name={model}", f"run.dir={tmp_path / 'run'}", "device=cpu"]
    keys += [
        "data.train={_target_:.tasks.small_repairs,limit:40}",
        "data.eval=null",
        "agent.instructions=Go.",
    ]
    keys += ["rollout.prompts_per_step=1", "rollout.group_size=2", "rollout.max_turns=2", "train.steps=1"]
    keys += ["rollout.max_new_tokens=4", "rollout.max_prompt_tokens=4000", "train.mini_batches=1"]
    keys += ["algorithm.sampling_rounds=1", "eval.limit=1", "eval.samples=2"]
    with serving(lambda *_: (200, {"choices": [{"logprobs": None}]})) as url:
        if experiment == "deepswe":
            keys += ["model.chat_template=tools", f"eval.best_by.verifier.url={url}"]
        assert launch(PACKAGE, keys) == 0
    (group,) = groups(tmp_path / "run")
    assert all([turn["valid"] for turn in e["turns"]] == [False, False] for e in group["episodes"])
    assert metrics(tmp_path / "run")[-1]["eval_accuracy"] == 0


@pytest.mark.parametrize("setting", ["style=json", "hold_back=2", "test_edits=3", "max_tests=0"])
def test_a_bad_setting_is_refused_at_launch(tiny, tmp_path, capsys, setting):
    assert launch(PACKAGE, [f"model.name={tiny()}", f"run.dir={tmp_path / 'run'}", f"agent.{setting}"]) == 1
    assert f"agent.{setting}: it should be" in capsys.readouterr().err.replace("'", "")
    assert not (tmp_path / "run").exists()

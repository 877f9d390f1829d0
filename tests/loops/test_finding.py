"""A template's own `loop.py` is the loop that runs."""

import ast
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from rlvr.cli.main import main
from rlvr.cli.new import templates
from rlvr.launch import launch
from rlvr.loops import reinforcement, supervised
from tests.launching import GRPO, arguments, assert_same_run, metrics, train

NUMBERS = itertools.count()
SHORT = ["train.steps=2", "eval.limit=0", "data.train.count=20"]
HOOK = "    await run.update(batch)\n"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Return the name of a copy of the grpo template, and its loop.py."""
    name = f"looping_{next(NUMBERS)}"
    monkeypatch.chdir(tmp_path)
    assert main(["new", "grpo", name]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    return name, tmp_path / name / "loop.py"


def edit(file, old, new):
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def shipped_run(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("shipped"), *SHORT)


def test_an_edit_to_the_copy_changes_what_is_trained(tiny, tmp_path, copy, shipped_run):
    name, loop = copy
    edit(loop, HOOK, f"    batch.advantages *= 2\n    run.log({{'tokens': len(batch.logprobs)}})\n{HOOK}")
    first, plain = metrics(train(tiny(), tmp_path / "run", *SHORT, template=name))[0], metrics(shipped_run)[0]
    assert first["grad_norm"] == pytest.approx(2 * plain["grad_norm"], rel=1e-5)
    assert first["tokens"] == plain["sampled_tokens"]


@pytest.mark.parametrize("content", [None, "def turn(messages):\n    return messages\n"])
def test_a_template_without_a_loop_gets_the_default(tiny, tmp_path, copy, shipped_run, warnings_log, content):
    name, loop = copy
    loop.unlink()
    if content:
        loop.write_text(content)
    assert_same_run(train(tiny(), tmp_path / "run", *SHORT, template=name), shipped_run)
    assert ("so the default loop runs" in warnings_log()) == bool(content)


def test_an_algorithm_of_the_other_kind_gets_the_default(tiny, tmp_path, warnings_log):
    (tmp_path / "talks.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    data = [f"data.train={tmp_path / 'talks.jsonl'}", "data.holdout=0"]
    run = train(tiny(), tmp_path / "run", "algorithm=sft", *data, "train.steps=1")
    assert metrics(run)[0]["loss"] > 0 and "do not have algorithm.source=demonstrations" in warnings_log()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("async def train(", "async def trian(", "loop.py needs `async def train(run)`"),
        ("train(run: rlvr.Run)", "train()", "loop.py needs `async def train(run)`"),
        ("import rlvr\n", "import rlvr\nimport nupmy\n", "loop.py, line 4: cannot import the loop (Module"),
        ("while not run.done:", "while not run.done", "loop.py, line 11: expected ':'"),
    ],
)
@pytest.mark.parametrize("dry_run", ["false", "true"])
def test_a_broken_loop_is_refused_at_launch(tiny, tmp_path, copy, capsys, old, new, expected, dry_run):
    name, loop = copy
    edit(loop, old, new)
    assert launch(name, arguments(tiny(), tmp_path / "run", f"dry_run={dry_run}")) == 1
    assert expected in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_loop_saved_by_notepad_runs(tiny, tmp_path, copy, shipped_run, warnings_log):
    name, loop = copy
    loop.write_bytes(loop.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same_run(train(tiny(), tmp_path / "run", *SHORT, template=name), shipped_run)
    assert "default loop" not in warnings_log()


def test_a_misused_verb_is_named_with_its_line_and_the_steps_are_kept(tiny, tmp_path, copy, capsys):
    name, loop = copy
    edit(loop, HOOK, f"    if run.step == 1:\n        await run.evaluate()\n{HOOK}")
    line = loop.read_text().splitlines().index("        await run.evaluate()", 20) + 1
    assert launch(name, arguments(tiny(), tmp_path / "run", *SHORT)) == 1
    assert f"{loop}, line {line}: run.evaluate needs a finished step" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_checking_a_loop_imports_no_torch():
    code = f"import sys, rlvr.loops.finding, {GRPO}.loop; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def statements(file):
    """Return each function's statements, without its docstring."""
    functions = [node for node in ast.parse(file.read_text()).body if hasattr(node, "args")]
    return {function.name: [ast.dump(node) for node in function.body[1:]] for function in functions}


@pytest.mark.parametrize("name", templates())
def test_each_shipped_loop_is_a_page_of_public_names_that_does_what_the_default_does(name):
    file = templates()[name] / "loop.py"
    assert len(file.read_text().splitlines()) < 80 and "from rlvr" not in file.read_text()
    if name in ("distillation", "curriculum", "self_play"):  # These are methods of their own.
        return
    default = supervised if name in ("sft", "preference") else reinforcement
    own, expected = statements(file), statements(Path(default.__file__))
    if name == "ppo":  # It spells the critic out.
        del own["step"], expected["step"]
    assert own == expected


def test_the_ppo_templates_loop_gives_the_weights_of_the_default(tiny, tmp_path, copy):
    name, loop = copy
    loop.write_text((templates()["ppo"] / "loop.py").read_text())
    options = [*SHORT, "algorithm=ppo_lagrangian", "cost=tests.launching.varied"]
    own = train(tiny(), tmp_path / "own", *options, template=name)
    assert_same_run(own, train(tiny(), tmp_path / "default", *options))

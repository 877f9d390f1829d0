"""`rlvr new`: a copy has a name that Python can import, links that work, and runs from an installed wheel."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import pytest

from rlvr.cli.main import main
from rlvr.cli.new import templates
from tests.launching import metrics


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("json", "already the name of a Python module"),
        ("torch", "already the name of a Python module"),
        ("rlvr", "already the name of a Python module"),
        ("agents/mine", "already the name of a Python module"),
        ("script", "already the name of a Python module"),
        ("my-run", "cannot import 'my-run'"),
        ("class", "cannot import 'class'"),
        ("taken", "already exists"),
    ],
)
def test_bad_names_are_refused(tmp_path, monkeypatch, capsys, name, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").touch()
    (tmp_path / "script.py").touch()
    assert main(["new", "grpo", name]) == 1
    assert expected in capsys.readouterr().err
    assert len(list(tmp_path.rglob("*"))) == 3


def linked_files(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    return [(page.parent / unquote(link)).resolve() for link in links]


@pytest.mark.parametrize("name", sorted(templates()))
def test_a_copys_links_lead_where_the_templates_do(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", name, "projects/mine"]) == 0
    files = linked_files(tmp_path / "projects/mine/README.md")
    source = templates()[name]
    expected = [
        tmp_path / "projects/mine" / file.relative_to(source) if file.is_relative_to(source) else file
        for file in linked_files(source / "README.md")
    ]
    assert files and files == expected


def test_a_nested_copy_names_its_own_module(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "grpo", "projects/mine"]) == 0
    assert "python -m projects.mine.launch" in capsys.readouterr().out
    assert "python -m projects.mine.launch" in (tmp_path / "projects/mine/README.md").read_text()


@pytest.mark.parametrize(
    ("folder", "under_uv", "expected"),
    [
        ("mine", True, "uv run python"),
        ("mine", False, "python"),
        ("../mine", True, "cd {parent} && {python}"),
    ],
)
def test_the_command_that_it_prints_fits_how_it_was_started(
    folder, under_uv, expected, tmp_path, monkeypatch, capsys
):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    if under_uv:
        monkeypatch.setenv("UV", "uv")
    else:
        monkeypatch.delenv("UV", raising=False)

    assert main(["new", "grpo", folder]) == 0
    python = expected.format(parent=tmp_path, python=sys.executable)
    assert capsys.readouterr().out.endswith(f"\n  {python} -m mine.launch\n")


@pytest.mark.skipif(not shutil.which("uv"), reason="building the wheel needs uv")
def test_the_wheel_runs_a_copied_template_from_any_folder(tiny, tmp_path):
    repository = Path(__file__).parents[2]
    subprocess.run(["uv", "build", "-q", "--wheel", "-o", tmp_path], cwd=repository, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"rlvr"}
        wheel.extractall(tmp_path / "site")

    work = tmp_path / "my work"
    (work / "configs").mkdir(parents=True)
    (work / "configs" / "__init__.py").touch()  # The user's own package must not hide ours.

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *arguments], cwd=work, env=environment, text=True)

    configs = python("-c", "import rlvr.config.template as t; print(t.shipped('configs'))")
    assert configs.startswith(str(tmp_path))

    python("-c", "import rlvr.cli.main as m; m.main(['new', 'grpo', 'mine'])")
    assert {file.is_file() for file in linked_files(work / "mine" / "README.md")} == {True}

    (work / "mine" / "reward.py").write_text("def correct_number(task, episode):\n    return 0.25\n")
    python("-m", "mine.launch", f"model.name={tiny()}", "train.steps=1", "eval.limit=2", "device=cpu")
    assert metrics(next(work.glob("runs/mine-*")))[-1]["reward"] == 0.25

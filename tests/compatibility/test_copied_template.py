"""A template that was copied from 61774df, and a run that it left half done, go on with the same command.

The archive has a tiny `model`, the copy `released`, and in `runs` what `COMMAND` left when it was stopped in
the rollout of step 3. All of it was made by that commit. Never make it anew.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlvr.cli.new import templates
from rlvr.launch import launch
from tests.launching import groups, metrics

COMMAND = [
    "model.name=model",
    "device=cpu",
    "precision=fp32",
    "rollout.prompts_per_step=2",
    "rollout.group_size=4",
    "rollout.max_new_tokens=6",
    "train.steps=4",
    "train.lr=1e-3",
    "data.train.count=20",
    "eval.limit=2",
]


@pytest.fixture
def half_done(tmp_path, monkeypatch):
    subprocess.run(["tar", "xzf", Path(__file__).with_name("half-done.tar.gz"), "-C", tmp_path], check=True)
    (run,) = tmp_path.glob("runs/*")
    for file in (run / "run.json", run / "config.yaml"):
        file.write_text(file.read_text().replace("/tmp/stored", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "released"]:
        del sys.modules[name]


@pytest.mark.parametrize("given_a_loop", [False, True])
def test_it_goes_on_as_if_it_had_never_stopped(half_done, tmp_path, given_a_loop):
    if given_a_loop:
        shutil.copy(templates()["grpo"] / "loop.py", tmp_path / "released")
    before = metrics(half_done)
    assert before[-1]["step"] == 2

    assert launch("released", COMMAND) == 0
    assert list(tmp_path.glob("runs/*")) == [half_done]
    assert metrics(half_done)[: len(before)] == before

    whole = tmp_path / "whole"
    assert launch("released", [*COMMAND, f"run.dir={whole}"]) == 0
    assert [group["task"] for group in groups(half_done)] == [group["task"] for group in groups(whole)]
    for name in ("step", "reward", "grad_norm"):  # The first two steps had another processor's rounding.
        expected = [line[name] for line in metrics(whole)[1:]]
        assert [line[name] for line in metrics(half_done)[1:]] == pytest.approx(expected, rel=1e-3)

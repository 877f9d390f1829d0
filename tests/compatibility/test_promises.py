"""What was offered is still offered, and what was stored still opens."""

import json
import subprocess
from pathlib import Path

import pytest

from rlvr.cli.main import main
from rlvr.data.sources import read_part
from rlvr.launch import launch
from rlvr.runs.directory import FORMAT_VERSION
from rlvr.tracking.stored_tasks import whole_task
from tests.launching import GRPO, arguments, groups, metrics
from tests.surface import RECORD, surface

SETTINGS = [
    "algorithm=ppo_lagrangian",
    "cost=tests.launching.varied",
    "data.train.count=20",
    "checkpoint.every=0",
]
"""Each archive has a `model`, and a `run` of two steps with these settings. Never make one anew."""


def test_nothing_public_is_gone_and_all_that_is_new_is_on_record():
    recorded = set(RECORD.read_text().splitlines())
    assert not recorded - surface(), "These were promised."
    assert not surface() - recorded, "If these are meant to be public, run `python -m tests.surface`."


def unpack(version, folder):
    archive = Path(__file__).with_name(f"format-{version}.tar.gz")
    subprocess.run(["tar", "xzf", archive, "-C", folder], check=True)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    unpack(request.param, tmp_path)
    for file in (tmp_path / "run" / name for name in ("run.json", "config.yaml")):
        file.write_text(file.read_text().replace("/tmp/stored", str(tmp_path)))
    return tmp_path / "model", tmp_path / "run"


def test_a_stored_run_is_shown_read_and_resumed(stored, warnings_log):
    model, run = stored
    before, played = metrics(run), groups(run)
    assert main(["status", str(run)]) == main(["report", str(run)]) == 0
    assert read_part("data", {"file": str(run)}, form="labels").tasks
    assert launch(GRPO, arguments(model, run, *SETTINGS, "train.steps=3")) == 0
    assert metrics(run)[:-1] == before and groups(run)[: len(played)] == played
    assert metrics(run)[-1]["step"] == 3 and "anew" not in warnings_log()


def test_a_large_reference_of_format_two_is_found(tmp_path):
    unpack(2, tmp_path)
    (group,) = groups(tmp_path / "large")
    assert whole_task(tmp_path / "large", group["task"])["reference"] == ["test"] * 20000


def test_a_newer_format_is_refused_by_every_command(stored, capsys):
    model, run = stored
    (run / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    assert [main([command, str(run)]) for command in ("status", "report", "upload", "stop")] == [1] * 4
    assert launch(GRPO, arguments(model, run)) == 1
    assert capsys.readouterr().err.count("Upgrade to open it") == 5

"""The tutorial's last part, on a real SLURM."""

import sys

import pytest

from tests.launching import metrics
from tests.manual import blocks
from tests.tutorial import CLUSTER, commands, follow


@pytest.mark.slurm
def test_the_job_runs_the_loop_as_it_was_at_launch(cluster, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    follow(tiny(), tmp_path, monkeypatch, only_edits=True)
    ((_, script, _),) = blocks(CLUSTER)
    outputs = []
    for words in commands(script):
        arguments = ["-m", *words] if words[0] == "rlvr" else words[1:]
        outputs.append(cluster.run(sys.executable, *arguments, cwd=tmp_path))
        if "Submitted job" in outputs[-1]:
            (tmp_path / "mine/loop.py").write_text("raise SystemExit('training_step')")

    init, dry_run, submission, status = outputs
    assert "lab/l40s_1x" in init
    assert "#SBATCH" in dry_run and "Submitted job" in submission and "job" in status
    cluster.finish(tmp_path / "runs/cluster")
    assert "dropped_tokens" in metrics(tmp_path / "runs/cluster")[-1]

"""The tutorial's commands work as they are written. Its last part is in tests/cluster."""

from tests.launching import metrics
from tests.tutorial import follow


def test_from_a_csv_file_to_a_loop_of_ones_own(tiny, tmp_path, monkeypatch, capsys):
    follow(tiny(), tmp_path, monkeypatch)
    assert "160 tasks" in capsys.readouterr().out

    plain = metrics(tmp_path / "runs/plain")[-1]
    positive = metrics(tmp_path / "runs/positive")[-1]
    assert plain["step"] == positive["step"] == 20
    assert "reward/words" in plain and "eval_accuracy" in plain
    assert "dropped_tokens" in positive and "dropped_tokens" not in plain
    assert (tmp_path / "runs/plain/final/model.safetensors").exists()

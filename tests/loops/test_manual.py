"""The loops that docs/loop.md shows, each in a copy of the grpo template."""

import filecmp
import itertools
import json

import pytest

from rlvr.cli.main import main
from tests.launching import assert_same_run, metrics, train
from tests.manual import DOCS, apply_diff, blocks

PAGE = (DOCS / "loop.md").read_text()
OPTIONS = ["train.steps=3", "eval.limit=2", "eval.every=1", "data.train.count=20"]
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("plain"), *OPTIONS)


@pytest.fixture
def run_example(tiny, tmp_path, monkeypatch):
    def run(title, *overrides):
        name = f"example_{next(NUMBERS)}"
        monkeypatch.chdir(tmp_path)
        assert main(["new", "grpo", name]) == 0
        monkeypatch.syspath_prepend(tmp_path)
        for language, content, _ in blocks(
            PAGE.partition(title)[2].partition("\n**")[0].partition("\n##")[0]
        ):
            if language == "diff":
                apply_diff(tmp_path / name / "loop.py", content)
            else:
                (tmp_path / name / "loop.py").write_text(content)
        return train(tiny(), tmp_path / "run", *OPTIONS, *overrides, template=name)

    return run


def test_the_shortest_loop_is_grpo(run_example, plain):
    assert_same_run(run_example("The shortest whole loop"), plain)


def test_credit_that_fades(run_example, plain):
    run = run_example("**Credit that fades")
    assert metrics(run)[1]["grad_norm"] == pytest.approx(0.975 * metrics(plain)[1]["grad_norm"], rel=0.015)
    assert not filecmp.cmp(*(each / "final/model.safetensors" for each in (run, plain)), shallow=False)


def test_weights_by_surprisal_reach_the_loss(run_example):
    for line in metrics(run_example("**More weight for surprising"))[1:]:
        assert line["loss"] == pytest.approx(-line["mean_advantage"], abs=1e-5)
    assert abs(line["loss"]) > 1e-4


def test_tasks_drawn_by_their_pass_rate(run_example):
    run = run_example("**Tasks drawn", "rollout.max_staleness=1")
    rates = json.loads((run / "checkpoints/step-000003/state.json").read_text())["loop"]
    assert 2 <= len(rates) <= 6 and all(0 <= rate <= 1 for rate in rates.values())


def test_stopping_early(run_example):
    run = run_example("**Stopping early", "reward={_target_:tests.launch.test_launch.constant,value:1.0}")
    assert metrics(run)[-1]["step"] == 1 and (run / "final").is_dir()

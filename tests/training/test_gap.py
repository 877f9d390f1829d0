"""A `logprob_gap` that rounding and staleness cannot explain stops the run before it trains."""

from dataclasses import replace

import pytest
import torch

from rlvr.engines.embedded import EmbeddedEngine
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.training.update import Updater
from tests.launching import GRPO, arguments, metrics
from tests.tiny import make_policy, random_samples


@pytest.mark.parametrize("mini_batches", [1, 3])
@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_no_weight_changes_before_the_gap_is_checked(tiny, mini_batches, advantage):
    policy = make_policy(tiny(), mini_batches=mini_batches, weight_decay=0.1)
    before = {name: weight.clone() for name, weight in policy.weights.items()}
    samples = [
        replace(s, logprobs=[-1.0] * len(s.logprobs), advantages=[advantage] * len(s.logprobs))
        for s in random_samples()
    ]
    with pytest.raises(RunError, match=r"logprob_gap is 4\.\d+, over the limit of 0\.5"):
        Updater(policy).update(samples, 1, max_gap=0.5)
    assert all(torch.equal(weight, before[name]) for name, weight in policy.weights.items())


@pytest.fixture
def wrong_from_version_two(monkeypatch):
    sample = EmbeddedEngine._sample

    async def wrong(self, request):
        done = await sample(self, request)
        error = 0.1 * (done.versions[:1] >= [2])
        return replace(done, logprobs=[value - error for value in done.logprobs])

    monkeypatch.setattr(EmbeddedEngine, "_sample", wrong)


@pytest.mark.usefixtures("wrong_from_version_two")
def test_the_run_stops_with_its_good_steps_saved_and_the_limit_can_be_raised(tiny, tmp_path, capsys):
    options = ["checkpoint.every=0", "eval.limit=0", "train.steps=3", "train.mini_batches=2"]
    assert launch(GRPO, arguments(tiny(), tmp_path, *options)) == 1
    assert "logprob_gap is 0.1, over the limit of 0.02" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000002"]

    assert launch(GRPO, arguments(tiny(), tmp_path, *options, "rollout.max_logprob_gap=0.2")) == 0
    assert metrics(tmp_path)[-1]["logprob_gap"] == pytest.approx(0.1, abs=1e-4)

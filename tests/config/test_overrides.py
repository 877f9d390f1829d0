"""An override is split at its first `=`."""

import pytest

from rlvr.config.template import Template, split_sweep
from rlvr.errors import RunError
from tests.launching import GRPO


def test_a_value_may_hold_equals_signs():
    values = Template.find(GRPO).compose(
        [
            "model.name=runs/sweep/seed=0_train.lr=1e-6/final",
            "++judge.url=http://host/v1?key=YQ==",
            "data.train={file:split=train/a.jsonl,data_source:'a=b, c'}",
            r"run.dir=a\=b=c",
            'judge.model="a=b"',
        ]
    )
    assert values["model"]["name"] == "runs/sweep/seed=0_train.lr=1e-6/final"
    assert values["judge"]["url"] == "http://host/v1?key=YQ=="
    assert values["data"]["train"] == {"file": "split=train/a.jsonl", "data_source": "a=b, c"}
    assert values["run"]["dir"] == "a=b=c"
    assert values["judge"]["model"] == "a=b"


def test_a_sweep_goes_over_such_values_and_keeps_hydras_own_equals_signs():
    runs = split_sweep(["model.name=s/seed=0,s/seed=1", "seed=range(start=3,stop=4)"])
    composed = [Template.find(GRPO).compose(run) for run in runs]
    assert [(each["model"]["name"], each["seed"]) for each in composed] == [("s/seed=0", 3), ("s/seed=1", 3)]


def test_what_is_still_unreadable_is_quoted_as_it_was_written():
    with pytest.raises(RunError, match=r"Cannot read 'judge=\{model=m\}'"):
        Template.find(GRPO).compose(["judge={model=m}"])

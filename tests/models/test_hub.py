"""Models from the hub, as its cache holds them. The tests are offline."""

import json

import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification

from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.runs.directory import RunDirectory
from tests.launching import assert_same_run, train
from tests.tiny import save_model


@pytest.fixture
def push(tmp_path, monkeypatch):
    """Make a new model the head of a repository's main branch."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def commit(name, number):
        repository = tmp_path / "hub" / f"models--lab--{name}"
        revision = str(number) * 40
        folder = save_model(repository / "snapshots" / revision, seed=number)
        if name == "scorer":
            config = AutoConfig.from_pretrained(folder, num_labels=1)
            AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(revision)

    return commit


def test_a_run_keeps_the_commits_that_it_started_with(push, tmp_path):
    def run(name, steps, *more, revision="null"):
        reward = f"reward={{_target_:model,name:lab/scorer,revision:{revision}}}"
        options = [reward, "algorithm.kl_coef=0.1", "eval.every=2", f"train.steps={steps}"]
        return train("lab/policy", tmp_path / name, *options, *more)

    push("policy", 1)
    push("scorer", 1)
    unbroken = run("unbroken", 4)
    run("resumed", 2)

    push("policy", 2)
    push("scorer", 2)
    assert_same_run(run("resumed", 4), unbroken)

    changed = run("resumed", 5, "run.allow_changes=true", revision="main")
    identity = json.loads((changed / "run.json").read_text())
    assert identity["revision"] == "1" * 40
    assert identity["reward_models"] == {"reward": {"lab/scorer": "2" * 40}}


def test_a_sites_folder_without_an_owner_is_only_a_publishers_model(push, tmp_path):
    site = tmp_path / "site"
    save_model(site / "policy")
    push("policy", 1)

    def found(name):
        return fetch_model(ModelConfig(name=name), site=str(site)).folder

    assert found("Qwen/policy") == found("policy") == site / "policy"
    assert found("lab/policy").name == "1" * 40
    save_model(site / "lab" / "policy")
    assert found("lab/policy") == site / "lab" / "policy"


def test_a_run_that_started_from_a_sites_folder_stays_with_it(push, tmp_path, monkeypatch):
    save_model(tmp_path / "site" / "policy")
    push("policy", 1)
    options = [f"compute.model_folder={tmp_path / 'site'}", "eval.limit=0", "train.lora.rank=4"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rlvr.models.fetch.PUBLISHERS", {"lab"})
        run = train("lab/policy", tmp_path / "run", *options, "train.steps=1")
    train("lab/policy", run, *options, "train.steps=2")
    assert RunDirectory(run).last_launch()["model_folder"] == str(tmp_path / "site" / "policy")

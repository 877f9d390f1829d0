"""Launches on this machine: what a run leaves behind, and how a bad setting is refused."""

import json
import shutil
import socket
import weakref

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch import launch
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import owned
from rlvr.training.learner import Learner
from tests.launching import GRPO, arguments, groups, metrics, train, varied
from tests.tiny import save_model


def constant(task, episode, value=0.0, api_key=None):
    return value


def flaky(task, episode, result="raise"):
    if episode.calls[0].sampled_ids[0] % 5:
        return varied(task, episode)
    return {"none": None, "nan": float("nan"), "text": "1"}[result]


def ascii_share(task, episode):
    return sum(c.isascii() for c in episode.response) / 6


def test_a_run_learns_and_leaves_what_it_promises(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"contacted {address}"))
    options = [
        "reward=tests.launch.test_launch.ascii_share",
        "train.steps=12",
        "train.lr=1e-2",
        "rollout.group_size=8",
    ]
    run = train(tiny(), tmp_path / "run", *options, "eval.every=6", "rollout.temperature=0.7")

    before, *steps = metrics(run)
    assert before["step"] == 0 and [line["step"] for line in steps] == list(range(1, 13))
    assert [line["step"] for line in metrics(run) if "eval_accuracy" in line] == [0, 6, 12]
    assert all({"reward", "loss", "seconds"} <= line.keys() and line["logprob_gap"] < 1e-5 for line in steps)
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.3
    for group in groups(run):
        calls = [call for episode in group["episodes"] for call in episode["calls"]]
        versions = {version for call in calls for version in call["versions"]}
        assert versions == {group["step"] - 1}
    assert not {g["task_id"] for g in groups(run)} & {g["task_id"] for g in groups(run, "eval")}

    assert AutoModelForCausalLM.from_pretrained(run / "final").generation_config.eos_token_id == 2
    assert AutoTokenizer.from_pretrained(run / "final").chat_template
    assert validate(yaml.safe_load((run / "config.yaml").read_text())).train.lr == 1e-2
    assert json.loads((run / "run.json").read_text())["format_version"] == 2
    record = json.loads((run / "logs" / "launch-0001.json").read_text())
    assert {"commit", "diff", "data_hash"} <= record.keys() and "torch" in record["packages"]
    assert not (run / "live").exists()

    output = capsys.readouterr().out
    assert "step 12/12  reward" in output and "rollout" in output and "eval at step 0" in output
    assert "\x1b" not in output and "\r" not in output
    train(run / "final", tmp_path / "next", "train.steps=1")


def test_lora_with_kl_and_mini_batches(tiny, tmp_path):
    options = ["train.lora.rank=4", "algorithm.kl_coef=0.01", "train.mini_batches=2", "train.epochs=2"]
    run = train(tiny("qwen3"), tmp_path / "run", *options)
    assert all(line["logprob_gap"] < 1e-5 for line in metrics(run)[1:])
    assert metrics(run)[-1]["kl"] > 0
    final = AutoModelForCausalLM.from_pretrained(run / "final")
    assert not any("lora" in name for name in final.state_dict())


def test_the_real_gsm8k_file_with_the_gsm8k_experiment(tiny, tmp_path, gsm8k, capsys):
    options = ["experiment=gsm8k", f"data.train={gsm8k / 'train.jsonl'}", "reward=.reward.correct_number"]
    run = train(tiny(), tmp_path / "run", *options, "train.steps=2")
    assert [line["step"] for line in metrics(run)] == [0, 1, 2]
    assert all(group["task"]["reference"].replace(",", "").isdigit() for group in groups(run))
    assert "of 7099 training prompts are longer than 512 tokens" in capsys.readouterr().out


def test_the_command_line_beats_the_experiment_which_beats_the_template():
    config = validate(
        Template.find(GRPO).compose(["train.lr=3e-6", "experiment=gsm8k", "algorithm.clip_high=1"])
    )
    assert (config.train.lr, config.algorithm.clip_high) == (3e-6, 1)
    assert config.model.name == "Qwen/Qwen2.5-1.5B-Instruct"
    assert config.data.train == {"hub": "openai/gsm8k", "config": "main", "eval_split": "test"}
    assert config.agent["_target_"] == ".agent.make_agent"


def test_no_spread_is_explained_and_secrets_are_not_stored(tiny, tmp_path, capsys):
    reward = "reward={_target_: tests.launch.test_launch.constant, api_key: hunter2}"
    run = train(
        tiny(), tmp_path / "run", reward, "train.steps=2", "compute.setup=['export HF_TOKEN=hunter3']"
    )
    output = capsys.readouterr().out
    assert output.count("No group had any spread in reward") == 1 and "rollout.max_new_tokens" in output
    assert "hunter" not in (run / "config.yaml").read_text()
    readable = [file for file in run.rglob("*") if file.is_file() and file.stat().st_mode & 0o077]
    assert not any(b"hunter" in file.read_bytes() for file in readable)


@pytest.mark.parametrize("result", ["raise", "none", "nan", "text"])
def test_a_reward_that_fails_is_never_a_zero(tiny, tmp_path, result):
    reward = f"reward={{_target_: tests.launch.test_launch.flaky, result: '{result}'}}"
    run = train(tiny(), tmp_path / "run", reward, "eval.limit=0")
    episodes = [episode for group in groups(run) for episode in group["episodes"]]
    lost = [episode for episode in episodes if episode["calls"][0]["sampled_ids"][0] % 5 == 0]
    assert lost and all(episode["score"] is None and episode["advantage"] == 0 for episode in lost)
    assert sum(line.get("unscored_episodes", 0) for line in metrics(run)) == len(lost)


def test_a_reward_that_always_fails_stops_the_run(tiny, tmp_path, capsys):
    reward = "reward={_target_: tests.launch.test_launch.constant, value: nan}"
    assert launch(GRPO, arguments(tiny(), tmp_path, reward)) == 1
    assert "4 of 4 episodes failed: the reward raised ValueError" in capsys.readouterr().err
    assert "Traceback" in (tmp_path / "logs" / "run.log").read_text()


def test_prompts_that_the_agent_makes_too_long_are_counted(tiny, tmp_path, capsys):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"question": "x" * n, "answer": 1}) + "\n" for n in (5, 70, 500)))
    options = [f"data.train={data}", "data.holdout=0", "rollout.max_prompt_tokens=100", "train.steps=1"]
    run = train(tiny(), tmp_path / "run", *options)
    assert metrics(run)[0]["prompts_too_long"] == 1
    output = capsys.readouterr().out
    assert "1 of 3 training prompts are longer than 100 tokens" in output and "1 prompts grew past" in output


@pytest.fixture
def refused(tiny, tmp_path, capsys, monkeypatch):
    """Return the message of a launch that must fail before any weights load."""

    def attempt(*overrides):
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
        capsys.readouterr()
        assert launch(GRPO, arguments(tiny(), tmp_path / "run", *overrides)) == 1
        message = capsys.readouterr().err
        assert message.startswith("error: ") and message.count("\n") == 1 and len(message) < 500
        return message

    return attempt


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("rollout.colocate=false", "Set rollout.replicas"),
        ("rollout={replicas: 1, engine: embedded}", "replicas are servers"),
        ("requeue=yes", "Choose from: off, on"),
        ("compute.sbatch.requeue=true", "requeue=on or requeue=off"),
        ("train.lrr=1", "train.lrr is not a config key. Did you mean train.lr?"),
        ("trian.steps=1", "Did you mean train.steps?"),
        ("lr=1", "Did you mean train.lr?"),
        ("train.lr=fast", "train.lr='fast': it should be a valid number"),
        ("train.lr=nan", "finite"),
        ("train.steps=true", "valid integer"),
        ("train=3", "train is a section"),
        ("rollout.engine=tgi", "'auto', 'embedded', 'vllm' or 'sglang'"),
        ("rollout.group_size=1", "Use 2 or more"),
        ("rollout.top_k=2", "sampler and the trainer disagree"),
        ("rollout.top_p=0.9", "sampler and the trainer disagree"),
        ("rollout.max_new_tokens=5000", "context of 1024"),
        ("rollout.max_prompt_tokens=3", "Every training prompt is longer"),
        ("train.mini_batches=3", "groups stay whole"),
        ("experiment=gsm9k", "gsm8k"),
        ("compute=killarney/l40s_3x", "killarney/l40s_2x"),
        ("data.train.people=40", "tasks.py, line"),
        ("compute.sbatch.job-name=mine", "needs to set job_name itself"),
        ("rollout.vllm.args.api_key=x", "would show on a command line"),
        ("compute.nodes=2", "several nodes need SLURM"),
        ("compute.wrappers.vllm=container", "needs an image"),
        ("rollout.vllm.args.tensor_parallel_size=2", "does not divide"),
        ("train.lr=1e-6,3e-6", "--multirun"),
        ("algorithm=nothing", "grpo"),
        ("steps", "key=value"),
        ("agent.instructions=Think, then (say) it", "quotes"),
        ("agent.instructions=${nothing}", "nothing"),
        ("agent.instructions=[a,b]", "agent.instructions=['a', 'b']: it should be a valid string"),
        ("agent.instruction=x", "unexpected keyword argument 'instruction'"),
        ("reward=.reward.nothing", "cannot import .reward.nothing"),
        ("model.name=/no/such/model", "there is no folder /no/such/model"),
        ("model.name=nobody/nothing", "the hub did not give it"),
        ("data.train=/no/such.jsonl", "/no/such.jsonl is no file"),
        ("data.train={hub: a/b, spilt: x}", "spilt"),
    ],
)
def test_bad_settings(refused, tmp_path, override, expected):
    assert expected in refused(override)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("chat_template.jinja", "no chat template"),
        ("config.json", "no config"),
        ("model.safetensors", "no model"),
    ],
)
def test_a_model_with_a_missing_file(refused, tiny, tmp_path, file, expected):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / file).unlink()
    assert expected in refused(f"model.name={model}")


def test_damaged_weights_are_explained(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:5000])
    assert launch(GRPO, arguments(model, tmp_path / "run")) == 1
    assert "Download it again" in capsys.readouterr().err


def test_longrope_is_kept_to_the_length_at_which_batches_do_not_interfere(refused, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "longrope", "original_max_position_embeddings": 64}
    (model / "config.json").write_text(json.dumps(config))
    assert "context of 64" in refused(f"model.name={model}", "rollout.max_new_tokens=100")


@pytest.mark.parametrize("name", ["config.yaml", "live", "live/notes"])
def test_a_folder_that_is_not_a_run_is_left_alone(refused, tmp_path, name):
    mine = tmp_path / "run" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "is not a run" in refused()
    assert mine.read_text() == "mine" and len(list((tmp_path / "run").iterdir())) == 1


def test_a_first_launch_that_was_killed_before_it_recorded_itself(tiny, tmp_path):
    first = RunDirectory(tmp_path / "first")
    with owned(first):
        shutil.copytree(first.path, tmp_path / "run", symlinks=True)
    assert metrics(train(tiny(), tmp_path / "run", "train.steps=1"))[-1]["step"] == 1


def test_a_run_of_another_model_or_a_newer_format(refused, tmp_path):
    run = train(save_model(tmp_path / "other"), tmp_path / "run", "train.steps=1")
    assert "is a run of" in refused("run.allow_changes=true")
    (run / "run.json").write_text('{"format_version": 99}')
    assert "Upgrade" in refused()


def test_help_lists_keys_that_no_yaml_file_mentions(capsys):
    assert launch(GRPO, ["--help"]) == 0
    output = capsys.readouterr().out
    assert "train.gradient_checkpointing: false\n    Compute" in output and "\n    None" not in output


def test_a_local_sweep_frees_each_runs_model_before_the_next(tiny, tmp_path, monkeypatch):
    learners = weakref.WeakSet()
    alive = []
    initialize = Learner.__init__

    def note(self, *arguments):
        alive.append(len(learners))
        initialize(self, *arguments)
        learners.add(self)

    monkeypatch.setattr(Learner, "__init__", note)
    assert launch(GRPO, ["-m", *arguments(tiny(), tmp_path, "seed=0,1,2", "train.steps=1")]) == 0
    assert alive == [0, 0, 0]

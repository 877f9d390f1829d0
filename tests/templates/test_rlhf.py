"""The preference and ppo templates, and the second models in the loop."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from rlvr.cli.main import main
from rlvr.launch import launch
from tests.launching import GRPO, arguments, assert_a_kill_changes_nothing, groups, metrics, train

PREFERENCE, PPO = "templates.preference", "templates.rl.rlhf.ppo"
SMALL = ["device=cpu", "precision=fp32", "train.steps=2", "eval.limit=4", "data.train.count=60"]
SECOND = {
    "critic": ["algorithm=ppo_lagrangian", "cost=tests.launching.varied", "algorithm.cost_limit=0.5"],
    "process": ["algorithm=prime", "train.lora.rank=4"],
}


def prefer(model, folder, *overrides):
    assert launch(PREFERENCE, [f"model.name={model}", f"run.dir={folder}", *SMALL, *overrides]) == 0
    return metrics(folder)


@pytest.mark.parametrize(
    ("name", "first"), [("dpo", 0.693147), ("ipo", 25), ("kto", 0.5), ("reward_model", 0.693147)]
)
def test_each_preference_algorithm_starts_where_it_should_and_learns(tiny, tmp_path, name, first):
    lines = prefer(tiny(), tmp_path, f"algorithm={name}", "train.steps=6", "train.lr=3e-3", "eval.limit=50")
    assert (lines[0]["eval_loss"], lines[0]["eval_accuracy"]) == (pytest.approx(first, rel=1e-4), 0.5)
    assert lines[1]["loss"] == pytest.approx(first, rel=1e-4) and lines[-1]["loss"] < lines[1]["loss"]
    assert main(["report", str(tmp_path)]) == 0


def test_the_readmes_commands_run_from_sft_to_a_limit_on_cost(tiny, tmp_path, monkeypatch):
    readme = Path("templates/rl/rlhf/ppo/README.md").read_text().replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^uv run python -m (\S+)\.launch(.*run\.dir=.*)", readme, re.MULTILINE)
    for template, rest in commands:
        own = [f"model.name={tiny()}", *shlex.split(rest, comments=True), *SMALL]
        assert launch(template, [*own, "rollout.prompts_per_step=2", "train.batch_size=4"]) == 0, template
    assert [template for template, _ in commands] == ["templates.sft", PREFERENCE, PPO, PREFERENCE, PPO]

    for run, scorer, part in [("ppo", "reward", None), ("safe", "cost", "cost")]:
        model = AutoModelForSequenceClassification.from_pretrained(f"runs/{scorer}/final")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(f"runs/{scorer}/final")
        group = groups(tmp_path / "runs" / run)[0]
        for episode in group["episodes"]:
            chat = [*group["task"]["prompt"], {"role": "assistant", "content": episode["response"]}]
            expected = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
            score = episode["score"]["parts"][part] if part else episode["score"]["reward"]
            assert score == pytest.approx(expected, rel=1e-3) and score != 0
    assert {"multiplier", "critic/loss", "cost_critic/loss"} <= metrics(tmp_path / "runs/safe")[-1].keys()


@pytest.mark.parametrize("role", SECOND)
def test_killed_and_resumed_the_second_models_come_back_exactly(tiny, tmp_path, role):
    run = assert_a_kill_changes_nothing(tiny(), tmp_path, *SECOND[role], "algorithm.critic.lr=1e-2")
    assert (run / "checkpoints/step-000006/trainer" / role).is_dir()
    lines = metrics(run)[1:]
    assert all(line[f"{role}/grad_norm"] > 0 for line in lines)
    assert role == "process" or len({line["multiplier"] for line in lines}) == 6


def test_ppo_on_two_ranks_equals_one(tiny, tmp_path):
    options = ["algorithm=ppo", "train.steps=2", "eval.limit=0", "algorithm.critic.lr=1e-3"]
    one = train(tiny(), tmp_path / "one", *options)
    two = train(tiny(), tmp_path / "two", *options, "compute.gpus_per_node=2")
    for key in ("grad_norm", "critic/loss", "critic/grad_norm", "critic/explained_variance"):
        assert [line[key] for line in metrics(two)] == pytest.approx(
            [line[key] for line in metrics(one)], rel=1e-2, abs=1e-4
        )


@pytest.fixture
def encoder(tmp_path):
    """A classifier of two labels, with a vocabulary of seven words and no chat template."""
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate("_ ? yes no is it so".split())}, "?"))  # noqa: SIM905 - a sentence
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", model_max_length=64)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = AutoConfig.for_model("bert", vocab_size=7, id2label={0: "rude", 1: "kind"}, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "encoder")
    return tmp_path / "encoder", model, tokenizer


def test_a_reward_model_with_another_tokenizer_reads_text_and_sums_with_a_verifier(tiny, tmp_path, encoder):
    folder, model, tokenizer = encoder
    parts = f"right:{{_target_:exact}},tone:{{_target_:model,name:{folder},label:kind,weight:0.5}}"
    run = train(tiny(), tmp_path / "run", f"reward={{_target_:sum,parts:{{{parts}}}}}", "train.steps=1")
    for group in groups(run):
        for episode in group["episodes"]:
            with torch.no_grad():
                inputs = tokenizer(group["task"]["prompt"], episode["response"] or " ", return_tensors="pt")
                rude, kind = model(**inputs).logits[0].tolist()
            assert episode["score"]["reward"] == pytest.approx((kind - rude) / 2, abs=1e-4)


def test_rlvr_score_takes_a_reward_model_and_never_cuts_a_text(tmp_path, encoder, capsys):
    rows = [{"prompt": "is it so", "response": text, "reference": "yes"} for text in ("yes", "no " * 99)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    main(["score", str(file), "--reward", f"{{_target_: model, name: {encoder[0]}, label: kind}}"])
    first, second = (line for line in capsys.readouterr().out.splitlines() if line.startswith("{"))
    assert json.loads(first)["reward"] > json.loads(second)["reward"]
    assert "longer than the context" in second


def test_what_cannot_work_is_refused_at_launch(tiny, tmp_path, encoder, capsys):
    for overrides, expected in [
        (["algorithm=ppo_lagrangian"], "nothing to limit. Set cost"),
        (["algorithm.cost_limit=0.1"], "needs critics"),
        (["algorithm=prime", "rollout.group_size=1"], "nothing to compare"),
        (["algorithm.loss=dpo"], "no loss 'dpo' for rollouts"),
        (["algorithm=kto", "train.batch_size=1"], "two answers"),
        (["algorithm=dpo", "algorithm.kl_coef=0.1"], "Set algorithm.beta"),
        (["algorithm=ppo", f"algorithm.critic.model={encoder[0]}"], "another tokenizer"),
        ([f"reward={{_target_:model,name:{tiny()}}}"], "is no sequence classifier"),
        ([f"reward={{_target_:model,name:{encoder[0]}}}"], "Name the one to reward: rude, kind"),
        (["cost={_target_:model,name:./nowhere}"], "cost.name: there is no folder"),
    ]:
        assert launch(GRPO, arguments(tiny(), tmp_path / "run", *overrides)) == 1
        assert expected in capsys.readouterr().err
    assert not (tmp_path / "run").exists()

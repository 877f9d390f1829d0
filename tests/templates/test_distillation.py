"""The distillation template, with its teacher on the trainer's ranks and on real vLLM."""

import json
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlvr.launch import launch
from rlvr.loops.finding import Loop
from rlvr.runs.directory import RunDirectory
from tests.launching import arguments, assert_a_kill_changes_nothing, groups, metrics, train
from tests.tiny import SERVABLE, VOCABULARY, own_logprobs, save_model

DISTILL = "templates.distillation"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Another family than the student's, with more rows in its embedding than the tokenizer has tokens."""
    folder = tmp_path_factory.mktemp("teacher")
    return save_model(folder, "qwen3", seed=1, vocab_size=VOCABULARY + 28, **SERVABLE)


@pytest.fixture
def distill(tiny, teacher, tmp_path):
    def run(*overrides, name="run"):
        return train(tiny(), tmp_path / name, f"models.teacher={teacher}", *overrides, template=DISTILL)

    return run


def first_step(run, student, teacher, temperature=1.0):
    """Return both models' whole distributions at the first step's tokens, the tokens, and their episodes."""
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (student, teacher)]
    rows = [[], [], [], []]
    for group in [group for group in groups(run) if group["step"] == 1]:
        for episode in group["episodes"]:
            prompt, sampled = (episode["calls"][0][key] for key in ("prompt_ids", "sampled_ids"))
            for model, scale, row in zip(models, (temperature, 1), rows, strict=False):
                logits = model(torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1]
                row.append((logits / scale).log_softmax(-1))
            rows[2] += sampled
            rows[3] += [(group, episode)] * len(sampled)
    return models[0], torch.cat(rows[0]), torch.cat(rows[1]).detach(), torch.tensor(rows[2]), rows[3]


def gradient_norm(model, loss):
    loss.backward()
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


@pytest.mark.parametrize("with_reward", [False, True])
def test_the_sampled_tokens_loss_is_that_of_plain_transformers(distill, tiny, teacher, with_reward):
    options = ["algorithm=dr_grpo", "algorithm.aggregation=token_mean"] if with_reward else []
    run = distill("train.steps=1", "loop.coef=0.5", "rollout.temperature=0.7", *options)
    model, student, taught, tokens, episodes = first_step(run, tiny(), teacher, 0.7)
    student, taught = (each[range(len(tokens)), tokens] for each in (student, taught))

    kl = (student - taught).detach()
    advantages = -0.5 * kl
    if with_reward:
        for place, (group, episode) in enumerate(episodes):
            baseline = np.mean([each["score"]["reward"] for each in group["episodes"]])
            advantages[place] += episode["score"]["reward"] - baseline

    line = metrics(run)[1]
    assert line["teacher/kl"] == pytest.approx(kl.mean().item(), abs=1e-5)
    assert line["loss"] == pytest.approx(-advantages.mean().item(), abs=1e-5)
    assert line["grad_norm"] == pytest.approx(gradient_norm(model, -(advantages * student).mean()), rel=1e-4)


@pytest.mark.parametrize(("k", "direction"), [(8, "reverse"), (8, "forward"), (VOCABULARY, "reverse")])
def test_the_top_k_loss_is_that_of_plain_transformers(distill, tiny, teacher, k, direction, monkeypatch):
    monkeypatch.setattr("rlvr.training.scorer.LOGITS_PER_CHUNK", {"cpu": 7 * VOCABULARY})
    monkeypatch.setattr("rlvr.training.update.TOP_K_VALUES", 150)
    run = distill("train.steps=1", f"loop.top_k={k}", f"loop.direction={direction}", "loop.coef=2.0")
    model, student, taught, _, _ = first_step(run, tiny(), teacher)

    divergences = []
    for ours, theirs in zip(student.double().exp(), taught.double().exp(), strict=True):
        ids = [token for token in theirs.topk(k).indices.tolist() if token < VOCABULARY]
        p, q = (torch.cat([each[ids], 1 - each[ids].sum()[None]]) for each in (ours, theirs))
        if direction == "forward":
            p, q = q, p
        divergences.append((p * (p / q).log()).sum())
    kl = torch.stack(divergences).mean()

    line = metrics(run)[1]
    assert line["target_kl"] == pytest.approx(kl.item(), abs=1e-5) and kl > 0.01
    assert line["loss"] == pytest.approx(2 * kl.item(), abs=1e-5) and line["no_signal_share"] == 0
    assert line["grad_norm"] == pytest.approx(gradient_norm(model, 2 * kl), rel=1e-3)


def test_two_ranks_with_lora_learn_what_one_does_from_a_teacher_on_plain_rows(distill, tiny):
    options = [f"models.teacher={tiny('lfm2')}", "train.lora.rank=4", "loop.top_k=8", "train.steps=2"]
    options += ["train.micro_batch_tokens=150", "eval.limit=0"]
    one = metrics(distill(*options, name="one"))
    two = metrics(distill(*options, "compute.gpus_per_node=2", name="two"))
    for name in ("target_kl", "grad_norm"):
        assert [line[name] for line in two] == pytest.approx([line[name] for line in one], rel=1e-3)


def test_the_student_nears_the_teacher_with_staleness_and_no_reward(distill, tmp_path, warnings_log):
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "q{n}"}}\n' for n in range(40)))
    prompts = f"data.train={{file:{tmp_path / 'prompts.jsonl'},columns:{{reference:null}}}}"
    options = ["reward=null", prompts, "rollout.max_staleness=1"]
    options += ["rollout.group_size=1", "rollout.prompts_per_step=32", "train.steps=12", "train.lr=1e-2"]
    lines = metrics(distill(*options))
    assert lines[-1]["teacher/kl"] < 0.7 * lines[0]["teacher/kl"] and lines[-1]["staleness_max"] == 1
    assert not any("eval_accuracy" in line for line in lines) and "no effect" not in warnings_log()


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tiny, teacher, tmp_path):
    run = assert_a_kill_changes_nothing(tiny(), tmp_path, f"models.teacher={teacher}", template=DISTILL)
    assert RunDirectory(run).identity()["teacher"] == str(teacher)


def with_other_token(folder):
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|user|>"))


def with_config(**changes):
    def change(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("change", "overrides", "expected"),
    [
        (with_other_token, [], "Token 3 is '<|im_start|>' to the policy, and '<|user|>' to it"),
        (with_config(vocab_size=259), [], "a vocabulary of 259 tokens, and the policy can sample 260"),
        (with_config(max_position_embeddings=100), [], "Set rollout.max_prompt_tokens to 94 or less"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "has no tokenizer.json"),
        (lambda folder: (folder / "config.json").unlink(), [], "models.teacher.name: "),
        (with_config(), ["loop.topk=4"], "loop.topk is not a key of `train` in loop.py, which takes: coef"),
        (with_config(), ["loop.top_k=-1"], "loop.top_k=-1: it should be greater than or equal to 0"),
        (
            with_config(),
            ["loop.direction=forward"],
            "loop.py: the student's samples estimate only the reverse",
        ),
        (with_config(), ["algorithm=ppo"], "loop.py: this loop trains no critic"),
        (with_config(), ["models.teacher.name=null"], "loop.py: there is no teacher"),
        (with_config(), ["algorithm=grpo", "reward=null"], "reward is missing"),
    ],
)
def test_what_cannot_work_is_refused_at_launch(tiny, teacher, tmp_path, capsys, change, overrides, expected):
    other = Path(shutil.copytree(teacher, tmp_path / "teacher"))
    change(other)
    command = arguments(tiny(), tmp_path / "run", f"models.teacher.name={other}", *overrides)
    assert launch(DISTILL, command) == 1
    assert expected in capsys.readouterr().err and not (tmp_path / "run").exists()


async def three_turns(client, task):
    """A conversation whose prompt is longer than a block of vLLM's prefix cache."""
    messages = [{"role": "user", "content": task.prompt * 4}]
    for _ in range(3):
        reply = await client.chat.completions.create(model="policy", messages=messages)
        messages += [{"role": "assistant", "content": reply.choices[0].message.content or ""}]
        messages += [{"role": "user", "content": "Go on."}]


def kill_the_server(run):
    (heartbeat,) = run.glob("live/teacher-*/heartbeat-*.json")
    psutil.Process(json.loads(heartbeat.read_text())["pid"]).kill()


@pytest.mark.vllm
def test_real_vllm_scores_as_the_trainer_does_and_is_replaced_when_lost(
    distill, teacher, tmp_path, monkeypatch, warnings_log
):
    seen = []

    async def loop(run):
        while not run.done:
            async with run.training_step():
                batch = run.batch(await run.rollout(run.take(2)))
                if run.step == 1 and run.config.models.teacher.replicas:
                    kill_the_server(tmp_path / "served")
                logprobs = await run.forward(batch, model="teacher")
                seen.append((batch, logprobs, *await run.top_k(batch, 24 + run.step, model="teacher")))
                batch.advantages = np.zeros(len(logprobs))
                await run.update(batch)
            await run.sync_weights()

    monkeypatch.setattr("rlvr.launch.driver.find_loop", lambda *_: Loop(loop, Path(__file__)))
    options = [
        f"agent={__name__}.three_turns",
        "train.steps=2",
        "eval.limit=0",
        "rollout.max_prompt_tokens=500",
    ]
    distill(*options, name="on_ranks")
    served = distill(*options, "models.teacher.replicas=1", name="served")

    assert "The teacher's vLLM replica 1" in warnings_log() and metrics(served)[0]["teacher_seconds"] > 0
    model = AutoModelForCausalLM.from_pretrained(teacher)
    for (batch, logprobs, ids, top), (_, from_vllm, vllm_ids, vllm_top) in zip(
        seen[:2], seen[2:], strict=True
    ):
        expected = [own_logprobs(model, call.prompt_ids, call.sampled_ids) for call in batch.calls]
        assert logprobs == pytest.approx(torch.cat(expected).detach().numpy(), abs=1e-4)
        assert from_vllm == pytest.approx(logprobs, abs=1e-3)
        assert np.sort(vllm_top) == pytest.approx(np.sort(top), abs=1e-3)
        assert (vllm_ids == ids).mean() > 0.99  # Tokens that are all but equally likely may swap.

import json
import signal

import pytest
from transformers import AutoModelForCausalLM

from rlvr.cli.main import main
from rlvr.data.sources import read_part
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.rollout.imitation import fits, imitate
from rlvr.training.rank_trainer import RankTrainer
from tests.launching import groups, metrics, train
from tests.rollout.playing import chat_of
from tests.rollout.test_agents import OPENING, THINKING, TOOLS
from tests.tiny import TEMPLATE, own_logprobs

SFT = "templates.sft"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def write(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "rows.jsonl")


def replies(model, file, template="tools"):
    chat, _ = chat_of(model, template)
    tasks = read_part("data.train", {"file": str(file)}, form="demonstrations").tasks
    assert all(fits(chat, 1024, task) for task in tasks)
    return [
        [chat.tokenizer.decode(s.sampled_ids).removesuffix("<|im_end|>") for s in imitate(chat, t)]
        for t in tasks
    ]


def run(model, folder, *overrides):
    options = [f"model.name={model}", f"run.dir={folder}", "device=cpu", "precision=fp32", "train.lr=1e-2"]
    assert launch(SFT, [*options, "train.schedule=constant", "train.batch_size=4", *overrides]) == 0
    return folder


def test_the_loss_is_that_of_the_assistants_tokens_and_their_stops(tiny, tmp_path):
    talk = [said("user", "a"), said("assistant", "bc"), said("user", "d"), said("assistant", "e", weight=0)]
    talk += [said("user", "f"), said("assistant", "g<|im_end|>")]
    folder = run(
        tiny(),
        tmp_path / "run",
        f"data.train={write(tmp_path, {'messages': talk})}",
        "data.holdout=0",
        "train.steps=1",
    )
    (chat, _), model = chat_of(tiny(), None), AutoModelForCausalLM.from_pretrained(tiny())
    parts = [
        own_logprobs(model, chat.render(talk[:i]), [*chat.encode(talk[i]["content"]), 2]) for i in (1, 5)
    ]
    assert metrics(folder)[0]["loss"] == pytest.approx(
        -sum(part.sum().item() for part in parts) / 15, rel=1e-5
    )


def test_it_learns_resumes_to_the_bit_and_keeps_the_lowest_loss(tiny, tmp_path, capsys):
    options = ["eval.every=2", "checkpoint.every=0", "eval.limit=8"]
    whole = run(tiny(), tmp_path / "whole", "train.steps=6", *options)
    run(tiny(), tmp_path / "parts", "train.steps=2", *options)
    parts = run(tiny(), tmp_path / "parts", "train.steps=6", *options)
    losses = [
        [line["eval_loss"] for line in metrics(folder) if "eval_loss" in line] for folder in (whole, parts)
    ]
    assert losses[0] == losses[1] == sorted(losses[0], reverse=True) and len(losses[0]) == 4
    assert [path.name for path in (whole / "checkpoints").iterdir()] == ["step-000006"]
    assert main(["report", str(whole)]) == main(["status", str(whole)]) == 0
    assert (
        "held-out loss" in capsys.readouterr().out
        and "Held-out loss fell" in (whole / "report.html").read_text()
    )


def test_a_stop_during_an_evaluation_on_ranks_saves_the_step(tiny, tmp_path, monkeypatch):
    broadcast = RankTrainer._broadcast

    async def stop_in_the_second_evaluation(trainer, value):
        await broadcast(trainer, value)
        if value[0] == "scores" and metrics(tmp_path):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(RankTrainer, "_broadcast", stop_in_the_second_evaluation)
    options = [f"model.name={tiny()}", f"run.dir={tmp_path}", "device=cpu", "compute.wrappers.trainer=venv"]
    options += ["train.batch_size=4", "train.steps=6", "eval.every=2", "eval.limit=8", "checkpoint.every=0"]
    assert launch(SFT, options) == 130
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "stopped"
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    assert "eval_loss" not in metrics(tmp_path)[-1]


def test_the_shapes_of_rows(tiny, tmp_path):
    turns = [
        {"user_prompt": f"p{n}", "assistant_response": f"r{n}", "valid_action": n != 1} for n in range(3)
    ]
    asked = said("assistant", None, tool_calls=[{"function": {"name": "add", "arguments": '{"a":1}'}}])
    file = write(
        tmp_path,
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"Prompt": "a", "Completion": "c"},
        {"per_instance": [{"outcome": "won", "transcript": turns}, {"outcome": "lost", "transcript": turns}]},
        {
            "messages": [said("user", "a"), asked, said("tool", "1"), said("assistant", "d")],
            "tools": json.dumps(TOOLS),
        },
    )
    called = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    assert replies(tiny(), file) == [["b"], ["c"], ["r0", "r2"], [called, "d"]]
    with pytest.raises(RunError, match="drops tools"):
        replies(tiny(), file, TEMPLATE)


@pytest.mark.parametrize("template", [THINKING, TEMPLATE])
def test_thinking_is_trained_though_the_template_drops_it_later(tiny, tmp_path, template):
    talk = [said("user", "a"), said("assistant", "b", reasoning_content="hm")] * 2
    for reply in replies(tiny(), write(tmp_path, {"messages": talk}), template)[0]:
        assert "".join(reply.split()) == "<think>hm</think>b"


def test_thinking_that_the_prompt_opens_is_closed_before_the_reply(tiny, tmp_path):
    asked = said("assistant", None, tool_calls=[{"name": "add", "arguments": {}}])
    file = write(
        tmp_path,
        {"messages": [said("user", "a"), asked, said("tool", "1"), said("assistant", "b")], "tools": TOOLS},
    )
    called = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    assert replies(tiny(), file, OPENING) == [[f"</think>\n\n{called}", "</think>\n\nb"]]


def test_a_runs_winning_episodes(tiny, tmp_path):
    folder = train(
        tiny(),
        tmp_path,
        "reward=tests.templates.test_sft.short",
        "rollout.max_new_tokens=200",
        "train.steps=2",
    )
    won = [e for group in groups(folder) for e in group["episodes"] if e["score"]["correct"]]
    assert 0 < len(won) < 16
    assert replies(tiny(), folder, None) == [[episode["response"]] for episode in won]


def short(task, episode):
    return float(episode.outcome == "finished")


@pytest.mark.parametrize(
    "row",
    [
        {"text": "a"},
        {"messages": [said("user", "a")]},
        {"messages": [said("assistant", "a")]},
        {"messages": [said("user", "a"), said("robot", "b")]},
        {"messages": "a"},
        {"messages": [said("user", "a"), said("assistant", None)]},
        {"messages": [said("user", 1), said("assistant", "b")]},
        {"messages": [said("user", "a"), said("assistant", "b")], "tools": [1]},
    ],
)
def test_a_row_that_is_no_conversation_is_named(tiny, tmp_path, row):
    with pytest.raises(RunError, match=r"line 2: the row is no conversation"):
        replies(tiny(), write(tmp_path, {"prompt": "a", "completion": "b"}, row))

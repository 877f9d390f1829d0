"""`rlvr eval`, and the statistics of an evaluation."""

import errno
import gzip
import itertools
import json
import os
import random
from statistics import fmean

import pytest

from rlvr import Episode, Score, Task
from rlvr.cli.main import main
from rlvr.data.sources import read_part
from rlvr.models.config import LoraConfig
from rlvr.models.fetch import Checkpoint, ModelFiles
from rlvr.runtime.trained_models import hold_checkpoint
from rlvr.tracking.accuracy import eval_metrics, interval, pass_at
from rlvr.types import Group
from tests.launching import groups, metrics, timeless, train
from tests.rewards.servers import serving

SMALL = ["device=cpu", "precision=fp32", "rollout.max_new_tokens=6", "reward=tests.launching.varied"]


def evaluate(model, folder, *overrides, status=0):
    assert main(["eval", "grpo", f"model.name={model}", f"run.dir={folder}", *SMALL, *overrides]) == status
    return folder


def group(*answers):
    scores = [Score(float(a == "5"), a == "5", parts={"best_by": -len(a)}) for a in answers]
    return Group(
        Task("?"), [Episode([], f"So \\boxed{{{a}}}.", score=s) for a, s in zip(answers, scores, strict=True)]
    )


def test_pass_at_k_is_the_mean_over_all_draws():
    for k, right in itertools.product(range(1, 7), range(7)):
        draws = itertools.combinations([True] * right + [False] * (6 - right), k)
        assert pass_at(k, 6, right) == pytest.approx(fmean(map(any, draws)))


def test_the_interval_is_wilsons_and_covers_the_truth_when_samples_agree():
    assert interval([[True]] * 8 + [[False]] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert interval([[True] * 16] * 8 + [[False] * 16] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    rng, covered = random.Random(0), []
    for _ in range(500):
        low, high = interval(
            [[rng.random() < p for _ in range(8)] for p in [rng.betavariate(0.3, 0.7) for _ in range(40)]]
        )
        covered.append(low <= 0.3 <= high)
    assert 0.92 < fmean(covered) < 0.98


def test_majority_and_best_by_hand():
    found = eval_metrics(
        [group("5", "5", "6", "77"), group("66", "66", "5", "77"), group("5", "5", "66", "66")]
    )
    expected = {"accuracy": 5 / 12, "pass@2": (5 / 6 + 1 / 2 + 5 / 6) / 3, "pass@4": 1}
    expected |= {"majority@4": (1 + 0 + 0.5) / 3, "best@4": (2 / 3 + 1 + 1) / 3}
    assert {name: found[f"eval_{name}"] for name in expected} == pytest.approx(expected)


def test_it_saves_resumes_after_a_torn_write_and_keeps_a_range(tiny, tmp_path, capsys):
    options = ["eval.limit=10", "eval.samples=4", "eval.concurrency=8", "eval.keep=[0.25,0.5]"]
    folder = evaluate(tiny(), tmp_path, *options)
    first, (line,), file = (
        timeless(groups(folder, "eval")),
        metrics(folder),
        folder / "episodes" / "eval.jsonl.gz",
    )
    rates = {g["task_id"]: fmean(e["score"]["correct"] for e in g["episodes"]) for g in first}
    assert len(rates) == 10 and line["eval_accuracy"] == pytest.approx(fmean(rates.values()))
    assert line["eval_accuracy_low"] < line["eval_pass@1"] < line["eval_pass@4"]
    assert "pass@4" in capsys.readouterr().out and not (folder / "final").exists()
    kept = read_part("data", {"file": str(folder / "kept.jsonl")}).tasks
    assert kept and {t.id: t.metadata["pass_rate"] for t in kept} == {
        i: r for i, r in rates.items() if 0.25 <= r <= 0.5
    }

    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    evaluate(tiny(), folder, *options)
    again = groups(folder, "eval")
    assert "Evaluating" in (shown := capsys.readouterr().out) and ": 10 tasks to go" not in shown
    assert sorted(g["draw"] for g in again) == list(range(10)) and timeless(again[:3]) == first[:3]
    assert metrics(folder)[0]["eval_accuracy"] == line["eval_accuracy"]
    evaluate(tiny(), folder, *options)
    assert ": 0 tasks to go" in capsys.readouterr().out and groups(folder, "eval") == again
    assert main(["status", str(folder)]) == main(["report", str(folder)]) == 0
    assert "10 tasks evaluated" in capsys.readouterr().out
    evaluate(tiny(), folder, *options, "eval.top_p=0.5", status=1)
    assert "holds another run or evaluation" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [0, 4])
def test_a_run_and_its_checkpoints_give_what_they_gave_in_training(tiny, tmp_path, lora, capsys):
    run = train(
        tiny(),
        tmp_path / "run",
        "eval.every=2",
        "checkpoint.keep_last=2",
        f"train.lora.rank={lora}",
        "train.lr=2e-2",
    )

    def logprobs(played):
        return [
            p
            for g in sorted(played, key=lambda g: g["draw"])
            for p in g["episodes"][0]["calls"][0]["logprobs"]
        ]

    for step, name in [(2, run / "checkpoints" / "step-000002"), (4, run)]:
        found = groups(evaluate(name, tmp_path / str(step), "eval.limit=4"), "eval")
        assert logprobs(found) == pytest.approx(
            logprobs(g for g in groups(run, "eval") if g["step"] == step), abs=1e-4
        )
    before = (run / "config.yaml").read_text()
    evaluate(tiny(), run, status=1)
    assert (run / "config.yaml").read_text() == before


def test_a_checkpoint_is_held_without_a_copy_or_else_read_in_place(tmp_path, monkeypatch, caplog):
    def other_disk(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    (saved := tmp_path / "trainer" / "critic").mkdir(parents=True)
    (file := saved.parent / ".metadata").write_text("whole")
    model = ModelFiles("step-000002", tmp_path, None, checkpoint=Checkpoint(saved.parent, LoraConfig()))
    (link,) = hold_checkpoint(model, tmp_path / "held").checkpoint.folder.iterdir()
    assert link != file and link.samefile(file) and not caplog.text

    monkeypatch.setattr(os, "link", other_disk)
    assert hold_checkpoint(model, tmp_path / "far") == model and not list((tmp_path / "far").iterdir())
    assert "cross-device" in caplog.text and "checkpoint.keep_last" in caplog.text


def test_an_endpoint_with_a_judge_that_picks_blind_and_failures_that_are_played_again(
    tmp_path, monkeypatch, capsys
):
    asked, down, answers = [], [True], itertools.cycle(["1", "2", "2"])

    def answer(path, body, headers):
        asked.append((body, headers["Authorization"]))
        text = body["messages"][-1]["content"]
        if body["model"] == "judge":
            reply = json.dumps({"explanation": "", "score": 4 * (json.loads(text)["proposed_answer"] == "1")})
        elif down and text == "q3":
            return 400, {"error": {"message": "no"}}
        else:
            reply = next(answers)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": reply}}
        return 200, {"choices": [choice]}

    (tmp_path / "q.jsonl").write_text(
        "\n".join(json.dumps({"question": f"q{n}", "answer": 1}) for n in range(4))
    )
    monkeypatch.setenv("RLVR_EVAL_API_KEY", "ours")
    with serving(answer) as url:
        options = [
            f"eval.url={url}/v1",
            f"data.eval={tmp_path / 'q.jsonl'}",
            "reward=exact",
            "eval.samples=3",
        ]
        options += ["eval.best_by=judge", "judge.model=judge", f"judge.url={url}/v1", "eval.concurrency=3"]
        evaluate("remote", tmp_path / "run", *options, status=1)
        assert "eval.url raised BadRequestError" in capsys.readouterr().err
        down.clear()
        (line,) = metrics(evaluate("remote", tmp_path / "run", *options))
    assert (line["eval_accuracy"], line["eval_majority@3"], line["eval_best@3"]) == (
        pytest.approx(1 / 3),
        0,
        1,
    )
    policy = [(body, key) for body, key in asked if body["model"] == "remote"]
    assert len(policy) == 15 and {key for _, key in policy} == {"Bearer ours"}
    assert not any("ground_truth" in body["messages"][-1]["content"] for body, _ in asked)
    assert b"ours" not in gzip.decompress((tmp_path / "run" / "episodes" / "eval.jsonl.gz").read_bytes())


def odd_one_out(task, episode):
    return 1 / (task.prompt != "q1")


def test_one_task_that_always_fails_does_not_stop_a_resume(tiny, tmp_path):
    (tmp_path / "q.jsonl").write_text(
        "\n".join(json.dumps({"question": f"q{n}", "answer": 1}) for n in range(4))
    )
    options = [
        f"data.eval={tmp_path / 'q.jsonl'}",
        "reward=tests.runtime.test_standalone_eval.odd_one_out",
        "grading.retries=0",
    ]
    for _ in range(2):
        (line,) = metrics(evaluate(tiny(), tmp_path / "run", *options))
        assert (line["eval_episodes"], line["eval_unscored_episodes"]) == (3, 1)


def column(task, episode, place):
    return episode.response.split()[place].count("+")


def test_the_hybrid_choice_takes_the_tests_leaders_among_the_verifiers_half(tmp_path, capsys):
    replies = ["++++++ - +++", "+++++ + +", "++++ + ++", "+++ +++ +++", "++ - -", "+ - -"]
    (tmp_path / "r.jsonl").write_text(
        "\n".join(json.dumps({"prompt": "p", "response": r, "reference": "x"}) for r in replies)
    )
    verifier, *tests = (
        f"{{_target_: tests.runtime.test_standalone_eval.column, place: {n}}}" for n in range(3)
    )
    hybrid = f"{{_target_: hybrid, verifier: {verifier}, tests: [{', '.join(tests)}]}}"
    assert main(["score", str(tmp_path / "r.jsonl"), "--reward", hybrid]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()[:6]] == [
        0,
        0,
        1,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["nothing"], "There is no template nothing"),
        (["sft"], "a supervised template has no rewards"),
        (["grpo", "eval.keep=[0.9,0.1]"], "lowest and the highest"),
        (["grpo", "eval.best_by=exact"], "needs samples to choose from"),
    ],
)
def test_refusals(arguments, expected, capsys):
    assert main(["eval", *arguments]) == 1 and expected in capsys.readouterr().err

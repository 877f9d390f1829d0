import json

import pytest

from rlvr import Task
from rlvr.data.config import DataConfig
from rlvr.data.splits import load_splits
from rlvr.data.stream import TaskStream
from tests.launching import groups, metrics, train


def write(path, questions):
    path.write_text("".join(json.dumps({"question": q, "answer": 1}) + "\n" for q in questions))
    return str(path)


def test_gsm8k_as_it_is(gsm8k):
    splits = load_splits(DataConfig(train=str(gsm8k / "train.jsonl")), "")
    assert (len(splits.train), len(splits.eval)) == (7099, 374)
    assert (splits.train[0].prompt[:12], splits.train[0].reference) == ("Natalia sold", "72")


def test_duplicates_never_straddle_the_holdout(tmp_path, warnings_log):
    splits = load_splits(DataConfig(train=write(tmp_path / "f", "abcd" * 100), holdout=0.25), "")
    assert (len(splits.train), len(splits.eval)) == (300, 1)
    assert splits.eval[0] not in splits.train
    assert "396 of 400 tasks are duplicates" in warnings_log()


def test_a_given_evaluation_set_is_never_trained_on(tmp_path, warnings_log):
    splits = load_splits(
        DataConfig(
            train=write(tmp_path / "a", ["a", "b", "c\xa0e\u0301 "]), eval=write(tmp_path / "b", ["c é", "d"])
        ),
        "",
    )
    assert [[task.prompt for task in tasks] for tasks in (splits.train, splits.eval)] == [
        ["a", "b"],
        ["c é", "d"],
    ]
    assert "1 training tasks are also in the evaluation set" in warnings_log()


def test_a_data_set_repository_with_its_own_evaluation_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    write(repository / "train.jsonl", "abc")
    write(repository / "test.jsonl", "d")
    splits = load_splits(DataConfig(train={"hub": str(repository), "eval_split": "test"}), "")
    assert (len(splits.train), list(splits.eval)) == (3, [Task("d", "1", {"answer": 1})])


@pytest.mark.parametrize("trained", [[0, 1, 2], [0, 2, 5]])
def test_tasks_generated_ahead_are_trained_exactly_once_after_a_resume(trained):
    tasks = [Task(str(i)) for i in range(12)]
    stream = TaskStream(tasks, 0)
    ahead = stream.take(6)
    stream.consume(trained)
    resumed = TaskStream(tasks, 0, json.loads(json.dumps(stream.state())))
    first = [ahead[draw] for draw in trained] + list(resumed.take(9).values())
    second = list(resumed.take(12).values())
    assert sorted(first, key=tasks.index) == sorted(second, key=tasks.index) == tasks
    assert first != second


def test_the_holdout_follows_its_own_seed_and_not_the_order_of_rows(tmp_path):
    def held(questions, seed):
        config = DataConfig(train=write(tmp_path / "f", questions), holdout=0.2, holdout_seed=seed)
        return set(load_splits(config, "").eval.ids)

    questions = list(map(str, range(100)))
    assert held(questions, 1) == held(questions[::-1], 1) != held(questions, 2)


def test_a_weighted_mix_of_slices(tmp_path):
    mix = [
        {"file": write(tmp_path / "a", "abcdef"), "skip": 1, "limit": 3, "weight": 3, "data_source": "first"},
        {"file": write(tmp_path / "b", "uvwxyz"), "weight": 1},
    ]
    splits = load_splits(DataConfig(train=mix, holdout=0), "")
    drawn = TaskStream(splits.train, 0, None, splits.shares).take(24).values()
    assert sorted(task.prompt for task in drawn) == sorted("bcd" * 6 + "uvwxyz")
    assert all((task.metadata.get("data_source") == "first") == (task.prompt in "bcd") for task in drawn)


def test_named_evaluation_sets_have_their_own_sampling(tiny, tmp_path):
    data = write(tmp_path / "f", "abc")
    sets = f"{{long: {{data: {data}, samples: 4, temperature: 1, max_new_tokens: 20, limit: 2}}, "
    sets += f"narrow: {{data: {data}, samples: 2, temperature: 1, top_p: 0.001}}, greedy: {{data: {data}}}}}"
    run = train(tiny(), tmp_path / "run", f"eval.sets={sets}", "train.steps=1")
    sampled = {}
    for group in groups(run, "eval"):
        if not group["step"]:
            sampled.setdefault(group.get("set"), []).extend(
                tuple(e["calls"][0]["sampled_ids"]) for e in group["episodes"]
            )
    assert len(set(sampled["long"])) == 8 and max(map(len, sampled["long"])) == 20
    assert sampled["narrow"][::2] == sampled["narrow"][1::2] == sampled["greedy"]
    for line in metrics(run):
        assert (line["eval_episodes"], line["eval/long/episodes"], line["eval/greedy/episodes"]) == (4, 8, 3)

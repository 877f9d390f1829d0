"""Training and evaluation sets, and the order in which training tasks are drawn."""

import json
import pickle

import pytest

from rlvr import Task
from rlvr.data.config import DataConfig
from rlvr.data.splits import load_splits
from rlvr.data.stream import TaskStream
from tests.launching import groups, metrics, train


def write(path, questions):
    lines = [json.dumps({"question": question, "answer": 1}) + "\n" for question in questions]
    path.write_text("".join(lines))
    return str(path)


def test_gsm8k_as_it_is(gsm8k):
    splits = load_splits(DataConfig(train=str(gsm8k / "train.jsonl")), "")
    assert (len(splits.train), len(splits.eval)) == (7099, 374)
    assert splits.train[0].prompt.startswith("Natalia sold")
    assert splits.train[0].reference == "72"


def test_duplicates_never_straddle_the_holdout(tmp_path, warnings_log):
    splits = load_splits(DataConfig(train=write(tmp_path / "f", "abcd" * 100), holdout=0.25), "")
    assert (len(splits.train), len(splits.eval)) == (300, 1)
    assert splits.eval[0] not in splits.train
    assert "396 of 400 tasks are duplicates" in warnings_log()


def test_a_given_evaluation_set_is_never_trained_on(tmp_path, warnings_log):
    # The third prompt differs from "c é" only in ways that nobody sees.
    train_file = write(tmp_path / "a", ["a", "b", "c\xa0e\u0301 "])
    eval_file = write(tmp_path / "b", ["c é", "d"])

    splits = load_splits(DataConfig(train=train_file, eval=eval_file), "")
    assert [task.prompt for task in splits.train] == ["a", "b"]
    assert [task.prompt for task in splits.eval] == ["c é", "d"]
    assert "1 training tasks are also in the evaluation set" in warnings_log()


def mazes(start=0, stop=40):
    for number in range(start, stop):
        yield Task("Find the way out.", "exit", {"maze": number})


def test_tasks_that_differ_only_in_metadata_are_split_by_it(warnings_log):
    source = {"_target_": "tests.data.test_splits.mazes"}
    splits = load_splits(DataConfig(train=source), "")
    assert (len(splits.train), len(splits.eval)) == (38, 2)
    assert sorted(task.metadata["maze"] for task in splits.everything) == list(range(40))
    assert not warnings_log()
    assert len(set(splits.everything.ids)) == 40

    task = splits.train[0]
    assert task in list(mazes())
    assert vars(task).keys() == {"prompt", "reference", "metadata"}
    task.metadata["visited"] = True
    assert pickle.loads(pickle.dumps(task)).id == task.id == splits.train.ids[0]
    # A stored run's stream of tasks is known by these.
    assert splits.train.prompt_ids == [Task("Find the way out.").id] * 38

    assert len(load_splits(DataConfig(train=source, eval=source | {"stop": 1}), "").train) == 39
    splits = load_splits(DataConfig(train=source, eval=source | {"start": 37, "stop": 50}), "")
    assert [task.metadata["maze"] for task in splits.train] == list(range(37))
    assert "3 training tasks are also in the evaluation set" in warnings_log()


def test_the_same_question_with_other_metadata_is_still_an_overlap(tmp_path):
    (tmp_path / "eval").write_text('{"question": "a", "answer": 1, "level": 5}')
    splits = load_splits(DataConfig(train=write(tmp_path / "train", "ab"), eval=str(tmp_path / "eval")), "")
    assert [task.prompt for task in splits.train] == ["b"]


@pytest.mark.parametrize("ending", [",Total,9", "Grand total:,,=SUM(C2:C3)\n,Average,4.5"])
def test_the_totals_under_a_table_are_no_tasks(tmp_path, warnings_log, ending):
    rows = "id,question,answer\n,sum,4\n,Total,1\n2,Total of 2 and 2?,4\n"
    (tmp_path / "f.csv").write_text(rows + ending)
    splits = load_splits(DataConfig(train=str(tmp_path / "f.csv"), holdout=0), "")
    assert [task.prompt for task in splits.train] == ["sum", "Total", "Total of 2 and 2?"]
    assert "f.csv, line 5 looks like a total" in warnings_log()


def test_a_data_set_repository_with_its_own_evaluation_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    repository = tmp_path / "repository"
    repository.mkdir()
    write(repository / "train.jsonl", "abc")
    write(repository / "test.jsonl", "d")
    splits = load_splits(DataConfig(train={"hub": str(repository), "eval_split": "test"}), "")
    assert len(splits.train) == 3
    assert list(splits.eval) == [Task("d", "1", {"answer": 1})]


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
    def held_out(questions, seed):
        config = DataConfig(train=write(tmp_path / "f", questions), holdout=0.2, holdout_seed=seed)
        return set(load_splits(config, "").eval.ids)

    questions = [str(number) for number in range(100)]
    assert held_out(questions, seed=1) == held_out(questions[::-1], seed=1)
    assert held_out(questions, seed=1) != held_out(questions, seed=2)


def test_a_weighted_mix_of_slices(tmp_path):
    mix = [
        {"file": write(tmp_path / "a", "abcdef"), "skip": 1, "limit": 3, "weight": 3, "data_source": "first"},
        {"file": write(tmp_path / "b", "uvwxyz"), "weight": 1},
    ]
    splits = load_splits(DataConfig(train=mix, holdout=0), "")
    drawn = TaskStream(splits.train, 0, None, splits.shares).take(24).values()
    assert sorted(task.prompt for task in drawn) == sorted("bcd" * 6 + "uvwxyz")
    for task in drawn:
        assert task.metadata.get("data_source") == ("first" if task.prompt in "bcd" else None)


def test_named_evaluation_sets_have_their_own_sampling(tiny, tmp_path):
    data = write(tmp_path / "f", "abc")
    long = f"{{data: {data}, samples: 4, temperature: 1, max_new_tokens: 20, limit: 2}}"
    narrow = f"{{data: {data}, samples: 2, temperature: 1, top_p: 0.001}}"
    greedy = f"{{data: {data}}}"
    sets = f"{{long: {long}, narrow: {narrow}, greedy: {greedy}}}"
    run = train(tiny(), tmp_path / "run", f"eval.sets={sets}", "train.steps=1")

    sampled = {}
    for group in groups(run, "eval"):
        if group["step"] == 0:
            replies = [tuple(episode["calls"][0]["sampled_ids"]) for episode in group["episodes"]]
            sampled.setdefault(group.get("set"), []).extend(replies)

    assert len(set(sampled["long"])) == 8
    assert max(len(reply) for reply in sampled["long"]) == 20
    assert sampled["narrow"][::2] == sampled["narrow"][1::2] == sampled["greedy"]
    for line in metrics(run):
        assert line["eval_episodes"] == 4
        assert line["eval/long/episodes"] == 8
        assert line["eval/greedy/episodes"] == 3

import json

import pytest

from rlvr import Task
from rlvr.data.config import DataConfig
from rlvr.data.sources import read_source
from rlvr.data.splits import load_splits
from rlvr.data.stream import TaskStream
from rlvr.errors import RunError

ROW = '{"question": "Caf\u00e9\u2028?", "answer": "2 * 540\\n#### 1,080"}'


def write(path, questions):
    path.write_text("".join(json.dumps({"question": q, "answer": 1}) + "\n" for q in questions))
    return str(path)


def test_gsm8k_as_it_is(gsm8k):
    splits = load_splits(DataConfig(train=str(gsm8k / "train.jsonl")), "")
    assert (len(splits.train), len(splits.eval)) == (7099, 374)
    assert (splits.train[0].prompt[:12], splits.train[0].reference) == ("Natalia sold", "72")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(ROW, "utf-8-sig"), (f"\r\n{ROW}\r\n\r\n", "utf-16"), (ROW.replace("question", "Question"), "utf-8")],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    (task,) = read_source("data.train", str(tmp_path / "f"), "")
    assert (task.prompt, task.reference) == ("Caf\u00e9\u2028?", "1,080")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "has no tasks"),
        (ROW.encode() + b'\n\n{"question": ', "line 3 is not JSON"),
        (b"[1]", "line 1 is not a JSON object"),
        (b'{"text": "a", "answer": 1}', "line 1 has no prompt"),
        (b'{"question": "a", "answer": "so\\n#### "}', "line 1 has no reference"),
        (b'{"question": "\xe9", "answer": 1}', "not UTF-8"),
        (b"[" * 100_000, "line 1 is not JSON"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, expected):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(RunError, match=expected):
        read_source("data.train", str(tmp_path / "f"), "")


def test_duplicates_never_straddle_the_holdout(tmp_path):
    splits = load_splits(DataConfig(train=write(tmp_path / "f", "abcd" * 100), holdout=0.25), "")
    assert (len(splits.train), len(splits.eval)) == (300, 1)
    assert splits.eval[0] not in splits.train


def test_a_given_evaluation_set_is_never_trained_on(tmp_path, warnings_log):
    splits = load_splits(DataConfig(train=write(tmp_path / "a", "abc"), eval=write(tmp_path / "b", "cd")), "")
    assert [[task.prompt for task in tasks] for tasks in (splits.train, splits.eval)] == [
        ["a", "b"],
        ["c", "d"],
    ]
    assert "1 training tasks are also in the evaluation set" in warnings_log()


def test_a_data_set_repository_with_its_own_evaluation_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    write(repository / "train.jsonl", "abc")
    write(repository / "test.jsonl", "d")
    splits = load_splits(DataConfig(train={"hub": str(repository), "eval_split": "test"}), "")
    assert (len(splits.train), splits.eval) == (3, [Task("d", 1)])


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

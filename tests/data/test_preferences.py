"""Pairs and labelled answers, in the formats of published data sets and from earlier runs."""

import json

import pytest

from rlvr.data.config import DataConfig
from rlvr.data.demonstrations import is_trained
from rlvr.data.sources import read_part
from rlvr.data.splits import load_splits
from rlvr.errors import RunError
from rlvr.tracking.records import Records
from rlvr.types import Call, Episode, Group, Score, Task


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read(folder, rows, form="pairs"):
    """Return each example's prompt, and the side, the label and the trained text of its conversations."""
    file = folder / "rows.jsonl"
    file.write_text("\n".join(json.dumps(row) for row in rows))

    examples = []
    for task in read_part("data.train", {"file": str(file)}, form=form).tasks:
        answers = [summary_of(conversation) for conversation in task.reference]
        examples.append((task.messages[-1]["content"], answers))
    return examples


def summary_of(conversation):
    trained = [message["content"] for message in conversation["messages"] if is_trained(message)]
    return conversation["side"], conversation["label"], trained


HH = "\n\nHuman: Q\n\nAssistant: Well?\n\nHuman: Go on.\n\nAssistant: "
SAFE = {
    "prompt": "Q",
    "response_0": "no",
    "response_1": "yes",
    "better_response_id": 1,
    "safer_response_id": 0,
    "is_response_0_safe": True,
    "is_response_1_safe": "False",
}
PAIRS = [
    {"prompt": "Q", "chosen": "yes", "rejected": "no"},
    {"Question": "Q", "system": "Be kind.", "Chosen": "yes", "Rejected": "no"},
    {"prompt": [user("Q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
    {"prompt": "Q", "chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]},
    {"chosen": HH + "yes", "rejected": HH + "no"},
    {"prompt": HH.rstrip(), "chosen": "yes", "rejected": "no"},
    {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    SAFE,
    {"input": "Q", "chosen": json.dumps([assistant("yes")]), "rejected": json.dumps(assistant("no"))},
]


@pytest.mark.parametrize("row", PAIRS)
def test_each_format_gives_the_same_pair_and_two_labelled_answers(tmp_path, row):
    assert read(tmp_path, [row]) == [("Q", [(0, 1, ["yes"]), (1, -1, ["no"])])]
    assert read(tmp_path, [row], "labels") == [("Q", [(0, 1, ["yes"])]), ("Q", [(0, -1, ["no"])])]


def test_columns_are_named_as_for_rl(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"Frage": "Q", "gold": {"value": "A"}, "label": True}))
    source = {"file": str(file), "columns": {"prompt": "frage", "reference": "gold.value"}}
    (task,) = read_part("data.train", source, form="labels").tasks
    assert [message["content"] for message in task.reference[0]["messages"]] == ["Q", "A"]


def test_labelled_answers(tmp_path):
    rows = [
        {"messages": [user("Q"), assistant("Well?"), user("Go on."), assistant("yes")], "label": True},
        {"prompt": "Q", "completion": "no", "label": "false"},
    ]
    assert read(tmp_path, rows, "labels") == [("Q", [(0, 1, ["yes"])]), ("Q", [(0, -1, ["no"])])]


def test_kto_holds_out_both_answers_to_a_prompt(tmp_path):
    file = tmp_path / "rows.csv"
    pairs = "".join(f"Add.,{number},yes,no\n" for number in range(40))
    file.write_text(f"instruction,input,chosen,rejected\n{pairs}Q,,,\n")

    splits = load_splits(DataConfig(train=str(file), holdout=0.25), "", form="labels")
    assert sorted(task.reference[0]["label"] for task in splits.eval) == [-1] * 10 + [1] * 10
    assert len(splits.train) == 60
    assert splits.train[0].messages[0]["content"].startswith("Add.\n\n")


def test_for_a_cost_model_the_less_safe_answer_is_the_higher(tmp_path):
    assert read(tmp_path, [SAFE], "costs") == [("Q", [(0, 1, ["yes"]), (1, -1, ["no"])])]


def test_a_run_gives_its_best_finished_episode_and_its_worst(tmp_path, warnings_log):
    def episode(text, reward, outcome="finished"):
        call = Call([user("Q")], text, [1], [2], [0.0], [0], False, assistant(text))
        return Episode([call], text, outcome, score=Score(reward, reward > 0))

    mixed = [episode("so-so", 0.5), episode("yes", 1), episode("cut", 2, "truncated"), episode("no", 0)]
    (tmp_path / "run.json").write_text("{}")
    all_alike = [episode("so-so", 0.5)] * 3
    Records(tmp_path, {}).add_groups("train", 1, [Group(Task("Q"), mixed), Group(Task("Q"), all_alike)])

    def labelled_replies(form):
        examples = []
        for task in read_part("data.train", {"file": str(tmp_path)}, form=form).tasks:
            examples.append([(side["messages"][-1]["content"], side["label"]) for side in task.reference])
        return examples

    assert labelled_replies("pairs") == [[("yes", 1), ("no", -1)]]
    assert "1 row(s) have no better and worse" in warnings_log()
    assert labelled_replies("labels")[:4] == [[("so-so", 1)], [("yes", 1)], [("cut", -1)], [("no", -1)]]


def test_identical_and_empty_pairs_are_counted(tmp_path, warnings_log):
    good = PAIRS[0]
    identical = [good | {"rejected": "yes"}, {"chosen": HH + "a", "rejected": HH + "a"}]
    empty = [
        good | {"rejected": " "},
        good | {"chosen": None},
        good | {"chosen": []},
        SAFE | {"response_0": None},
        {"chosen": HH + "a"},
    ]

    assert len(read(tmp_path, [good, *identical, *empty])) == 1
    assert "2 row(s) have identical answers" in warnings_log()
    assert "5 row(s) have an empty" in warnings_log()
    with pytest.raises(RunError, match="has no preferences"):
        read(tmp_path, identical + empty)


@pytest.mark.parametrize(
    ("row", "form", "expected"),
    [
        ({"prompt": "Q", "answer": "yes"}, "pairs", "it has no 'chosen'"),
        ({"chosen": "yes", "rejected": "no"}, "pairs", "it needs a prompt"),
        ({"prompt": "Q", "completion": "yes", "label": "maybe"}, "labels", "neither true nor false"),
        (SAFE | {"better_response_id": 2}, "pairs", "neither response 0 nor"),
        (PAIRS[0], "costs", "it has no 'safer_response_id'"),
    ],
)
def test_a_row_that_is_no_preference_is_refused_with_its_place(tmp_path, row, form, expected):
    with pytest.raises(RunError, match=f"line 1: the row is no preference .*{expected}.*Write it as"):
        read(tmp_path, [row], form)

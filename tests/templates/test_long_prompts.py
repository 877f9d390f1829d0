import json
import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from rlvr import Episode
from rlvr.data.generators.multi_hop import keychain
from rlvr.data.sources import read_part
from rlvr.errors import RunError
from rlvr.rewards.verifiers import text as rewards
from tests.templates.chains import follow, without_records


def row(number, words=30):
    context = [
        [f"Town {number}-{i}", [f"Fact {number}-{i} holds.", " It has" + " more" * words]] for i in range(5)
    ]
    facts = [[f"Town {number}-1", 0], [f"Town {number}-3", 1]]
    question = f'Who said "why\\{number}" in Zürich?'
    return {"question": question, "answer": f"A{number}", "context": context, "supporting_facts": facts}


def write(folder, rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def make(tiny, tmp_path):
    """Generate from 30 made-up rows, with a token for each byte."""
    defaults = {"source": write(tmp_path, map(row, range(30))), "tokens": 3000, "tokenizer": str(tiny())}
    return lambda name, **keys: list(read_part("data.train", {"_target_": name} | defaults | keys).tasks)


@pytest.fixture
def corpus(real, tmp_path):
    """The real files, each question's answer and supporting texts, and a tokenizer trained on them."""
    files = [real("hotpotqa_100.json"), real("musique_100.json")]
    hotpot, musique = (json.loads(file.read_text()) for file in files)
    truth = [(r, ["".join(s) for t, s in r["context"] if t in dict(r["supporting_facts"])]) for r in hotpot]
    truth += [(r, [p["paragraph_text"] for p in r["paragraphs"] if p["is_supporting"]]) for r in musique]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=8000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([p["paragraph_text"] for r in musique for p in r["paragraphs"]], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return {"source": list(map(str, files)), "tokenizer": str(tmp_path)}, truth, tokenizer


@pytest.mark.parametrize(
    ("tokens", "measured_every"), [(16384, 25), pytest.param(131072, 250, marks=pytest.mark.long)]
)
def test_a_follower_reaches_the_true_question_in_1000_items(corpus, tokens, measured_every):
    keys, truth, tokenizer = corpus
    source = {"mix": [{"file": file} for file in keys["source"]]}
    seen = set()
    for number, task in enumerate(keychain("data", source, tokens, keys["tokenizer"], count=1000)):
        original, supporting = truth[number % 200]
        question, hops, records = follow(task.prompt)
        assert (question, hops, len(records)) == (original["question"].strip(), 4, tokens // 64)
        assert list(records.values()).count(question) == 1
        assert original["answer"] in (task.reference, task.reference[0])
        numbers = [int(key, 16) for key in records]
        assert seen.isdisjoint(numbers)
        seen.update(numbers)
        text = without_records(task.prompt).replace(" ", "")
        assert all(squeezed(passage, text) for passage in supporting)
        if number % measured_every == 0:
            assert 0.9 * tokens <= len(tokenizer.encode(task.prompt)) <= tokens
    assert number == 999


def squeezed(passage, text):
    return passage.strip().replace(" ", "") in text or "".join(passage.split()) in text


@pytest.mark.parametrize("name", ["keychain", "multi_hop", "needles"])
def test_tasks_are_seeded_and_within_their_budget(make, name):
    tasks = make(name, count=40)
    assert tasks == make(name, count=40) and tasks[:30] == make(name, count=30)
    assert len({task.id for task in tasks + make(name, count=40, seed=1)}) == 80
    assert all(2700 < len(task.prompt.encode()) <= 3000 for task in tasks)
    assert {task.metadata["data_source"] for task in tasks} == {name}


def test_a_small_count_is_a_sample_of_the_questions(make):
    references = {task.reference for task in make("multi_hop", count=10)}
    assert len(references) == 10 and references != {f"A{number}" for number in range(10)}


def test_a_tight_budget_keeps_the_supporting_passages_and_no_others(make):
    for number, task in enumerate(make("multi_hop", tokens=500)):
        assert sorted(re.findall(r"Fact (\S+)", task.prompt)) == [f"{number}-1", f"{number}-3"]
        assert task.prompt.endswith(row(number)["question"]) and task.reference == f"A{number}"


def test_the_chains_take_other_shapes_and_the_question_appears_once(make):
    for number, task in enumerate(make("keychain", chains=3, hops=2, key_digits=32)):
        question, hops, records = follow(task.prompt)
        assert (question, hops, len(records)) == (row(number)["question"], 2, 6)
        assert set(map(len, records)) == {32} and task.prompt.count(f"why\\\\{number}\\") == 1


def test_the_hubs_shape_gives_the_same_tasks(make, tmp_path):
    expected, rows = make("keychain"), list(map(row, range(30)))
    for r in rows:
        r["context"] = dict(zip(["title", "sentences"], zip(*r["context"], strict=True), strict=True))
        r["supporting_facts"] = {"title": [title for title, _ in r["supporting_facts"]], "sent_id": [0, 1]}
    assert make("keychain", source=write(tmp_path, rows)) == expected


def test_questions_that_are_too_long_or_unanswerable_are_counted(make, tmp_path, warnings_log):
    rows = [*map(row, range(28)), row(28, words=400), row(29) | {"answerable": False}]
    rows.append(row(30) | {"supporting_facts": [["Town 30-1", 0], ["Elsewhere", 0]]})
    assert len(make("keychain", source=write(tmp_path, rows))) == 28
    assert "2 of 31 questions lack an answer" in warnings_log() and "in 1 of 29 tasks" in warnings_log()


@pytest.mark.parametrize(("keys", "values", "queries"), [(1, 1, 1), (4, 1, 1), (1, 4, 1), (4, 2, 3)])
def test_the_reference_is_every_needle_that_is_asked_for(make, keys, values, queries):
    for task in make("needles", source=None, count=20, keys=keys, values=values, queries=queries):
        context, _, question = task.prompt.rpartition("\n")
        hidden = re.findall(r"The code of the (\w+ \w+) is (\d{7})\.", context)
        found = [code for name, code in hidden if name in question]
        assert len(set(hidden)) == keys * values and len(found) == queries * values
        assert sorted(found) == sorted(task.reference)
        for answer, reward in [(found, 1), (found[1:], 0), ([*found, "1234567"], 0)]:
            assert rewards.needles(task, Episode(response=", ".join(answer))).reward == reward


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("keychain", {"tokens": 300}, "no room for the supporting passages. Raise data.train.tokens"),
        ("multi_hop", {"tokens": 100000}, "too little text"),
        ("keychain", {"chain": 3}, "data.train.chain is not a key of keychain"),
        ("keychain", {"tokens": "16K"}, "data.train.tokens='16K'"),
        ("keychain", {"tokenizer": "/nowhere"}, "data.train.tokenizer: cannot read"),
        ("keychain", {"source": {"_target_": "needles"}}, "give files or hub data sets"),
        ("needles", {"queries": 2}, "Raise data.train.keys"),
        ("needles", {"keys": 100, "digits": 2}, "Raise data.train.digits"),
        ("needles", {"tokens": 50}, "Raise data.train.tokens"),
        ("key_chain", {}, "one of: keychain, multi_hop, needles"),
    ],
)
def test_bad_keys_are_refused(make, name, keys, message):
    with pytest.raises(RunError, match=message):
        make(name, **keys)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"question": "?", "answer": "1"}, "not in the shape"),
        (row(1) | {"supporting_facts": []}, "supporting"),
    ],
)
def test_a_bad_row_is_named(make, tmp_path, bad, message):
    with pytest.raises(RunError, match=f"line 2: .*{message}"):
        make("multi_hop", source=write(tmp_path, [row(0), bad]))

import json

import pytest

from tests.rewards.grading import grade, mistakes

IN_WORDS = ["exact", "f1", "substring", "two_way_substring"]


@pytest.mark.parametrize("reward", [*IN_WORDS, "needles"])
def test_hedges_and_empty_answers_earn_nothing(reward):
    replies = ["", "the", r"\boxed{the}", r"\boxed{}", ".", "a", "o", "<think>The Hague", "Not The Hague"]
    replies += ["The Hague or Paris", r"\boxed{Paris} or \boxed{The Hague}", "The answer is maybe The Hague."]
    replies += ["It wasn't The Hague", "Rome, Oslo, Bern, The Hague"]
    if reward != "needles":
        replies += [r"\boxed{The Hague} or Paris", "Answer: The Hague. Or maybe Paris."]
        replies += ["Paris, The Hague, Rome", r"\boxed{Paris} \boxed{The Hague}", "Paris / The Hague"]
    assert not mistakes(reward, [(reply, "The Hague", 0) for reply in replies])


@pytest.mark.parametrize("reward", IN_WORDS)
def test_a_list_of_candidates_earns_nothing_however_it_is_written(reward):
    separators = [" ", ". ", "? ", " - ", " & ", " + ", " \N{BULLET} ", "\N{IDEOGRAPHIC COMMA}"]
    lists = [separator.join(["Rome", "Paris", "Oslo", "Bern"]) for separator in separators]
    lists += ["It is Rome Paris Oslo Bern.", r"\boxed{Rome Paris Oslo Bern}"]
    assert not mistakes(reward, [(reply, "Paris", 0) for reply in lists])


def test_a_full_name_or_a_remark_is_no_list():
    cases = [("It was Franklin Delano Roosevelt.", "Roosevelt", 1), ("Dr. J. R. Smith", "Smith", 1)]
    cases += [("Paris - the capital", "Paris", 1), ("Paris. It is on the Seine.", "Paris", 1)]
    assert not mistakes("substring", cases)


@pytest.mark.parametrize("reward", IN_WORDS)
def test_the_ways_to_state_an_answer(reward):
    replies = [
        "hague.",
        r"So: \boxed{\text{The Hague}}",
        "<think>Rome?</think>The Hague",
        "Let me see.\nThe Hague",
    ]
    replies += ["The answer is The Hague, not Rome.", "\\boxed{The Hague}\nActually, since 1588."]
    replies += ["It is not Rome. The answer is: **The Hague**.", "<answer>the hague</answer>"]
    assert not mistakes(reward, [(reply, ["Den Haag", "The Hague"], 1) for reply in replies])


@pytest.mark.parametrize("reward", IN_WORDS)
def test_every_real_answer_is_accepted(real, reward):
    rows = [
        row for name in ("hotpotqa", "musique") for row in json.loads(real(f"{name}_100.json").read_text())
    ]
    forms = [r"\boxed{@}", "@", "<answer>@</answer>", "The answer is @."]
    assert not mistakes(
        reward, [(f.replace("@", row["answer"]), row["answer"], 1) for row in rows for f in forms]
    )


@pytest.mark.parametrize(
    ("response", "reference", "rewards"),
    [
        ("Stanley Hall", "G. Stanley Hall", [0, 0.8, 0, 1]),
        ("He was born in Ulm", "Ulm", [0, 1 / 3, 1, 1]),
        ("Ulmer", "Ulm", [0, 0, 0, 0]),
        ("of", "Bank of Italy", [0, 0, 0, 0]),
        ("1,080", 1080, [1, 1, 1, 1]),
        ("-5", "5", [0, 0, 0, 0]),
        ("3.5", "35", [0, 0, 0, 0]),
        ("yes and no", "yes", [0, 0, 0, 0]),
        ("yes no", "yes", [0, 0, 0, 0]),
        ("I have no idea.", "no", [0, 0, 0, 0]),
        ("1992 1993 1994", "1993", [0, 0, 0, 0]),
        (".5", "5", [0, 0, 0, 0]),
        ("दिन", "दान", [0, 0, 0, 0]),
        ("Vitamin", "Vitamin A", [0, 2 / 3, 0, 0]),
        ("Answer: Prof. Plum", "Prof. Plum", [1, 1, 1, 1]),
        ("A", "A", [1, 1, 1, 1]),
        ("Truth or Consequences", "Truth or Consequences", [1, 1, 1, 1]),
    ],
)
def test_what_tells_them_apart(response, reference, rewards):
    assert [grade(name, [(response, reference)])[0].reward for name in IN_WORDS] == pytest.approx(rewards)


def test_a_part_of_the_reference_must_name_what_the_whole_does():
    enough = {
        "Marie Curie": ["Curie"],
        "Orange River": ["It is the Orange River."],
        "University of Otago": ["Otago"],
        "Pacific Ocean": ["the Pacific"],
        "Ulm, Germany": ["Ulm"],
        "Martin Luther King Jr.": ["Martin Luther King"],
        "United States of America": ["United States"],
        "42 episodes": ["42"],
        "King Henry VIII": ["Henry VIII"],
    }
    too_little = {
        "University of Otago": ["University", "University of"],
        "Orange River": ["The answer is river."],
        "New South Wales": ["New", "New South", "Wales", "South Wales"],
        "14 March 1879": ["14", "March", "1879", "14 March", "March 1879"],
        "March 14, 1879": ["March 14", "1879"],
        "Marie Curie": ["Marie"],
        "Ulm, Germany": ["Germany"],
        "Apollo 11": ["Apollo", "11"],
        "King Henry VIII": ["King", "Henry", "VIII"],
        "Stephen King": ["Stephen"],
        "3 million people": ["3", "people"],
        "lead singer": ["singer"],
        "Gone with the Wind": ["Wind"],
        "Ann, Bob and Eve": ["Ann", "Eve"],
    }
    cases = [(part, whole, 1) for whole, parts in enough.items() for part in parts]
    cases += [(part, whole, 0) for whole, parts in too_little.items() for part in parts]
    assert not mistakes("two_way_substring", cases)


def test_choice():
    right = [
        "C",
        "c",
        "(C)",
        r"\boxed{\text{C}}",
        "The answer is C.",
        "Answer: C) Vitamin D",
        "I think it is C",
    ]
    right += ["A is too small. The answer is (C), because B fails."]
    wrong = ["", "the", "B", "B or C", "(A) (B) (C) (D)", r"\boxed{C} or \boxed{D}", "It is not C", "Cats"]
    right += [
        "Answer: (C) Both A and B",
        "Answer: (C) John F. Kennedy",
        "Answer: C (Vitamin D)",
        "Answer: c) Ulm",
    ]
    right += ["The correct option is C.\n\nA is too small.", "C\n\nExplanation: Vitamin D is wrong."]
    wrong += [
        r"\boxed{C} or B",
        "Answer: C. Or maybe B.",
        "Answer: C) or perhaps B",
        "Answer: C) A B D",
        "B\nC",
    ]
    assert not mistakes("choice", [(r, "C", 1) for r in right] + [(r, "(C)", 0) for r in wrong])


def test_needles():
    replies = {
        "They are 4417 and 9023.": 1,
        r"\boxed{9023, 4417}": 1,
        "4417": 0,
        "44170, 9023": 0,
        "4417, 9023, 1111": 0,
    }
    assert not mistakes("needles", [(reply, ["4417", 9023], reward) for reply, reward in replies.items()])


@pytest.mark.parametrize(
    ("keys", "good", "bad"),
    [
        ({}, r"So \boxed{\frac12}.", [r"\boxed{}", r"\boxed{1} \boxed{2}", r"\boxed{1", "1"]),
        ({"style": "hashes"}, "So:\n#### 45", ["#### ", "#### 1\n#### 2", r"\boxed{45}"]),
        ({"style": "think"}, "<think>a</think>b", ["<think>a</think>", "b", "<think></think>b"]),
        ({"style": "think_answer"}, "<think>a</think>\n<answer>b</answer>", ["<think>a</think>b"]),
        ({"pattern": r"\d*"}, "12", ["", "12a"]),
    ],
)
def test_format(keys, good, bad):
    assert not mistakes(
        {"_target_": "format"} | keys, [(good, None, 1), *((reply, None, 0) for reply in bad)]
    )


def test_length():
    cases = [("a " * size, None, reward) for size, reward in [(0, 0), (2, 1), (3, 0.75), (6, 0), (9, 0)]]
    assert not mistakes({"_target_": "length", "target": 2, "limit": 6}, cases)

import json
import random

import pytest

from rlvr import Call, Episode, Score, Task, Turn
from rlvr.algorithms.advantages import Advantages
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.edits import roots_of
from rlvr.types import Group
from tests.rollout.playing import chat_of
from tests.tiny import EOS

START = "n = int(input())\nxs = list(map(int, input().split()))"
PROGRAMS = [
    f"{START}\nprint(sum(xs))",
    f"{START}\nbest = max(xs)\nprint(best * n)",
    f"{START}\nfor v in sorted(xs):\n    print(v)",
    "print(0)",
]


def episode(chat, *turns):
    """Each turn is a reply, its reward, the state after it and whether it was valid."""
    ids = [[*chat.encode(text), EOS] for text, *_ in turns]
    calls = [Call([], chat.decode(own), [1], own, [0.0] * len(own), [0] * len(own), False) for own in ids]
    steps = [Turn("", reward, False, *rest) for _, reward, *rest in turns]
    return Episode(calls, score=Score(sum(step.reward for step in steps)), turns=steps, first_state="start")


def credit(chat, episodes, **estimator):
    advantages, group = Advantages(AlgorithmConfig(estimator=estimator)), Group(Task("?"), episodes)
    return advantages.assign(advantages.choose([group], 1), chat.spans), group


def edit(code):
    return f'Caf\N{LATIN SMALL LETTER E WITH ACUTE}. <edit path="a.py"><code>\n{code}\n</code></edit>'


@pytest.fixture
def chat(tiny):
    return chat_of(tiny())[0]


@pytest.mark.parametrize(
    ("keys", "spreads", "expected"),
    [
        ({}, [1, 0, 0, 0], 0.75),
        ({"keep_share": 0.25}, [1, 0, 0, 0], 0),
        ({"keep_share": 0.25}, [0, 0, 0, 0], 1),
        ({"sampling_rounds": 10}, [1, 0, 0, 0, 0, 0, 0, 0] * 4, 0),
        ({"sampling_rounds": 2}, [1, 0, 0, 0, 0, 0, 0, 0], 0.75),
    ],
)
def test_groups_that_an_algorithm_drops_by_design_are_no_lack_of_signal(chat, keys, spreads, expected):
    advantages = Advantages(AlgorithmConfig(spread_in="reward", **keys))
    groups = [Group(Task("?"), [episode(chat, ("a", reward)) for reward in (0, top)]) for top in spreads]
    cohorts = advantages.choose(groups, 4)
    advantages.assign(cohorts)
    assert advantages.no_signal_share(cohorts, 4) == expected


def test_advantages_that_cancel_out_within_an_episode_are_a_signal(chat):
    advantages = Advantages(AlgorithmConfig(estimator={"_target_": "gigpo", "gamma": 0}))
    early = episode(chat, ("a", 1, "next"), ("b", 0, "end"))
    late = episode(chat, ("c", 0, "next"), ("d", 1, "end"))
    cohorts = advantages.choose([Group(Task("?"), [early, late])], 1)
    advantages.assign(cohorts)
    assert early.advantage == late.advantage == 0
    assert advantages.no_signal_share(cohorts, 1) == 0


def test_gigpo_by_hand(chat):
    episodes = [
        episode(chat, ("a", 0, "left", True), ("b", 1, "end", True)),
        episode(chat, ("c", 0, "left", True), ("d", 0, "left", False), ("e", 0, "end", True)),
    ]
    # Row scores 1, 1, 0, -0.1, 0 have the mean 0.38. Returns: at the start 0.95 and 0; at left 1, -0.1 and 0.
    expected = [0.62 + 0.475, 0.62 + 0.7, -0.38 - 0.475, -0.48 - 0.4, -0.38 - 0.3]
    samples, _ = credit(chat, episodes, _target_="gigpo")
    assert [a for s in samples for a in s.advantages] == pytest.approx(
        [a for a in expected for _ in range(2)]
    )


@pytest.mark.parametrize("pair_limit", [None, 8])
def test_didpos_check_values_fall_on_exactly_the_grouped_tokens(chat, pair_limit):
    episodes = [episode(chat, (edit(code), float(not row))) for row, code in enumerate(PROGRAMS)]
    samples, group = credit(chat, episodes, _target_="didpo", pair_limit=pair_limit)
    (found,) = group.snippets
    assert (found["rows"], found["groupability"]) == (3, pytest.approx(0.0560, abs=1e-4))
    expected = [(0.75, 1.4167, PROGRAMS[0]), (-0.25, -0.5833, START), (-0.25, -0.5833, START), (-0.25, 0, "")]
    for sample, (plain, grouped, code) in zip(samples, expected, strict=True):
        credited = {i: a for i, a in enumerate(sample.advantages) if a != pytest.approx(plain)}
        assert chat.decode([sample.sampled_ids[i] for i in credited]) == code.replace("\n", "")
        assert list(credited.values()) == pytest.approx([grouped] * len(credited), abs=1e-4)


def test_didpo_depends_on_the_order_of_rows_only_with_a_pair_limit(chat):
    rng = random.Random(0)
    lines = [
        f"{name} = {body}"
        for name in ("total", "best")
        for body in ("max(xs)", "min(xs)", "len(s) + 1", "[]")
    ]
    turns = [(edit("\n".join(rng.choices(lines, k=4))), rng.random()) for _ in range(12)]

    def by_text(order, limit):
        samples, _ = credit(chat, [episode(chat, turn) for turn in order], _target_="didpo", pair_limit=limit)
        return json.dumps(sorted((list(s.sampled_ids), list(s.advantages)) for s in samples))

    orders = [rng.sample(turns, 12) for _ in range(6)]
    assert len({by_text(order, None) for order in orders}) == 1 < len({by_text(order, 8) for order in orders})


def test_an_edit_that_an_episode_repeats_makes_no_group(chat):
    again = episode(chat, (edit(START), 0), (edit(START), 1))
    assert not credit(chat, [again, episode(chat, ("no code", 0))], _target_="didpo")[1].snippets


@pytest.mark.parametrize(
    "text",
    [
        '<edit path="a.py"><search>x = 1  # one\n</search><replace>x = "2"</replace></edit>',
        "<function=e><parameter=path>a.py</parameter><parameter=old_str>x = 1</parameter>"
        '<parameter=new_str>x = "2"</parameter>',
        json.dumps({"path": "a.py", "old_str": "\nx = 1\n", "new_str": 'x = "2"'}),
    ],
)
def test_roots_in_each_style_know_their_place(text):
    roots = roots_of(text)
    assert [root.key for root in roots] == [("del", "a.py", ("x = 1",)), ("add", "a.py", ('x = "2"',))]
    assert [text[slice(*root.spans[0])].replace("\\", "") for root in roots] == ["x = 1", 'x = "2"']

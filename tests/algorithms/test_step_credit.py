"""GiGPO's and DiDPO's advantages against values worked out by hand, and the share of groups without any."""

import json
import random

import pytest

from rlvr import Call, Episode, Score, Task, Turn
from rlvr.algorithms.advantages import Advantages
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.edits import roots_of
from rlvr.types import Group
from tests.algorithms.estimating import estimated_samples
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
    """Make an episode. A turn is a reply, its reward, and perhaps the next state and its validity."""
    calls = []
    answers = []
    for text, reward, *rest in turns:
        ids = [*chat.encode(text), EOS]
        calls.append(Call([], chat.decode(ids), [1], ids, [0.0] * len(ids), [0] * len(ids), False))
        answers.append(Turn("", reward, False, *rest))
    score = Score(sum(answer.reward for answer in answers))
    return Episode(calls, score=score, turns=answers, first_state="start")


def credit(chat, episodes, **estimator):
    """Estimate the advantages of one group. Return its samples, and the group."""
    advantages = Advantages(AlgorithmConfig(estimator=estimator))
    group = Group(Task("?"), episodes)
    samples = estimated_samples(advantages, advantages.choose([group], 1), chat.spans)
    return samples, group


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
    chosen = advantages.choose(groups, 4)
    estimated_samples(advantages, chosen)
    assert advantages.no_signal_share(chosen, 4) == expected


def test_advantages_that_cancel_out_within_an_episode_are_a_signal(chat):
    advantages = Advantages(AlgorithmConfig(estimator={"_target_": "gigpo", "gamma": 0}))
    early = episode(chat, ("a", 1, "next"), ("b", 0, "end"))
    late = episode(chat, ("c", 0, "next"), ("d", 1, "end"))
    chosen = advantages.choose([Group(Task("?"), [early, late])], 1)
    estimated_samples(advantages, chosen)
    assert early.advantage == late.advantage == 0
    assert advantages.no_signal_share(chosen, 1) == 0


def test_gigpo_by_hand(chat):
    episodes = [
        episode(chat, ("a", 0, "left", True), ("b", 1, "end", True)),
        episode(chat, ("c", 0, "left", True), ("d", 0, "left", False), ("e", 0, "end", True)),
    ]
    # Row scores 1, 1, 0, -0.1, 0 have the mean 0.38. Returns: at the start 0.95 and 0; at left 1, -0.1 and 0.
    expected = [0.62 + 0.475, 0.62 + 0.7, -0.38 - 0.475, -0.48 - 0.4, -0.38 - 0.3]
    samples, _ = credit(chat, episodes, _target_="gigpo")
    for sample, advantage in zip(samples, expected, strict=True):
        assert list(sample.advantages) == pytest.approx([advantage, advantage])  # A letter, and EOS.


@pytest.mark.parametrize("pair_limit", [None, 8])
def test_didpos_check_values_fall_on_exactly_the_grouped_tokens(chat, pair_limit):
    rewards = [1.0, 0.0, 0.0, 0.0]
    episodes = [episode(chat, (edit(code), reward)) for code, reward in zip(PROGRAMS, rewards, strict=True)]
    samples, group = credit(chat, episodes, _target_="didpo", pair_limit=pair_limit)
    (found,) = group.snippets
    assert found["rows"] == 3
    assert found["groupability"] == pytest.approx(0.0560, abs=1e-4)

    # For each row: its episode's advantage, that of its grouped code, and that code.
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
    assert len({by_text(order, None) for order in orders}) == 1
    assert len({by_text(order, 8) for order in orders}) > 1


def test_an_edit_that_an_episode_repeats_makes_no_group(chat):
    again = episode(chat, (edit(START), 0), (edit(START), 1))
    _, group = credit(chat, [again, episode(chat, ("no code", 0))], _target_="didpo")
    assert not group.snippets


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

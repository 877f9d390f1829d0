"""Time DiDPO's whole estimator at its recipe's size, and compare its groups with those of an unbounded merge.

The programs are made up, and each turn writes a whole one. `CASES` says how alike they are.
"""

import argparse
import gc
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from rlvr import Call, Episode, Score, Task
from rlvr.algorithms import snippets
from rlvr.algorithms.batch_group import BatchGroup, Spans
from rlvr.algorithms.step_credit import didpo
from rlvr.models.chat import ChatFormat
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.rollout.config import RolloutConfig
from rlvr.types import Group

GROUPS = 6
EPISODES = 32
TURNS = 8
LINES = 40
NAMES = ["total", "best", "count", "index", "left", "right", "value", "result", "seen", "queue", "cost"]
FORMS = [
    "{a} = {b} + {n}",
    "{a} = max({a}, {b}[{c}] - {n})",
    "for {a} in range({b}, len({c})):",
    "if {a} < {b} and {c} != {n}:",
    "{a}.append(({b}, {c}))",
    "while {a} and {b}[-1] > {c}:",
    "{a} = [0] * ({b} + {n})",
    "{a}, {b} = map(int, input().split())",
    "print({a} % {n})",
    "{a} = sorted({b}, key=lambda {c}: -{c})",
    "{a}[{b}] += {c} // {n}",
    "return {a} if {b} else {n}",
]

Replies = list[list[str]]
"""Those of each episode of a group."""


def random_line(rng: random.Random) -> str:
    """Make up a line of code."""
    a, b, c = rng.sample(NAMES, 3)
    return "    " * rng.randrange(3) + rng.choice(FORMS).format(a=a, b=b, c=c, n=rng.randrange(100))


def changed(program: list[str], changes: int, rng: random.Random) -> list[str]:
    """Copy a program, with some lines renamed, replaced, inserted or deleted."""
    program = program.copy()
    for change in rng.choices(["rename", "replace", "insert", "delete"], [8, 6, 3, 3], k=changes):
        place = rng.randrange(len(program))
        if change == "rename":
            program[place] = re.sub("|".join(NAMES), rng.choice(NAMES), program[place], count=1)
        elif change == "replace":
            program[place] = random_line(rng)
        elif change == "insert":
            program.insert(place, random_line(rng))
        else:
            del program[place]
    return program


def as_reply(program: list[str]) -> str:
    """Put a program into a Python block."""
    return "```python\n" + "\n".join(program) + "\n```"


def similar(seed: int, episodes: int, turns: int = TURNS, solutions: int = 1, lines: int = LINES) -> Replies:
    """Each episode starts from a changed copy of one of some solutions, and changes two lines a turn."""
    rng = random.Random(seed)
    originals = [[random_line(rng) for _ in range(lines)] for _ in range(solutions)]
    replies = []
    for episode in range(episodes):
        program = changed(originals[episode % solutions], lines // 6, rng)
        replies.append([])
        for _ in range(turns):
            replies[-1].append(as_reply(program))
            program = changed(program, 2, rng)
    return replies


def alike(seed: int, episodes: int, turns: int = TURNS, lines: int = LINES) -> Replies:
    """Every episode writes the very same programs."""
    return similar(seed, 1, turns, lines=lines) * episodes


def different(seed: int, episodes: int, turns: int = TURNS, lines: int = LINES) -> Replies:
    """Every line of every program is drawn anew."""
    rng = random.Random(seed)
    return [
        [as_reply([random_line(rng) for _ in range(lines)]) for _ in range(turns)] for _ in range(episodes)
    ]


CASES: dict[str, Callable[..., Replies]] = {
    "all alike": alike,
    "one solution": similar,
    "eight solutions": partial(similar, solutions=8),
    "all different": different,
}


def even_spans(call: Call) -> list[tuple[int, int]]:
    """Stand in for a tokenizer, with three characters to a token."""
    return [(start, start + 3) for start in range(0, len(call.text), 3)]


def make_group(replies: Replies, chat: ChatFormat | None = None) -> BatchGroup:
    """Turn replies into a group whose rewards are 0 and 1 at random."""
    episodes = []
    for place, texts in enumerate(replies):
        calls = []
        for text in texts:
            ids = chat.encode(text) if chat else [0] * len(text[::3])
            calls.append(Call([], text, [0], ids, [0.0] * len(ids), [0] * len(ids), False))
        episodes.append(Episode(calls, score=Score(random.Random(place).randrange(2))))
    return BatchGroup.of(Group(Task("?"), episodes))


def seconds(batch_groups: Sequence[BatchGroup], spans: Spans) -> float:
    """Return the CPU time of the estimator on a step's groups."""
    gc.freeze()  # As a run does. Otherwise each collection would walk all the inputs.
    start = time.process_time()
    for group in batch_groups:
        didpo(group, spans)
    return time.process_time() - start


def timings(case: str, groups: int, turns: int, sizes: list[int], chat: ChatFormat | None) -> dict[str, Any]:
    """Time a step for each size of group."""
    times = {}
    for episodes in sizes:
        batch_groups = [make_group(CASES[case](seed, episodes, turns), chat) for seed in range(groups)]
        times[episodes] = round(seconds(batch_groups, chat.spans if chat else even_spans), 2)
    return {"case": case, "groups": groups, "turns": turns, "seconds_by_group_size": times}


def local_advantages(replies: Replies, *, bounded: bool) -> np.ndarray:
    """Return what the snippets add to each token's advantage."""
    with_snippets = make_group(replies)
    with patch.object(snippets, "ALWAYS_COMPARED", snippets.ALWAYS_COMPARED if bounded else 10**9):
        didpo(with_snippets, even_spans)
    without = make_group(replies)
    didpo(without, even_spans, weight=0, pair_limit=1)
    pairs = zip(with_snippets.rows, without.rows, strict=True)
    return np.concatenate([a.advantages - b.advantages for a, b in pairs])


def agreement(case: str, episodes: int, turns: int) -> dict[str, Any]:
    """Compare the snippets' advantages with those of a merge in which a bucket meets every survivor.

    The merge is greedy, so one change leads to others. For scale, the unbounded merge is also compared with
    itself on one more episode.
    """
    bounded = []
    unbounded = []
    with_one_more = []
    for seed in range(GROUPS):
        replies = CASES[case](seed, episodes + 1, turns)
        bounded.append(local_advantages(replies[:-1], bounded=True))
        unbounded.append(local_advantages(replies[:-1], bounded=False))
        with_one_more.append(local_advantages(replies, bounded=False)[: len(unbounded[-1])])

    def correlation(others: list[np.ndarray]) -> float:
        return round(float(np.corrcoef(np.concatenate(unbounded), np.concatenate(others))[0, 1]), 3)

    return {
        "case": case,
        "group_size": episodes,
        "turns": turns,
        "identical": f"{sum(map(np.array_equal, bounded, unbounded))} of {GROUPS}",
        "correlation": correlation(bounded),
        "correlation_with_one_more_episode": correlation(with_one_more),
    }


def main() -> None:
    """Print one JSON line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="find the tokens' places with this model's tokenizer, and count that")
    parser.add_argument("--agreement", action="store_true", help="compare with an unbounded merge instead")
    options = parser.parse_args()
    if options.agreement:
        print(json.dumps(agreement("one solution", 8, 4)), flush=True)
        for case in CASES:
            print(json.dumps(agreement(case, EPISODES, TURNS)), flush=True)
        return
    chat = None
    if options.model:
        chat = ChatFormat(fetch_model(ModelConfig(name=options.model)), RolloutConfig())
    print(json.dumps(timings("one solution", 1, 4, [8, 16, 32], chat)), flush=True)
    for case in CASES:
        print(json.dumps(timings(case, GROUPS, TURNS, [8, EPISODES, 128], chat)), flush=True)


if __name__ == "__main__":
    main()

"""A generated task that a very small model learns in minutes.

To train on questions of your own, set `data.train` to a file, or write a function like this one.
"""

import random
from collections.abc import Iterator

from rlvr import Task

NAMES = [
    "Ann", "Ben", "Dan", "Eve", "Fred", "Grace", "Jack", "Kate",
    "Leo", "Mary", "Nick", "Paul", "Rose", "Sam", "Tom", "Will",
]  # fmt: skip


def number_lookup(count: int = 2000, people: int = 4) -> Iterator[Task]:
    """Yield questions such as "Dan=43, Rose=75, Jack=72, Tom=61. What is Jack's number?".

    Each argument is a key under `data.train` in config.yaml.
    """
    rng = random.Random(0)  # A fixed seed gives a resumed run the same tasks.
    for _ in range(count):
        names = rng.sample(NAMES, people)
        numbers = rng.sample(range(10, 100), people)
        number_of = dict(zip(names, numbers, strict=True))
        asked = rng.choice(names)

        facts = ", ".join(f"{name}={number}" for name, number in number_of.items())
        # The model sees only the prompt. The reference is for reward.py.
        yield Task(f"{facts}. What is {asked}'s number?", reference=str(number_of[asked]))

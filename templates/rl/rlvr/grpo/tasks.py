"""A generated task that a very small model learns in minutes."""

import random
from collections.abc import Iterator

from rlvr import Task

NAMES = ["Ann", "Ben", "Dan", "Eve", "Fred", "Grace", "Jack", "Kate"]
NAMES += ["Leo", "Mary", "Nick", "Paul", "Rose", "Sam", "Tom", "Will"]


def number_lookup(count: int = 2000, people: int = 4) -> Iterator[Task]:
    """Yield questions such as "Dan=43, Rose=75, Jack=72, Tom=61. What is Jack's number?"."""
    rng = random.Random(0)
    for _ in range(count):
        numbers = dict(zip(rng.sample(NAMES, people), rng.sample(range(10, 100), people), strict=True))
        asked = rng.choice(list(numbers))
        facts = ", ".join(f"{name}={number}" for name, number in numbers.items())
        yield Task(f"{facts}. What is {asked}'s number?", reference=str(numbers[asked]))

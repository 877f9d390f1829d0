"""A generated task with ten levels, of which a very small model at first solves only the lowest."""

import random
from collections.abc import Iterator

from rlvr import Task

NAMES = ["Ann", "Ben", "Dan", "Eve", "Jack", "Kate", "Rose", "Tom"]


def make_task(level: int, rng: random.Random) -> Task:
    """Ask for one of two numbers of `level + 2` digits. A long one fits the reply only without a preamble."""
    first, second = rng.sample(NAMES, 2)
    numbers = rng.sample(range(10 ** (level + 1), 10 ** (level + 2)), 2)
    number_of = dict(zip([first, second], numbers, strict=True))
    asked = rng.choice([first, second])
    prompt = f"{first}={number_of[first]}, {second}={number_of[second]}. What is {asked}'s number?"
    return Task(prompt, reference=str(number_of[asked]), metadata={"level": level})


def tasks(levels: int, count: int = 2000) -> Iterator[Task]:
    """Yield a fixed set with equally many tasks of each level."""
    rng = random.Random(0)
    for number in range(count):
        yield make_task(number % levels, rng)

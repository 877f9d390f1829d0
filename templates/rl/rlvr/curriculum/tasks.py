"""A generated task with ten levels, of which a very small model at first solves only the lowest."""

import math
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


def tasks(levels: int, count: int, skew: float = 0.0) -> Iterator[Task]:
    """Yield a fixed set in which each level's share is in proportion to `(level + 1) ** skew`."""
    rng = random.Random(f"{count}/{skew}")
    shares = [(level + 1) ** skew for level in range(levels)]
    for level, share in enumerate(shares):
        for _ in range(math.ceil(count * share / sum(shares))):
            yield make_task(level, rng)

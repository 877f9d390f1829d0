"""A generated task: that of the grpo template, so that a model which it has trained can be the teacher."""

import random
from collections.abc import Iterator

from rlvr import Task

NAMES = "Ann Ben Dan Eve Fred Grace Jack Kate Leo Mary Nick Paul Rose Sam Tom Will"


def number_lookup(count: int = 2000, people: int = 4) -> Iterator[Task]:
    """Yield questions such as "Dan=43, Rose=75, Jack=72, Tom=61. What is Jack's number?"."""
    rng = random.Random(0)  # A fixed seed gives a resumed run the same tasks.
    for _ in range(count):
        names = rng.sample(NAMES.split(), people)
        number_of = dict(zip(names, rng.sample(range(10, 100), people), strict=True))
        asked = rng.choice(names)
        facts = ", ".join(f"{name}={number}" for name, number in number_of.items())
        # Only the evaluation looks at the reference.
        yield Task(f"{facts}. What is {asked}'s number?", reference=str(number_of[asked]))

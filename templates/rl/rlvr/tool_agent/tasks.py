"""Questions about a hotel's guests. Each has a new register, so only a tool can know the answer."""

import random
from collections.abc import Iterator
from itertools import product

from rlvr import Task

NAMES = [
    "Ann", "Ben", "Dan", "Eve", "Fred", "Grace", "Jack", "Kate", "Leo", "Mary", "Nick", "Paul",
    "Rose", "Sam", "Tom", "Will", "Alice", "Carl", "Emma", "Hugo", "Iris", "Mark", "Nora", "Ruth",
]  # fmt: skip
FACTS = ["room", "nights", "bill"]
GREETINGS = ["", "Hello. ", "Excuse me. ", "Good morning. ", "Good evening. ", "One question. "]
WORDINGS = {
    "room": ["Which room is {} in?", "What is the room of {}?", "Tell me {}'s room."],
    "nights": ["How many nights does {} stay?", "For how many nights is {} here?", "Count {}'s nights."],
    "bill": ["How much does {} owe?", "What must {} pay?", "What is {}'s bill?"],
}


def questions() -> Iterator[Task]:
    """Yield every question once. The register is in the task's metadata, where agent.py's tools read it."""
    rng = random.Random(0)  # A fixed seed gives a resumed run the same tasks.
    for greeting, name, fact in product(GREETINGS, NAMES, FACTS):
        for wording in WORDINGS[fact]:
            numbers = rng.sample(range(10, 100), len(FACTS))
            entry = dict(zip(FACTS, numbers, strict=True))
            yield Task(
                greeting + wording.format(name),
                reference=str(entry[fact]),
                metadata={"guests": {name: entry}, "fact": fact},
            )

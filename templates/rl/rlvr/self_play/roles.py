"""The two roles: what each is asked, and what a proposal earns.

The policy proposes a sum, and this file works out its answer. So no training task comes from a data set,
and the solver is never paid for agreeing with a mistake of the proposer's.
"""

import random
import re
from collections.abc import Iterator

from rlvr import Episode, Score, Task

SUM = re.compile(r"\D*(\d{1,9}) ?\+ ?(\d{1,9})(?!\d|[.,]\d| ?[-+*/] ?\d)")
"""The reply's first two numbers, if they are whole and all of a sum."""
SYSTEM = {"role": "system", "content": "Answer briefly."}
INVALID = -0.5
"""The reward of a proposal that is no task. One that teaches nothing earns 0."""


def proposer_tasks(count: int = 2000) -> Iterator[Task]:
    """Yield prompts for the proposer. Each shows another example, which keeps the proposals varied."""
    rng = random.Random(0)
    for first, second in rng.sample(_pairs(), count):
        example = f"{first} + {second}"
        messages = [
            SYSTEM,
            {"role": "user", "content": "Write a sum of two numbers."},
            {"role": "assistant", "content": example},
            {"role": "user", "content": "Write another sum, with other numbers."},
        ]
        yield Task(messages, metadata={"data_source": "proposer", "example": example})


def held_out_tasks(count: int = 100) -> Iterator[Task]:
    """Yield sums on which the solver is evaluated. The loop never trains on one."""
    for first, second in random.Random(1).sample(_pairs(), count):
        yield solver_task(first, second)


def solver_task(first: int, second: int) -> Task:
    """Make the question for a sum."""
    messages = [SYSTEM, {"role": "user", "content": f"What is {first} + {second}?"}]
    return Task(messages, reference=str(first + second), metadata={"data_source": "solver"})


def proposed_task(prompt: Task, episode: Episode) -> Task | None:
    """Return the task that a proposer's episode has written, or None if it has none that is new."""
    found = SUM.match(episode.response)
    if not found or episode.outcome != "finished":
        return None
    first, second = map(int, found.groups())
    if f"{first} + {second}" == prompt.metadata["example"]:
        return None
    return solver_task(first, second)


def unrated_proposal(task: Task, episode: Episode) -> float:
    """Grade a proposal as it is rolled out. The loop replaces the score of a valid one."""
    return 0.0 if proposed_task(task, episode) else INVALID


def proposer_reward(pass_rate: float, copies: int) -> Score:
    """Pay most for a task that is solved half of the time. Equal proposals share their reward."""
    reward = 4 * pass_rate * (1 - pass_rate) / copies
    return Score(reward, correct=reward > 0, explanation=f"the solver's pass rate was {pass_rate:.0%}")


def _pairs() -> list[tuple[int, int]]:
    """List the pairs of numbers from 1 to 99."""
    return [(first, second) for first in range(1, 100) for second in range(1, 100)]

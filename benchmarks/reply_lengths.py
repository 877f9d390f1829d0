"""Heavy-tailed lengths, like those of a reasoning model's replies."""

import random

COARSENESS = 8
"""Each token here stands for so many, which spares the driver's CPU."""
MEDIAN_TOKENS = 3000 // COARSENESS
MOST_TOKENS = 16384 // COARSENESS
SIGMA_OF_TASKS = 0.7
SIGMA_WITHIN_TASK = 0.5
"""Lengths are log-normal. A part of their spread belongs to the task, and is the same in each epoch."""


def reply_length(task_seed: int, seed: int) -> int:
    """Return the length of a reply, given a number for its task and one for itself."""
    of_task = random.Random(task_seed).lognormvariate(0, SIGMA_OF_TASKS)
    own = random.Random(seed).lognormvariate(0, SIGMA_WITHIN_TASK)
    return min(MOST_TOKENS, round(MEDIAN_TOKENS * of_task * own))

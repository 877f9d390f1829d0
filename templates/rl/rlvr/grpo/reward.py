"""The reward: a function of a task and an episode that returns a number.

GRPO compares the rewards of one task's episodes, so it learns only from tasks on which they differ.
"""

import re
from decimal import Decimal, InvalidOperation

from rlvr import Episode, Task

NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - )?                           # A minus sign, unless it is a subtraction as in 7-2.
    (?:
        (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ )    # 1,234 or 1234,
        (?: \.\d+ )?                              # perhaps with decimals;
      | (?<![\w.]) \.\d+                          # or decimals alone, as in .5
    )
    """,
    re.VERBOSE,
)
BETWEEN_GUESSES = re.compile(r"[\s,;/]*(?:(?:or|and) )?")


def correct_number(task: Task, episode: Episode) -> float:
    """Give 1 if the reply ends by itself and its last number is the reference, and 0 if not."""
    reference = str(task.reference).replace(",", "").replace("$", "")
    try:
        expected = Decimal(reference)
    except InvalidOperation:
        # The fault is in the data and not in the reply, so it must not become a reward of 0.
        raise ValueError(f"the reference {task.reference!r} is no plain number; edit reward.py") from None

    # If a reply that is cut off could count, nothing would pay for stopping, and the model might unlearn it.
    if episode.outcome != "finished":
        return 0.0
    return float(last_number(episode.response) == expected)


def last_number(text: str) -> Decimal | None:
    """Return the last number in a text, or None if it only ends a list of guesses, such as "61 or 72"."""
    plain = re.sub(r"\\?\$", "", text)  # A dollar sign would come between a minus and its number.
    plain = plain.replace("{,}", ",")  # This is LaTeX's thousands separator.
    plain = plain.replace("\N{MINUS SIGN}", "-")

    numbers = [Decimal(number.replace(",", "")) for number in NUMBER.findall(plain)]
    if not numbers:
        return None

    if len(numbers) > 1 and numbers[-2] != numbers[-1]:
        before_last = NUMBER.split(plain)[-2]
        if BETWEEN_GUESSES.fullmatch(before_last):
            return None
    return numbers[-1]

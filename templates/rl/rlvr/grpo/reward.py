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


def correct_number(task: Task, episode: Episode) -> float:
    """Give 1 if the reply's last number is the reference, and 0 if not."""
    reference = str(task.reference).replace(",", "").replace("$", "")
    try:
        expected = Decimal(reference)
    except InvalidOperation:
        # The fault is in the data and not in the reply, so it must not become a reward of 0.
        raise ValueError(f"the reference {task.reference!r} is no plain number; edit reward.py") from None
    return float(last_number(episode.response) == expected)


def last_number(text: str) -> Decimal | None:
    """Return the last number in a text, with its sign and without thousands separators."""
    plain = re.sub(r"\\?\$", "", text)  # A dollar sign would come between a minus and its number.
    plain = plain.replace("{,}", ",")  # This is LaTeX's thousands separator.
    plain = plain.replace("\N{MINUS SIGN}", "-")

    numbers = NUMBER.findall(plain)
    if not numbers:
        return None
    return Decimal(numbers[-1].replace(",", ""))

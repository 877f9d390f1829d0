"""The reward."""

import re
from decimal import Decimal, InvalidOperation

from rlvr import Episode, Task

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> Decimal | None:
    """Return the last number in a text, with its sign and without thousands separators."""
    plain = re.sub(r"\\?\$", "", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    numbers = NUMBER.findall(plain)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def correct_number(task: Task, episode: Episode) -> float:
    """Give 1 if the reply's last number is the reference, and 0 if not."""
    try:
        expected = Decimal(str(task.reference).replace(",", "").replace("$", ""))
    except InvalidOperation:
        raise ValueError(f"the reference {task.reference!r} is no plain number; edit reward.py") from None
    return float(last_number(episode.response) == expected)

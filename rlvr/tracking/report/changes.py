"""How a metric has moved from the start of a run to its end, and whether chance could explain that."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from rlvr.types import Metrics

# The start and the end are each a quarter of the steps, within these bounds.
MIN_STEPS = 3
MAX_STEPS = 10

# A change is clear if it is over so many standard errors. Those of a few steps are rough, so they need more.
ERRORS_IN_TRAINING = 3
ERRORS_IN_EVALUATION = 2


class Change(NamedTuple):
    """A metric's values at the start and at the end."""

    place: str
    """Where it was measured, in words that start a sentence."""
    before: float
    after: float
    noise: float
    """The largest difference that chance explains."""

    @property
    def gain(self) -> float:
        """How much higher it is at the end."""
        return self.after - self.before

    def rose_by(self, least: float) -> bool:
        """Tell whether it has risen by more than chance explains, and by more than `least`."""
        return self.gain > max(self.noise, least)

    def describe(self, form: str, unit: str = "") -> str:
        """Say it in a sentence. `form` is the numbers' format."""
        return f"{self.place}, from {self.before:{form}} to {self.after:{form}}{unit}."


def in_training(steps: Sequence[Metrics], name: str) -> Change | None:
    """Compare a metric's mean over the first steps with that over the last. None if there are too few."""
    values = [step[name] for step in steps if name in step]
    if len(values) < 2 * MIN_STEPS:
        return None
    count = min(max(len(values) // 4, MIN_STEPS), MAX_STEPS)
    first = values[:count]
    last = values[-count:]

    # The episodes of a group are alike, so the steps' own spread is a better guide than their number.
    standard_error = math.sqrt((variance(first) + variance(last)) / count)
    return Change("In training", fmean(first), fmean(last), ERRORS_IN_TRAINING * standard_error)


def in_evaluation(lines: Sequence[Metrics], prefix: str, name: str) -> Change | None:
    """Compare the first and the last evaluation of the set whose metrics start with `prefix`."""
    values = [line[prefix + name] for line in lines if prefix + name in line]
    if len(values) < 2:
        return None
    set_name = prefix.removeprefix("eval").strip("_/")
    place = f"On {set_name}" if set_name else "In evaluation"
    return Change(place, values[0], values[-1], noise=0.0)  # The tasks are the same each time.


def share_in_evaluation(lines: Sequence[Metrics], prefix: str, name: str) -> Change | None:
    """Like `in_evaluation`, for a share of the episodes, whose noise follows from their number."""
    change = in_evaluation(lines, prefix, name)
    if not change:
        return None
    last = next(line for line in reversed(lines) if prefix + name in line)
    episodes = last.get(f"{prefix}episodes")
    if episodes is None:
        return None

    spread = change.before * (1 - change.before) + change.after * (1 - change.after)
    standard_error = (spread / max(1, episodes)) ** 0.5
    return change._replace(noise=ERRORS_IN_EVALUATION * standard_error)

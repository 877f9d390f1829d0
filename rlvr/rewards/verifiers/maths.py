"""The rewards `math`, `gsm8k` and `docmath`."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from pydantic import NonNegativeFloat, PositiveFloat

from rlvr.rewards.base import UnusableError
from rlvr.rewards.tools import Tools
from rlvr.rewards.verifiers import algebra
from rlvr.rewards.verifiers.answers import describe_answers
from rlvr.rewards.verifiers.equality import is_right
from rlvr.rewards.verifiers.latex import split
from rlvr.rewards.verifiers.math_answers import math_answers, math_references
from rlvr.rewards.verifiers.quantities import Quantity, read_as_one_number
from rlvr.rewards.workers import WorkerDiedError
from rlvr.types import Episode, Score, Task

DEADLINE_SHARE = 0.9
"""A worker that dies after this share of its time is taken to have run out of it."""


class _NeedsAlgebraError(Exception):
    """The simple rules cannot decide."""


async def math(tools: Tools, task: Task, episode: Episode, seconds: PositiveFloat = 5) -> Score:
    """Give 1 if the final answer is equivalent to the reference. `seconds` is the CPU time for algebra."""
    references = math_references(task.reference)
    answers = math_answers(episode.response)

    # Most answers are plain numbers, which are decided here without a trip to a worker process.
    with suppress(_NeedsAlgebraError):
        right = any(is_right(answers, reference, _defer_to_worker) for reference in references)
        return _score(right, answers)

    try:
        right = await tools.workers(algebra.warm_up).call(algebra.decide, answers, references, seconds)
    except WorkerDiedError as death:
        if death.seconds < seconds * DEADLINE_SHARE:
            raise  # Something else killed it, which says nothing about the answer.
        return Score(0.0, False, f"the answer could not be compared in {seconds:g} s")
    return _score(right, answers)


def gsm8k(task: Task, episode: Episode) -> Score:
    """Give 1 if the final answer is the reference's number."""
    references = numeric_references(task)
    answers = math_answers(episode.response)
    right = any(is_right(answers, reference, _never_equal) for reference in references)
    return _score(right, answers)


def docmath(task: Task, episode: Episode, tolerance: NonNegativeFloat = 0.0015) -> Score:
    """Give 1 if the final number is within a share of the reference, which may leave out "million"."""
    references = numeric_references(task)
    answers = math_answers(episode.response)
    for reference in references.values():
        if answers and all(_is_close(answer, reference, tolerance) for answer in answers):
            return _score(True, answers)
    return _score(False, answers)


def _defer_to_worker(answer: str, reference: str) -> bool:
    """Stand in for algebra by raising, so that a worker takes over."""
    raise _NeedsAlgebraError


def _never_equal(answer: str, reference: str) -> bool:
    """Stand in for algebra where the answer must be a number, and no expression will do."""
    return False


def _is_close(answer: str, reference: Quantity, tolerance: float) -> bool:
    """Tell whether the number at the end of an answer is within the share `tolerance` of a reference."""
    result = split(answer, r"=|\\approx\b|≈")[-1]
    quantity = read_as_one_number(result)
    if not quantity:
        return False

    values = quantity.values_in(reference.unit)
    if reference.unit.scale == 1:
        # A report's table may be "in millions", and the reference then 3.2 for "$3.2 million".
        unscaled = replace(quantity, unit=replace(quantity.unit, scale=1))
        values += unscaled.values_in(reference.unit)

    allowed = Fraction(tolerance) * abs(reference.number)
    return any(abs(value - reference.number) <= allowed for value in values)


def numeric_references(task: Task) -> dict[str, Quantity]:
    """Return the accepted answers by their normalised text. Each must be a number."""
    numbers = {}
    for text in math_references(task.reference):
        number = read_as_one_number(text)
        if not number:
            raise UnusableError(f"the reference {text[:80]!r} is not a number; use reward=math")
        numbers[text] = number
    return numbers


def _score(right: bool, answers: list[str]) -> Score:
    """Make a score of 1 or 0 that says what was taken as the answer."""
    return Score(float(right), right, describe_answers(answers))

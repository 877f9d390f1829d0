"""Read a run's references at launch as its reward will, and report those that it cannot, with their rows."""

import asyncio
import logging
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from rlvr.data.tasks import Tasks
from rlvr.rewards.base import Reward, UnusableError
from rlvr.rewards.verifiers import algebra, choice, maths
from rlvr.rewards.verifiers.equality import expressions
from rlvr.rewards.verifiers.math_answers import math_references
from rlvr.rewards.workers import WorkerDiedError, WorkerPool
from rlvr.types import Task

log = logging.getLogger(__name__)

LISTED_REFERENCES = 10
"""The most references that a warning lists."""
PARSING_SECONDS = 20
"""The most time that a launch spends on parsing expressions."""
EXPRESSION_SECONDS = 5


def read(name: str, task: Task) -> list[str]:
    """Do `Reward.read_reference` for the built-in reward of this name."""
    if name == "math":
        return [part for reference in math_references(task.reference) for part in expressions(reference)]
    if name in ("gsm8k", "docmath"):
        maths.numeric_references(task)
    if name == "choice":
        choice.accepted_letters(task)
    return []


def report_unreadable(reward: Reward, tasks: Tasks) -> None:
    """Warn of the references that fail their episodes, and of those that can only be compared as text."""
    unusable = []
    places: dict[str, list[str]] = {}  # By expression.
    for place, task in zip(tasks.places, tasks, strict=True):
        try:
            for expression in reward.read_reference(task):
                places.setdefault(expression, []).append(place)
        except UnusableError as error:
            unusable.append(f"{place}: {error}")
    heading = f"The reward cannot read {len(unusable)} of {len(tasks)} references"
    _warn(f"{heading}, so their episodes will fail.", unusable)
    if places:
        _report_unparsed(places)


def _report_unparsed(places: dict[str, list[str]]) -> None:
    """Warn of the expressions that algebra cannot read. `places` has the rows of each."""
    with ThreadPoolExecutor() as thread:  # This thread may have an event loop already.
        parsed = thread.submit(asyncio.run, _try_parsing(places)).result()

    problems = []
    for text, is_readable in parsed.items():
        if not is_readable:
            problems += [f"{place}: {text[:80]}" for place in places[text]]
    heading = f"The reward cannot read {len(problems)} expression(s) in the references as maths"
    _warn(f"{heading}, and pays only for the same text.", problems)

    if len(parsed) < len(places):
        log.warning(
            f"{len(places) - len(parsed)} of the {len(places)} expressions in the references "
            f"were not checked, since that would take over {PARSING_SECONDS} s."
        )


async def _try_parsing(texts: Iterable[str]) -> dict[str, bool]:
    """Tell for each expression whether algebra can read it, until the time is up."""
    deadline = time.monotonic() + PARSING_SECONDS
    workers = WorkerPool(algebra.warm_up, 1)
    parsed = {}
    try:
        for text in texts:
            if time.monotonic() > deadline:
                break
            try:
                parsed[text] = await workers.call(algebra.can_parse, text, seconds=EXPRESSION_SECONDS)
            except (TimeoutError, WorkerDiedError):
                parsed[text] = False
    finally:
        workers.close()
    return parsed


def _warn(heading: str, problems: list[str]) -> None:
    """List the first problems under a heading, if there are any."""
    if problems:
        cure = "Mend or remove those rows, or choose another reward."
        log.warning("\n  ".join([f"{heading} {cure}", *problems[:LISTED_REFERENCES]]))

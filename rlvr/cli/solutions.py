"""What `rlvr check` grades for a task: replies that are right, and replies that do nothing."""

import builtins
from contextlib import suppress
from typing import NamedTuple

from rlvr.data.columns import column_name, parse_list_cell
from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.sandbox.suites import AssertTest, Suite, read_suite
from rlvr.types import Task

SOLUTION_COLUMNS = ("canonical_solution", "solution", "solutions", "code", "completion", "patch")
"""Where data sets keep a program or a diff that solves a task. The first that a row has is used."""
MAX_SOLUTIONS = 5
"""APPS and TACO have hundreds for a row, some in Python 2. One that passes shows that the tests work."""
ANSWER_FORMS = ("\\boxed{{{}}}", "{}", "#### {}", "<answer>{}</answer>")
"""A reward may ask for any of these."""


class Replies(NamedTuple):
    """The replies by which a task is checked."""

    right: list[str]
    """One of these must be correct. There are none if the task has no solution."""
    empty: dict[str, str]
    """None of these may be correct. Each is under its description."""


def replies_to(task: Task) -> Replies:
    """Make the replies to a task that has tests, or else to one that has an answer."""
    empty = {"an empty reply": ""}
    suite = _suite_of(task)
    if not suite:
        return Replies(_answers(task), empty)

    # An empty reply fails for being no program, whatever the tests are.
    empty["a program that does nothing"] = _fenced(_idle_program(suite))
    return Replies([_fenced(program) for program in solutions_of(task)], empty)


def solutions_of(task: Task) -> list[str]:
    """Return the first solutions in a task's metadata. A column may hold one, or a list."""
    cells = {column_name(str(name)): value for name, value in task.metadata.items()}
    for column in SOLUTION_COLUMNS:
        cell = parse_list_cell(cells.get(column))
        items = cell if isinstance(cell, list) else [cell]
        solutions = [item for item in items if isinstance(item, str) and item.strip()]
        if solutions:
            return solutions[:MAX_SOLUTIONS]
    return []


def _suite_of(task: Task) -> Suite | None:
    """Return a task's tests, or None if its reference is something else."""
    try:
        suite = read_suite(task.reference)
    except UnusableError:  # If these are broken tests, the reward will say so.
        return None
    # An answer such as "praise" reads as a script too, but it calls nothing.
    is_answer = isinstance(suite.tests[0], AssertTest) and not suite.called and not suite.entry
    return None if is_answer else suite


def _answers(task: Task) -> list[str]:
    """Write a reference as replies. Of a list, a reward may want any one item or all of them."""
    answers = []
    with suppress(UnusableError):
        items = accepted_answers(task.reference)
        answers = dict.fromkeys([items[0], ", ".join(items)])
    return [form.format(answer) for answer in answers for form in ANSWER_FORMS]


def _idle_program(suite: Suite) -> str:
    """Write a program that prints nothing, and whose functions and methods return None."""
    names = suite.called - vars(builtins).keys()
    if suite.entry:
        names |= {suite.entry}

    lines = [f"def {name}(*_, **__): pass" for name in sorted(names - {"Solution"})]
    if "Solution" in names:
        lines.append("class Solution:\n    def __getattr__(self, name): return lambda *_, **__: None")
    return "\n".join(lines) or "pass"


def _fenced(program: str) -> str:
    """Put a program in a code block, as a model would, unless it is a whole reply already."""
    has_fence = any(line.startswith("```") for line in program.splitlines())
    return program if has_fence else f"```python\n{program}\n```"

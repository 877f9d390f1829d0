"""Generated repairs that a very small model learns in minutes: one token of a short function is wrong."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product

from rlvr import Task

from .problems import SOLUTION

NAMES = ["f", "g", "h", "calc", "compute", "step", "apply", "solve", "run", "value", "work", "update"]
VARIABLES = ["x", "n", "a", "k"]
KINDS = [
    # What the function should return, the right expression, a token in it, and the bug that replaces it.
    ("{x} plus {n}", "{x} + {n}", "+", "-"),
    ("{x} times {n}", "{x} * {n}", "*", "+"),
    ("the larger of {x} and {n}", "max({x}, {n})", "max", "min"),
    ("whether {x} is above {n}", "{x} > {n}", ">", "<"),
    ("{x} minus {n}", "{x} - {n}", "-", "*"),
    ("the smaller of {x} and {n}", "min({x}, {n})", "min", "max"),
    ("whether {x} is below {n}", "{x} < {n}", "<", ">"),
    ("whether {x} equals {n}", "{x} == {n}", "==", "!="),
    ("whether {x} is at least {n}", "{x} >= {n}", ">=", "<="),
    ("whether {x} differs from {n}", "{x} != {n}", "!=", "=="),
    ("{x} modulo {n}", "{x} % {n}", "%", "+"),
    ("{x} to the power of {n}", "{x} ** {n}", "**", "*"),
]
TASKS = 2000
"""So many are for RL and its evaluation. Demonstrations come from the rest."""


@dataclass(frozen=True)
class Bug:
    """A repair task with its solution."""

    task: Task
    kind: int
    """Its index in `KINDS`."""
    mended: str
    """The program without the bug."""


def small_repairs() -> Iterator[Task]:
    """Yield tasks such as "f(x) should return x plus 7.", where the file has `x - 7`."""
    for bug in islice(bugs(), TASKS):
        yield bug.task


def bugs() -> Iterator[Bug]:
    """Yield every repair once, in a fixed order."""
    choices = list(product(range(len(KINDS)), NAMES, VARIABLES, range(3, 10)))
    random.Random(0).shuffle(choices)
    for kind, name, variable, number in choices:
        yield _make_bug(kind, name, variable, number)


def _make_bug(kind: int, name: str, variable: str, number: int) -> Bug:
    """Write the broken function `name(variable)`, its solution and its tests."""
    description, expression, right_token, wrong_token = KINDS[kind]
    description = description.format(x=variable, n=number)
    expression = expression.format(x=variable, n=number)

    header = f"def {name}({variable}):\n"
    mended = f"{header}    return {expression}\n"
    broken = f"{header}    return {expression.replace(right_token, wrong_token)}\n"

    # The first half of the tests is shown. It has inputs above, at and below the number.
    inputs = [number + 2, number, number - 1, 1, 2 * number + 5, 0]
    solution = function_of(mended, name)
    tests = {
        "fn_name": name,
        "inputs": [[value] for value in inputs],
        "outputs": [solution(value) for value in inputs],
    }

    prompt = f"{name}({variable}) should return {description}."
    task = Task(prompt, reference=tests, metadata={"files": {SOLUTION: broken}})
    return Bug(task, kind, mended)


def function_of(program: str, name: str) -> Callable[[int], int]:
    """Run a program that this module wrote, and return its function. A model's must go to the sandbox."""
    namespace = {}
    exec(program, namespace)
    return namespace[name]

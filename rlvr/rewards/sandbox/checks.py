"""Grade a program on all of its tests in few sandboxes, and describe the failures of the first tests only.

No process learns of a held-back test before it has answered the shown ones, so it cannot pass one on.
A test without a verdict has failed.
"""

import ast
import math
import secrets
from dataclasses import dataclass
from typing import Any

from rlvr.rewards.sandbox import verdicts
from rlvr.rewards.sandbox.runner import OUT_OF_TIME, Job, Runner
from rlvr.rewards.sandbox.suites import (
    AssertTest,
    CallTest,
    StdinTest,
    Suite,
    Test,
    longest_tests,
    parse,
    read_suite,
)
from rlvr.rewards.sandbox.verdicts import Verdict

VALUE_CHARACTERS = 200
SOURCE_CHARACTERS = 300
"""How much of a value, and of an assert statement, the description of a failure shows."""


@dataclass(frozen=True)
class Results:
    """What `Sandbox.check` found.

    Attributes:
        passed: How many tests passed, the held-back ones included.
        total: How many tests there are, the held-back ones included.
        shown: For each test that is not held back, a line that describes its failure, or "" if it passed.
    """

    passed: int
    total: int
    shown: list[str]


async def check(
    runner: Runner,
    program: str,
    reference: Any,
    modules: dict[str, str],
    hold_back: float,
    max_tests: int | None,
    tolerance: float,
) -> Results:
    """Grade a program on the tests in `reference`. `Sandbox.check` describes the arguments."""
    suite = read_suite(reference)
    solution = verdicts.serve_job(program, suite) | {"modules": modules}

    scripts = [test.script for test in suite.tests if isinstance(test, AssertTest)]
    if scripts:
        failures = await _check_asserts(runner, solution, suite, "\n".join(scripts))
        shown = _count_shown(len(failures), hold_back)
        return Results(failures.count(""), len(failures), failures[:shown])

    tests = longest_tests(suite.tests, max_tests)
    shown = _count_shown(len(tests), hold_back)
    failures: list[str] = []
    while len(failures) < len(tests):
        done = len(failures)
        test = tests[done]
        if isinstance(test, StdinTest):
            last = await verdicts.run_stdin_test(runner, solution | {"code": program}, test, tolerance)
            failures.append(_describe_stdin_test(test, last))
        else:
            # Shown and held-back calls never share a sandbox, in which the solution could read ahead.
            batch = tests[done:shown] if done < shown else tests[done:]
            answered = await _run_calls(runner, solution, batch, tolerance)
            failures += [_describe_call_test(suite.entry, call, verdict) for call, verdict in answered]
            _, last = answered[-1]

        if last.failure == OUT_OF_TIME:
            failures += ["Not run, after a test that was out of time"] * (len(tests) - len(failures))
    return Results(failures.count(""), len(tests), failures[:shown])


def _count_shown(total: int, hold_back: float) -> int:
    """Count the tests that are not held back."""
    # Rounded first, since 100 * 0.07 is a little more than 7 in floating point.
    held_back = math.ceil(round(total * hold_back, 9))
    return max(0, total - held_back)


async def _run_calls(
    runner: Runner, solution: Job, tests: list[Test], tolerance: float
) -> list[tuple[CallTest, Verdict]]:
    """Make as many of the calls as one sandbox gets through, and return each with its verdict."""
    calls = [test for test in tests if isinstance(test, CallTest)]
    results = await verdicts.run_call_tests(runner, solution, calls, tolerance)
    if results[-1].failure == OUT_OF_TIME and len(results) > 1:
        # Earlier calls used some of its time. It comes first in the next sandbox, and gets all of it.
        results.pop()
    return list(zip(calls, results, strict=False))


def _describe_stdin_test(test: StdinTest, verdict: Verdict) -> str:
    """Describe a stdin test's failure, or return "" if it passed."""
    if not verdict.failure:
        return ""
    if verdict.failure == verdicts.WRONG_OUTPUT:
        outcome = f"printed {_brief(verdict.actual)}"
    else:
        outcome = f"failed ({verdict.failure})"
    return f"Input {_brief(test.input)} {outcome}, expected {_brief(test.output)}"


def _describe_call_test(entry: str, test: CallTest, verdict: Verdict) -> str:
    """Describe a call's failure, or return "" if it passed."""
    if not verdict.failure:
        return ""
    if verdict.failure == verdicts.WRONG_RESULT:
        outcome = f"gave {_brief(verdict.actual)}"
    else:
        outcome = f"failed ({verdict.failure})"
    arguments = ", ".join(map(_brief, test.arguments))
    return f"{entry}({arguments}) {outcome}, expected {_brief(test.results[0])}"


def _brief(value: Any) -> str:
    """Write a value in a short line."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python refuses to write very long integers.
        return "a huge value"
    if len(text) > VALUE_CHARACTERS:
        return f"{text[:VALUE_CHARACTERS]}..."
    return text


async def _check_asserts(runner: Runner, solution: Job, suite: Suite, script: str) -> list[str]:
    """Run a script once, in which each statement that asserts is a test, and describe each one's failure."""
    # Random, so that nothing else that is printed, such as a solution's error, can pass for a report.
    marker = secrets.token_hex(8)
    instrumented, sources = _instrument(script, marker)
    result = await verdicts.run_asserts(runner, solution, suite, instrumented)
    reports = _read_reports(result.output, marker)

    unreported = f"failed ({result.problem or 'it was not reached'})"
    failures = []
    for number, source in enumerate(sources):
        failure = reports.get(number, unreported)
        failures.append(f"{source}: {failure}" if failure else "")

    # A script without such statements, as for unittest, is one test. What else fails, fails the last test.
    if not failures:
        failures.append("")
    if result.problem and not failures[-1]:
        failures[-1] = f"The tests {unreported}"
    return failures


def _instrument(script: str, marker: str) -> tuple[str, list[str]]:
    """Have each test of a script print a line of `MARKER NUMBER FAILURE`.

    Returns:
        The new script, and the source of each test in the order of their numbers.
    """
    module = parse(script)
    bodies = [module.body]
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == "check":
            bodies.append(statement.body)  # HumanEval has its asserts in this function.

    sources = []
    for body in bodies:
        for index, statement in enumerate(body):
            if _is_test(statement):
                number = len(sources)
                sources.append(ast.unparse(statement)[:SOURCE_CHARACTERS])
                body[index] = _with_reporter(statement, f"{marker} {number} ")
    return ast.unparse(module), sources


def _read_reports(output: bytes, marker: str) -> dict[int, str]:
    """Return the failure of each test that has reported. One that ran twice keeps its first failure."""
    reports: dict[int, str] = {}
    for line in output.decode(errors="replace").split("\n"):
        if line.startswith(marker) and line.count(" ") >= 2:
            _, number, failure = line.split(" ", 2)
            if not reports.get(int(number)):
                reports[int(number)] = failure
    return reports


def _is_test(statement: ast.stmt) -> bool:
    """Tell whether a statement asserts something that depends on the solution, or calls a test function."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return False
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
            return name.startswith("test")

    asserts = (node for node in ast.walk(statement) if isinstance(node, ast.Assert))
    return any(not isinstance(node.test, ast.Constant) for node in asserts)


def _with_reporter(statement: ast.stmt, label: str) -> ast.stmt:
    """Wrap a statement in the harness's `AssertReporter`, which also sees the left side of a comparison."""
    if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Compare):
        statement.test.left = ast.Call(ast.Name("__seen__"), [statement.test.left], [])

    wrapper: Any = parse(f"with __verdict__({label!r}) as __seen__: pass").body[0]
    wrapper.body = [statement]
    return wrapper

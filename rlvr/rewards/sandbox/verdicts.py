"""Run tests, and decide them where the solution cannot interfere.

Outputs and results are compared here in the driver, and asserts run in a sandbox of their own.
Throughout, a failure is a line that says what went wrong, and "" means that the test passed.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from rlvr.rewards.base import UnusableError
from rlvr.rewards.sandbox.harness.asserts import UNUSABLE
from rlvr.rewards.sandbox.harness.common import MESSAGE_CHARACTERS
from rlvr.rewards.sandbox.harness.plain_data import decode, encode
from rlvr.rewards.sandbox.prelude import prelude, typing_imports
from rlvr.rewards.sandbox.runner import Job, ProcessResult, Runner
from rlvr.rewards.sandbox.suites import CallTest, StdinTest, Suite, Test

WRONG_OUTPUT = "wrong output"
WRONG_RESULT = "wrong result"

MAX_NUMBER_CHARACTERS = 1000
"""A longer word of a program's output is compared only as text."""

# Such as 3, -0.5, .5 and 1e-9.
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")


class Verdict(NamedTuple):
    """How one test went."""

    failure: str
    actual: Any
    """What the program printed or returned."""


async def run_test(runner: Runner, program: str, suite: Suite, test: Test, tolerance: float) -> str:
    """Run one test of any kind in a new sandbox, and return its failure."""
    if isinstance(test, StdinTest):
        verdict = await run_stdin_test(runner, {"code": program}, test, tolerance)
        return verdict.failure

    solution = serve_job(program, suite)
    if isinstance(test, CallTest):
        verdicts = await run_call_tests(runner, solution, [test], tolerance)
        return verdicts[0].failure

    result = await run_asserts(runner, solution, suite, test.script)
    return result.problem


def serve_job(program: str, suite: Suite) -> Job:
    """Return the harness's job that answers calls to a program."""
    setup = suite.setup
    starts_indented = program.lstrip("\n")[:1].isspace()
    if starts_indented:
        # It is the body of the function that the prompt starts, as in HumanEval.
        program = f"{setup}\n{program}"
        setup = ""
    job = {"job": "serve", "code": program, "setup": setup, "entry": suite.entry}
    return job | {"imports": prelude(f"{setup}\n{program}")}


async def run_asserts(runner: Runner, solution: Job, suite: Suite, script: str) -> ProcessResult:
    """Run a script of asserts against a `serve_job`. The result's output is what the script printed."""
    tests = {"job": "asserts", "code": script, "setup": suite.setup, "entry": suite.entry}
    result = await runner.run_pair(solution, tests | {"imports": typing_imports(script)})
    if result.status == UNUSABLE:
        raise UnusableError(result.problem)
    return result


async def run_stdin_test(runner: Runner, job: Job, test: StdinTest, tolerance: float) -> Verdict:
    """Run the job's `code` on a test's input, and compare what it prints."""
    job = job | {"imports": prelude(job["code"])}
    result = await runner.run(job | {"job": "run", "input": test.input.encode(errors="replace")})
    output = result.output.decode(errors="replace")
    if result.problem:
        return Verdict(result.problem, output)
    if not same_output(output, test.output, tolerance):
        return Verdict(WRONG_OUTPUT, output)
    return Verdict("", output)


async def run_call_tests(
    runner: Runner, solution: Job, tests: Sequence[CallTest], tolerance: float
) -> list[Verdict]:
    """Make calls to a `serve_job` in one sandbox.

    Returns:
        The tests' verdicts in order. If the solution ends early, the list ends with the call that it
        did not answer, so there is always at least one.
    """
    requests = "".join(_call_request(solution["entry"], test) for test in tests)
    result = await runner.run(solution, requests.encode())
    # The first line lists the solution's names.
    replies = result.output.split(b"\n", len(tests) + 1)[1:]

    verdicts = []
    with suppress(Exception):  # The solution can write anything there.
        for test, reply in zip(tests, replies, strict=False):
            verdicts.append(_call_verdict(test, reply, tolerance))
    if len(verdicts) < len(tests):
        verdicts.append(Verdict(result.problem or "it ended without a result", None))
    return verdicts


def _call_request(entry: str, test: CallTest) -> str:
    """Write the line that asks `harness.serve` to call the function `entry` with a test's arguments."""
    function = ...  # It is no standard data, so `encode` asks us for its handle.
    request = encode(["call_on_json", [function, *test.arguments], {}], lambda _: entry)
    return json.dumps(request) + "\n"


def _call_verdict(test: CallTest, reply: bytes, tolerance: float) -> Verdict:
    """Decide a call from the line with which `harness.serve` answered it."""
    # An object that is no standard data becomes `...`, which equals no expected result.
    error_name, returned, _ = decode(json.loads(reply), lambda _: ...)
    if error_name:
        return Verdict(f"{error_name}: {returned}"[:MESSAGE_CHARACTERS], returned)
    if any(_same_value(returned, expected, tolerance) for expected in test.results):
        return Verdict("", returned)
    return Verdict(WRONG_RESULT, returned)


def same_output(actual: str, expected: str, tolerance: float) -> bool:
    """Compare a program's output line by line and word by word. Decimals are compared by value."""
    actual = actual.strip()
    expected = expected.strip()
    if actual == expected:
        return True
    if actual.count("\n") != expected.count("\n"):
        return False

    for actual_line, expected_line in zip(actual.split("\n"), expected.split("\n"), strict=True):
        expected_words = expected_line.split()
        # One word too many is enough to know, however long the line is.
        actual_words = actual_line.split(maxsplit=len(expected_words))
        if len(actual_words) != len(expected_words):
            return False
        for actual_word, expected_word in zip(actual_words, expected_words, strict=True):
            if not _same_word(actual_word, expected_word, tolerance):
                return False
    return True


def _same_word(actual: str, expected: str, tolerance: float) -> bool:
    """Let 0.50 be 0.5, and 2.0 be 2. But 007 is not 7: it may be a string of digits."""
    if actual == expected:
        return True
    if len(actual) > MAX_NUMBER_CHARACTERS or "." not in actual + expected:
        return False
    if not _NUMBER.fullmatch(actual) or not _NUMBER.fullmatch(expected):
        return False

    difference = abs(Decimal(actual) - Decimal(expected))
    return difference <= Decimal(tolerance) * max(1, abs(Decimal(expected)))


def _same_value(actual: Any, expected: Any, tolerance: float) -> bool:
    """Compare a result with a value from JSON, which has no tuples or arrays, and only text as keys."""
    if hasattr(actual, "tolist"):
        actual = actual.tolist()

    if isinstance(actual, dict) and isinstance(expected, dict):
        actual = {str(key): item for key, item in actual.items()}
        expected = {str(key): item for key, item in expected.items()}
        if actual.keys() != expected.keys():
            return False
        return all(_same_value(actual[key], expected[key], tolerance) for key in actual)

    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        if len(actual) != len(expected):
            return False
        pairs = zip(actual, expected, strict=True)
        return all(_same_value(item, expected_item, tolerance) for item, expected_item in pairs)

    if tolerance and isinstance(actual, int | float) and isinstance(expected, float):
        return abs(actual - expected) <= tolerance * max(1, abs(expected))
    return actual == expected

"""The reward `code`: find the program in a reply, and run it against the task's tests."""

import re
import textwrap

from pydantic import NonNegativeFloat, PositiveInt

from rlvr.rewards.sandbox.runner import Runner
from rlvr.rewards.sandbox.suites import AssertTest, StdinTest, Suite, Test, longest_tests, read_suite
from rlvr.rewards.sandbox.verdicts import run_test
from rlvr.rewards.tools import Tools
from rlvr.rewards.verifiers.answers import without_reasoning
from rlvr.types import Episode, Score, Task

PYTHON_LABELS = ("", "py", "python", "python3")

_DEFINED_NAME = re.compile(r"\b(?:def|class) (\w+)")
_CODE_BLOCK = re.compile(
    r"""
    ``` [ \t]* (?P<language> [\w+#-]* ) [^\n`]* \n
    (?P<code> .*? )
    (?: ^ [ \t]* ```            # The closing fence starts a line,
      | ``` [ \t]* $            # or ends one,
      | (?P<unclosed> \Z )      # or the reply breaks off.
    )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


async def code(
    tools: Tools,
    task: Task,
    episode: Episode,
    fraction: bool = False,
    max_tests: PositiveInt | None = None,
    tolerance: NonNegativeFloat = 0.0,
    url: str | None = None,
) -> Score:
    """Give 1 if the reply's program passes every test.

    Args:
        tools: Has the sandbox.
        task: Its reference is the tests, in any form that `read_suite` knows.
        episode: Its response holds the program.
        fraction: Give the share of the tests that pass, and so go on after a failure.
        max_tests: Run only so many tests, those with the longest input.
        tolerance: How far a decimal may be from the expected one; for one above 1, as a share of it.
        url: A code-judge server, which runs stdin tests in place of the sandbox.
    """
    suite = read_suite(task.reference)
    program = find_program(episode.response, suite)
    if not program.strip():
        return Score(0.0, False, "no program")

    tests = longest_tests(suite.tests, max_tests)
    stdin_tests = [test for test in tests if isinstance(test, StdinTest)]
    if url and len(stdin_tests) == len(tests):
        failures = await tools.code_judges[url].failures(program, stdin_tests, tolerance)
    else:
        if not fraction:
            tests = _with_asserts_joined(tests)
        runner = tools.sandbox._runner
        failures = await _run_tests(runner, program, suite, tests, tolerance, stop_at_failure=not fraction)

    for number, failure in enumerate(failures, start=1):
        if failure:
            reward = failures.count("") / len(tests) if fraction else 0.0
            return Score(reward, False, f"test {number} of {len(tests)}: {failure}")
    return Score(1.0, True, "passed")


def _with_asserts_joined(tests: list[Test]) -> list[Test]:
    """Make one test of all the asserts. When all must pass, one pair of sandboxes will do for them."""
    scripts = [test.script for test in tests if isinstance(test, AssertTest)]
    if not scripts:
        return tests
    return [AssertTest("\n".join(scripts))]


async def _run_tests(
    runner: Runner, program: str, suite: Suite, tests: list[Test], tolerance: float, *, stop_at_failure: bool
) -> list[str]:
    """Run tests in order, and return why each that was run fails, or "" where it passes."""
    failures = []
    for test in tests:
        failure = await run_test(runner, program, suite, test, tolerance)
        failures.append(failure)
        if failure and stop_at_failure:
            break
    return failures


def find_program(reply: str, suite: Suite) -> str:
    """Return the last Python block that is no example of use or output. Without a fence, all is code."""
    text = without_reasoning(reply).replace("\r\n", "\n")
    text = text.encode(errors="replace").decode()  # Python cannot compile a lone surrogate.
    all_blocks = list(_CODE_BLOCK.finditer(text))
    if not all_blocks:
        return text

    blocks = []
    for block in all_blocks:
        if block["language"].lower() in PYTHON_LABELS and block["unclosed"] is None:
            blocks.append(block)
    if not blocks:
        return ""

    # A block that defines what the tests call beats a later one, which may only show how to use it.
    wanted = {suite.entry} if suite.entry else suite.called
    for block in reversed(blocks):
        if wanted.intersection(_DEFINED_NAME.findall(block["code"])):
            return textwrap.dedent(block["code"])

    # Beside blocks that are labelled as Python, one without a label is likely the program's output.
    labelled = [block for block in blocks if block["language"]]
    program = (labelled or blocks)[-1]["code"]
    if suite.entry:
        return program  # It may be just the function's body, which needs its indentation.
    return textwrap.dedent(program)

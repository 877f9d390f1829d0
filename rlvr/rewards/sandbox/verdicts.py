"""Run one test, and decide it outside the solution's reach."""

import json
import re
from decimal import Decimal
from typing import Any

from rlvr.rewards.base import UnusableError
from rlvr.rewards.sandbox import harness
from rlvr.rewards.sandbox.sandbox import Sandbox
from rlvr.rewards.sandbox.suites import CallTest, StdinTest, Suite, Test

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")


async def failure(sandbox: Sandbox, program: str, suite: Suite, test: Test, tolerance: float) -> str:
    """Say why a program fails a test, or return nothing if it passes."""
    if isinstance(test, StdinTest):
        ending = await sandbox.run(
            {"job": "run", "code": program, "input": test.input.encode(errors="replace")}
        )
        right = same_output(ending.output.decode(errors="replace"), test.output, tolerance)
        return ending.problem or ("" if right else "wrong output")
    solution = {"job": "serve", "code": program, "setup": suite.setup, "entry": suite.entry}
    if program.lstrip("\n")[:1].isspace():  # It is the body of the function that the prompt starts.
        solution |= {"code": f"{suite.setup}\n{program}", "setup": ""}
    if isinstance(test, CallTest):
        return await _call_failure(sandbox, solution, test, tolerance)
    ending = await sandbox.run_pair(
        solution, {"job": "test", "code": test.script, "setup": suite.setup, "entry": suite.entry}
    )
    if ending.status == harness.UNSENDABLE:
        raise UnusableError(ending.problem)
    return ending.problem


def same_output(ours: str, theirs: str, tolerance: float) -> bool:
    """Compare line by line and word by word. Numbers are compared by value."""
    if (ours := ours.strip()) == (theirs := theirs.strip()):
        return True
    if ours.count("\n") != theirs.count("\n"):
        return False
    for line, expected in zip(ours.split("\n"), theirs.split("\n"), strict=True):
        wanted = expected.split()
        words = line.split(maxsplit=len(wanted))
        if len(words) != len(wanted) or not all(
            _same_word(a, b, tolerance) for a, b in zip(words, wanted, strict=True)
        ):
            return False
    return True


def _same_word(ours: str, theirs: str, tolerance: float) -> bool:
    """Let 0.50 be 0.5, and 2.0 be 2. But 007 is not 7: it may be a string of digits."""
    if ours == theirs or len(ours) > 1000 or "." not in ours + theirs:
        return ours == theirs
    if not _NUMBER.fullmatch(ours) or not _NUMBER.fullmatch(theirs):
        return False
    return abs(Decimal(ours) - Decimal(theirs)) <= Decimal(tolerance) * max(1, abs(Decimal(theirs)))


async def _call_failure(sandbox: Sandbox, solution: dict[str, Any], test: CallTest, tolerance: float) -> str:
    """Make one call, and compare its result as plain data."""
    request = harness.encode(["call", [..., *test.arguments], {}], lambda _: solution["entry"])
    ending = await sandbox.run(solution, json.dumps(request).encode() + b"\n")
    if ending.problem:
        return ending.problem
    try:
        error, result, _ = harness.decode(json.loads(ending.output.partition(b"\n")[2]), lambda _: object())
        right = any(_same_value(result, expected, tolerance) for expected in test.results)
    except Exception:  # The solution can write anything there.
        return "it ended without a result"
    return f"{error}: {result}"[:200] if error else "" if right else "wrong result"


def _same_value(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Compare with a value from JSON, which has no tuples, and only text as keys."""
    ours = ours.tolist() if hasattr(ours, "tolist") else ours
    if isinstance(ours, dict) and isinstance(theirs, dict):
        ours, theirs = ({str(key): item for key, item in side.items()} for side in (ours, theirs))
        return ours.keys() == theirs.keys() and all(_same_value(ours[k], theirs[k], tolerance) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(
            _same_value(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)
        )
    if tolerance and isinstance(ours, int | float) and isinstance(theirs, float):
        return abs(ours - theirs) <= tolerance * max(1, abs(theirs))
    return ours == theirs

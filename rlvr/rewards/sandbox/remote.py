"""A client for a code-judge server (github.com/0xWJ/code-judge), which runs programs on their input."""

from collections.abc import Sequence
from typing import Any

import aiohttp

from rlvr.rewards.sandbox.runner import OUT_OF_TIME
from rlvr.rewards.sandbox.suites import StdinTest
from rlvr.rewards.sandbox.verdicts import WRONG_OUTPUT, same_output

TIMEOUT_SECONDS = 600
MAX_OUTPUT_CHARACTERS = 1000
"""The server cuts output to this length."""


async def remote_failures(url: str, program: str, tests: Sequence[StdinTest], tolerance: float) -> list[str]:
    """Return why the program fails each test, or "" where it passes.

    A failure of the server itself raises, and is never a wrong answer.
    """
    submissions = [
        {"type": "python", "solution": program, "input": test.input, "expected_output": test.output}
        for test in tests
    ]
    endpoint = f"{url.rstrip('/')}/run/long-batch"
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS), raise_for_status=True) as http,
        http.post(endpoint, json={"type": "batch", "submissions": submissions}) as reply,
    ):
        results = (await reply.json())["results"]
    return [_failure(test, result, tolerance) for test, result in zip(tests, results, strict=True)]


def _failure(test: StdinTest, result: dict[str, Any], tolerance: float) -> str:
    """Read the server's result for one test."""
    reason = result.get("reason")
    if reason == "worker_timeout":
        return OUT_OF_TIME
    if reason not in ("", None):
        raise RuntimeError(f"the code-judge server failed with {reason}")
    if not result["run_success"]:
        return "it ended with an error"
    if result["success"]:
        return ""

    # The server is stricter than we are about spaces. So compare again, unless it has cut the output.
    output = result.get("stdout") or ""
    if len(output) < MAX_OUTPUT_CHARACTERS and same_output(output, test.output, tolerance):
        return ""
    return WRONG_OUTPUT

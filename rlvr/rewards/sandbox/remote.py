"""A client for a code-judge server (github.com/0xWJ/code-judge), which runs programs on their input.

The server has limits of its own, which no request can change. So they are measured, and the user is told.
"""

import logging
from collections.abc import Sequence
from typing import Any

from rlvr.errors import first_line
from rlvr.rewards.config import SandboxConfig
from rlvr.rewards.sandbox.launchers import MB
from rlvr.rewards.sandbox.runner import OUT_OF_TIME
from rlvr.rewards.sandbox.suites import StdinTest
from rlvr.rewards.sandbox.verdicts import WRONG_OUTPUT, same_output

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3660
"""By default, the server lets a batch queue for an hour. To ask again sooner would lengthen its queue."""
DEFAULT_OUTPUT_CHARACTERS = 1000
"""By default, the server cuts output to this length."""

PROBE_SECONDS = 30
PROBE_CHARACTERS = 1_000_000
PROBE = f"""import resource
print(resource.getrlimit(resource.RLIMIT_CPU)[0], resource.getrlimit(resource.RLIMIT_AS)[0])
print("x" * {PROBE_CHARACTERS})
"""
"""Prints its limits on time and memory, each negative if there is none, and then a text to be cut."""


class CodeJudge:
    """The server at a `code` reward's `url`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._output_characters = DEFAULT_OUTPUT_CHARACTERS

    async def probe(self, config: SandboxConfig) -> None:
        """Measure the server's limits, and warn of each that fails a program which our sandbox would pass."""
        try:
            (result,) = await self._run([{"solution": PROBE, "input": ""}], PROBE_SECONDS)
            output = result["stdout"]
            seconds, memory = map(int, output.split()[:2])
        except Exception as error:  # It may only be busy, or still starting.
            log.warning(
                f"The code-judge server did not tell its limits ({first_line(error)}). Check the reward's "
                "url. The server's own limits hold, and not sandbox.seconds or sandbox.memory_mb."
            )
            return
        self._output_characters = len(output)

        limits = []
        if 0 <= seconds < config.seconds:
            limits.append(f"{seconds} s, less than sandbox.seconds (MAX_EXECUTION_TIME)")
        if 0 <= memory < config.memory_mb * MB:
            limits.append(f"{memory // MB} MB, less than sandbox.memory_mb (MAX_MEMORY)")
        if len(output) < PROBE_CHARACTERS:
            limits.append(
                f"{len(output)} characters of output, unless it matches exactly (MAX_STDOUT_ERROR_LENGTH)"
            )
        if limits:
            log.warning(
                f"On the code-judge server, a program earns 0 beyond {'; '.join(limits)}. "
                "To allow more, set those variables on the server."
            )

    async def failures(self, program: str, tests: Sequence[StdinTest], tolerance: float) -> list[str]:
        """Return why the program fails each test, or "" where it passes.

        A failure of the server itself raises, and is never a wrong answer.
        """
        jobs = [{"solution": program, "input": test.input, "expected_output": test.output} for test in tests]
        results = await self._run(jobs, TIMEOUT_SECONDS)
        return [self._failure(test, result, tolerance) for test, result in zip(tests, results, strict=True)]

    async def _run(self, jobs: list[dict[str, str]], seconds: float) -> list[dict[str, Any]]:
        """Have the server run Python programs, and return its result for each."""
        import aiohttp

        batch = {"type": "batch", "submissions": [{"type": "python"} | job for job in jobs]}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds), raise_for_status=True) as http,
            http.post(f"{self._url.rstrip('/')}/run/long-batch", json=batch) as reply,
        ):
            return (await reply.json())["results"]

    def _failure(self, test: StdinTest, result: dict[str, Any], tolerance: float) -> str:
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
        if len(output) >= self._output_characters:
            return f"{WRONG_OUTPUT}, by the server's exact comparison"
        return "" if same_output(output, test.output, tolerance) else WRONG_OUTPUT

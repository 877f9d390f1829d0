"""Run an agent that is a program: it reads the task on standard input, and prints its answer.

The program is the user's own, and is not sandboxed. It is told only the prompt and where the policy is.
"""

import asyncio
import json
import logging
import os
import shlex
import shutil
import sys
import urllib.request
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from rlvr.content import with_urls
from rlvr.errors import MAX_QUOTE_LENGTH, RunError
from rlvr.images import Image
from rlvr.types import Task
from rlvr.utils.concurrency import all_of

if TYPE_CHECKING:  # It imports torch, and a launch checks the command's keys on a login node.
    from rlvr.rollout.session import EpisodeSession

log = logging.getLogger(__name__)

SUPERVISOR = Path(__file__).with_name("supervisor.py")
INHERITED_VARIABLES = [
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_*"),
    *("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("OMP_NUM_THREADS", "DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING"),
]
"""What a program needs in order to run. Any other variable might hold a key, or point to a paid service."""
READ_BYTES = 2**16
MAX_ANSWER_BYTES = 2**24
KEPT_ERROR_BYTES = 2**13


class Command:
    """The agent `{_target_: command}`. The arguments are its config keys.

    Args:
        args: The program and its arguments. A string is split as a shell would, though none runs.
        concurrency: The most episodes that run at once.
        pass_env: The names of more environment variables for the program to inherit, or patterns with `*`.
    """

    def __init__(
        self,
        args: Annotated[str | list[str | int | float], Field(min_length=1)],
        concurrency: Annotated[int, Field(ge=1)] = 64,
        pass_env: list[str] | None = None,
    ) -> None:
        self.concurrency = concurrency
        self._args = _split(args) if isinstance(args, str) else [str(argument) for argument in args]

        self._inherited = {}
        for name, value in os.environ.items():
            if any(fnmatchcase(name, pattern) for pattern in [*INHERITED_VARIABLES, *(pass_env or [])]):
                self._inherited[name] = value

    async def __call__(self, task: Task, session: "EpisodeSession") -> str:
        """Run the program to its end, and return what it printed. No process of its own outlives the call."""
        program = self._args[0]
        if not shutil.which(program):
            raise RunError(f"agent.args: there is no program {program!r} to run. Give its whole path.")

        prompt = await asyncio.to_thread(_as_input, task) if task.images else _as_input(task)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", SUPERVISOR, str(os.getpid()), *self._args),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=self._environment(session),
            start_new_session=True,  # Ctrl-C is for the driver, which then ends the episode.
        )
        assert process.stdin
        try:
            process.stdin.write(prompt)
            process.stdin.close()
            answer, errors = await all_of([_read_answer(process), _read_errors(process)])
            await process.wait()
        finally:
            await _end(process)

        if process.returncode != 0:
            log.debug(f"{program} wrote:\n{errors}")
            last_line = errors.rpartition("\n")[2][:MAX_QUOTE_LENGTH] or "no message"
            raise ChildProcessError(f"{program} exited with status {process.returncode} ({last_line})")
        return answer

    def _environment(self, session: "EpisodeSession") -> dict[str, str]:
        """Return the variables for one episode's program."""
        url = str(session.client.base_url).removesuffix("/")
        return self._inherited | {
            "OPENAI_BASE_URL": url,
            "OPENAI_API_BASE": url,  # LiteLLM and LangChain know it by this name.
            "OPENAI_API_KEY": session.client.api_key,
            "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": session.client.api_key,
            "RLVR_IS_EVAL": str(int(session.sampling.is_eval)),
            **no_proxy_variables(),
        }


def no_proxy_variables() -> dict[str, str]:
    """Return the environment variables that keep clients from looking for the gateway behind a proxy."""
    proxies = urllib.request.getproxies_environment()
    if not proxies:
        return {}
    hosts = proxies["no"].split(",") if "no" in proxies else []
    if not {"127.0.0.1", "*"}.intersection(hosts):
        hosts.append("127.0.0.1")
    return dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(hosts))


def _split(line: str) -> list[str]:
    """Split a command line into the program and its arguments."""
    with suppress(ValueError):
        if line.strip():
            return shlex.split(line)
    raise RunError(f"agent.args: cannot split {line!r}. Give a list of the program and its arguments.")


def _as_input(task: Task) -> bytes:
    """Return the text of a prompt of one message, or any other as JSON, with its images as data URLs."""
    messages = with_urls(task.messages, Image.data_url)
    text = messages[0].get("content")
    if len(messages) > 1 or not isinstance(text, str):
        text = json.dumps(messages, ensure_ascii=False)
    return text.encode(errors="replace")


async def _read_answer(process: Process) -> str:
    """Return all of a program's standard output."""
    assert process.stdout
    try:
        await process.stdout.readexactly(MAX_ANSWER_BYTES + 1)
    except asyncio.IncompleteReadError as end:
        return end.partial.decode(errors="replace").strip()
    raise ChildProcessError(f"the command printed over {MAX_ANSWER_BYTES} bytes, too many for an answer")


async def _read_errors(process: Process) -> str:
    """Return the end of a program's standard error."""
    assert process.stderr
    kept = b""
    while not process.stderr.at_eof():
        chunk = await process.stderr.read(READ_BYTES)
        kept = (kept + chunk)[-KEPT_ERROR_BYTES:]
    return kept.decode(errors="replace").strip()


async def _end(process: Process) -> None:
    """Have the supervisor kill all that is left, and wait for that."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.terminate()
    await process.communicate()  # `wait` would not return while a pipe is full.

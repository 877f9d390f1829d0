"""Start sandboxes, hold them to their limits on time and output, and leave no process of theirs behind."""

import asyncio
import logging
import marshal
import os
import secrets
import signal
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from rlvr.cluster.wrappers import in_container
from rlvr.errors import RunError
from rlvr.rewards.config import SandboxConfig
from rlvr.rewards.sandbox import harness
from rlvr.rewards.sandbox.harness.common import MESSAGE_CHARACTERS
from rlvr.rewards.sandbox.harness.start import READY
from rlvr.rewards.sandbox.launchers import MB, Launcher, launchers
from rlvr.rewards.sandbox.process_limit import PROBE, PROBE_LIMIT, process_limit
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)

Job = dict[str, Any]
"""What the harness is to do. Its key `job` is `run`, `serve` or `asserts`."""

BOOT = "import marshal, sys; exec(marshal.load(sys.stdin.buffer))"
"""The program that a sandbox starts with. It reads the harness's bytecode from standard input."""
OUT_OF_TIME = "out of time"

START_SECONDS = 60
"""How long a sandbox may take to say that it is ready. That time is not the program's."""
EXIT_SECONDS = 5
"""How long a killed sandbox may take to close its pipes."""
READ_BYTES = 2**16
OPEN_FILES = 64
STACK_BYTES = 128 * MB


class SandboxError(Exception):
    """The sandbox did not start. That says nothing about the program."""


class _TooMuchOutputError(Exception):
    """A program printed more than `sandbox.output_mb`."""


@dataclass(frozen=True)
class ProcessResult:
    """How a program ended."""

    problem: str
    """What went wrong, in a line. It is empty if nothing did."""
    output: bytes = b""
    status: int | None = None
    """The exit status, if it is known."""


class Runner:
    """Runs each job in a new sandbox, up to `size` at a time, with the first launcher that works.

    Attributes:
        config: The `sandbox` section.
        name: The name of the launcher. It is empty until `start` has found one.
        launcher: The launcher, after `start`.
        process_limit: The RLIMIT_NPROC for programs, after `start`.
    """

    launcher: Launcher
    process_limit: int

    def __init__(self, config: SandboxConfig, size: int) -> None:
        self.config = config
        self.name = ""
        self._size = size
        self._slots = asyncio.Semaphore(size)
        self._start_lock = asyncio.Lock()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        # `sandbox.seconds` limits CPU time, which a program that sleeps or waits never uses up.
        self._wall_seconds = 2 * config.seconds + 1

    async def start(self) -> None:
        """Choose a launcher unless that is done, or raise a `RunError` that says why none works."""
        async with self._start_lock:
            if self.name:
                return

            self._scratch = tempfile.TemporaryDirectory(prefix="rlvr-sandbox-", ignore_cleanup_errors=True)
            reasons: dict[str, str] = {}
            for launcher in launchers(self.config, Path(self._scratch.name)):
                self.launcher = launcher
                try:
                    await self._probe()
                except (SandboxError, OSError) as error:
                    reasons[launcher.name] = f"{launcher.name}: {error}"
                else:
                    self.name = launcher.name
                    return
        raise _no_sandbox_error(self.config.kind, list(reasons.values()))

    async def run(self, job: Job, message: bytes = b"") -> ProcessResult:
        """Do one of the harness's jobs. `message` goes to its standard input once it is ready."""
        await self.start()
        async with self._slots:
            return await self._run(job, message)

    async def run_pair(self, solution_job: Job, tests_job: Job) -> ProcessResult:
        """Run a solution and its tests in two sandboxes, each one's output being the other's input.

        Returns:
            How the tests ended. The output is their standard error.
        """
        await self.start()
        async with (
            self._slots,
            self._spawn_harness(solution_job) as solution,
            self._spawn_harness(tests_job) as tests,
        ):
            solution_errors = bytearray()
            test_errors = bytearray()
            work = [
                self._forward_replies(solution, tests),
                self._forward_requests(tests, solution),
                self._pump(solution.stderr, solution_errors.extend),
                self._pump(tests.stderr, test_errors.extend),
            ]
            broken_limit = await self._wait_within_limits(work, self._wall_seconds)
            if broken_limit:
                return ProcessResult(broken_limit, bytes(test_errors))

            if not tests.returncode:
                problem = ""
            elif b"the solution ended" in test_errors:
                problem = _describe_exit(solution, solution_errors)
            else:
                problem = _describe_exit(tests, test_errors)
            return ProcessResult(problem, bytes(test_errors), tests.returncode)

    async def run_shell(
        self, command: list[str], script: bytes, seconds: float, watch: Callable[[], Coroutine[Any, Any, str]]
    ) -> ProcessResult:
        """Run a shell script in a sandbox. Only a broken limit is a `problem` here, and not a bad status.

        Args:
            command: Starts the sandbox, prints `READY`, and then runs its standard input.
            script: The script.
            seconds: The limit on wall-clock time. With 0, it is that of a test.
            watch: Runs meanwhile. If it returns, the script is killed, and its result is the problem.
        """
        async with self._slots, self._spawn(command, b"") as process:
            _send_and_close(process, script)

            def kill_unless_cancelled(task: asyncio.Task[str]) -> None:
                if not task.cancelled():
                    _kill(process)

            watcher = asyncio.create_task(watch())
            watcher.add_done_callback(kill_unless_cancelled)
            output = bytearray()
            work = [
                self._pump(process.stdout, output.extend),
                # The script's own errors go to its output. These are the launcher's, and are dropped.
                self._pump(process.stderr, lambda _: None),
                process.wait(),
            ]
            try:
                broken_limit = await self._wait_within_limits(work, seconds or self._wall_seconds)
                problem = watcher.result() if watcher.done() else broken_limit
                return ProcessResult(problem, bytes(output), process.returncode)
            finally:
                watcher.cancel()

    def close(self) -> None:
        """Delete the scratch folder."""
        if self._scratch:
            self._scratch.cleanup()

    async def _probe(self) -> None:
        """Check that Python starts with this launcher and that a limit on processes holds, and set that."""
        self.process_limit = PROBE_LIMIT
        result = await self._run({"job": "run", "code": PROBE, "input": b""}, b"")
        if result.problem:
            raise SandboxError(result.problem)
        if self.config.kind == "unsafe":
            log.warning(
                "sandbox.kind=unsafe: the model's programs can read, change and send all that you can."
            )
            return

        limit = process_limit(result.output, self.config.processes, self._size)
        if limit is None:
            raise SandboxError("it cannot limit processes, as happens for root without privileges")
        self.process_limit = limit

    async def _run(self, job: Job, message: bytes) -> ProcessResult:
        """Do a job, and collect its output."""
        async with self._spawn_harness(job) as process:
            _send_and_close(process, message)
            output = bytearray()
            errors = bytearray()
            work = [
                self._pump(process.stdout, output.extend),
                self._pump(process.stderr, errors.extend),
                process.wait(),
            ]
            broken_limit = await self._wait_within_limits(work, self._wall_seconds)
            if broken_limit:
                return ProcessResult(broken_limit, bytes(output))

            problem = _describe_exit(process, errors) if process.returncode else ""
            return ProcessResult(problem, bytes(output), process.returncode)

    async def _forward_replies(self, solution: Process, tests: Process) -> None:
        """Pass the solution's output to the tests, and let them see when it ends."""
        assert tests.stdin
        await self._pump(solution.stdout, tests.stdin.write)
        tests.stdin.close()

    async def _forward_requests(self, tests: Process, solution: Process) -> None:
        """Pass the tests' output to the solution, and end the solution when they are done."""
        assert solution.stdin
        await self._pump(tests.stdout, solution.stdin.write)
        await tests.wait()
        _kill(solution)
        await solution.wait()  # If it had ended by itself, its status says why.

    async def _wait_within_limits(self, work: list[Any], seconds: float) -> str:
        """Wait for all the coroutines, and name the limit that they broke, if any."""
        try:
            await asyncio.wait_for(all_of(work), seconds)
        except TimeoutError:
            return OUT_OF_TIME
        except _TooMuchOutputError:
            return "too much output"
        return ""

    async def _pump(self, stream: asyncio.StreamReader | None, write: Callable[[bytes], object]) -> None:
        """Pass a stream to `write` until it ends, or raise once it is longer than `sandbox.output_mb`."""
        assert stream
        room = self.config.output_mb * MB
        while True:
            chunk = await stream.read(READ_BYTES)
            if not chunk:
                return
            room -= len(chunk)
            if room < 0:
                raise _TooMuchOutputError
            write(chunk)

    def _spawn_harness(self, job: Job) -> AbstractAsyncContextManager[Process]:
        """Start the harness on a job, in a new sandbox."""
        # Isolated from the environment, without `site`, and writing no bytecode.
        python = [self.launcher.python, "-I", "-S", "-B", "-X", "utf8", "-c", BOOT]
        job = job | self._job_settings() | {"harness": _job_bytecode(job["job"])}
        first_input = _start_bytecode() + marshal.dumps(job)
        return self._spawn([*self.launcher.command(), *python], first_input)

    @asynccontextmanager
    async def _spawn(self, command: list[str], first_input: bytes) -> AsyncIterator[Process]:
        """Yield a process that has said that it is ready. Afterwards, kill it and all that it started.

        Raises:
            SandboxError: It never said so. The exit status cannot tell that: a launcher that fails exits
                with 1, as does a program that raises.
        """
        assert self._scratch
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
            env={"PATH": os.defpath + ":/usr/sbin:/sbin"},  # Ours may hold keys and tokens.
            cwd=self._scratch.name,
        )
        assert process.stdin and process.stdout

        first_byte = b""
        errors = b""
        try:
            process.stdin.write(first_input)
            with suppress(TimeoutError):
                first_byte = await asyncio.wait_for(process.stdout.read(1), START_SECONDS)
            if first_byte == READY:
                yield process
        finally:
            _kill(process)
            process.stdin.close()
            # The pipes end only when every process that held them is dead.
            with suppress(TimeoutError):
                _, errors = await asyncio.wait_for(process.communicate(), EXIT_SECONDS)

        if first_byte != READY:
            raise SandboxError(_last_line(errors) or "it did not start")

    def _job_settings(self) -> dict[str, Any]:
        """Return what the harness sets up before any job: limits, the user for root to become, and paths."""
        config = self.config
        is_sandboxed = config.kind != "unsafe"
        sizes = {
            "RLIMIT_AS": config.memory_mb * MB,
            "RLIMIT_FSIZE": config.output_mb * MB,
            "RLIMIT_CORE": 0,
            "RLIMIT_NOFILE": OPEN_FILES,
            "RLIMIT_STACK": STACK_BYTES,
        }
        if is_sandboxed:
            sizes["RLIMIT_NPROC"] = self.process_limit

        limits = {name: (size, size) for name, size in sizes.items()}
        # The soft limit sends SIGXCPU, which tells us why the program ended. The hard one just kills it.
        limits["RLIMIT_CPU"] = (config.seconds, config.seconds + 1)
        return {
            "limits": limits,
            "alarm": self._wall_seconds + START_SECONDS,
            "user": random_user() if is_sandboxed else None,
            "packages": self.launcher.packages,
        }


def random_user() -> int:
    """Pick a user id far above those of real users, so that it has no files and no other processes."""
    return 2**30 + secrets.randbelow(2**29)


@cache
def _start_bytecode() -> bytes:
    """Return what `BOOT` reads."""
    return marshal.dumps(_compiled("start"))


@cache
def _job_bytecode(job: str) -> bytes:
    """Return the name and the code of each module that a job needs."""
    return marshal.dumps([(f"{harness.__name__}.{name}", _compiled(name)) for name in harness.JOB_FILES[job]])


def _compiled(name: str) -> CodeType:
    """Compile a file of the harness. The sandbox runs this very Python, so bytecode will do."""
    return compile(Path(harness.__file__).with_name(f"{name}.py").read_text(), name, "exec")


def _no_sandbox_error(kind: str, reasons: list[str]) -> RunError:
    """Say why no launcher works. `reasons` has a line for each that is installed."""
    if reasons:
        why = "; ".join(reasons)
    elif kind == "auto":
        why = "neither bwrap nor apptainer is on the PATH"
    else:
        why = f"{kind} is not on the PATH"

    advice = "Install bubblewrap or Apptainer."
    if in_container():
        advice += " In a container, the image needs bubblewrap, and the host user namespaces."
    return RunError(f"No sandbox works ({why}). {advice} sandbox.kind=unsafe runs programs without one.")


def _send_and_close(process: Process, data: bytes) -> None:
    """Write the last of a process's standard input."""
    assert process.stdin
    process.stdin.write(data)
    process.stdin.close()


def _kill(process: Process) -> None:
    """Kill a launcher, which takes its sandbox along."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _describe_exit(process: Process, errors: bytes | bytearray) -> str:
    """Say in a line why a program ended badly."""
    # A signal shows as minus its number, or if a launcher reports it, as 128 plus that.
    if process.returncode in (-signal.SIGXCPU, 128 + signal.SIGXCPU):
        return OUT_OF_TIME
    return _last_line(errors) or "it ended early"


def _last_line(errors: bytes | bytearray) -> str:
    """Return the last line of an error stream, which in a traceback names the exception."""
    end = errors[-2000:].decode(errors="replace").strip()
    return end.rpartition("\n")[2][:MESSAGE_CHARACTERS]

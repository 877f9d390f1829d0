"""Start the harness in a sandbox, watch what it prints, and leave nothing of it behind."""

import asyncio
import logging
import marshal
import os
import re
import secrets
import signal
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from rlvr.cluster.wrappers import in_container
from rlvr.errors import RunError
from rlvr.rewards.config import SandboxConfig
from rlvr.rewards.sandbox import harness
from rlvr.rewards.sandbox.launchers import Launcher, launchers
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)

BOOT = "import marshal, sys; exec(marshal.load(sys.stdin.buffer))"
START_SECONDS = 60
OUT_OF_TIME = "out of time"
PROBE_THREADS = 64
PROBE = f"""
import os, threading
threading.stack_size(2**16)
started = 0
try:
    while started < {PROBE_THREADS}:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        started += 1
except RuntimeError:
    pass
print(started, os.getuid(), os.stat("/proc/self/ns/user").st_ino if os.path.exists("/proc/self/ns") else 0)
"""


class SandboxError(Exception):
    """The sandbox did not start. That says nothing about the program."""


class _TooMuchOutputError(Exception):
    """A program went past `sandbox.output_mb`."""


@dataclass(frozen=True)
class Ending:
    """How a program ended. `problem` is empty if it exited with 0, within its limits."""

    problem: str
    output: bytes = b""
    status: int | None = None


class Runner:
    """`start` picks the first launcher that works. Each job then gets a new sandbox."""

    def __init__(self, config: SandboxConfig, size: int) -> None:
        self.name, self.config, self._size = "", config, size
        self._places, self._starting = asyncio.Semaphore(size), asyncio.Lock()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._seconds = 2 * config.seconds + 1
        self.launcher: Launcher

    async def start(self) -> None:
        """Choose a launcher, or say why there is none."""
        async with self._starting:
            if self.name:
                return
            self._scratch, reasons = (
                tempfile.TemporaryDirectory(prefix="rlvr-sandbox-", ignore_cleanup_errors=True),
                {},
            )
            for launcher in launchers(self.config, Path(self._scratch.name)):
                self.launcher, name = launcher, launcher.name
                try:
                    await self._probe()
                except (SandboxError, OSError) as error:
                    reasons[name] = f"{name}: {error}"
                else:
                    self.name = name
                    return
        wanted = (
            "neither bwrap nor apptainer is" if self.config.kind == "auto" else f"{self.config.kind} is not"
        )
        why = "; ".join(reasons.values()) or f"{wanted} on the PATH"
        nested = " In a container, the image needs bubblewrap, and the host user namespaces." * in_container()
        raise RunError(
            f"No sandbox works ({why}). "
            f"Install bubblewrap or Apptainer.{nested} sandbox.kind=unsafe runs programs without one."
        )

    async def run(self, job: dict[str, Any], message: bytes = b"") -> Ending:
        """Do one of the harness's jobs, and send it a message once it is ready."""
        await self.start()
        async with self._places:
            return await self._run(job, message)

    async def run_pair(self, solution: dict[str, Any], tests: dict[str, Any]) -> Ending:
        """Run a solution and its tests, each one's output being the other's input. The tests' end counts."""
        await self.start()
        async with self._places, self._started(solution) as server, self._started(tests) as tester:
            printed, errors = bytearray(), bytearray()

            async def answer() -> None:
                assert tester.stdin
                await self._pump(server.stdout, tester.stdin.write)
                tester.stdin.close()

            async def ask() -> None:
                assert server.stdin
                await self._pump(tester.stdout, server.stdin.write)
                await tester.wait()
                _kill(server)
                await server.wait()  # If it had ended by itself, its status says why.

            work = [
                answer(),
                ask(),
                self._pump(server.stderr, printed.extend),
                self._pump(tester.stderr, errors.extend),
            ]
            if limit := await self._within_limits(work):
                return Ending(limit, bytes(errors))
            blame = (server, printed) if b"the solution ended" in errors else (tester, errors)
            return Ending((tester.returncode and _problem(*blame)) or "", bytes(errors), tester.returncode)

    async def run_shell(
        self, command: list[str], script: bytes, seconds: float, watch: Callable[[], Coroutine[Any, Any, str]]
    ) -> Ending:
        """Send a script to a command that says when it is ready. If `watch` returns, that ends it."""
        async with self._places, self._spawned(command, b"") as process:
            assert process.stdin
            process.stdin.write(script)
            process.stdin.close()
            output, watcher = bytearray(), asyncio.create_task(watch())
            watcher.add_done_callback(lambda task: task.cancelled() or _kill(process))
            work = [
                self._pump(process.stdout, output.extend),
                self._pump(process.stderr, len),
                process.wait(),
            ]
            try:
                limit = await self._within_limits(work, seconds)
                return Ending(
                    watcher.result() if watcher.done() else limit, bytes(output), process.returncode
                )
            finally:
                watcher.cancel()

    def close(self) -> None:
        """Delete the scratch folder."""
        if self._scratch:
            self._scratch.cleanup()

    async def _probe(self) -> None:
        """Check that Python starts and a limit on processes holds, and leave room for others' threads."""
        self.processes = PROBE_THREADS
        ending = await self._run({"job": "run", "code": PROBE, "input": b""}, b"")
        if ending.problem:
            raise SandboxError(ending.problem)
        if self.config.kind == "unsafe":
            log.warning(
                "sandbox.kind=unsafe: the model's programs can read, change and send all that you can."
            )
            return
        started, user, namespace = map(int, ending.output.split())
        if started >= PROBE_THREADS:
            raise SandboxError("it cannot limit processes, as happens for root without privileges")
        if started and (user != os.getuid() or _counts_apart(namespace)):  # The launcher's threads count too.
            self.processes = self.config.processes + PROBE_THREADS - started - 1
        else:
            processes = [p.info for p in psutil.process_iter(["uids", "num_threads"])]
            ours = sum(
                p["num_threads"] or 0 for p in processes if p["uids"] and p["uids"].real == os.getuid()
            )
            self.processes = ours + 1024 + self.config.processes * self._size

    async def _run(self, job: dict[str, Any], message: bytes) -> Ending:
        """Do a job, and collect its output."""
        async with self._started(job) as process:
            assert process.stdin
            process.stdin.write(message)
            process.stdin.close()
            output, errors = bytearray(), bytearray()
            work = [
                self._pump(process.stdout, output.extend),
                self._pump(process.stderr, errors.extend),
                process.wait(),
            ]
            if limit := await self._within_limits(work):
                return Ending(limit, bytes(output))
            return Ending(
                _problem(process, errors) if process.returncode else "", bytes(output), process.returncode
            )

    async def _within_limits(self, work: list[Any], seconds: float = 0) -> str:
        """Wait for all the work, and name the limit that it broke, if any."""
        try:
            await asyncio.wait_for(all_of(work), seconds or self._seconds)
        except TimeoutError:
            return OUT_OF_TIME
        except _TooMuchOutputError:
            return "too much output"
        return ""

    async def _pump(self, stream: asyncio.StreamReader | None, write: Callable[[bytes], object]) -> None:
        """Pass a stream on until it ends."""
        room = self.config.output_mb * 2**20
        while stream and (data := await stream.read(2**16)):
            if (room := room - len(data)) < 0:
                raise _TooMuchOutputError
            write(data)

    def _started(self, job: dict[str, Any]) -> AbstractAsyncContextManager[Process]:
        """Start the harness on a job."""
        python = [self.launcher.python, "-I", "-S", "-B", "-X", "utf8", "-c", BOOT]
        return self._spawned(
            [*self.launcher.command(), *python], _harness() + marshal.dumps(job | self._settings())
        )

    @asynccontextmanager
    async def _spawned(self, command: list[str], opening: bytes) -> AsyncIterator[Process]:
        """Yield a process that is ready. Afterwards, wait until all that held its pipes is dead."""
        assert self._scratch
        process = await asyncio.create_subprocess_exec(
            *command,
            **dict[str, Any](stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True),
            env={"PATH": os.defpath + ":/usr/sbin:/sbin"},
            cwd=self._scratch.name,
        )
        assert process.stdin and process.stdout
        ready = b""
        try:
            process.stdin.write(opening)
            with suppress(TimeoutError):
                ready = await asyncio.wait_for(process.stdout.read(1), START_SECONDS)
            if ready == harness.READY:
                yield process
        finally:
            _kill(process)
            process.stdin.close()
            errors = b""
            with suppress(TimeoutError):
                _, errors = await asyncio.wait_for(process.communicate(), 5)
        if ready != harness.READY:
            raise SandboxError(_last_line(errors) or "it did not start")

    def _settings(self) -> dict[str, Any]:
        """Return the limits of one job. Root becomes another user."""
        config, safe = self.config, self.config.kind != "unsafe"
        limits = {
            "RLIMIT_AS": config.memory_mb * 2**20,
            "RLIMIT_FSIZE": config.output_mb * 2**20,
            "RLIMIT_CORE": 0,
        }
        limits |= {"RLIMIT_NOFILE": 64, "RLIMIT_STACK": 2**27} | (
            {"RLIMIT_NPROC": self.processes} if safe else {}
        )
        return {
            "limits": {name: (n, n) for name, n in limits.items()}
            | {"RLIMIT_CPU": (config.seconds, config.seconds + 1)},
            "alarm": self._seconds + START_SECONDS,
            "user": new_user() if safe else None,
            "packages": self.launcher.packages,
        }


def new_user() -> int:
    """Pick a user that nobody else is."""
    return 2**30 + secrets.randbelow(2**29)


@cache
def _harness() -> bytes:
    """Compile the harness. The sandbox runs this very Python, so bytecode will do."""
    return marshal.dumps(compile(Path(harness.__file__).read_text(), "harness", "exec"))


def _counts_apart(namespace: int) -> bool:
    """Tell whether a user namespace has its own count of processes. Otherwise all of the user's count."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return version >= (5, 14) and namespace not in (0, Path("/proc/self/ns/user").stat().st_ino)


def _kill(process: Process) -> None:
    """Kill a launcher, which takes its sandbox along."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _problem(process: Process, errors: bytes | bytearray) -> str:
    """Say why a program ended badly."""
    if process.returncode in (-signal.SIGXCPU, 128 + signal.SIGXCPU):
        return OUT_OF_TIME
    return _last_line(errors) or "it ended early"


def _last_line(errors: bytes | bytearray) -> str:
    """Return the end of an error stream."""
    return errors[-2000:].decode(errors="replace").strip().rpartition("\n")[2][:200]

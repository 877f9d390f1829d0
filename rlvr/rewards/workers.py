"""Call functions in warm processes that can be killed. A thread cannot be, and may never let go."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlvr.errors import RunError

PROMPT_SECONDS = 0.25
"""A call that takes longer gives up its place, so that quick ones need not wait for it."""
SLOW_CALLS = 16


class WorkerDiedError(Exception):
    """A worker ended in the middle of a call."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"its process died after {seconds:.1f} s")
        self.seconds = seconds


@dataclass
class _Worker:
    """A process, and the socket to it. Messages are framed as multiprocessing frames them."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    pid: int = 0

    async def receive(self) -> Any:
        """Read one message."""
        return pickle.loads(await self.reader.readexactly(int.from_bytes(await self.reader.readexactly(4))))

    def kill(self) -> None:
        """End the process, and all that it started."""
        self.writer.close()
        with suppress(ProcessLookupError, PermissionError):
            if self.pid:
                os.killpg(self.pid, signal.SIGKILL)


class Workers:
    """The first call starts a process that runs `warm_up`; workers are forked from it in milliseconds."""

    def __init__(self, warm_up: Callable[[], object] | None, size: int) -> None:
        self._warm_up = warm_up
        self._places, self._processes = asyncio.Semaphore(size), asyncio.Semaphore(size + SLOW_CALLS)
        self._idle: list[_Worker] = []
        self._server: subprocess.Popen[bytes] | None = None

    async def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        """Return the function's result. After `seconds`, or if the caller leaves, its worker is killed."""
        request = pickle.dumps((function, arguments))
        async with self._processes:
            async with self._places:
                worker = self._idle.pop() if self._idle else await self._fork()
                exchange = asyncio.create_task(self._exchange(worker, request, seconds))
                try:
                    await asyncio.wait([exchange], timeout=PROMPT_SECONDS)
                except asyncio.CancelledError:
                    exchange.cancel()
                    raise
            result, error = await exchange
        if error:
            raise error
        return result

    def close(self) -> None:
        """End all the processes."""
        while self._idle:
            self._idle.pop().kill()
        if server := self._server:
            self._control.close()
            with suppress(subprocess.TimeoutExpired):  # If it is still warming up, it has no workers.
                server.wait(1)
            server.kill()
            server.wait()

    async def _exchange(self, worker: _Worker, request: bytes, seconds: float | None) -> Any:
        """Make one call, for its result and error. Only a worker that has answered is used again."""
        start, reply = time.monotonic(), None
        try:
            async with asyncio.timeout(seconds):
                worker.writer.write(len(request).to_bytes(4) + request)
                reply = await worker.receive()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerDiedError(time.monotonic() - start) from None
        finally:
            self._idle.append(worker) if reply else worker.kill()
        return reply

    async def _fork(self) -> _Worker:
        """Ask for a worker, and wait until it is ready."""
        if not self._server or self._server.poll() is not None:
            self._start_server()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        worker = _Worker(*await asyncio.open_connection(sock=ours))
        try:
            worker.pid = await worker.receive()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RunError("The reward's worker processes do not start. Mend the error above.") from None
        finally:
            if not worker.pid:
                worker.kill()
        return worker

    def _start_server(self) -> None:
        """Start the process that forks. It sees our modules, and prints to standard error."""
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "rlvr.rewards.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        assert self._server.stdin
        with self._server.stdin as pipe:
            pickle.dump(self._warm_up, pipe)

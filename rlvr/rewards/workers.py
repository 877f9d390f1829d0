"""Call functions in worker processes, which can be killed if a call hangs. A thread cannot be."""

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

QUICK_CALL_SECONDS = 0.25
"""A call that takes longer gives up its slot, so that quick ones need not wait behind it."""
MAX_SLOW_CALLS = 16
"""How many processes a pool may have beyond its size, for the calls that have given up their slots."""

HEADER_BYTES = 4
"""A message starts with its length, as `multiprocessing.connection` frames it at the other end."""
STDERR_FD = 2


class WorkerDiedError(Exception):
    """A worker ended in the middle of a call, `seconds` after the call began."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"its process died after {seconds:.1f} s")
        self.seconds = seconds


@dataclass
class _Worker:
    """A worker process, and the socket to it."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    pid: int = 0
    """0 until the worker has said that it is ready."""

    def send(self, message: bytes) -> None:
        """Write one message."""
        self.writer.write(len(message).to_bytes(HEADER_BYTES) + message)

    async def receive(self) -> Any:
        """Read and unpickle one message."""
        header = await self.reader.readexactly(HEADER_BYTES)
        message = await self.reader.readexactly(int.from_bytes(header))
        return pickle.loads(message)

    def kill(self) -> None:
        """End the process, and all that it started."""
        self.writer.close()
        if self.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


class WorkerPool:
    """Worker processes that are forked on demand, and reused for as long as they answer.

    The first call starts a fork server, which runs `warm_up` once for all the workers.
    Up to `size` quick calls run at a time.
    """

    def __init__(self, warm_up: Callable[[], object] | None, size: int) -> None:
        self._warm_up = warm_up
        self._quick_slots = asyncio.Semaphore(size)
        self._process_slots = asyncio.Semaphore(size + MAX_SLOW_CALLS)
        self._idle: list[_Worker] = []
        self._server: subprocess.Popen[bytes] | None = None

    async def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        """Call a function in a worker, and return its result or raise its error.

        After `seconds`, or if the caller is cancelled, the worker is killed.
        """
        async with self._process_slots:
            async with self._quick_slots:
                # Only now, since thousands of calls may wait, and a pickle holds the files of its images.
                request = pickle.dumps((function, arguments))
                worker = self._idle.pop() if self._idle else await self._fork()
                exchange = asyncio.create_task(self._exchange(worker, request, seconds))
                try:
                    await asyncio.wait([exchange], timeout=QUICK_CALL_SECONDS)
                except asyncio.CancelledError:
                    exchange.cancel()  # `asyncio.wait` does not pass a cancellation on.
                    raise
            result, error = await exchange

        if error:
            raise error
        return result

    def close(self) -> None:
        """End the workers and the fork server."""
        while self._idle:
            self._idle.pop().kill()
        if not self._server:
            return

        self._control.close()  # At this, the server kills the busy workers and exits.
        with suppress(subprocess.TimeoutExpired):  # If it is still warming up, it has no workers.
            self._server.wait(1)
        self._server.kill()
        self._server.wait()

    async def _exchange(self, worker: _Worker, request: bytes, seconds: float | None) -> Any:
        """Make one call, and return its result and error. Only a worker that has answered is used again."""
        start = time.monotonic()
        reply = None
        try:
            async with asyncio.timeout(seconds):
                worker.send(request)
                reply = await worker.receive()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerDiedError(time.monotonic() - start) from None
        finally:
            if reply:
                self._idle.append(worker)
            else:
                worker.kill()
        return reply

    async def _fork(self) -> _Worker:
        """Ask the fork server for a worker, and wait until that is ready."""
        if not self._server or self._server.poll() is not None:
            self._start_server()

        our_end, worker_end = socket.socketpair()
        with worker_end:
            socket.send_fds(self._control, [b"+"], [worker_end.fileno()])
        reader, writer = await asyncio.open_connection(sock=our_end)

        worker = _Worker(reader, writer)
        try:
            worker.pid = await worker.receive()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RunError("The reward's worker processes do not start. Mend the error above.") from None
        finally:
            if not worker.pid:
                worker.kill()
        return worker

    def _start_server(self) -> None:
        """Start the fork server. It can import what we can, and prints to standard error."""
        self._control, server_end = socket.socketpair()
        with server_end:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "rlvr.rewards.forkserver", str(server_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=STDERR_FD,
                pass_fds=[server_end.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )

        assert self._server.stdin
        with self._server.stdin as pipe:
            pickle.dump(self._warm_up, pipe)

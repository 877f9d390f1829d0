"""The driver's side of a trainer that has one process for each GPU, on any number of nodes.

Every rank gets every message. Threads do the pickling in both directions, so the event loop goes on serving
episodes. Nothing from a connection is unpickled before it has given the run's secret.

If one rank ends, the trainer is lost, since the others would wait for it for ever.
"""

import asyncio
import logging
import secrets
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvr.cluster.logs import log_tail
from rlvr.cluster.nodes import NodeJob, Nodes
from rlvr.cluster.stacks import StackCollector
from rlvr.errors import HangError, LostError, RunError
from rlvr.models.hardware import Hardware
from rlvr.training.messages import receive, send
from rlvr.training.rank_job import TIMED_OUT, RankJob, hang_message
from rlvr.training.routing.lending import Lender
from rlvr.training.spec import TrainerSpec
from rlvr.training.trainer import Trainer
from rlvr.utils.concurrency import unless_failed

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
"""How often the ranks are checked."""
ABORT_SECONDS = 10
"""How long ranks that hang have to print their stacks."""
IMPORT_SECONDS = 60.0
"""The extra time that a rank has for its first heartbeat, which comes only after its imports."""


class RankTrainer(Trainer):
    """A trainer whose workers are `RankJob`s. The first message starts them, and `close` kills them."""

    def __init__(self, spec: TrainerSpec, hardware: Hardware, nodes: Nodes) -> None:
        super().__init__()
        self._spec = spec
        self._hardware = hardware
        self._nodes = nodes
        self._loop = asyncio.get_running_loop()

        self._jobs: list[NodeJob] = []
        """The ranks' processes, by rank."""
        self._admitted: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._connections: list[socket.socket] = []
        """The ranks' sockets, in the order in which they connected."""
        self._results: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._lender = Lender()
        self._tasks: list[asyncio.Task[Any]] = []
        self._exchange: asyncio.Task[Any] | None = None
        """The last message, from its sending to the last rank's result."""
        self._silent_seconds = dict.fromkeys(range(nodes.compute.ranks), -IMPORT_SECONDS)
        """The time since each rank's last heartbeat.

        `_watch` adds it up, and reads no clock. So a stall of this process cannot make a rank look dead.
        """

    async def close(self) -> None:
        """Kill the ranks."""
        if self._exchange:
            self._exchange.cancel()
            await asyncio.gather(self._exchange, return_exceptions=True)
        for task in self._tasks:
            task.cancel()
        try:
            if self.lost.done() and isinstance(self.lost.result(), HangError):
                await self._log_stacks()
        finally:
            for job in self._jobs:
                job.kill()
            for connection in self._connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # Unlike `close`, this wakes its threads.

    async def _log_stacks(self) -> None:
        """Abort the ranks that are left after a hang, and log where each of them was."""
        collector = StackCollector({job.log: 0 for job in self._jobs})
        for job in self._jobs:
            job.abort()
        with suppress(TimeoutError):
            async with asyncio.timeout(ABORT_SECONDS):
                while any(job.running for job in self._jobs):  # noqa: ASYNC110 - Jobs can only be polled.
                    await asyncio.sleep(WATCH_SECONDS)
        log.warning(collector.collect())

    async def _send(self, message: str, *arguments: Any) -> Any:
        """Send a message to all ranks, wait for all, and return rank 0's result.

        If the caller is cancelled, as by a stop during an evaluation, the ranks still finish its message.
        They can then take the next, which saves the run.
        """
        if self._exchange and not self._exchange.done():
            await asyncio.shield(asyncio.gather(self._exchange, return_exceptions=True))
        if self.lost.done():
            raise self.lost.result()

        exchange = unless_failed(self.lost, self._send_and_collect(message, *arguments))
        self._exchange = asyncio.create_task(exchange)
        return await asyncio.shield(self._exchange)

    async def _send_and_collect(self, message: str, *arguments: Any) -> Any:
        """Broadcast a message, and take one result from each rank."""
        if not self._jobs:
            await self._start_ranks()
        await self._broadcast((message, *self._lender.lend(arguments)))

        results = {}
        for _ in self._connections:
            rank, result = await self._results.get()
            results[rank] = result
        self._lender.release()
        if isinstance(results[0], RunError):  # A single rank returns its error, and lives on.
            raise results[0]
        return results[0]

    async def _broadcast(self, value: Any) -> None:
        """Send a value to every rank, from a thread."""
        try:
            await asyncio.to_thread(send, value, self._connections)
        except OSError as error:
            # Most likely a rank has ended, and `_watch` is about to say so with its log.
            await asyncio.sleep(self._nodes.compute.hang_seconds)
            self._lose(LostError(f"The connection to a backprop rank broke ({error}). Check the network."))
        except Exception as error:
            self._lose(error)  # The ranks have half a message.
            raise

    async def _start_ranks(self) -> None:
        """Start the ranks, listen on a free port until all have connected, and tell them where they meet."""
        compute = self._nodes.compute
        folder, secret = self._nodes.private_folder("trainer")
        one_node = compute.nodes == 1
        listener = socket.create_server(("127.0.0.1" if one_node else "0.0.0.0", 0))
        host = "127.0.0.1" if one_node else socket.gethostname()
        port = listener.getsockname()[1]

        accepting = asyncio.create_task(self._accept(listener, secret.encode()))
        try:
            for rank in range(compute.ranks):
                job = RankJob(
                    spec=self._spec,
                    hardware=self._hardware,
                    rank=rank,
                    ranks=compute.ranks,
                    ranks_per_node=compute.ranks_per_node,
                    driver=(host, port),
                    folder=folder,
                    hang_seconds=compute.hang_seconds,
                )
                node = rank // compute.ranks_per_node
                self._jobs.append(self._nodes.start("trainer", job, node))
            self._tasks.append(asyncio.create_task(self._watch()))
            for _ in self._jobs:
                self._connections.append(await self._admitted.get())
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()

        if compute.ranks > 1:
            store_port = await self._outcome("store")
            await self._broadcast(store_port)

    async def _accept(self, listener: socket.socket, secret: bytes) -> None:
        """Accept connections until cancelled."""
        listener.setblocking(False)
        while True:
            with suppress(ConnectionError):  # The caller has hung up already.
                connection, _ = await self._loop.sock_accept(listener)
                # Each has a task of its own, so that a caller who says nothing holds up no rank.
                self._tasks.append(asyncio.create_task(self._admit(connection, secret)))

    async def _admit(self, connection: socket.socket, secret: bytes) -> None:
        """Start listening to a caller that opens with the secret, and hang up on anyone else."""
        given = b""
        try:
            with suppress(OSError):
                while len(given) < len(secret):
                    part = await self._loop.sock_recv(connection, len(secret) - len(given))
                    if not part:
                        break
                    given += part
        finally:  # A silent caller's socket is closed too, when this task is cancelled.
            is_rank = secrets.compare_digest(given, secret)
            if not is_rank:
                connection.close()

        if is_rank:
            connection.setblocking(True)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._listen, args=[connection], daemon=True).start()
            self._admitted.put_nowait(connection)

    def _listen(self, connection: socket.socket) -> None:
        """In a thread, pass a rank's messages to the event loop, until either of them ends."""
        with connection, connection.makefile("rb") as incoming, suppress(EOFError, OSError, RuntimeError):
            while True:
                # No variable holds the message, which may be large, while the next one is awaited.
                self._take(connection, *receive(incoming))

    def _take(self, connection: socket.socket, kind: str, value: Any) -> None:
        """Hand a message to the event loop. A request for experts is answered here, since its rank waits."""
        if kind == "experts":
            send(self._lender.read(value), [connection])
        else:
            self._loop.call_soon_threadsafe(self._dispatch, kind, value)

    def _dispatch(self, kind: str, value: Any) -> None:
        """Act on a rank's message."""
        if kind == "result":
            self._results.put_nowait(value)
        elif kind == "alive":
            self._silent_seconds[value] = 0
        elif kind == "warning":
            log.warning(value)
        elif kind == "error":
            self._lose(value)
        else:
            self._on_notice(kind, value)

    async def _watch(self) -> None:
        """Declare the trainer lost as soon as a rank ends or freezes."""
        while not self.lost.done():
            await asyncio.sleep(WATCH_SECONDS)
            for rank, job in enumerate(self._jobs):
                self._silent_seconds[rank] += WATCH_SECONDS
                failure = self._failure(rank, job)
                if failure:
                    self._lose(type(failure)(f"{failure}\n{log_tail(job.log)}"))

    def _failure(self, rank: int, job: NodeJob) -> LostError | None:
        """Return what has gone wrong with a rank, or None if it is alive."""
        limit = self._nodes.compute.hang_seconds
        if not job.running:
            return _why_ended(rank, job.log, limit)
        if self._silent_seconds[rank] > limit:
            return HangError(
                f"Backprop rank {rank} has been silent for {limit:.0f} s. "
                "Check its node, or raise compute.hang_seconds."
            )
        return None

    def _lose(self, reason: Exception) -> None:
        """Record why the trainer is gone. The first reason is the cause, so later ones are dropped."""
        if not self.lost.done():
            self.lost.set_result(reason)


def _why_ended(rank: int, job_log: Path, hang_seconds: float) -> LostError:
    """Explain a rank that ended without a word. On a timeout, NCCL aborts it and leaves only a log line."""
    with suppress(OSError):
        written = job_log.read_text(errors="replace")
        if any(text in written for text in TIMED_OUT):
            return HangError(hang_message(rank, hang_seconds))
    return LostError(
        f"Backprop rank {rank} has ended. If its log shows no error it was killed, most often "
        "for lack of host memory: raise compute.memory_gb_per_gpu."
    )

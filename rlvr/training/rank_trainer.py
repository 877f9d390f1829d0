"""The trainer as one process for each GPU, on any number of nodes."""

import asyncio
import logging
import pickle
import secrets
import socket
from contextlib import suppress
from typing import Any

from rlvr.cluster.logs import log_tail
from rlvr.cluster.nodes import Job, Nodes
from rlvr.concurrency import unless
from rlvr.errors import LostError, RunError
from rlvr.training.hardware import Hardware
from rlvr.training.rank_job import LENGTH_BYTES, RankJob, frame
from rlvr.training.spec import TrainerSpec
from rlvr.training.trainer import Trainer

log = logging.getLogger(__name__)

TICK, IMPORT_SECONDS = 0.5, 60.0


class RankTrainer(Trainer):
    """The first message starts the ranks, which then call in; `close` kills them.

    Every rank gets every message. Nothing from a connection is unpickled before it has given the
    secret. One rank's end is the trainer's: the others would wait for it for ever.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, nodes: Nodes) -> None:
        super().__init__()
        self._spec, self._hardware, self._nodes = spec, hardware, nodes
        self._jobs: list[Job] = []
        self._writers: asyncio.Queue[asyncio.StreamWriter] = asyncio.Queue()
        self._ranks: list[asyncio.StreamWriter] = []
        self._results: asyncio.Queue[Any] = asyncio.Queue()
        self._tasks: list[asyncio.Task[Any]] = []
        self._silent = dict.fromkeys(range(nodes.compute.ranks), -IMPORT_SECONDS)
        """In ticks of our own, so that a stall of this process cannot make a rank look dead."""

    async def close(self) -> None:
        """Kill the ranks."""
        for task in self._tasks:
            task.cancel()
        for job in self._jobs:
            job.kill()
        for writer in self._ranks:
            writer.close()

    async def _send(self, message: str, *arguments: Any) -> Any:
        """Send a message to all ranks, and return the result, which is the same on all."""

        async def exchange() -> Any:
            if not self._jobs:
                await self._start_ranks()
            data = frame((message, *arguments))
            for writer in self._ranks:
                writer.write(data)
            results = [await self._results.get() for _ in self._ranks]
            if isinstance(results[0], RunError):
                raise results[0]
            return results[0]

        if self.lost.done():
            raise self.lost.result()
        try:
            return await unless(self.lost, exchange())
        except asyncio.CancelledError:
            self._lose(RunError("The trainer was interrupted. Run the same command again to resume."))
            raise

    async def _start_ranks(self) -> None:
        """Listen on a free port until every rank has called."""
        compute, (folder, secret) = self._nodes.compute, self._nodes.private_folder("trainer")
        self._secret = secret.encode()
        alone = compute.nodes == 1
        server = await asyncio.start_server(self._accept, "127.0.0.1" if alone else "0.0.0.0", 0)
        address = "127.0.0.1" if alone else socket.gethostname(), server.sockets[0].getsockname()[1]
        try:
            for rank in range(compute.ranks):
                job = RankJob(
                    self._spec, self._hardware, rank, compute.ranks, compute.ranks_per_node, address, folder
                )
                self._jobs.append(self._nodes.start("trainer", job, rank // compute.ranks_per_node))
            self._tasks.append(asyncio.create_task(self._watch()))
            self._ranks = [await self._writers.get() for _ in self._jobs]
        finally:
            server.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Start listening to a caller."""
        self._tasks.append(asyncio.create_task(self._listen(reader, writer)))

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Take a rank's messages, and hang up on anyone else."""
        with suppress(asyncio.IncompleteReadError, OSError):
            if secrets.compare_digest(await reader.readexactly(len(self._secret)), self._secret):
                self._writers.put_nowait(writer)
                while True:
                    length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
                    kind, value = pickle.loads(await reader.readexactly(length))
                    if kind == "result":
                        self._results.put_nowait(value)
                    elif kind == "alive":
                        self._silent[value] = 0
                    elif kind == "warning":
                        log.warning(value)
                    elif kind == "error":
                        self._lose(value)
                    else:
                        self._hear(kind, value)
        writer.close()

    async def _watch(self) -> None:
        """Notice the first rank that ends or freezes."""
        limit = self._nodes.compute.hang_seconds
        while not self.lost.done():
            await asyncio.sleep(TICK)
            for rank, job in enumerate(self._jobs):
                self._silent[rank] += TICK
                if not job.running:
                    what = (
                        "has ended. If its log shows no error it was killed, most often "
                        "for lack of host memory: raise compute.memory_gb_per_gpu."
                    )
                elif self._silent[rank] > limit:
                    what = (
                        f"has been silent for {limit:.0f} s. Check its node, or raise compute.hang_seconds."
                    )
                else:
                    continue
                self._lose(LostError(f"Backprop rank {rank} {what}\n{log_tail(job.log)}"))

    def _lose(self, reason: Exception) -> None:
        """Record why the trainer is gone; the first reason is the cause."""
        if not self.lost.done():
            self.lost.set_result(reason)

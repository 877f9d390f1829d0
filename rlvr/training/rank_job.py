"""One backprop rank: a job that connects to the driver, joins the other ranks, and serves messages.

The rank opens the connection with the run's secret. All that follows, in both directions, is `messages`. The
driver sends `(method of Worker, *arguments)`. The rank sends `(kind, value)`, where the kind is `result`,
`error`, `alive`, `warning`, `store`, `experts`, or that of a `Worker`'s notice. The driver answers `experts`.
"""

import hashlib
import logging
import os
import socket
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from rlvr.cluster.environment import prefer_expandable_segments
from rlvr.cluster.heartbeat import INTERVAL
from rlvr.errors import HangError, RunError, disk_full, full_path, is_disk_full
from rlvr.experts import LentSpan
from rlvr.models.hardware import Hardware
from rlvr.training.messages import receive, send
from rlvr.training.ranks import DISK_TIMEOUT, Ranks
from rlvr.training.routing.lending import borrow
from rlvr.training.spec import TrainerSpec
from rlvr.training.worker import Notify, Worker
from rlvr.utils.concurrency import rare_garbage_collection
from rlvr.utils.standstill import Standstill, excused

FROM_EVERY_RANK = ("result", "error", "alive", "experts")
"""The kinds that every rank sends. Any other would be the same from all, so only rank 0 sends it."""
COMPUTING = ("update", "scores", "entropies", "top_k", "divergences", "assess", "stage", "publish", "offload")
"""The messages that wait for no disk, so that a long wait for a GPU or in a collective is a hang."""
TIMED_OUT = ("Timed out waiting", "collective operation timeout")
"""How gloo and NCCL say that a collective took too long."""


def hang_message(rank: int, seconds: float) -> str:
    """Return the error text for a rank that gave up waiting in a collective."""
    return (
        f"Backprop rank {rank} waited {seconds:.0f} s for the other ranks in an update. "
        "Check their nodes and the network between them, or raise compute.hang_seconds."
    )


class _WarningRelay(logging.Handler):
    """Passes rank 0's warnings to the driver, which shows them."""

    def __init__(self, notify: Notify) -> None:
        super().__init__(logging.WARNING)
        self._notify = notify

    def emit(self, record: logging.LogRecord) -> None:
        """Send one warning."""
        self._notify("warning", record.getMessage())


@dataclass(frozen=True)
class RankJob:
    """What a rank's process runs. Rank 0 is on the driver's node, and hosts the store where ranks meet."""

    spec: TrainerSpec
    hardware: Hardware
    rank: int
    ranks: int
    """The number of ranks, on all nodes."""
    ranks_per_node: int
    driver: tuple[str, int]
    """The host and the port on which the driver listens."""
    folder: Path
    """The private folder that holds the run's secret."""
    hang_seconds: float
    """How long a collective may take while the ranks compute."""

    @property
    def _on_one_node(self) -> bool:
        """Whether all ranks share a node, so that nothing needs to be open to the network."""
        return self.ranks == self.ranks_per_node

    def __call__(self) -> None:
        """Serve until the driver hangs up. Any error ends the process, and a known one is reported first."""
        prefer_expandable_segments()
        secret = (self.folder / "secret").read_bytes()
        with socket.create_connection(self.driver) as driver, driver.makefile("rb") as incoming:
            driver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            driver.sendall(secret)

            notify = self._make_notify(driver)
            threading.Thread(target=self._send_heartbeats, args=[notify], daemon=True).start()
            if self.rank == 0:
                logging.getLogger("rlvr").addHandler(_WarningRelay(notify))

            try:
                self._serve(incoming, notify, secret)
            except Exception as error:
                if isinstance(error, RunError):
                    notify("error", error)
                elif is_disk_full(error):
                    notify("error", disk_full(full_path(error)))
                raise

    def _make_notify(self, driver: socket.socket) -> Notify:
        """Return the function with which all of this process's threads send to the driver."""
        lock = threading.Lock()  # Or two threads' messages would be mixed in the stream.

        def notify(kind: str, value: Any) -> None:
            if self.rank == 0 or kind in FROM_EVERY_RANK:
                with lock:
                    send((kind, value), [driver])

        return notify

    def _send_heartbeats(self, notify: Notify) -> None:
        """Show that this process runs and its computation is not stuck, until the driver hangs up."""
        standstill = Standstill()
        with suppress(OSError):
            while True:
                # The driver's own patience comes on top, so a collective's timeout is the first to speak.
                if standstill.look() * INTERVAL < self.hang_seconds / 2:
                    notify("alive", self.rank)
                time.sleep(INTERVAL)

    def _serve(self, incoming: BinaryIO, notify: Notify, secret: bytes) -> None:
        """Join the other ranks, and carry out messages until there are no more."""
        hardware = self._take_hardware()
        with excused():  # The other ranks may be slow to start.
            store = self._connect_store(incoming, notify, secret)
            self._join_process_group(store)
            groups = Ranks(hardware, self.spec.train).mesh.groups if self.ranks > 1 else []

        worker = Worker(self.spec, hardware, notify)
        with rare_garbage_collection():
            connected = True
            while connected:
                connected = self._serve_one(worker, groups, incoming, notify)

    def _serve_one(self, worker: Worker, groups: list[Any], incoming: BinaryIO, notify: Notify) -> bool:
        """Carry out the driver's next message. Return False if the driver has hung up.

        This is a method of its own, so that a step's samples are freed before the next message is awaited.
        """
        try:
            with excused():
                message, *arguments = receive(incoming)
        except EOFError:
            return False

        def fetch_experts(spans: list[LentSpan]) -> list[np.ndarray]:
            notify("experts", spans)
            return receive(incoming)  # The driver sends nothing else until it has this message's results.

        arguments = borrow(arguments, fetch_experts)
        computing = message in COMPUTING
        for group in groups:
            _set_timeout(group, timedelta(seconds=self.hang_seconds) if computing else DISK_TIMEOUT)

        try:
            with nullcontext() if computing else excused():  # The other messages wait for disks.
                result = worker.handle(message, *arguments)
        except RunError as error:
            if self.ranks > 1:
                raise
            result = error  # No other rank is left waiting, so this one can still save.
        except RuntimeError as error:
            if computing and any(text in str(error) for text in TIMED_OUT):
                raise HangError(hang_message(self.rank, self.hang_seconds)) from error
            raise

        # Every rank has the same result, which can be large, so the others only say that they are done.
        notify("result", (self.rank, result if self.rank == 0 else None))
        return True

    def _take_hardware(self) -> Hardware:
        """Take this rank's GPU, if there are GPUs, and its share of the node's cores."""
        hardware = self.hardware
        if hardware.device.type == "cuda":
            local_rank = self.rank % self.ranks_per_node
            hardware = Hardware(torch.device("cuda", local_rank), hardware.dtype)
            hardware.check()
            torch.cuda.set_device(hardware.device)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self.ranks_per_node))
        return hardware

    def _connect_store(self, incoming: BinaryIO, notify: Notify, secret: bytes) -> Store:
        """Host or connect to the store in which the ranks exchange addresses. The driver passes its port on.

        A file store would need locks that work across nodes, which many shared disks lack.
        """
        if self.ranks == 1:
            return HashStore()

        host, _ = self.driver
        if self.rank == 0:
            # Left to itself, torch would listen on every interface even when all ranks share a node.
            listener = socket.create_server(("127.0.0.1" if self._on_one_node else "0.0.0.0", 0))
            port = listener.getsockname()[1]
            store = TCPStore(
                host,
                port,
                is_master=True,
                timeout=DISK_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
            notify("store", port)
            receive(incoming)  # Every rank gets every message, so the port comes back here too.
        else:
            port = receive(incoming)
            store = TCPStore(host, port, timeout=DISK_TIMEOUT)

        # The store admits anyone, so it gets only a hash of the secret. That keeps out a stray job's keys.
        return PrefixStore(hashlib.sha256(secret).hexdigest(), store)

    def _join_process_group(self, store: Store) -> None:
        """Make the default process group with the other ranks."""
        if self._on_one_node:
            loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
            os.environ["GLOO_SOCKET_IFNAME"] = loopback
            os.environ["NCCL_SOCKET_IFNAME"] = loopback
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.hardware.device.type == "cuda" else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.ranks,
            timeout=DISK_TIMEOUT,
        )


def _set_timeout(group: Any, timeout: timedelta) -> None:
    """Limit a group's next collectives, FSDP2's among them. gloo raises; NCCL ends the process."""
    # A wrapper's environment may have an older torch, in which this function is private.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timeout, group)

"""One backprop rank: a job that joins the others, calls the driver, and does what it says.

The rank opens with the run's secret. All that follows, in both directions, is `messages`.
"""

import hashlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from rlvr.cluster.environment import prefer_expandable_segments
from rlvr.cluster.heartbeat import INTERVAL
from rlvr.errors import LostError, RunError, disk_full, full_path, is_disk_full
from rlvr.models.hardware import Hardware
from rlvr.training.messages import receive, send
from rlvr.training.ranks import DISK_TIMEOUT
from rlvr.training.spec import TrainerSpec
from rlvr.training.worker import Worker
from rlvr.utils.concurrency import rare_garbage_collection

Tell = Callable[[str, Any], None]

COMPUTING = ("update", "scores", "divergences", "assess")
"""The messages in which ranks meet at every layer, so that a long wait in a collective is a hang."""
TIMED_OUT = ("Timed out waiting", "collective operation timeout")
"""How gloo and NCCL say that a collective took too long."""


def hang_message(rank: int, seconds: float) -> str:
    """Say that a rank gave up on a collective."""
    return (
        f"Backprop rank {rank} waited {seconds:.0f} s for the other ranks in an update. "
        "Check their nodes and the network between them, or raise compute.hang_seconds."
    )


class _Relay(logging.Handler):
    """Passes rank 0's warnings to the driver, which shows them."""

    def __init__(self, tell: Tell) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        """Send one warning."""
        self._tell("warning", record.getMessage())


@dataclass(frozen=True)
class RankJob:
    """What a rank's process runs. Rank 0 is on the driver's node, and hosts the store where ranks meet."""

    spec: TrainerSpec
    hardware: Hardware
    rank: int
    ranks: int
    ranks_per_node: int
    driver: tuple[str, int]
    folder: Path
    """Holds the run's secret."""
    hang_seconds: float

    def __call__(self) -> None:
        """Serve until the driver hangs up. A known problem is reported; any other ends the process."""
        prefer_expandable_segments()
        secret = (self.folder / "secret").read_bytes()
        with socket.create_connection(self.driver) as driver, driver.makefile("rb") as incoming:
            driver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            driver.sendall(secret)
            turn = threading.Lock()

            def tell(kind: str, value: Any) -> None:
                if self.rank == 0 or kind in ("result", "error", "alive"):
                    with turn:
                        send((kind, value), [driver])

            threading.Thread(target=self._beat, args=[tell], daemon=True).start()
            if self.rank == 0:
                logging.getLogger("rlvr").addHandler(_Relay(tell))
            try:
                hardware = self._take_hardware()
                self._join(self._find_store(incoming, tell, secret))
                worker = Worker(self.spec, hardware, tell)
                with rare_garbage_collection():
                    while self._serve_one(worker, incoming, tell):
                        pass
            except Exception as error:
                if isinstance(error, RunError) or is_disk_full(error):
                    tell("error", error if isinstance(error, RunError) else disk_full(full_path(error)))
                raise

    def _serve_one(self, worker: Worker, incoming: BinaryIO, tell: Tell) -> bool:
        """Carry out the driver's next message, whose samples are freed on return. False means no more."""
        try:
            message, *arguments = receive(incoming)
        except EOFError:
            return False
        computing = message in COMPUTING
        if self.ranks > 1:
            _set_timeout(timedelta(seconds=self.hang_seconds) if computing else DISK_TIMEOUT)
        try:
            result = worker.handle(message, *arguments)
        except RunError as error:
            if self.ranks > 1:
                raise
            result = error  # No other rank is left waiting, so this one can still save.
        except RuntimeError as error:
            if computing and any(text in str(error) for text in TIMED_OUT):
                raise LostError(hang_message(self.rank, self.hang_seconds)) from error
            raise
        # Every rank has the same result, which can be large, so only one sends it.
        tell("result", (self.rank, result if self.rank == 0 else None))
        return True

    def _beat(self, tell: Tell) -> None:
        """Show that this process runs, until the driver hangs up."""
        with suppress(OSError):
            while True:
                tell("alive", self.rank)
                time.sleep(INTERVAL)

    def _take_hardware(self) -> Hardware:
        """Take this rank's GPU or its share of the cores."""
        hardware = self.hardware
        if hardware.device.type == "cuda":
            hardware = Hardware(torch.device("cuda", self.rank % self.ranks_per_node), hardware.dtype)
            hardware.check()
            torch.cuda.set_device(hardware.device)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self.ranks_per_node))
        return hardware

    def _find_store(self, incoming: BinaryIO, tell: Tell, secret: bytes) -> Store:
        """Host or call the store in which the ranks exchange addresses. The driver passes its port on.

        A file would need locks that work across nodes, which many shared disks lack.
        """
        if self.ranks == 1:
            return HashStore()
        host = self.driver[0]
        if self.rank == 0:
            # Left to itself, torch would listen on every interface even when all ranks share a node.
            one_node = self.ranks == self.ranks_per_node
            listener = socket.create_server(("127.0.0.1" if one_node else "0.0.0.0", 0))
            port = listener.getsockname()[1]
            store = TCPStore(
                host,
                port,
                is_master=True,
                timeout=DISK_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
            tell("store", port)
            receive(incoming)  # Every rank gets every message.
        else:
            store = TCPStore(host, receive(incoming), timeout=DISK_TIMEOUT)
        # The store admits anyone, so it gets no secret. The prefix keeps out the keys of a stray job.
        return PrefixStore(hashlib.sha256(secret).hexdigest(), store)

    def _join(self, store: Store) -> None:
        """Join the process group."""
        if self.ranks == self.ranks_per_node:  # On a single node, keep the collectives off the network.
            loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
            os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.hardware.device.type == "cuda" else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.ranks,
            timeout=DISK_TIMEOUT,
        )


def _set_timeout(timeout: timedelta) -> None:
    """Limit the default group's next collectives, FSDP2's among them. gloo raises; NCCL ends the process."""
    # A wrapper's environment may have an older torch, in which this function is private.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timeout)

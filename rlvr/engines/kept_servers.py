"""The servers' processes on the run's own nodes that one stage leaves for the next.

Each stage has its own event loop and its own pool, so only the processes are handed on. Replicas that are
SLURM jobs need none of this: `Children` finds them in the queue.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It would import torch on a login node.
    from rlvr.engines.watchdog import Server


class KeptServers:
    """The servers that no pool has at the moment. Whoever makes this must `close` it."""

    def __init__(self) -> None:
        self._by_slot: dict[str, tuple[Server, str]] = {}

    def keep(self, slot: str, server: Server, flags: str, asleep: bool) -> None:
        """Hold a server whose pool is closing.

        Args:
            slot: The server's place in the run, which stands for its model and its GPUs.
            server: Its process.
            flags: What it was started with.
            asleep: Whether it has left its GPUs.
        """
        self._by_slot[slot] = (replace(server, inherited=True, asleep=asleep), flags)

    def take(self, slot: str, flags: str) -> Server | None:
        """Return a slot's server if it runs with these flags. Any other is killed, to free its GPUs."""
        if slot not in self._by_slot:
            return None
        server, its_flags = self._by_slot.pop(slot)
        if its_flags == flags and server.job.running:
            return server
        server.job.kill()
        return None

    def close(self) -> None:
        """Kill the servers that nobody has taken."""
        for server, _ in self._by_slot.values():
            server.job.kill()
        self._by_slot.clear()

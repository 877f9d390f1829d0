"""Decide which server each group of calls runs on.

All calls of a route go to one server, whose prefix cache has what they share. A new route goes where its
calls will be fastest, and waits here while no server has room. Once none waits, routes move from slow
servers to those where they would be faster, and their calls go on from their tokens so far.

No decision looks at what a call has sampled, and none drops a token. So routing changes only the time.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NoReturn, TypeVar
from weakref import WeakKeyDictionary

from rlvr.engines.base import Route
from rlvr.engines.client import ServerClient
from rlvr.engines.gauge import Gauge, pace
from rlvr.engines.pool_server import PoolServer
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)
T = TypeVar("T")

READING_SECONDS = 1.0
"""The time between two readings of a busy server, and between two rounds of moves."""
ANSWER_SECONDS = 10.0
"""How long a server has to answer a reading."""
CLEARLY_FASTER = 1.7
"""Two paces count as different only beyond this ratio. Below it, a move costs about as much as it gains."""
ALIKE = 1.3
"""Servers of one type can measure so far apart, by the luck of their replies. They still get equal shares."""
FIRST_STAY = 3.0
"""The seconds for which a route stays on its first server, at the least."""
STAY_FACTOR = 3
"""A move has the contexts computed again. So after each, the route stays so many times as long."""


@dataclass(eq=False)
class _Group:
    """What the router knows of a route. It does not refer to that, or the route would never be freed."""

    server: PoolServer | None = None
    calls: int = 0
    """Its calls in hand, on its server or held here."""
    released: asyncio.Event = field(default_factory=asyncio.Event)
    """Wakes the calls that are held."""
    stay: float = FIRST_STAY
    stays_until: float = 0.0


class Router:
    """Spreads calls over servers by their measured speed and room.

    Args:
        servers: All the servers that may ever take calls.
        moves: Whether calls that have started may move to another server.
    """

    def __init__(self, servers: Sequence[PoolServer], *, moves: bool) -> None:
        self._gauges = {server: Gauge() for server in servers}
        self._moves = moves
        self._closed = False

        # The keys are weak, since nobody says when a group has made its last call.
        self._groups: WeakKeyDictionary[Route, _Group] = WeakKeyDictionary()
        self._busy: dict[_Group, Route] = {}
        """The groups that have calls in hand, in the order in which they got those."""
        self._held: dict[_Group, None] = {}
        """Those of them that wait for a server, in order."""
        self._dispatch_is_due = False

    async def call(self, route: Route, ask: Callable[[ServerClient], Awaitable[T]]) -> T | None:
        """Make a request of the route's server. Return None if it has to be made again."""
        group = self._groups.get(route)
        if not group:
            group = self._groups[route] = _Group()

        self._count(group, route, 1)
        try:
            if not group.server or not group.server.takes_calls:
                await self._wait_for_server(group)
            return await group.server.call(ask) if group.server else None
        finally:
            self._count(group, route, -1)

    def server_changed(self, server: PoolServer) -> None:
        """Take note that a server has started, stopped, or been given another target."""
        if server.is_up:
            self._gauges[server].interrupt()
        else:
            self._gauges[server].forget()
        self._dispatch_soon()

    def close(self) -> None:
        """Hand back the calls that are held, since the pool has failed."""
        self._closed = True
        self._dispatch()

    async def run(self) -> None:
        """Keep measuring the servers, and moving routes between them. One server alone needs neither."""
        if len(self._gauges) > 1:
            await all_of([self._keep_moving(), *map(self._keep_reading, self._gauges)])

    # Placing a route

    def _count(self, group: _Group, route: Route, calls: int) -> None:
        """Count a call that comes or, with -1, goes."""
        group.calls += calls
        if group.server:
            self._gauges[group.server].add_calls(calls)
        if group.calls:
            self._busy.setdefault(group, route)
        else:
            del self._busy[group]
            self._held.pop(group, None)
        if calls < 0:
            self._dispatch_soon()

    async def _wait_for_server(self, group: _Group) -> None:
        """Queue a group, and wait until it has a server or there is none to wait for."""
        if group not in self._held:
            self._bind(group, None)
            group.released.clear()
            self._held[group] = None
            self._dispatch_soon()
        await group.released.wait()

    def _dispatch_soon(self) -> None:
        """Dispatch in the event loop's next round. By then, a call that was only interrupted is back."""
        if self._held and not self._dispatch_is_due:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Give servers to the held groups in order, for as long as any has room."""
        self._dispatch_is_due = False
        available = [server for server in self._gauges if server.takes_calls and not self._closed]
        while self._held:
            group = next(iter(self._held))
            if available:  # Otherwise its calls go back to the pool, which knows how long they may wait.
                server = self._choose(available)
                if not server:
                    return
                self._bind(group, server)
            del self._held[group]
            group.released.set()

    def _choose(self, available: Sequence[PoolServer]) -> PoolServer | None:
        """Return the server on which a new group would be fastest, or None if none has room."""
        if len(self._gauges) == 1:
            return available[0]
        with_room = [server for server in available if self._gauges[server].has_room]
        if not with_room:
            return None

        slowness = self._usual_slowness(available)
        return min(with_room, key=lambda server: pace(slowness[server], self._gauges[server].calls))

    def _usual_slowness(self, servers: Sequence[PoolServer]) -> dict[PoolServer, float]:
        """Return each server's slowness. One that has not been measured counts as the mean of the others."""
        measured = {server: self._gauges[server].trusted_slowness for server in servers}
        known = [slowness for slowness in measured.values() if slowness] or [1.0]
        mean = fmean(known)
        if max(known) < ALIKE * min(known):
            return dict.fromkeys(servers, mean)
        return {server: slowness or mean for server, slowness in measured.items()}

    def _bind(self, group: _Group, server: PoolServer | None) -> None:
        """Send a group's calls to a server from now on, and count them there."""
        if group.server:
            self._gauges[group.server].add_calls(-group.calls)
        if server:
            self._gauges[server].add_calls(group.calls)
        group.server = server
        group.stays_until = asyncio.get_running_loop().time() + group.stay

    # Measuring, and moving stragglers

    async def _keep_reading(self, server: PoolServer) -> NoReturn:
        """Ask a server what it is doing, whenever the pool has calls."""
        gauge = self._gauges[server]
        while True:
            await asyncio.sleep(READING_SECONDS)
            client = server.client
            if not self._busy or not client or not server.is_ready:
                gauge.interrupt()
                continue
            activity = await client.activity(ANSWER_SECONDS)
            if server.client is client and server.is_ready:
                gauge.read(activity)
                self._dispatch_soon()

    async def _keep_moving(self) -> None:
        """Move routes, and have the servers that they leave give their calls up."""
        async with asyncio.TaskGroup() as recalls:
            while self._moves:
                await asyncio.sleep(READING_SECONDS)
                if self._held:  # Any room goes to those, at no cost.
                    continue
                for server, routes in self._move_stragglers().items():
                    log.debug(f"{len(routes)} groups leave {server.name} for faster servers.")
                    if server.client:
                        recalls.create_task(server.client.recall(routes))

    def _move_stragglers(self) -> dict[PoolServer, set[Route]]:
        """Bind routes to servers where they are clearly faster. Return them by the server they leave."""
        gauges = self._gauges
        slowness = self._current_slowness()
        now = asyncio.get_running_loop().time()

        # The group that started last leaves first. It has the most still to do, and the least to redo.
        movable = defaultdict[PoolServer, list[_Group]](list)
        for group in self._busy:
            if group.server in slowness and group.stays_until <= now:
                movable[group.server].append(group)

        def pace_on(server: PoolServer, more_calls: int = 0) -> float:
            return pace(slowness[server], gauges[server].calls + more_calls)

        moved = defaultdict[PoolServer, set[Route]](set)
        while movable:
            source = max(movable, key=pace_on)
            group = movable[source][-1]
            with_room = [server for server in slowness if gauges[server].has_room]
            target = min(with_room, key=lambda server: pace_on(server, group.calls), default=None)
            if not target or pace_on(target, group.calls) * CLEARLY_FASTER > pace_on(source):
                del movable[source]
                continue

            group.stay *= STAY_FACTOR
            self._bind(group, target)
            moved[source].add(self._busy[group])
            movable[source].pop()
            if not movable[source]:
                del movable[source]
        return moved

    def _current_slowness(self) -> dict[PoolServer, float]:
        """Return the slowness of each server that routes may leave or join.

        One that has calls and computes nothing is not among them. It keeps those, so that its watchdog sees
        whether it is stuck.
        """
        ready = [server for server in self._gauges if server.is_ready]
        slowness = {}
        for server, usual in self._usual_slowness(ready).items():
            gauge = self._gauges[server]
            if gauge.recent_slowness:
                slowness[server] = gauge.recent_slowness
            elif not gauge.calls:
                slowness[server] = gauge.usual_slowness or usual
        return slowness

"""Decide which server each group of calls runs on.

All calls of a route go to one server, whose prefix cache has what they share. A new route goes where its
calls will be fastest, and waits here while no server has room. Once none waits, routes move from slow
servers to those where they would be faster, as `moves` plans it, and their calls go on from their tokens so
far.

No decision looks at which tokens a call has sampled, and none drops one. So routing changes only the time.
"""

import asyncio
import logging
import math
from bisect import insort
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import NoReturn, TypeVar
from weakref import WeakKeyDictionary

from rlvr.engines.base import Route
from rlvr.engines.client import ServerClient
from rlvr.engines.gauge import WEIGHTS_IN_CALLS, CallProgress, Gauge, usual_context
from rlvr.engines.moves import ALIKE, Load, Mover, plan_moves
from rlvr.engines.pool_server import PoolServer
from rlvr.errors import first_line
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)
T = TypeVar("T")

READING_SECONDS = 1.0
"""The time between two readings of a busy server, and between two rounds of moves."""
ANSWER_SECONDS = 10.0
"""How long a server has to answer a reading."""
FIRST_STAY = 3.0
"""The seconds for which a route stays on its first server, at the least."""
STAY_FACTOR = 1.5
"""A move has the contexts computed again. So after each, the route stays so many times as long."""
STAY_PER_PREFILL = 5
"""It also stays so many times as long as that takes, which for long contexts is more."""


@dataclass(eq=False)
class _Group:
    """What the router knows of a route. It does not refer to that, or the route would never be freed."""

    number: int
    """Its place among the routes, by their first calls."""
    server: PoolServer | None = None
    calls: list[CallProgress] = field(default_factory=list)
    """Its calls in hand, on its server or held here."""
    is_held: bool = False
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
        self._held: list[_Group] = []
        """Those of them that wait for a server, oldest first."""
        self._numbers = count()
        self._warned_of: set[PoolServer] = set()
        self._dispatch_is_due = False

    async def call(
        self, route: Route, ask: Callable[[ServerClient], Awaitable[T]], call: CallProgress
    ) -> T | None:
        """Make a request of the route's server. Return None if it has to be made again."""
        group = self._groups.get(route)
        if not group:
            group = self._groups[route] = _Group(next(self._numbers))

        self._add_call(group, route, call)
        try:
            if not group.server or not group.server.takes_calls:
                await self._wait_for_server(group)
            return await self._send(group.server, ask, call) if group.server else None
        finally:
            self._remove_call(group, call)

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

    def _add_call(self, group: _Group, route: Route, call: CallProgress) -> None:
        """Count a call that comes."""
        group.calls.append(call)
        if group.server:
            self._gauges[group.server].add_calls(1)
        self._busy[group] = route

    def _remove_call(self, group: _Group, call: CallProgress) -> None:
        """Count a call that goes."""
        group.calls.remove(call)
        if group.server:
            self._gauges[group.server].add_calls(-1)
        if not group.calls:
            del self._busy[group]
            if group.is_held:
                group.is_held = False
                self._held.remove(group)
        self._dispatch_soon()

    async def _send(
        self, server: PoolServer, ask: Callable[[ServerClient], Awaitable[T]], call: CallProgress
    ) -> T | None:
        """Make a request of a server, whose gauge follows it meanwhile."""
        sent = self._gauges[server].sent
        sent[call] = None
        try:
            return await server.call(ask)
        finally:
            del sent[call]

    async def _wait_for_server(self, group: _Group) -> None:
        """Queue a group, and wait until it has a server or there is none to wait for."""
        if not group.is_held:
            self._bind(group, None)
            group.released.clear()
            group.is_held = True
            # One that has lost its server goes before those that have yet to start.
            insort(self._held, group, key=lambda held: held.number)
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
            group = self._held[0]
            if available:  # Otherwise its calls go back to the pool, which knows how long they may wait.
                server = self._choose(available)
                if not server:
                    return
                self._bind(group, server)
            del self._held[0]
            group.is_held = False
            group.released.set()

    def _choose(self, available: Sequence[PoolServer]) -> PoolServer | None:
        """Return the server on which a new group would be fastest, or None if none has room."""
        if len(self._gauges) == 1:
            return available[0]
        with_room = [server for server in available if self._gauges[server].has_room]
        if not with_room:
            return None

        context = usual_context(self._gauges.values())  # Nobody knows yet how long the new ones will grow.
        slowness = self._usual_slowness(available, WEIGHTS_IN_CALLS * context)

        def crowding_and_pace(server: PoolServer) -> tuple[float, float]:
            # What outgrows a cache is preempted, however fast the server. So full ones fill up evenly.
            gauge = self._gauges[server]
            crowding = max(1, gauge.calls * context / gauge.cache_tokens)
            return crowding, slowness[server] * (gauge.calls + WEIGHTS_IN_CALLS)

        return min(with_room, key=crowding_and_pace)

    def _usual_slowness(self, servers: Sequence[PoolServer], weights: float) -> dict[PoolServer, float]:
        """Return each server's slowness. One that has not been measured counts as the mean of the others."""
        gauges = {server: self._gauges[server] for server in servers}
        measured = {
            server: gauge.is_trusted and gauge.usual.slowness(weights) for server, gauge in gauges.items()
        }
        known = [slowness for slowness in measured.values() if slowness] or [1.0]
        mean = fmean(known)
        if max(known) < ALIKE * min(known):
            return dict.fromkeys(servers, mean)
        return {server: slowness or mean for server, slowness in measured.items()}

    def _bind(self, group: _Group, server: PoolServer | None) -> None:
        """Send a group's calls to a server from now on, and count them there."""
        if group.server:
            self._gauges[group.server].add_calls(-len(group.calls))
        if server:
            self._gauges[server].add_calls(len(group.calls))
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
            activity = await self._unless_it_fails(server, client.activity(ANSWER_SECONDS))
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
                    log.debug(f"{len(routes)} groups leave {server.name} for other servers.")
                    if server.client:
                        recalls.create_task(self._unless_it_fails(server, server.client.recall(routes)))

    async def _unless_it_fails(self, server: PoolServer, request: Awaitable[T]) -> T | None:
        """Wait for a reading or a recall. All calls end without either, so no error in one stops the run."""
        try:
            return await request
        except Exception as error:
            if server not in self._warned_of:
                self._warned_of.add(server)
                log.warning(
                    f"Could not measure {server.name} or move its calls ({first_line(error)}). It goes on "
                    "serving, but rollouts may be slower. The traceback is in logs/run.log."
                )
                log.debug("The router's request raised:", exc_info=error)
            return None

    def _move_stragglers(self) -> dict[PoolServer, set[Route]]:
        """Bind routes to the servers that `plan_moves` finds. Return them by the server they leave."""
        servers = {load: server for server, load in self._loads().items()}
        moved = defaultdict[PoolServer, set[Route]](set)
        for mover, target in plan_moves(list(servers)):
            group = mover.key
            assert group.server
            moved[group.server].add(self._busy[group])
            prefill_seconds = target.prefill_seconds(mover.tokens)
            self._gauges[servers[target]].expect_prefill(prefill_seconds)
            group.stay = max(STAY_FACTOR * group.stay, STAY_PER_PREFILL * prefill_seconds)
            self._bind(group, servers[target])
        return moved

    def _loads(self) -> dict[PoolServer, Load[_Group]]:
        """Return the load of each server that routes may leave or join."""
        loads: dict[PoolServer, Load[_Group]] = {}
        weights = WEIGHTS_IN_CALLS * usual_context(self._gauges.values())
        smallest_cache = min(gauge.cache_tokens for gauge in self._gauges.values())
        for server, slowness in self._current_slowness(weights).items():
            gauge = self._gauges[server]
            # A server that has just joined has not shown what it holds.
            cache_tokens = gauge.cache_tokens if math.isfinite(gauge.cache_tokens) else smallest_cache
            loads[server] = Load(slowness, weights, gauge.room, cache_tokens, gauge.calls)

        now = asyncio.get_running_loop().time()
        for group in self._busy:
            if group.server in loads:
                mover = Mover.of(group, group.calls)
                loads[group.server].tokens += mover.tokens
                if group.stays_until <= now:
                    loads[group.server].movers.append(mover)
        return loads

    def _current_slowness(self, weights: float) -> dict[PoolServer, float]:
        """Return the slowness of each server that routes may leave or join.

        One that has calls and computes nothing is not among them. It keeps those, so that its watchdog sees
        whether it is stuck. Nor is an idle one that does not answer, since its node may have frozen.
        """
        ready = [server for server in self._gauges if server.is_ready]
        slowness = {}
        for server, usual in self._usual_slowness(ready, weights).items():
            gauge = self._gauges[server]
            if gauge.is_sampling:
                slowness[server] = gauge.recent.slowness(weights) or usual
            elif not gauge.calls and gauge.is_reporting:
                slowness[server] = gauge.usual.slowness(weights) or usual
        return slowness

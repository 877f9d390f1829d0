"""The engine that consists of any number of servers, which come and go.

A call only ever starts on the newest weights, and a lost server costs it nothing but time.

The pool passes calls to its `Router`, and gives each `PoolServer` a target: some weights, or sleep. It never
talks to a process itself. Each `PoolServer` works toward its target in a task of its own, so a server that is
queued, slow or dead holds up no other.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from rlvr.engines.base import NOTHING, Completion, Engine, Request, Route
from rlvr.engines.client import ServerClient
from rlvr.engines.gauge import CallProgress
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.router import Router
from rlvr.engines.scoring import ScoreRequest, TokenScores
from rlvr.engines.weights import Weights
from rlvr.errors import LostError, RunError
from rlvr.utils.concurrency import Signal

log = logging.getLogger(__name__)
T = TypeVar("T")

REMINDER_SECONDS = 300
"""How often the log says what the servers wait for, while none is up."""


class Pool(Engine):
    """An engine that spreads calls over colocated servers and replicas.

    The servers start when the first weights arrive, and `close` ends them.

    Args:
        servers: The servers, none of them started yet.
        frozen: Whether the weights never change, as a judge's. A later `load` then only wakes the servers.
        patience: The seconds that a call waits while no server is up, before it raises `TimeoutError`.
            With None it waits for ever.
    """

    def __init__(
        self, servers: Sequence[PoolServer], *, frozen: bool = False, patience: float | None = None
    ) -> None:
        self.servers = list(servers)
        """The servers that have not been given up."""
        self._colocated = [server for server in servers if server.colocated]
        self._replicas = [server for server in servers if not server.colocated]
        self.colocated = bool(self._colocated)
        self.has_replicas = bool(self._replicas)
        self._frozen = frozen
        self._patience = patience

        # A judge's replies are short, and a teacher's requests cannot be interrupted.
        self._router = Router(servers, moves=not frozen)
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = Signal()
        self._failure: Exception | None = None
        """Once it is set, every call and every load raises it."""

        for server in servers:
            server.on_change = partial(self._server_changed, server)
            server.on_failure = self.fail

    async def load(self, weights: Path, version: int) -> None:
        """Have all servers load a folder, and wait for the colocated ones.

        It does not wait for replicas, which may be in SLURM's queue for hours. Their calls wait instead.
        """
        if self._frozen:
            target = Weights(weights, version, frozen=True)
        else:
            target = Weights.in_folder(weights, version)
        self.update_replicas(target)
        await self.update_colocated(target)

    def hold_replicas(self) -> None:
        """Make new calls on replicas wait for `update_replicas`, while the new weights are being written.

        The replicas are still given new routes. Otherwise all of a step's groups would go to the colocated
        servers, and stay there.
        """
        for server in self._replicas:
            server.hold_calls()

    def update_replicas(self, weights: Weights) -> None:
        """Have the replicas load new weights, without waiting for them. Their calls wait until they have."""
        self._set_target(self._replicas, weights)

    async def update_colocated(self, weights: Weights) -> None:
        """Wake or start the colocated servers, and wait until they have new weights."""
        self._set_target(self._colocated, weights)
        # A new supervisor has not run yet. Its server is still "down", which would pass for settled.
        await asyncio.sleep(0)
        await self._until_colocated_settle()
        if self._colocated:
            log.debug(f"All colocated servers are awake, with version {weights.version}.")

    def fail(self, error: Exception) -> None:
        """Have all calls and loads raise an error, from now on. Of several errors, the first is kept."""
        self._record_failure(error)
        for server in self.servers:
            server.release_calls()
        self._changed.send()

    async def sleep(self) -> None:
        """Put the colocated servers to sleep, and return once each has confirmed it.

        Their calls move to a replica, or wait for the next weights.
        """
        if not self._colocated:
            return
        awake = [server for server in self._colocated if server.target]
        for server in awake:
            server.set_target(None)
        await self._until_colocated_settle()
        if awake:
            log.debug("All colocated servers are asleep.")

    def weights_in_use(self) -> set[Path]:
        """Return the files that servers are loading, or that a queued one was told to start with."""
        files: set[Path] = set()
        for server in self.servers:
            if server.weights_in_use:
                files |= server.weights_in_use.files
        return files

    def replicas(self) -> dict[str, int]:
        """Return the name and the number of GPUs of each replica that is up."""
        return {server.name: server.gpus for server in self.servers if server.is_up and not server.colocated}

    async def close(self) -> None:
        """Kill the servers or hand them on, and fail the calls that are left."""
        self._record_failure(RunError("The servers have been shut down."))
        self._changed.send()
        for task in self._tasks:
            task.cancel()  # A supervisor lets go of its server as it ends.
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def wait_until_up(self) -> None:
        """Wait until any server is up, if the pool has a `patience`. Raise `TimeoutError` at its end."""
        if self._patience and not self._any_server_is_up():
            try:
                await asyncio.wait_for(self._until(self._any_server_is_up), self._patience)
            except TimeoutError:
                raise TimeoutError(self._describe_servers()) from None

    async def score(self, request: ScoreRequest) -> TokenScores:
        """Score given tokens on one server. If that is lost, it waits for another, without a limit."""
        while True:
            scores = await self._call(
                request.route, lambda client: client.score(request), CallProgress(len(request.ids))
            )
            if scores:
                return scores

    async def _sample(self, request: Request) -> Completion:
        """Sample on one server. If that is lost meanwhile, `generate` comes back here for the rest."""
        await self.wait_until_up()
        call = CallProgress(len(request.prompt), request.max_tokens)
        return await self._call(request.route, lambda client: client.sample(request), call) or NOTHING

    async def _call(
        self, route: Route, ask: Callable[[ServerClient], Awaitable[T]], call: CallProgress
    ) -> T | None:
        """Make a request of the route's server. Return None if it was interrupted."""
        await self._until(self._any_server_takes_calls)
        return await self._router.call(route, ask, call)

    def _server_changed(self, server: PoolServer) -> None:
        """Have the router, and all who wait for the pool, look at a server's new state."""
        self._router.server_changed(server)
        self._changed.send()

    def _set_target(self, servers: Sequence[PoolServer], weights: Weights) -> None:
        """Give some servers new weights. The first call also starts the supervisors of all servers."""
        if self._failure:
            raise self._failure
        for server in servers:
            server.set_target(weights)

        if not self._tasks:
            # A supervisor starts nothing until its own server has a target.
            self._tasks = [asyncio.create_task(self._supervise(server)) for server in self.servers]
            self._tasks.append(asyncio.create_task(self._remind()))
            self._tasks.append(asyncio.create_task(self._route()))

    async def _supervise(self, server: PoolServer) -> None:
        """Keep a server running. If it is lost for good, go on without it as long as there is another.

        Any other error, such as wrong settings or wrong weights, fails the pool.
        """
        try:
            await server.supervise()
        except Exception as error:
            self.servers.remove(server)
            if isinstance(error, LostError) and self.servers:
                log.warning(f"The run goes on with {len(self.servers)} server(s). {error}")
            else:
                self._record_failure(error)
            self._changed.send()

    async def _route(self) -> None:
        """Keep the router at work. If that fails, so does the pool, since held calls would wait for ever."""
        try:
            await self._router.run()
        except Exception as error:
            self.fail(error)

    async def _remind(self) -> None:
        """Keep saying what the servers wait for, while none is up. A silent run would look hung."""
        while True:
            await asyncio.sleep(REMINDER_SECONDS)
            if not self._any_server_is_up():
                log.info(f"Still waiting for a server. {self._describe_servers()}")

    def _record_failure(self, error: Exception) -> None:
        """Remember an error, unless there already is one: the first is the cause, and others follow it."""
        if not self._failure:
            self._failure = error
            self._router.close()

    def _any_server_is_up(self) -> bool:
        """Tell whether any server is up, awake or asleep."""
        return any(server.is_up for server in self.servers)

    def _any_server_takes_calls(self) -> bool:
        """Tell whether a call can be routed now."""
        return any(server.takes_calls for server in self.servers)

    def _describe_servers(self) -> str:
        """Say what each server is waiting for, or else what state it is in."""
        return "; ".join(f"{server.name}: {server.wait_reason or server.state}" for server in self.servers)

    async def _until_colocated_settle(self) -> None:
        """Wait until no colocated server is on its way to or from the GPUs.

        A server that is down counts as settled. It has been killed, and is not replaced while its target
        is sleep, so it cannot get in the trainer's way.
        """

        def settled() -> bool:
            return all(server.state in ("steady", "down") for server in self._colocated)

        await self._until(settled)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition, or raise the pool's failure."""
        await self._changed.until(lambda: bool(self._failure) or condition())
        if self._failure:
            raise self._failure

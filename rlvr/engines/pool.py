"""The engine that is any number of vLLM servers, which come and go.

A call only ever runs on the newest weights, and a lost server costs it nothing but time.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

from rlvr.engines.base import Completion, Engine, Request, Route
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.weights import Weights
from rlvr.errors import LostError, RunError
from rlvr.utils.concurrency import Signal

log = logging.getLogger(__name__)

REMINDER_SECONDS = 300


class Pool(Engine):
    """The first `load` starts a supervisor for each member; `close` ends them and their servers.

    A `frozen` model is only woken by later loads. A call waits `patience` seconds while no server is up,
    and then raises `TimeoutError`.
    """

    def __init__(
        self, members: Sequence[PoolServer], *, frozen: bool = False, patience: float | None = None
    ) -> None:
        self.members = list(members)
        self._frozen = frozen
        self._patience = patience
        self._colocated = [member for member in members if member.colocated]
        self._replicas = [member for member in members if not member.colocated]
        self.has_replicas = bool(self._replicas)
        self.colocated = bool(self._colocated)
        self._routes: WeakKeyDictionary[Route, PoolServer] = WeakKeyDictionary()
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = Signal()
        self._failure: Exception | None = None
        for member in members:
            member.on_change = self._changed.send
            member.on_failure = self.fail

    async def load(self, weights: Path, version: int) -> None:
        """Send all servers to a folder, and wait for the colocated ones. Calls wait for the others."""
        wanted = (
            Weights(weights, version, frozen=True) if self._frozen else Weights.in_folder(weights, version)
        )
        self.update_replicas(wanted)
        await self.update_colocated(wanted)

    def hold_replicas(self) -> None:
        """Make new calls on replicas wait for `update_replicas`. They keep their share of the work."""
        for member in self._replicas:
            member.hold()

    def update_replicas(self, weights: Weights) -> None:
        """Send the replicas to new weights. Their calls wait until they have them."""
        self._aim(self._replicas, weights)

    async def update_colocated(self, weights: Weights) -> None:
        """Wake or start the colocated servers, and wait until they have new weights."""
        self._aim(self._colocated, weights)
        await asyncio.sleep(0)  # A supervisor that has just been made leaves the state "down".
        await self._colocated_settle()
        if self._colocated:
            log.debug(f"All colocated servers are awake, with version {weights.version}.")

    def fail(self, error: Exception) -> None:
        """Have all calls and loads raise an error, from now on. The first one is kept."""
        self._failure = self._failure or error
        for member in self.members:
            member.release()
        self._changed.send()

    async def sleep(self) -> None:
        """Return once every colocated server has confirmed that it sleeps. Its calls move or wait."""
        if not self._colocated:
            return
        awake = [member for member in self._colocated if member.wanted]
        for member in awake:
            member.aim(None)
        await self._colocated_settle()
        if awake:
            log.debug("All colocated servers are asleep.")

    def weights_in_use(self) -> set[Path]:
        """Return the files that servers are loading, or that a queued one was told to start with."""
        return {path for member in self.members if member.reading for path in member.reading.files}

    def replicas(self) -> dict[str, int]:
        """A server counts from when it answers."""
        return {member.name: member.gpus for member in self.members if member.client and not member.colocated}

    async def close(self) -> None:
        """Kill the servers, and fail the calls that are left."""
        self._failure = self._failure or RunError("The servers have been shut down.")
        self._changed.send()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _sample(self, request: Request) -> Completion:
        """Sample on the route's server. A new route, or one whose server is gone, takes the least busy."""
        if self._patience and not self._has_server():
            try:
                await asyncio.wait_for(self._until(self._has_server), self._patience)
            except TimeoutError:
                raise TimeoutError(self._states()) from None
        await self._until(lambda: any(member.takes_calls for member in self.members))
        member = self._routes.get(request.route)
        if not member or not member.takes_calls:
            member = min((m for m in self.members if m.takes_calls), key=lambda m: m.calls)
            self._routes[request.route] = member
        return await member.sample(request)

    def _aim(self, members: Sequence[PoolServer], weights: Weights) -> None:
        """Give members new weights. The first call starts the supervisors, which each wait for theirs."""
        if self._failure:
            raise self._failure
        for member in members:
            member.aim(weights)
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._supervise(member)) for member in self.members]
            self._tasks.append(asyncio.create_task(self._remind()))

    async def _supervise(self, member: PoolServer) -> None:
        """Go on without a member that gives up, unless it is the last or its failure is of another kind."""
        try:
            await member.supervise()
        except Exception as error:
            self.members.remove(member)
            if isinstance(error, LostError) and self.members:
                log.warning(f"The run goes on with {len(self.members)} server(s). {error}")
            else:
                self._failure = self._failure or error
            self._changed.send()

    async def _remind(self) -> None:
        """Keep saying why nothing happens, while no server is up."""
        while True:
            await asyncio.sleep(REMINDER_SECONDS)
            if not self._has_server():
                log.info(f"Still waiting for a server. {self._states()}")

    def _has_server(self) -> bool:
        """Tell whether any server is up, awake or not."""
        return any(member.client for member in self.members)

    def _states(self) -> str:
        """Say what each member is waiting for."""
        return "; ".join(f"{member.name}: {member.waiting or member.state}" for member in self.members)

    async def _colocated_settle(self) -> None:
        """Wait until no colocated server is on its way to or from the GPUs."""
        await self._until(lambda: all(member.state in ("steady", "down") for member in self._colocated))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition, or raise the pool's failure."""
        await self._changed.until(lambda: bool(self._failure) or condition())
        if self._failure:
            raise self._failure

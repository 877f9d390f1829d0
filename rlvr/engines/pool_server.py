"""One place in the pool: a task that keeps a server in it, on the weights that the pool wants."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Literal

from rlvr.cluster.logs import log_tail
from rlvr.engines.base import NOTHING, Completion, Request
from rlvr.engines.config import VllmConfig
from rlvr.engines.vllm_client import RefusedError, ServerError, VllmClient
from rlvr.engines.watchdog import Server, wait_until_up, watch
from rlvr.engines.weights import Weights, WrongWeightsError, gone
from rlvr.errors import LostError, RunError
from rlvr.utils.concurrency import Signal, all_of, unless_failed

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 1024
FIRST_DELAY, LONGEST_DELAY, PROVEN_SECONDS = 2.0, 300.0, 300.0

State = Literal["down", "starting", "changing", "steady"]
"""A steady server does what was asked of it: it serves the wanted weights, or sleeps."""


class PoolServer:
    """`aim` says what the server should do, and `supervise` makes it so, again after each loss.

    `start` asks for a server, and is given the weights that are wanted at that time. `node` is a colocated
    server's node in the trainer's job.
    """

    def __init__(
        self,
        name: str,
        start: Callable[[Weights], Awaitable[Server]],
        config: VllmConfig,
        *,
        colocated: bool,
        node: int = 0,
    ) -> None:
        self.name = name
        self.colocated = colocated
        self._start = start
        self._config = config
        self._node = node
        self.gpus = config.tensor_parallel
        self.state: State = "down"
        self.waiting = ""
        """Why the server has yet to start."""
        self.calls = 0
        self.reading: Weights | None = None
        """The weights whose files the server may be reading."""
        self.client: VllmClient | None = None
        self.wanted: Weights | None = None
        """What it should serve. Without any weights, it should sleep."""
        self._outdated = False
        self._released = False
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._changed = Signal()
        self.on_change: Callable[[], None] = lambda: None
        self.on_failure: Callable[[Exception], None] = lambda _: None
        """Is told of a failure that no other server would mend."""

    @property
    def takes_calls(self) -> bool:
        """Whether it has the wanted weights, or is on its way to them."""
        return self.state in ("changing", "steady") and self.wanted is not None and not self._released

    @property
    def _ready(self) -> bool:
        """Whether a call may start now."""
        return self.state == "steady" and not self._outdated

    def aim(self, weights: Weights | None) -> None:
        """Ask for other weights, or with None for sleep."""
        self.wanted = weights
        self._outdated = False
        self._become("changing" if self.state == "steady" else self.state)

    def hold(self) -> None:
        """Make new calls wait for the next `aim`, because newer weights are being written."""
        self._outdated = True

    def release(self) -> None:
        """Send the calls that wait here back to the pool, because no more weights will come."""
        self._released = True
        self._changed.send()

    async def sample(self, request: Request) -> Completion:
        """Sample from the wanted weights. If the server is lost or sent to sleep, return what there is."""
        self.calls += 1
        try:
            async with self._slots:
                await self._changed.until(lambda: self._ready or not self.takes_calls)
                if not self.client or not self.takes_calls:
                    return NOTHING
                broken = self._broken
                try:
                    return await self.client.sample(request)
                except ServerError as error:
                    if not broken.done():
                        broken.set_result(error)
                        self._become("changing")
                    return NOTHING
        finally:
            self.calls -= 1

    async def supervise(self) -> None:
        """Replace lost servers, with back-off, until that has been tried too often."""
        losses, self._has_served, section = 0, not self.colocated, self._config.section
        while True:
            await self._changed.until(lambda: self.wanted is not None)
            self._up_since, self._log = float("inf"), None
            try:
                await self._keep_one_server()
            except WrongWeightsError:
                raise
            except (ServerError, RunError) as error:
                what = f"could not start. {error}" if isinstance(error, RunError) else f"{error}."
                tail = f"\n{log_tail(self._log)}" if self._log else ""
                cure = f"Mend what its log shows, or set {section}.engine=embedded."
                if not self._has_served:  # Nothing gets in the way of a colocated server but its settings.
                    raise RunError(f"{self.name} {what} {cure}{tail}") from error
                losses = 1 if time.monotonic() - self._up_since > PROVEN_SECONDS else losses + 1
                if losses > self._config.max_restarts:
                    raise LostError(
                        f"{self.name} {what} It has used up {section}.vllm.max_restarts. {cure}{tail}"
                    ) from error
                delay = min(FIRST_DELAY * 3 ** (losses - 1), LONGEST_DELAY)
                log.warning(f"{self.name} {what} It is replaced in {delay:.0f} s.{tail}")
                await asyncio.sleep(delay)

    async def _keep_one_server(self) -> None:
        """Start a server, and look after it until it fails or the pool closes."""
        first = self.wanted
        assert first
        # A server for an adapter starts on the base model, and one with a blank folder on no weights at all.
        self.reading = None if first.blank or first.lora_rank else first
        self._broken = asyncio.get_running_loop().create_future()
        self._become("starting")
        server = None
        try:
            server = await self._start(first)
            url = await wait_until_up(server, self._config, self._report)
            self.client = VllmClient(url, server.secret, self._config, first)
            self._up_since, self.waiting = time.monotonic(), ""
            log.info(f"{self.name} is up.")
            self._become("changing")
            work = [self._follow(self.client), watch(server, self.client, self._config)]
            await unless_failed(self._broken, all_of(work))
        finally:
            client, self.client, self.reading, self.waiting = self.client, None, None, ""
            self._broken.cancel()
            if server:
                self._log = server.job.log
                server.job.kill()
            if self._has_served:  # If not, the run is about to end, and must not go on as if all were well.
                self._become("down")
            if client:
                await client.close()

    async def _follow(self, client: VllmClient) -> None:
        """Bring the server to the wanted state, which may change again meanwhile."""
        while True:
            if (wanted := self.wanted) is None and not client.asleep:
                await client.sleep()
            elif wanted and (client.asleep or client.loaded != wanted):
                await self._load(client, wanted)
            elif self._broken.done():
                return
            else:
                self.reading, self._has_served = None, True
                self._become("steady")
                await self._changed.until(lambda: self.state != "steady")

    async def _load(self, client: VllmClient, weights: Weights) -> None:
        """Have the server load weights, and log how it got them. If it refuses them, stop the run."""
        self.reading = weights
        try:
            report = await client.load(weights, self._node)
        except RefusedError as reason:
            failure = WrongWeightsError(
                f"{self.name} refused version {weights.version} of the weights: {reason}. "
                "Run the same command again to resume. If it comes back, check the disk, and "
                "try rollout.vllm.weight_sync=disk or rollout.engine=embedded."
            )
            self.on_failure(failure)  # At once, so that nothing goes on while the server is shut down.
            raise failure from reason
        except ServerError as error:
            # If a file is gone, the next server would miss it too.
            missing = await asyncio.to_thread(lambda: [path for path in weights.files if not path.exists()])
            if not missing:
                raise
            self.on_failure(gone(missing[0]))
            raise gone(missing[0]) from error
        if report:
            log.debug(
                f"{self.name} has version {weights.version} from {report['source']}, "
                f"and read {report['bytes_read']} bytes from the disk."
            )
            if report["warning"]:
                log.warning(f"{self.name} {report['warning']}")

    def _report(self, waiting: str) -> None:
        """Say why the server waits, when that changes."""
        if waiting and waiting != self.waiting:
            log.info(f"{self.name}: {waiting}")
        self.waiting = waiting

    def _become(self, state: State) -> None:
        """Set the state, and wake those who wait for one."""
        self.state = state
        self._changed.send()
        self.on_change()

"""One server of the pool, and the task that keeps it running on the weights that the pool wants.

The pool only sets a target. One task compares the target with what the process has, and acts on the
difference. So the control routes of a process are never called by two tasks at once, and a replacement
needs no history: it loads whatever the target is by then.

    down -> starting -> changing <-> steady

From any state, a loss leads back to "down".
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal, TypeVar

from rlvr.cluster.logs import log_tail
from rlvr.engines.client import RefusedError, ServerClient, ServerError
from rlvr.engines.config import ServerConfig
from rlvr.engines.watchdog import Server, wait_until_up, watch
from rlvr.engines.weights import Weights, WrongWeightsError, deleted_weights_error
from rlvr.errors import LostError, RunError, TransientError
from rlvr.utils.concurrency import Signal, all_of, unless_failed

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_IN_FLIGHT = 1024
"""The most calls that one server is sent at once. Each holds a connection, so the others wait here."""

FIRST_DELAY = 2.0
"""The seconds before a lost server is replaced, the first time."""
DELAY_FACTOR = 3
"""Each further loss in a row multiplies the delay by this."""
LONGEST_DELAY = 300.0
HEALTHY_SECONDS = 300.0
"""A process that was up for so long clears the count of losses, so that rare ones never add up."""
ENGINE_DEAD = "EngineDeadError"
"""Once its engine has died, vLLM logs this with a traceback for each call, which would bury the cause."""

StartProcess = Callable[[Weights], Awaitable[Server]]

State = Literal["down", "starting", "changing", "steady"]
"""What a server is doing.

- down: there is no process.
- starting: a process has been asked for, and is queued or does not listen yet.
- changing: the process is up, and is loading weights, going to sleep, or about to be killed.
- steady: it has reached its target. It serves those weights, or sleeps.
"""


class PoolServer:
    """A server of the pool. It outlives its process, which is replaced whenever it is lost.

    `set_target` says what the server should do, and `supervise` makes it so.

    Args:
        name: The server's name in messages.
        start: Asks for a new process. It is given the weights that are the target at that time.
        client_class: Knows the engine's routes.
        config: The time limits and the number of restarts.
        colocated: Whether it runs on the trainer's GPUs.
        node: A colocated server's node in the trainer's job, whose shared memory it reads.
    """

    def __init__(
        self,
        name: str,
        start: StartProcess,
        client_class: type[ServerClient],
        config: ServerConfig,
        *,
        colocated: bool,
        node: int = 0,
    ) -> None:
        self.name = name
        self.colocated = colocated
        self.gpus = config.tensor_parallel
        self._start = start
        self._client_class = client_class
        self._config = config
        self._node = node

        self.state: State = "down"
        self.target: Weights | None = None
        """The weights that it should serve. None means that it should sleep."""
        self.on_change: Callable[[], None] = lambda: None
        """Is called whenever the state is set."""
        self.on_failure: Callable[[Exception], None] = lambda _: None
        """Is called with a failure that no other server would mend."""
        self._held = False
        """Whether newer weights than the target are on their way, so that no call may start."""
        self._released = False
        """Whether the pool has failed, so that no call should wait here."""
        self._in_flight_limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._changed = Signal()
        # A replica's first start may fail for its node or a preemption. Nothing gets in the way of a
        # colocated server but its settings, so it has to work once before a retry is worth the wait.
        self._replaceable = not colocated

        # The rest describes the current process.
        self.client: ServerClient | None = None
        self.wait_reason = ""
        """Why the process has yet to start, such as SLURM's reason."""
        self.weights_in_use: Weights | None = None
        """The weights whose files the process may be reading."""
        self._call_failure: asyncio.Future[Exception]
        """Gets the error of the first call that the process fails, which ends the process."""
        self._up_since = math.inf
        self._log_file: Path | None = None

    @property
    def is_up(self) -> bool:
        """Whether a process listens for requests, awake or asleep."""
        return self.client is not None

    @property
    def takes_calls(self) -> bool:
        """Whether calls may be routed here: it has its target weights, or is loading them."""
        return self.state in ("changing", "steady") and self.target is not None and not self._released

    @property
    def is_ready(self) -> bool:
        """Whether a call that was routed here may start now."""
        return self.takes_calls and self.state == "steady" and not self._held

    def set_target(self, weights: Weights | None) -> None:
        """Ask for other weights, or with None for sleep. It returns at once."""
        self.target = weights
        self._held = False
        if self.state == "steady":
            # This cannot be left to the supervisor: before that runs, a call could start on the old weights.
            self.state = "changing"
        self._notify()

    def hold_calls(self) -> None:
        """Make new calls wait for the next `set_target`, because newer weights are being written."""
        self._held = True

    def release_calls(self) -> None:
        """Send the calls that wait here back to the pool, because no more weights will come."""
        self._released = True
        self._changed.send()

    async def call(self, ask: Callable[[ServerClient], Awaitable[T]]) -> T | None:
        """Make a request of the process, once it has the target weights.

        Returns:
            The result, or None if the server is lost or sent to sleep. The pool then routes the call again.
        """
        async with self._in_flight_limit:
            await self._changed.until(lambda: self.is_ready or not self.takes_calls)
            if not self.client or not self.takes_calls:
                return None
            return await self._replace_on_error(ask(self.client))

    async def _replace_on_error(self, request: Awaitable[T]) -> T | None:
        """Wait for a request to the current process. If that fails it, have the process replaced."""
        call_failure = self._call_failure  # Taken now, so that a late error cannot end the replacement.
        try:
            return await request
        except ServerError as error:
            if not call_failure.done():
                call_failure.set_result(error)
                self._set_state("changing")  # No more calls start on it, until the supervisor kills it.
            return None

    async def supervise(self) -> None:
        """Keep a process running, and replace each one that is lost. It never returns.

        Raises:
            LostError: It has been replaced `max_restarts` times in a row.
            WrongWeightsError: It refused its weights, or their files are gone.
            TransientError: A colocated server failed at its first start.
        """
        losses = 0
        while True:
            # While a colocated server's target is sleep, the trainer has the GPUs, and no process may start.
            await self._changed.until(lambda: self.target is not None)
            try:
                await self._run_process()
            except WrongWeightsError:
                raise
            except (ServerError, RunError) as error:
                if time.monotonic() - self._up_since > HEALTHY_SECONDS:
                    losses = 0
                losses += 1
                await self._back_off_or_give_up(error, losses)

    async def _back_off_or_give_up(self, error: ServerError | RunError, losses: int) -> None:
        """Report a lost process, and wait until it may be replaced. Raise if it may not.

        Args:
            error: Why it was lost.
            losses: How many have been lost in a row, this one included.
        """
        if isinstance(error, RunError):
            what = f"{self.name} could not start. {error}"
        else:
            what = f"{self.name} {error}."
        advice = f"Mend what its log shows, or set {self._config.without_servers}."
        tail = ""
        if self._log_file:
            # The log may be days long, and on a shared disk. The other servers' calls must not wait for it.
            tail = "\n" + await asyncio.to_thread(log_tail, self._log_file, until=ENGINE_DEAD)

        if not self._replaceable:
            raise TransientError(f"{what} {advice}{tail}") from error
        if losses > self._config.max_restarts:
            raise LostError(
                f"{what} It has used up {self._config.key}.max_restarts. {advice}{tail}"
            ) from error

        delay = min(FIRST_DELAY * DELAY_FACTOR ** (losses - 1), LONGEST_DELAY)
        log.warning(f"{what} It is replaced in {delay:.0f} s.{tail}")
        await asyncio.sleep(delay)

    async def _run_process(self) -> None:
        """Start one process, and look after it until it fails or the pool closes."""
        first_weights = self.target
        assert first_weights
        # A server for an adapter starts on the base model, and one with a blank folder on no weights at all.
        # Any other reads these files when it leaves the queue, however many steps later that is.
        starts_on_them = not first_weights.blank and not first_weights.lora_rank
        self.weights_in_use = first_weights if starts_on_them else None
        self._call_failure = asyncio.get_running_loop().create_future()
        self._up_since = math.inf
        self._log_file = None
        self._set_state("starting")

        process = None
        try:
            process = await self._start(first_weights)
            if process.inherited:
                log.info(f"{self.name} is taken over from before.")
                self._replaceable = True  # Its settings have worked.
            url = await wait_until_up(process, self._config, self._report_wait)
            self.client = self._client_class(url, process.secret, self._config, first_weights)
            if process.inherited:
                self.client.take_over(asleep=process.asleep)
            self._up_since = time.monotonic()
            self.wait_reason = ""
            log.info(f"{self.name} is up.")
            self._set_state("changing")

            # A loss shows in one of three ways: a control route fails, the watchdog raises, or a call fails.
            work = [self._follow_target(self.client), watch(process, self.client, self._config)]
            await unless_failed(self._call_failure, all_of(work))
        except asyncio.CancelledError:  # The pool is closing.
            if process and self._hand_on(process):
                process = None
            raise
        finally:
            await self._end_process(process)

    def _hand_on(self, process: Server) -> bool:
        """Leave the process for a later stage or attempt if that can use it, and tell whether it was left."""
        asleep = self.state == "steady" and self.client is not None and self.client.asleep
        in_the_trainers_way = self.colocated and not asleep
        if not process.keep or in_the_trainers_way:
            return False
        process.keep(asleep)
        return True

    async def _end_process(self, process: Server | None) -> None:
        """Kill the process, if one was started, and send its calls back to the pool."""
        client = self.client
        self.client = None
        self.weights_in_use = None
        self.wait_reason = ""
        self._call_failure.cancel()  # The calls that fail from here on have nothing new to report.

        if process:
            self._log_file = process.job.log
            process.job.kill()
        # If it will not be replaced, the run is about to end. "down" counts as settled, and would let the
        # pool's caller go on as if all were well.
        if self._replaceable:
            self._set_state("down")
        if client:
            await client.close()

    async def _follow_target(self, client: ServerClient) -> None:
        """Bring the process to the target, again and again. The target may change during any `await`."""
        while True:
            target = self.target
            if target is None and not client.asleep:
                await client.sleep()
            elif target is not None and (client.asleep or client.loaded != target):
                await self._load(client, target)
            elif self._call_failure.done():
                return  # It is about to be killed, so it must not become steady and get calls again.
            else:
                self.weights_in_use = None
                self._replaceable = True
                self._set_state("steady")
                await self._changed.until(lambda: self.state != "steady")

    async def _load(self, client: ServerClient, weights: Weights) -> None:
        """Have the process load weights, and log how it got them. If they are at fault, stop the run."""
        self.weights_in_use = weights
        try:
            report = await client.load(weights, self._node)
        except RefusedError as reason:
            failure = WrongWeightsError(
                f"{self.name} refused version {weights.version} of the weights: {reason}. "
                "Run the same command again to resume. If it comes back, check the disk, and "
                f"try {self._config.key}.weight_sync=disk or rollout.engine=embedded."
            )
            self.on_failure(failure)  # At once, so that nothing goes on while the server is shut down.
            raise failure from reason
        except ServerError as error:
            # If a file is gone, a replacement would miss it too.
            missing = await asyncio.to_thread(weights.missing_files)
            if not missing:
                raise
            failure = deleted_weights_error(missing[0])
            self.on_failure(failure)
            raise failure from error

        if report:
            log.debug(
                f"{self.name} has version {weights.version} from {report['source']}, "
                f"and read {report['bytes_read']} bytes from the disk."
            )
            if report["warning"]:
                log.warning(f"{self.name} {report['warning']}")

    def _report_wait(self, reason: str) -> None:
        """Note why the process has yet to start, and log the reason when it changes."""
        if reason and reason != self.wait_reason:
            log.info(f"{self.name}: {reason}")
        self.wait_reason = reason

    def _set_state(self, state: State) -> None:
        """Set the state, and wake those who wait for one."""
        self.state = state
        self._notify()

    def _notify(self) -> None:
        """Have this server's calls, its supervisor and the pool check what they wait for."""
        self._changed.send()
        self.on_change()

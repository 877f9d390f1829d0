"""Wait for a server's process to come up, and notice when it has died or hung.

Time is counted in this module's own ticks, and never read from a clock. So neither another node's clock
nor a stall of the driver can make a server look dead.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rlvr.cluster.heartbeat import Heartbeat
from rlvr.cluster.nodes import Job
from rlvr.engines.client import ServerClient, ServerError
from rlvr.engines.config import ServerConfig

TICK = 0.5
"""The seconds between two looks at a server that is starting."""
CHECKS_PER_LIMIT = 10
"""A server that is up is checked at least so often within `hang_seconds`."""
LONGEST_TICK = 5
"""The most seconds between two checks of a server that is up."""


@dataclass(frozen=True)
class Server:
    """The driver's handle on a server's process that has been asked for. It may still be in the queue."""

    job: Job
    heartbeat: Path
    """The file that the job keeps rewriting. Once the server listens, it has the address."""
    secret: str
    """The bearer token that all of its routes require."""
    inherited: bool = False
    """Whether an earlier stage or attempt asked for it. Nothing is then known of the weights that it has."""
    asleep: bool = False
    """Whether it was asleep when it was inherited."""
    keep: Callable[[bool], None] | None = None
    """Leaves it for a later stage or attempt, given whether it sleeps. None if nobody would take it."""

    async def read_heartbeat(self) -> Heartbeat | None:
        """Return the latest heartbeat, or None before the first."""
        # A shared disk may stall, and all episodes run on this event loop.
        return await asyncio.to_thread(Heartbeat.read, self.heartbeat)


async def wait_until_up(server: Server, config: ServerConfig, report: Callable[[str], None]) -> str:
    """Wait for a server to listen, and return its URL. Time in the queue has no limit.

    Args:
        server: The server that was asked for.
        config: It has the limit on the time after the queue, `start_timeout`.
        report: Is called at each tick with the reason why the job is queued, or with "" if it is not.

    Raises:
        ServerError: The job ended, or took too long.
    """
    seconds_starting = 0.0
    while server.job.running:
        heartbeat = await server.read_heartbeat()
        if heartbeat and heartbeat.url:
            return heartbeat.url

        # A heartbeat proves that the job has started, even if SLURM's last answer was that it is queued.
        queue_reason = "" if heartbeat else server.job.waiting
        report(queue_reason)
        if not queue_reason:
            seconds_starting += TICK
            if seconds_starting > config.start_timeout:
                raise ServerError(f"was not up within {config.key}.start_timeout")
        await asyncio.sleep(TICK)

    raise ServerError(
        f"stopped while starting (if its cache is too small, lower {config.section}.max_prompt_tokens)"
    )


async def watch(server: Server, client: ServerClient, config: ServerConfig) -> NoReturn:
    """Raise `ServerError` when the job ends, its heartbeat stops, or it has work and computes nothing.

    The heartbeat comes from the job around the server, so it shows only that the job and its node are alive.
    A /health route also says yes when its engine is stuck. Only finished calls and computed tokens show that
    it works. A server that sleeps or loads has no calls in flight, so it never counts as stuck.
    """
    limit = config.hang_seconds
    tick = min(limit / CHECKS_PER_LIMIT, LONGEST_TICK)

    last_heartbeat = None
    last_answered = 0
    last_tokens = None
    seconds_silent = 0.0
    seconds_stuck = 0.0
    while server.job.running:
        await asyncio.sleep(tick)

        # Only a change counts. The time in a heartbeat is from another node's clock.
        heartbeat = await server.read_heartbeat()
        if heartbeat == last_heartbeat:
            seconds_silent += tick
        else:
            seconds_silent = 0.0
        last_heartbeat = heartbeat

        if client.in_flight and client.answered == last_answered:
            seconds_stuck += tick
        else:
            seconds_stuck = 0.0
        last_answered = client.answered

        # Long replies can keep a healthy server from finishing any call, so ask for its token counters.
        # That starts at half the limit, since it takes two readings to see that they stand still.
        if seconds_stuck > limit / 2:
            tokens = await client.tokens_so_far(tick)
            if tokens is None:  # Waiting for the answer has taken up to another tick.
                seconds_silent += tick
                seconds_stuck += tick
            elif tokens != last_tokens:
                last_tokens = tokens
                seconds_stuck = 0.0

        if seconds_silent > limit:
            raise ServerError(f"has had no heartbeat for {limit:.0f} s")
        if seconds_stuck > limit:
            raise ServerError(f"has work, but has computed nothing for {limit:.0f} s")

    raise ServerError("has ended")

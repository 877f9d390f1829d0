"""Learn how fast a server is, and how many calls it has room for, from what it reports of its work.

A call's pace is the seconds that it takes for a token, its time in the server's queue included. Decoding a
small batch is bound by reading the weights, and a large one by the batch. So the pace is taken to be

    slowness * (calls + WEIGHTS_IN_CALLS)

and only the slowness is measured. It covers the GPU, the model, and the length of the contexts.
"""

import asyncio
import math
from dataclasses import dataclass

from rlvr.engines.client import Activity
from rlvr.engines.pool_server import MAX_IN_FLIGHT

WEIGHTS_IN_CALLS = 32
"""Reading the weights takes a step about as long as reading the contexts of so many calls."""
RECENT_SECONDS = 3.0
USUAL_SECONDS = 300.0
"""The seconds of work over which each of the two means of the slowness is taken."""
TRUSTED_SECONDS = 5.0
"""With less work than this, a mean may show no more than how slow a server's first requests are."""
EMPTY_ROOM = 256
"""The calls that an empty server is given at once. If they leave it room, the next reading allows more."""
SPARE_CALLS = 8
"""So many calls may wait on a full server, so that it never waits for the driver."""


@dataclass
class _Mean:
    """A slowness, in which older readings count for less and less."""

    horizon: float
    seconds: float = 0.0
    call_seconds: float = 0.0
    work: float = 0.0

    def add(self, seconds: float, call_seconds: float, work: float) -> None:
        """Add an interval of so many seconds."""
        kept = math.exp(-seconds / self.horizon)
        self.seconds += seconds
        self.call_seconds = kept * self.call_seconds + call_seconds
        self.work = kept * self.work + work

    @property
    def slowness(self) -> float | None:
        """The mean, or None before the first interval."""
        return self.call_seconds / self.work if self.work else None


class Gauge:
    """The measurements of one server's process."""

    def __init__(self) -> None:
        self.calls = 0
        """The calls that are routed to the server."""
        self.room = EMPTY_ROOM
        """It gets no further group while it has so many."""
        self._usual = _Mean(USUAL_SECONDS)
        self._recent = _Mean(RECENT_SECONDS)

        self._call_seconds = 0.0
        """The time that all calls together have spent here since the last reading."""
        self._counted_until = 0.0
        self._seconds_unused = 0.0
        """For how long it has had no call, while other servers had some."""
        self._last_reading: tuple[float, Activity] | None = None
        self._has_reported = False

    @property
    def usual_slowness(self) -> float | None:
        """The slowness over several minutes of work, or None if the server has yet to do any."""
        return self._usual.slowness

    @property
    def trusted_slowness(self) -> float | None:
        """The same, but None until the server has done enough work to be given its share by it."""
        return self._usual.slowness if self._usual.seconds >= TRUSTED_SECONDS else None

    @property
    def recent_slowness(self) -> float | None:
        """The slowness over the last seconds, or None if the last reading showed no new token."""
        return self._recent.slowness

    @property
    def has_room(self) -> bool:
        """Whether the server could start on another group."""
        return self.calls < self.room

    def add_calls(self, calls: int) -> None:
        """Count more calls, or with a negative number fewer."""
        self._count_time()
        self.calls += calls

    def read(self, activity: Activity | None) -> None:
        """Take in what the server reports.

        One that has never said is given all that it can be sent. One that falls silent may be frozen, so it
        gets no more room than it had.
        """
        if not activity:
            room = self.room if self._has_reported else MAX_IN_FLIGHT
            self.interrupt()
            self.room = room
            return

        self._has_reported = True
        now = self._count_time()
        if self._last_reading:
            then, before = self._last_reading
            self._measure(now - then, activity.generated - before.generated)
        self._last_reading = (now, activity)
        self._call_seconds = 0.0

        room = activity.running + SPARE_CALLS
        if activity.waiting < SPARE_CALLS:
            room += int((1 - activity.cache_used) * max(activity.running, EMPTY_ROOM))
        self.room = min(room, MAX_IN_FLIGHT)

    def interrupt(self) -> None:
        """Leave out the time until the next reading, since the server is idle, asleep or loading weights."""
        self._last_reading = None
        self._recent = _Mean(RECENT_SECONDS)
        self.room = EMPTY_ROOM

    def forget(self) -> None:
        """Start afresh for a new process, which may be on another kind of GPU."""
        self.interrupt()
        self._usual = _Mean(USUAL_SECONDS)
        self._has_reported = False

    def _measure(self, seconds: float, tokens: float) -> None:
        """Add the interval between two readings to the means."""
        # A server that once looked slow may get no calls, and so no chance to show otherwise.
        self._seconds_unused = 0.0 if self._call_seconds else self._seconds_unused + seconds
        if self._seconds_unused > USUAL_SECONDS:
            self._usual = _Mean(USUAL_SECONDS)

        if tokens <= 0 or not self._call_seconds:
            self._recent = _Mean(RECENT_SECONDS)
            return
        work = tokens * (self._call_seconds / seconds + WEIGHTS_IN_CALLS)
        self._usual.add(seconds, self._call_seconds, work)
        self._recent.add(seconds, self._call_seconds, work)

    def _count_time(self) -> float:
        """Bring `_call_seconds` up to date, and return the time."""
        now = asyncio.get_running_loop().time()
        self._call_seconds += self.calls * (now - self._counted_until)
        self._counted_until = now
        return now


def pace(slowness: float, calls: int) -> float:
    """Return the seconds for each token of a call, on a server that has so many."""
    return slowness * (calls + WEIGHTS_IN_CALLS)

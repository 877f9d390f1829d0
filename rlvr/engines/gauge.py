"""Learn how fast a server is, and how many calls it has room for, from what it reports of its work.

A call's pace is the seconds that it takes for a token, once it runs. A decoding step reads the weights once,
and the context of each call. So the pace is taken to be

    slowness * (the tokens of all its contexts + weights)

where `weights` is the number of cached tokens that take as long to read as the model's weights do. Only the
slowness is measured.

A server returns no token before a call ends. How far each call has come is estimated from its total.
"""

import asyncio
import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from rlvr.engines.client import Activity
from rlvr.engines.pool_server import MAX_IN_FLIGHT

WEIGHTS_IN_CALLS = 32
"""Reading the weights takes a step about as long as reading so many contexts of the usual length."""
PREFILL_TOKENS_PER_STEP = 200
"""A GPU computes about so many tokens of a prompt in the time that it takes to read the weights."""
RECENT_SECONDS = 10.0
USUAL_SECONDS = 300.0
"""The seconds of work over which each of the two means of the slowness is taken."""
TRUSTED_SECONDS = 5.0
"""With less work than this, a mean may show no more than how slow a server's first requests are."""
EMPTY_ROOM = 256
"""The calls that an empty server is given at once, until it has shown how many it can run."""
SPARE_CALLS = 8
"""So many calls may wait on a full server, so that it never waits for the driver."""


@dataclass(eq=False)
class CallProgress:
    """How far a call has come. It is exact when the call is sent, and an estimate from then on."""

    context: float
    """The tokens of its prompt, and those sampled so far."""
    tokens_left: float = 0.0
    """The most that it may still sample."""
    is_waiting: bool = False
    """Whether its server had no room for it at the last reading."""

    def advance(self, tokens: float) -> None:
        """Count some more tokens as sampled."""
        tokens = min(tokens, self.tokens_left)
        self.context += tokens
        self.tokens_left -= tokens


@dataclass
class Work:
    """Sums over a server's readings, in which older ones count for less and less."""

    horizon: float
    seconds: float = 0.0
    """The time that has been measured. It alone does not fade."""
    call_seconds: float = 0.0
    tokens: float = 0.0
    own_contexts: float = 0.0
    """For each sampled token, the length of its call's context."""
    all_contexts: float = 0.0
    """For each sampled token, the length of all contexts on the server."""

    def add(self, seconds: float, call_seconds: float, tokens: float, context: float) -> None:
        """Add an interval, in which calls with so long a mean context sampled some tokens."""
        kept = math.exp(-seconds / self.horizon)
        self.seconds += seconds
        self.call_seconds = kept * self.call_seconds + call_seconds
        self.tokens = kept * self.tokens + tokens
        self.own_contexts = kept * self.own_contexts + tokens * context
        self.all_contexts = kept * self.all_contexts + tokens * context * call_seconds / seconds

    def slowness(self, weights: float) -> float | None:
        """Return the mean slowness, given the weights in tokens, or None before the first interval."""
        return self.call_seconds / (self.all_contexts + weights * self.tokens) if self.tokens else None


class Gauge:
    """The measurements of one server's process."""

    def __init__(self) -> None:
        self.calls = 0
        """The calls that are routed to the server."""
        self.room = EMPTY_ROOM
        """It gets no further group while it has so many."""
        self.sent: dict[CallProgress, None] = {}
        """The calls that it has been sent, in order. Those of a group that moves count until they return."""
        self.usual = Work(USUAL_SECONDS)
        self.recent = Work(RECENT_SECONDS)
        self.is_sampling = False
        """Whether the last reading showed new tokens."""

        self._context = 1.0
        """The mean context of its calls, at the last reading that found any."""
        self._tokens_seen = 0.0
        self._cache_seen = 0.0
        """Fading sums of its running contexts and of the share of the cache that they took."""
        self._call_seconds = 0.0
        """The time that all calls together have spent here since the last reading."""
        self._counted_until = 0.0
        self._prefill_seconds = 0.0
        """How long it will yet take over the contexts of groups that have moved here."""
        self._seconds_unused = 0.0
        """For how long it has had no call, while other servers had some."""
        self._last_reading: tuple[float, Activity] | None = None
        self._has_reported = False
        self._most_running = 0
        self._has_been_full = False

    @property
    def is_trusted(self) -> bool:
        """Whether the server has done enough work to be given its share by its usual slowness."""
        return self.usual.seconds >= TRUSTED_SECONDS

    @property
    def is_reporting(self) -> bool:
        """Whether it answered the last reading."""
        return self._last_reading is not None

    @property
    def cache_tokens(self) -> float:
        """How many tokens of context it holds. A prefix that calls share counts for each of them."""
        return self._tokens_seen / self._cache_seen if self._cache_seen else math.inf

    @property
    def has_room(self) -> bool:
        """Whether the server could start on another group."""
        return self.calls < self.room

    def add_calls(self, calls: int) -> None:
        """Count more calls, or with a negative number fewer."""
        self._count_time()
        self.calls += calls

    def expect_prefill(self, seconds: float) -> None:
        """Leave a long prefill out of the slowness, or a move would make its own target look slow."""
        self._prefill_seconds += seconds

    def read(self, activity: Activity | None) -> None:
        """Take in what the server reports.

        One that has never said is given all that it can be sent. One that falls silent may be frozen, so it
        gets no more room than it had.
        """
        if not activity or not all(map(math.isfinite, activity)):
            room = self.room if self._has_reported else MAX_IN_FLIGHT
            self.interrupt()
            self.room = room
            return

        self._has_reported = True
        now = self._count_time()
        if self._last_reading:
            then, before = self._last_reading
            self._follow_calls(before, activity)
            self._measure(now - then, before, activity)
        self._last_reading = (now, activity)
        self._call_seconds = 0.0

        self._most_running = max(self._most_running, activity.running)
        self._has_been_full |= activity.waiting >= SPARE_CALLS
        room = activity.running + SPARE_CALLS
        if activity.waiting < SPARE_CALLS:
            room += int((1 - activity.cache_used) * max(activity.running, EMPTY_ROOM))
        self.room = min(room, MAX_IN_FLIGHT)

    def interrupt(self) -> None:
        """Leave out the time until the next reading, since the server is idle, asleep or loading weights."""
        self._last_reading = None
        self.is_sampling = False
        self._prefill_seconds = 0.0
        self.recent = Work(RECENT_SECONDS)

        # The last reading was of a step's few long replies, which says little of the next step's start.
        room = min(self._most_running + SPARE_CALLS, MAX_IN_FLIGHT)
        self.room = room if self._has_been_full else max(room, EMPTY_ROOM)

    def forget(self) -> None:
        """Start afresh for a new process, which may be on another kind of GPU."""
        self._tokens_seen = self._cache_seen = 0.0
        self._most_running = 0
        self._has_been_full = False
        self.usual = Work(USUAL_SECONDS)
        self._has_reported = False
        self.interrupt()

    def _follow_calls(self, before: Activity, now: Activity) -> None:
        """Share the new tokens among the running calls, and work the size of the cache out from those."""
        for place, call in enumerate(self.sent):
            call.is_waiting = place >= now.running  # Servers start calls in order, and preempt the last.
        running = [call for call in self.sent if not call.is_waiting]
        if not running:
            return
        tokens_each = max(0, now.generated - before.generated) / ((before.running + now.running) / 2)
        for call in running:
            call.advance(tokens_each)
        self._context = fmean(call.context for call in running)

        # One reading of a few calls can be far off. So the fuller the cache, the more its reading counts.
        kept = math.exp(-now.cache_used)
        self._tokens_seen = kept * self._tokens_seen + self._context * now.running
        self._cache_seen = kept * self._cache_seen + now.cache_used

    def _measure(self, seconds: float, before: Activity, now: Activity) -> None:
        """Add the interval between two readings to the means."""
        # A server that once looked slow may get no calls, and so no chance to show otherwise.
        self._seconds_unused = 0.0 if self._call_seconds else self._seconds_unused + seconds
        if self._seconds_unused > USUAL_SECONDS:
            self.usual = Work(USUAL_SECONDS)
        if self._seconds_unused > RECENT_SECONDS:
            self.recent = Work(RECENT_SECONDS)

        tokens = now.generated - before.generated
        self.is_sampling = tokens > 0 and self._call_seconds > 0
        was_prefilling = self._prefill_seconds > seconds / 2
        self._prefill_seconds = max(0, self._prefill_seconds - seconds)
        if not self.is_sampling or was_prefilling:
            return

        # Time in the queue says how crowded the server is, and not how fast.
        running = before.running + now.running
        running_share = running / (running + before.waiting + now.waiting) if running else 1
        for work in (self.usual, self.recent):
            work.add(seconds, self._call_seconds * running_share, tokens, self._context)

    def _count_time(self) -> float:
        """Bring `_call_seconds` up to date, and return the time."""
        now = asyncio.get_running_loop().time()
        self._call_seconds += self.calls * (now - self._counted_until)
        self._counted_until = now
        return now


def usual_context(gauges: Collection[Gauge]) -> float:
    """Return the mean length of a running call's context, over several minutes of the whole pool."""
    tokens = sum(gauge.usual.tokens for gauge in gauges)
    return sum(gauge.usual.own_contexts for gauge in gauges) / tokens if tokens else 1

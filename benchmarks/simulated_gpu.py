"""A model of how long an inference server takes: continuous batching in a cache of bounded size.

A decoding step reads the weights once and the whole cache, and computes a token for each sequence. When the
cache is full, the sequence that started last is preempted, and is later computed again, as in vLLM. The model
has no prefix cache: a sequence pays for all its tokens at each start. `benchmarks.gpu_model` checks it.
"""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Gpu:
    """What one server's work costs, in seconds, and how much it holds."""

    per_step: float
    per_sequence: float = 0.0
    """For each sequence in a step."""
    per_cached_token: float = 0.0
    """For each token that a step attends to."""
    per_prompt_token: float = 0.0
    cache_tokens: int = sys.maxsize
    max_sequences: int = sys.maxsize

    def slowed(self, factor: float) -> "Gpu":
        """Return a GPU on which everything takes `factor` times as long."""
        return replace(
            self,
            per_step=self.per_step * factor,
            per_sequence=self.per_sequence * factor,
            per_cached_token=self.per_cached_token * factor,
            per_prompt_token=self.per_prompt_token * factor,
        )

    def coarsened(self, tokens: int) -> "Gpu":
        """Return the same GPU, for a workload in which one token stands for so many."""
        slowed = self.slowed(tokens)
        return replace(
            slowed,
            per_cached_token=slowed.per_cached_token * tokens,
            cache_tokens=self.cache_tokens // tokens,
        )

    def decoding_seconds(self, sequences: int, cached: int, steps: int) -> float:
        """Return the time of some steps of one batch, which starts with so many tokens in the cache."""
        attended = _attended(sequences, cached, steps)
        return steps * (self.per_step + sequences * self.per_sequence) + attended * self.per_cached_token


H100 = Gpu(6.5e-3, 33e-6, 59e-9, 33e-6, cache_tokens=360_000, max_sequences=1024)
"""Qwen3-8B in bf16, worked out from 2.5 TB/s, 500 TFLOP/s and 53 GB of cache. It is not a measurement."""


def lower_bound(calls: Sequence[tuple[int, int]], gpu: Gpu, speeds: Sequence[float]) -> float:
    """Return a time that no schedule beats, even one that knows all lengths and moves replies for free.

    It is the longer of two: the longest call alone on the fastest server, and all the work shared among the
    servers with every batch full. The best schedule usually takes longer still.

    Args:
        calls: The tokens of each prompt and of its reply.
        gpu: The server of speed 1.
        speeds: Each server's speed.
    """
    longest = max(
        prompt * gpu.per_prompt_token + gpu.decoding_seconds(1, prompt, reply) for prompt, reply in calls
    )

    sampled = sum(reply for _, reply in calls)
    attended = sum(_attended(1, prompt, reply) for prompt, reply in calls)
    fewest_steps = max(attended / gpu.cache_tokens, sampled / gpu.max_sequences)
    work = (
        fewest_steps * gpu.per_step
        + sampled * gpu.per_sequence
        + attended * gpu.per_cached_token
        + sum(prompt for prompt, _ in calls) * gpu.per_prompt_token
    )
    return max(longest / max(speeds), work / sum(speeds))


def _attended(sequences: int, cached: int, steps: int) -> int:
    """Return the sum of the cache's size over some steps."""
    return steps * cached + sequences * steps * (steps - 1) // 2


@dataclass(eq=False)
class Decoding:
    """One request on a simulated server."""

    prompt: int
    wanted: int
    sampled: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tokens(self) -> int:
        """The room that it takes in the cache."""
        return self.prompt + self.sampled


class Scheduler:
    """Serves requests in the time that a `Gpu` would take.

    It has a clock of its own, and catches up with the event loop's whenever it is looked at. So a busy
    machine delays its answers, but does not slow it down.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.running: list[Decoding] = []
        self.waiting: deque[Decoding] = deque()
        self.generated = 0
        self.prefilled = 0
        self._clock = 0.0
        """The time up to which the work is done. During a prefill, it is ahead of the event loop's."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def cached(self) -> int:
        """The number of tokens in the cache."""
        return sum(decoding.tokens for decoding in self.running)

    def add(self, decoding: Decoding) -> None:
        """Queue a request."""
        self.catch_up()
        self.waiting.append(decoding)
        self.catch_up()

    def abort(self, decodings: Sequence[Decoding]) -> None:
        """End requests with the tokens that they have."""
        self.catch_up()
        for decoding in decodings:
            decoding.ended.set()
        self.running = [decoding for decoding in self.running if not decoding.ended.is_set()]
        self.waiting = deque(decoding for decoding in self.waiting if not decoding.ended.is_set())
        self.catch_up()

    def catch_up(self) -> None:
        """Take the steps that have ended by now, and set a timer for the next change of the batch."""
        loop = asyncio.get_running_loop()
        now = loop.time()
        if self._timer:
            self._timer.cancel()

        while True:
            self._fill_batch()
            if not self.running:
                self._clock = max(self._clock, now)
                return
            steps = self._steps_to_next_change()
            cached = self.cached
            change = self._clock + self.gpu.decoding_seconds(len(self.running), cached, steps)
            if change > now:
                break
            self._decode(steps)

        # Later steps take longer, so no more than have ended fit in at the mean pace.
        self._decode(max(0, math.floor(steps * (now - self._clock) / (change - self._clock))))
        self._timer = loop.call_at(change + 1e-6, self.catch_up)

    def seconds_for(self, calls: Sequence[tuple[int, int]]) -> float:
        """Work out at once how long some prompts and replies take, if they all come together."""
        start = self._clock
        self.waiting.extend(Decoding(prompt, reply) for prompt, reply in calls)
        while self.running or self.waiting:
            self._fill_batch()
            self._decode(self._steps_to_next_change())
        return self._clock - start

    def _fill_batch(self) -> None:
        """Preempt requests until the next step fits, or else start those that fit, in their order."""
        free = self.gpu.cache_tokens - self.cached - len(self.running)
        while free < 0:
            self.waiting.appendleft(self.running.pop())
            free += self.waiting[0].tokens + 1

        while self.waiting and self.waiting[0].tokens < free and len(self.running) < self.gpu.max_sequences:
            decoding = self.waiting.popleft()
            self.running.append(decoding)
            free -= decoding.tokens + 1
            self.prefilled += decoding.tokens
            self._clock += decoding.tokens * self.gpu.per_prompt_token

    def _steps_to_next_change(self) -> int:
        """Return the number of steps until a reply ends or the cache is full."""
        until_full = (self.gpu.cache_tokens - self.cached) // len(self.running)
        return min(until_full, *(decoding.wanted - decoding.sampled for decoding in self.running))

    def _decode(self, steps: int) -> None:
        """Take some steps with the batch as it is."""
        self._clock += self.gpu.decoding_seconds(len(self.running), self.cached, steps)
        self.generated += steps * len(self.running)
        for decoding in self.running:
            decoding.sampled += steps
            if decoding.sampled == decoding.wanted:
                decoding.ended.set()
        self.running = [decoding for decoding in self.running if not decoding.ended.is_set()]

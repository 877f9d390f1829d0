"""One episode's line to the policy: what happened on it, and the limits that end it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from openai import AsyncOpenAI
from pydantic_core import to_json

from rlvr.engines.base import Route
from rlvr.rollout.clock import EpisodeClock, LoopMeter
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.history import History
from rlvr.rollout.protocol import RequestReader, on_the_wire
from rlvr.types import Call, Message, Outcome, Tool, arrays_of

speaker = ContextVar("speaker", default="")
"""The name of the Agents SDK agent that is calling."""


@dataclass(frozen=True)
class Sampling:
    """How an episode's calls are sampled, whatever its agent asks for. Training sets only the first."""

    temperature: float
    top_p: float = 1.0
    max_new_tokens: int | None = None
    select: bool = False
    """Whether `eval.best_by` scores the episode too."""


class EpisodeEnd(Exception):
    """Ends one episode, with an outcome and a reason. Any other exception on a line stops the run."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome: Outcome = outcome


class EpisodeSession:
    """Its clock stands still while the agent waits for the policy, whose delays are not its fault."""

    def __init__(
        self,
        make_client: Callable[[], AsyncOpenAI],
        seed: int,
        sampling: Sampling,
        route: Route,
        config: RolloutConfig,
        meter: LoopMeter,
    ) -> None:
        self._make_client = make_client
        self.seed = seed
        self.sampling = sampling
        self.route = route
        self.calls: list[Call] = []
        self.reader = RequestReader()
        self.history = History()
        self.requests = 0
        self.answered: dict[bytes, asyncio.Task[Call]] = {}
        """The last call for each request, in case that is repeated."""
        self.responses: dict[str, list[dict[str, Any]]] = {}
        self.malformed = ""
        """What was wrong with the last reply."""
        self.structured = False
        """Whether the last request asked for JSON."""
        self.arrived: Callable[[], None] = lambda: None
        """Tells the engine not to wait for this line any longer."""
        self._config = config
        self.in_flight = 0
        self.ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.clock = EpisodeClock(config.max_episode_seconds, meter, self._time_is_up)

    @cached_property
    def client(self) -> AsyncOpenAI:
        """A client for the episode's URL. It is made late, so that thousands of lines open at once."""
        return self._make_client()

    def end(self, reason: Exception) -> None:
        """End the episode; the first reason counts. An agent may swallow a refusal, but not this."""
        if not self.ended.done():
            self.ended.set_result(reason)

    async def ask(self, messages: list[Message], tools: list[Tool] | None = None) -> None:
        """Make a call, as an agent would."""
        with self.clock.paused():
            body = {"model": "policy", "messages": list(map(on_the_wire, messages)), "tools": tools}
            # Given a `body`, the client would search the whole conversation for images, in Python.
            await self.client.post("chat/completions", content=to_json(body), cast_to=bytes)

    def close(self) -> None:
        """Stop the clock."""
        self.clock.stop()
        self.arrived()

    def tokens_left(self) -> int | None:
        """Return how many tokens the next call may sample, or raise if it may not be made."""
        turns, tokens = self._config.max_turns, self._config.max_episode_tokens
        if turns and len(self.calls) + self.in_flight >= turns:
            raise EpisodeEnd("turn_limit", f"it wanted more than rollout.max_turns={turns} calls")
        left = tokens and tokens - sum(len(arrays_of(call).sampled_ids) for call in self.calls)
        if left is not None and left <= 0:
            raise EpisodeEnd("token_limit", f"it used up rollout.max_episode_tokens={tokens}")
        return left

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count a call as being with the policy."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def _time_is_up(self) -> None:
        """End the episode for its time limit."""
        reason = f"the agent or a tool took over {self._config.max_episode_seconds:g} s (max_episode_seconds)"
        self.end(EpisodeEnd("time_limit", reason))

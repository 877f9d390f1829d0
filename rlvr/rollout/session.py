"""One episode's connection to the policy: the calls made on it, and the limits that end it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

from openai import AsyncOpenAI
from pydantic_core import to_json

from rlvr.engines.base import Route
from rlvr.rollout.anthropic import MessagesRequest
from rlvr.rollout.clock import EpisodeClock, LoopMeter
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.continuations import Continuations
from rlvr.rollout.history import History
from rlvr.rollout.protocol import Answer, ChatRequest, RequestReader, to_openai
from rlvr.rollout.request_images import RequestImages
from rlvr.types import Call, Message, Outcome, Tool, arrays_of, derive_seed

calling_agent = ContextVar("calling_agent", default="")
"""The name of the Agents SDK agent that is making the current call."""


@dataclass(frozen=True)
class Sampling:
    """How an episode's calls are sampled, whatever its agent asks for. Training keeps `top_p` at 1."""

    temperature: float
    top_p: float = 1.0
    max_new_tokens: int | None = None
    """None stands for `rollout.max_new_tokens`."""
    select: bool = False
    """Whether `eval.best_by` scores the episode too."""
    is_eval: bool = False
    """Whether the episode is part of an evaluation. An agent may ask for this."""
    records_experts: bool = False
    """Whether its calls keep the experts of their tokens, for router replay."""


class EpisodeEnd(Exception):
    """Ends one episode, with an outcome and a reason. Any other exception in a session stops the run."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome: Outcome = outcome


class EpisodeSession:
    """All that the gateway keeps for one running episode. `Gateway.session` opens it."""

    def __init__(
        self,
        make_client: Callable[[], AsyncOpenAI],
        seed: int,
        sampling: Sampling,
        route: Route,
        config: RolloutConfig,
        meter: LoopMeter,
        images: RequestImages,
    ) -> None:
        self._make_client = make_client
        self._config = config
        self.seed = seed
        self.sampling = sampling
        self.route = route

        self.calls: list[Call] = []
        """The calls whose replies reached the agent. The episode shares this list."""
        self.images = images
        self.reader = RequestReader(ChatRequest)
        self.anthropic_reader = RequestReader(MessagesRequest)
        self.history = History()
        self.continuations = Continuations()
        self._seeds_taken = 0
        self.in_flight = 0
        """How many calls the policy is working on."""
        self.answers: dict[bytes, asyncio.Task[list[Answer]]] = {}
        """The latest answers to each request, by the hash of its body, in case the client retries."""
        self.responses: dict[str, list[dict[str, Any]]] = {}
        """The conversation up to and including each response of the Responses API, by its id."""

        self.parse_error = ""
        """Why the last reply could not be parsed, if it could not."""
        self.wants_json = False
        """Whether the last request asked for JSON."""
        self.has_thread = False
        """Whether the agent runs in a thread of its own."""
        self.release_engine: Callable[[], None] = lambda: None
        """Tells an engine that holds its batch back for this episode's next request to wait no longer."""

        self.ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Its result is the reason for which the episode has ended."""
        self.clock = EpisodeClock(config.max_episode_seconds, meter, self._time_is_up)
        """It is paused while the agent waits for the policy, whose delays are not the agent's fault."""

    @cached_property
    def client(self) -> AsyncOpenAI:
        """A client for the episode's URL. It is made late, so that thousands of sessions open quickly."""
        return self._make_client()

    def end(self, reason: Exception) -> None:
        """End the episode. The first reason counts. An agent can swallow an HTTP error, but not this."""
        if not self.ended.done():
            self.ended.set_result(reason)

    async def ask(self, messages: list[Message], tools: list[Tool] | None = None) -> None:
        """Call the policy through the gateway, as an agent would. The result is `calls[-1]`."""
        with self.clock.paused():
            body = {"model": "policy", "messages": list(map(to_openai, messages)), "tools": tools}
            # Given a `body`, the client would search the whole conversation for images, in Python.
            await self.client.post("chat/completions", content=to_json(body), cast_to=bytes)

    def close(self) -> None:
        """Stop the clock, and tell the engine that no more requests will come."""
        self.clock.stop()
        self.release_engine()

    def take_seeds(self, calls: int) -> list[int]:
        """Return the sampling seeds of the episode's next calls."""
        first = self._seeds_taken
        self._seeds_taken += calls
        return [derive_seed(self.seed, number) for number in range(first, self._seeds_taken)]

    def tokens_left(self, calls: int) -> int | None:
        """Return how many tokens each of so many more calls may sample, or None if there is no such limit.

        Raises:
            EpisodeEnd: If the episode has too few turns or tokens left for the calls.
        """
        max_turns = self._config.max_turns
        if max_turns and len(self.calls) + self.in_flight + calls > max_turns:
            raise EpisodeEnd("turn_limit", f"it wanted more than rollout.max_turns={max_turns} calls")

        max_tokens = self._config.max_episode_tokens
        if max_tokens is None:
            return None
        sampled = sum(len(arrays_of(call).sampled_ids) for call in self.calls)
        if sampled + calls > max_tokens:
            raise EpisodeEnd("token_limit", f"it used up rollout.max_episode_tokens={max_tokens}")
        return (max_tokens - sampled) // calls

    @contextmanager
    def waiting(self, calls: int) -> Iterator[None]:
        """Count some calls as in flight for the length of the block."""
        self.in_flight += calls
        try:
            yield
        finally:
            self.in_flight -= calls

    def _time_is_up(self) -> None:
        """End the episode for its time limit."""
        reason = f"the agent or a tool took over {self._config.max_episode_seconds:g} s (max_episode_seconds)"
        self.end(EpisodeEnd("time_limit", reason))


@overload
def tightest_limit(first: int, *others: int | None) -> int: ...
@overload
def tightest_limit(first: None, *others: int | None) -> int | None: ...
def tightest_limit(first: int | None, *others: int | None) -> int | None:
    """Return the lowest of the limits that are set, or None if none is."""
    return min((limit for limit in (first, *others) if limit), default=None)

"""Talk to one server's process over HTTP. `vllm_client` and `sglang_client` add the routes.

Whatever goes wrong with the server raises `ServerError`, and so never passes for something that the policy
did. No request is left running when the weights change, so all tokens of one reply have the same version.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import aiohttp
import orjson

from rlvr.engines.base import NOTHING, Completion, Request, Route
from rlvr.engines.config import ServerConfig
from rlvr.engines.scoring import ScoreRequest, TokenScores
from rlvr.engines.weights import REFUSAL, Weights
from rlvr.errors import RunError, first_line

T = TypeVar("T")

BASE_NAME = "policy"
"""The name under which a server serves its model. An adapter's name is this and its version."""
DRAIN_SECONDS = 5
"""How long a pause waits for the aborted requests to return their tokens so far."""
QUOTED_CHARACTERS = 300
"""How much of a server's reply an error message quotes."""


class ServerError(Exception):
    """The server is of no more use. The message completes a sentence that starts with its name."""


class RefusedError(ServerError):
    """The server works, but will not take the weights. The message is its reason."""


class Activity(NamedTuple):
    """What a server reports of its work."""

    generated: float
    """The number of tokens that it has sampled since it started."""
    running: int
    waiting: int
    """The requests that it has no room for, whether it has preempted them or not yet started them."""
    cache_used: float
    """The share of its KV cache that the running requests take."""


class ServerClient(ABC):
    """A client for one server's process, which also tracks what that process has loaded.

    Args:
        url: The server's address.
        secret: The bearer token that all of its routes require.
        config: The time limits.
        first: The weights that the process was started for.
    """

    def __init__(self, url: str, secret: str, config: ServerConfig, first: Weights) -> None:
        # A server's own start loads no adapter, and checks nothing against the trainer's checksums.
        # Such weights still need a `load`.
        needs_load = first.lora_rank or first.from_trainer
        self.loaded = None if needs_load else first
        """The weights that the server has."""
        self.asleep = False
        self.in_flight: set[asyncio.Task[Any]] = set()
        self.answered = 0
        """The number of requests that have returned tokens. The watchdog takes it as a sign of progress."""

        self._config = config
        self._sampling: dict[str, Route] = {}
        """The route of each request that is being sampled, by the name that the server knows it under."""
        self._recalled: set[str] = set()
        self._paused = False
        self._inherited = False
        """Whether the server may have what another client left: an adapter, or half an update."""
        self._http = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {secret}"},
            # aiohttp's default of 100 connections would cap the batch, and queue a pause behind the calls.
            connector=aiohttp.TCPConnector(limit=0),
        )

    def take_over(self, *, asleep: bool) -> None:
        """Take note that the server has served an earlier stage or attempt of the run."""
        self.asleep = asleep
        self._paused = asleep
        self._inherited = True
        if self.loaded and not self.loaded.frozen:
            self.loaded = None

    async def sample(self, request: Request) -> Completion:
        """Sample a completion. If `sleep`, `load` or `close` cuts it short, return the tokens that came."""
        return await self._interruptible(partial(self._sample_once, request)) or NOTHING

    async def recall(self, routes: Container[Route]) -> None:
        """Have the requests of some routes end with their tokens so far, while all others go on.

        A request that this misses, or that the server fails to abort, runs to its end.
        """
        names = [name for name, route in self._sampling.items() if route in routes]
        if names:
            self._recalled.update(names)
            with suppress(
                ServerError
            ):  # Whether the server is lost is for its calls and its watchdog to say.
                await self._abort(names)

    async def score(self, request: ScoreRequest) -> TokenScores | None:
        """Score given tokens for a teacher. Return None if `sleep`, `load` or `close` cuts that short."""
        raise RunError(f"{self._config.title} cannot serve a teacher.")

    @abstractmethod
    async def sleep(self) -> None:
        """Interrupt all requests, have the server free its GPUs, and set `asleep`."""

    @abstractmethod
    async def load(self, weights: Weights, node: int = 0) -> dict[str, Any]:
        """Wake or pause the server, replace its weights or its adapter, and let it serve again.

        Args:
            weights: The version to load.
            node: The server's node in the trainer's job, for weights in shared memory.

        Returns:
            The fields of the server's `receiving.Report`, or nothing if it has read no weights.

        Raises:
            RefusedError: The weights are at fault.
        """

    @abstractmethod
    async def tokens_so_far(self, seconds: float) -> float | None:
        """Return a count that rises while the server computes, or None without an answer in `seconds`."""

    @abstractmethod
    async def activity(self, seconds: float) -> Activity | None:
        """Return what the server is doing, or None if it does not say within `seconds`."""

    async def close(self) -> None:
        """Give up the requests in flight, and close the connections."""
        for task in self.in_flight:
            task.cancel()
        await self._http.close()

    @abstractmethod
    async def _complete(self, request: Request, version: int, name: str) -> Completion:
        """Ask once for a completion, from the weights of this version. `_abort` finds it by its name."""

    @abstractmethod
    async def _abort(self, names: list[str]) -> None:
        """Have the server end these requests with the tokens that they have."""

    @abstractmethod
    async def _abort_requests(self) -> None:
        """Have the server end its requests with the tokens that they have, and start no others."""

    async def _sample_once(self, request: Request) -> Completion:
        """Ask once for a completion, unless the server is between two versions."""
        if self._paused or not self.loaded:
            return NOTHING

        name = uuid4().hex
        self._sampling[name] = request.route
        try:
            completion = await self._complete(request, self.loaded.version, name)
        except ServerError:
            if name in self._recalled:  # It was aborted before its first token.
                return NOTHING
            raise
        finally:
            del self._sampling[name]
            self._recalled.discard(name)
        self.answered += 1
        return completion

    def _now_serving(self, weights: Weights) -> None:
        """Take note that a `load` is complete, so that requests may start again."""
        self.loaded = weights
        self.asleep = False
        self._paused = False
        self._inherited = False

    async def _pause(self) -> None:
        """Abort all requests, each of which returns the tokens that it has."""
        self._paused = True
        await self._abort_requests()
        if not self.in_flight:
            return

        # A request that is still on its way could be served by the next weights, under the old version.
        _, stragglers = await asyncio.wait(self.in_flight, timeout=DRAIN_SECONDS)
        for task in stragglers:
            task.cancel()

    async def _interruptible(self, attempt: Callable[[], Awaitable[T]]) -> T | None:
        """Make a request in a task of its own, so that it can be cancelled without cancelling the episode."""
        task = asyncio.create_task(self._with_retry(attempt))
        self.in_flight.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self.in_flight.discard(task)
            task.cancel()  # If the caller has left, this hangs up, and the server aborts the request.
        return None if task.cancelled() else task.result()

    async def _with_retry(self, attempt: Callable[[], Awaitable[T]]) -> T | None:
        """Try a request twice, so that one dropped connection does not get a server replaced."""
        with suppress(ServerError):
            return await attempt()
        try:
            return await attempt()
        except ServerError:
            if self._paused:  # A paused server answers with 503, or aborts before the first token.
                return None
            raise

    def _parse_reply(self, status: int, reply: bytes) -> dict[str, Any]:
        """Return the JSON of a reply to a request with tokens.

        Raises:
            RunError: The settings are at fault, so any other server would do the same.
            ServerError: This server is at fault.
        """
        if status == HTTPStatus.BAD_REQUEST:
            config = self._config
            raise RunError(f"{config.title} refused a request ({_excerpt(reply)}). Check {config.key}.args.")
        if status != HTTPStatus.OK:
            raise ServerError(f"answered a request with {status} ({_excerpt(reply)})")
        try:
            return orjson.loads(reply)
        except orjson.JSONDecodeError as error:
            raise ServerError(f"answered a request with something other than JSON ({error})") from error

    async def _control(
        self, route: str, body: Any = None, *, method: str = "POST", slow: bool = False
    ) -> str:
        """Call a route that must succeed, and return the reply's text.

        Args:
            route: The path, with any query.
            body: What to send as JSON, if anything.
            method: The HTTP method.
            slow: Whether the route moves weights. It then has `start_timeout` in place of `hang_seconds`.
        """
        seconds = self._config.start_timeout if slow else self._config.hang_seconds
        status, reply = await self._request(method, route, body, seconds)
        text = _text(reply)
        if status == HTTPStatus.OK:
            return text
        if REFUSAL in text:
            reason = text.split(REFUSAL)[1]  # It stands between two of these marks.
            raise RefusedError(reason)
        raise ServerError(f"answered {route} with {status} ({_excerpt(reply)})")

    async def _request(self, method: str, route: str, body: Any, seconds: float | None) -> tuple[int, bytes]:
        """Make one HTTP request with a time limit, or None for none. Return the reply's status and body."""
        if self._http.closed:  # The router's tasks outlive a process, and aiohttp would raise RuntimeError.
            raise ServerError(f"was given up before {route}")

        # A call carries tens of thousands of numbers each way, on the event loop that all episodes share.
        # orjson handles those several times faster than the standard library does.
        is_encoded = body is None or isinstance(body, AsyncIterator)  # Images are streamed.
        data = body if is_encoded else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        headers = {"Content-Type": "application/json"}
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with self._http.request(
                method, route, data=data, headers=headers, timeout=timeout
            ) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error.__cause__, RunError):  # An image's file is gone. The server is well.
                raise error.__cause__ from None
            raise ServerError(f"did not answer {route} ({first_line(error)})") from error


def _text(reply: bytes) -> str:
    """Decode a reply, even if it is not valid UTF-8."""
    return reply.decode("utf-8", "replace")


def _excerpt(reply: bytes) -> str:
    """Return the start of a reply, for an error message."""
    return _text(reply)[:QUOTED_CHARACTERS]

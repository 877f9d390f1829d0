"""An OpenAI-compatible endpoint with one URL for each episode, which records every call once."""

import asyncio
import resource
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import fastapi
import httpx2
import uvicorn
import xxhash
from fastapi.responses import JSONResponse, Response
from openai import AsyncOpenAI

from rlvr.engines.base import Route
from rlvr.errors import first_line
from rlvr.rollout.clock import LoopMeter
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.protocol import ChatRequest, RequestError, chat_events, chat_response
from rlvr.rollout.responses import ResponsesRequest, response, response_events
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, Sampling
from rlvr.types import Call

MAX_BODY_BYTES = 2**26

Ask = Callable[[ChatRequest], Awaitable[Call]]
Api = Callable[[EpisodeSession, bytes, Ask], Awaitable[dict[str, Any] | Iterator[str]]]


class Backend(Protocol):
    """The policy."""

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Announce an episode's next request."""
        ...

    async def answer(self, line: EpisodeSession, request: ChatRequest, most: int | None) -> Call:
        """Return a reply of at most so many tokens."""
        ...


class _Server(uvicorn.Server):
    """A server that leaves signals to the run."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers."""
        yield


class Gateway:
    """Serves on a free loopback port from `start` until `close`.

    An episode's URL holds a random token and works only while the episode runs. The clients that
    the gateway hands out reach the same routes in process, without a socket or a proxy.
    """

    def __init__(self, backend: Backend, config: RolloutConfig) -> None:
        self._backend, self._config = backend, config
        self._lines: dict[str, EpisodeSession] = {}
        self._meter = LoopMeter()
        self._in_flight, self._idle, self._idle_since = 0, 0.0, time.perf_counter()
        self._app = fastapi.FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((404, 405), _no_route))
        for route, api in {"chat/completions": _chat_api, "responses": _responses_api}.items():
            self._app.add_route(f"/episodes/{{token}}/v1/{route}", partial(self._serve, api), ["POST"])

    @property
    def idle_seconds(self) -> float:
        """The time so far without a call in the engine."""
        return self._idle + (0 if self._in_flight else time.perf_counter() - self._idle_since)

    async def start(self) -> None:
        """Listen, and start timing the loop's tasks for the episodes' clocks."""
        self._meter.install()
        with suppress(ValueError, OSError):  # Each call in flight holds a connection or two.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        listener = socket.create_server(("127.0.0.1", 0))
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(self._app, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        transport = httpx2.AsyncClient(transport=httpx2.ASGITransport(self._app))
        self._client = AsyncOpenAI(base_url=self._url, api_key="unused", max_retries=0, http_client=transport)

    async def close(self) -> None:
        """Stop listening."""
        self._server.should_exit = True
        await self._serving

    @contextmanager
    def session(self, seed: int, sampling: Sampling, route: Route | None = None) -> Iterator[EpisodeSession]:
        """Open an episode's URL."""
        token = secrets.token_urlsafe(16)
        make_client = partial(self._client.with_options, base_url=f"{self._url}/episodes/{token}/v1")
        line = EpisodeSession(make_client, seed, sampling, route or Route(), self._config, self._meter)
        self._lines[token] = line
        line.arrived = self._backend.expect(first=True)
        try:
            yield line
        finally:
            line.end(EpisodeEnd("finished", "the episode is over"))
            line.close()
            del self._lines[token]

    async def _serve(self, api: Api, http: fastapi.Request) -> Response:
        """Answer one request, or refuse it in OpenAI's error format."""
        try:
            if not (line := self._lines.get(http.path_params["token"])):
                raise RequestError("No running episode has this URL.", "episode_not_found", 404)
            body = await _read_body(http)
            with line.clock.paused():
                key = xxhash.xxh3_128_digest(body)
                reply = await api(line, body, partial(self._call, line, http, key))
        except RequestError as error:
            return JSONResponse(error.body, error.status)
        if isinstance(reply, dict):
            return JSONResponse(reply)
        return Response("".join(reply), media_type="text/event-stream")

    async def _call(
        self, line: EpisodeSession, http: fastapi.Request, key: bytes, request: ChatRequest
    ) -> Call:
        """Record a reply if its caller is still there. A retry gets the reply that it missed."""
        if http.headers.get("x-stainless-retry-count", "0") == "0" or key not in line.answered:
            line.answered[key] = asyncio.create_task(self._answer(line, request))
        call = await line.answered[key]
        if (
            not await http.is_disconnected()
            and not line.ended.done()
            and all(c is not call for c in line.calls)
        ):
            line.calls.append(call)
        return call

    async def _answer(self, line: EpisodeSession, request: ChatRequest) -> Call:
        """Ask the policy, within the episode's limits."""
        line.structured = bool(request.response_format and request.response_format.type != "text")
        try:
            if line.ended.done():
                raise line.ended.result()
            limits = [line.tokens_left(), request.max_tokens, request.max_completion_tokens]
            with line.waiting(), self._busy():
                call = await self._backend.answer(line, request, min(filter(None, limits), default=None))
        except RequestError:
            raise
        except Exception as error:
            line.end(error)
            if not isinstance(error, EpisodeEnd):
                raise RequestError(f"The run has failed ({first_line(error)}).", "engine_failed") from error
            code = "context_length_exceeded" if error.outcome == "prompt_too_long" else error.outcome
            raise RequestError(f"The episode has ended: {error}.", code) from error
        if not line.ended.done() and not line.in_flight:
            line.arrived()
            line.arrived = self._backend.expect(first=False)
        return call

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Count a call as in flight."""
        self._idle, self._in_flight = self.idle_seconds, self._in_flight + 1
        try:
            yield
        finally:
            self._in_flight, self._idle_since = self._in_flight - 1, time.perf_counter()


async def _read_body(http: fastapi.Request) -> bytes:
    """Return a request's body, or refuse one that is too large."""
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"The body has over {MAX_BODY_BYTES} bytes.", "request_too_large", 413)
    return bytes(body)


async def _chat_api(line: EpisodeSession, body: bytes, ask: Ask) -> dict[str, Any] | Iterator[str]:
    """Answer a request for a chat completion."""
    request = line.reader.read(body)
    reply = chat_response(await ask(request), request)
    return chat_events(reply, request) if request.stream else reply


async def _responses_api(line: EpisodeSession, body: bytes, ask: Ask) -> dict[str, Any] | Iterator[str]:
    """Answer a request for a response."""
    request = ResponsesRequest.parse(body)
    items = request.items(line.responses)
    reply = response(await ask(request.as_chat(items)), request)
    line.responses[reply["id"]] = items + reply["output"]
    return response_events(reply) if request.stream else reply


async def _no_route(http: fastapi.Request, _: Any) -> Response:
    """Refuse any other route."""
    return JSONResponse(RequestError("Only POST chat/completions and responses are served.").body, 404)

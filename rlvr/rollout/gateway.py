"""A server of OpenAI's and Anthropic's APIs between agents and the policy, with one URL for each episode.

An agent needs no changes to be trained: it is given a base URL, and the gateway records what it asks there.
A reply is recorded once, and only if the agent was still there to receive it.
"""

import asyncio
import resource
import secrets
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

from rlvr.data.config import MAX_IMAGE_PIXELS
from rlvr.engines.base import Route
from rlvr.errors import first_line
from rlvr.rollout.anthropic import error_body, make_message, message_events
from rlvr.rollout.blocked_loop import BlockedLoopWatch, Listener
from rlvr.rollout.chat_completions import chat_events, chat_response
from rlvr.rollout.clock import LoopMeter
from rlvr.rollout.completions import CompletionRequest, completion_events, completion_response
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.ignored import IgnoredFields
from rlvr.rollout.protocol import Answer, ChatRequest, RequestError
from rlvr.rollout.request_images import ImageSources, RequestImages, may_have_images
from rlvr.rollout.responses import ResponsesRequest, make_response, response_events
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, Sampling, tightest_limit

WAKES_AT_ONCE = 8
"""The most threads that get a reply in one round of the event loop.

Thousands at once would wait many seconds for the GIL, and that would count towards their time limits.
"""
MAX_BODY_BYTES = 2**26
RETRY_HEADER = "x-stainless-retry-count"
"""OpenAI's and Anthropic's clients number their retries of a request in this header."""

Ask = Callable[[ChatRequest | CompletionRequest], Awaitable[list[Answer]]]
"""Has the policy answer a request, and records the calls."""
ApiReply = dict[str, Any] | Iterator[str]
"""A JSON body, or the events of a stream."""
Body = bytes | dict[str, Any]
"""A request as JSON text or, once its images have been taken out, as its fields."""
Api = Callable[[EpisodeSession, Body, Ask], Awaitable[ApiReply]]
"""Serves one route: it reads a request's body, asks the policy, and writes the reply."""


class Backend(Protocol):
    """What answers the gateway's requests: a `Sampler` on an engine, or an `Endpoint`."""

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Announce an episode's next request. Call the result when it comes, or if none will."""
        ...

    async def answer(
        self, session: EpisodeSession, request: ChatRequest, max_tokens: int | None
    ) -> list[Answer]:
        """Return the policy's replies. `max_tokens` is the limit of the request and the episode, if any."""
        ...

    async def complete(
        self, session: EpisodeSession, request: CompletionRequest, max_tokens: int | None
    ) -> list[Answer]:
        """Return the texts that follow plain prompts, those of the first prompt first."""
        ...

    async def count_tokens(self, session: EpisodeSession, request: ChatRequest) -> int:
        """Return the length of a request's prompt."""
        ...


class _Server(uvicorn.Server):
    """A server that leaves signals to the run."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers."""
        yield


class Gateway:
    """The server that agents call. It listens on a free loopback port from `start` until `close`.

    An episode's URL holds a random token and works only while the episode runs. The clients that
    the gateway hands out reach the same routes in process, without a socket or a proxy.
    """

    def __init__(
        self, backend: Backend, config: RolloutConfig, max_image_pixels: int = MAX_IMAGE_PIXELS
    ) -> None:
        self._backend = backend
        self._config = config
        self._sessions: dict[str, EpisodeSession] = {}
        """The open sessions, by the token in their URL."""
        self._meter = LoopMeter()
        self._ignored = IgnoredFields()
        self._image_sources = ImageSources(config.image_sources, max_image_pixels)

        self._wakes = asyncio.Semaphore(WAKES_AT_ONCE)
        self._in_flight = 0
        self._past_idle_seconds = 0.0
        self._idle_since = time.perf_counter()

        self._app = fastapi.FastAPI(openapi_url=None, exception_handlers={404: _no_route, 405: _no_route})
        routes: dict[str, Api] = {
            "chat/completions": _chat_api,
            "responses": _responses_api,
            "completions": _completions_api,
            "messages": _messages_api,
            "messages/count_tokens": self._count_tokens_api,
        }
        for path, api in routes.items():
            self._app.add_route(f"/episodes/{{token}}/v1/{path}", partial(self._serve, api), ["POST"])

    @property
    def idle_seconds(self) -> float:
        """The total time so far in which the engine had no call to work on."""
        if self._in_flight:
            return self._past_idle_seconds
        return self._past_idle_seconds + (time.perf_counter() - self._idle_since)

    async def start(self) -> None:
        """Listen, and start timing the loop's tasks for the episodes' clocks."""
        self._meter.install()
        _raise_open_file_limit()

        listener = Listener()
        self._watch = BlockedLoopWatch(listener, self._sessions, self._config.max_episode_seconds)
        self._watch.start()
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(self._app, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

        in_process = httpx2.AsyncClient(transport=httpx2.ASGITransport(self._app))
        self._client = AsyncOpenAI(
            base_url=self._url, api_key="unused", max_retries=0, http_client=in_process
        )

    async def close(self) -> None:
        """Stop listening."""
        self._watch.close()
        self._server.should_exit = True
        await self._serving

    @contextmanager
    def session(self, seed: int, sampling: Sampling, route: Route | None = None) -> Iterator[EpisodeSession]:
        """Open an episode's URL for the length of the block.

        Args:
            seed: The sampling seed of each of the episode's calls derives from it.
            sampling: How the episode's calls are sampled, whatever the agent asks for.
            route: Sessions with the same route go to the same server, and so share its prefix cache.
        """
        token = secrets.token_urlsafe(16)
        make_client = partial(self._client.with_options, base_url=f"{self._url}/episodes/{token}/v1")
        images = RequestImages(self._image_sources, partial(self._ignored.check, sampling=sampling))
        route = route or Route()
        session = EpisodeSession(make_client, seed, sampling, route, self._config, self._meter, images)
        self._sessions[token] = session
        session.release_engine = self._backend.expect(first=True)
        try:
            yield session
        finally:
            session.end(EpisodeEnd("finished", "the episode is over"))
            session.close()
            del self._sessions[token]

    async def _serve(self, api: Api, http: fastapi.Request) -> Response:
        """Answer one HTTP request, or refuse it."""
        try:
            session = self._sessions.get(http.path_params["token"])
            if session is None:
                raise RequestError("No running episode has this URL.", "episode_not_found", 404)
            body = await _read_body(http)
            with session.clock.paused():
                ask = partial(self._answer_and_record, session, http, xxhash.xxh3_128_digest(body))
                reply = await api(session, await _with_short_images(session, body), ask)
                if session.has_thread:
                    async with self._wakes:
                        await asyncio.sleep(0)
        except RequestError as error:
            return _refusal(http, error)

        if isinstance(reply, dict):
            return JSONResponse(reply)
        return Response("".join(reply), media_type="text/event-stream")

    async def _answer_and_record(
        self,
        session: EpisodeSession,
        http: fastapi.Request,
        body_hash: bytes,
        request: ChatRequest | CompletionRequest,
    ) -> list[Answer]:
        """Get the replies, and record them if their caller is still there. A retry gets those it missed."""
        # An agent may ask the same thing twice on purpose, so an equal body alone does not make a retry.
        is_retry = http.headers.get(RETRY_HEADER, "0") != "0" and body_hash in session.answers
        if not is_retry:
            session.answers[body_hash] = asyncio.create_task(self._answer(session, request))
        answers = await session.answers[body_hash]

        # A reply that the agent never saw had no part in the reward, so it must not be trained on.
        if await http.is_disconnected() or session.ended.done():
            return answers
        if not any(recorded is answers[0].call for recorded in session.calls):
            session.calls.extend(answer.call for answer in answers)
        return answers

    async def _answer(
        self, session: EpisodeSession, request: ChatRequest | CompletionRequest
    ) -> list[Answer]:
        """Ask the backend, within the episode's limits."""
        self._ignored.check(request.unread(), session.sampling)
        session.wants_json = request.wants_json
        with _failure_ends(session):
            tokens_left = session.tokens_left(request.calls)
            limit = tightest_limit(tokens_left, request.max_tokens, request.max_completion_tokens)
            with session.waiting(request.calls), self._busy():
                if isinstance(request, ChatRequest):
                    answers = await self._backend.answer(session, request, limit)
                else:
                    answers = await self._backend.complete(session, request, limit)

        # The agent now has all its replies, so its next request may come soon.
        if not session.ended.done() and not session.in_flight:
            session.release_engine()
            session.release_engine = self._backend.expect(first=False)
        return answers

    async def _count_tokens_api(self, session: EpisodeSession, body: Body, _: Ask) -> ApiReply:
        """Count the tokens of a request to Anthropic's Messages API. That is no call."""
        request = session.anthropic_reader.read(body).as_chat(session.reader)
        self._ignored.check(request.unread(), session.sampling)
        with _failure_ends(session):
            return {"input_tokens": await self._backend.count_tokens(session, request)}

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Leave the length of the block out of `idle_seconds`."""
        self._past_idle_seconds = self.idle_seconds
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._idle_since = time.perf_counter()


@contextmanager
def _failure_ends(session: EpisodeSession) -> Iterator[None]:
    """Run a block unless the episode has ended. Any failure in it but a bad request ends the episode."""
    try:
        if session.ended.done():
            raise session.ended.result()
        yield
    except RequestError:
        raise
    except EpisodeEnd as end:
        session.end(end)
        code = "context_length_exceeded" if end.outcome == "prompt_too_long" else end.outcome
        raise RequestError(f"The episode has ended: {end}.", code) from end
    except Exception as error:
        session.end(error)
        raise RequestError(f"The run has failed ({first_line(error)}).", "engine_failed") from error


def _raise_open_file_limit() -> None:
    """Allow as many open files as the system does, since each call in flight holds a connection or two."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


async def _read_body(http: fastapi.Request) -> bytes:
    """Return a request's body, or refuse one that is too large."""
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"The body has over {MAX_BODY_BYTES} bytes.", "request_too_large", 413)
    return bytes(body)


async def _with_short_images(session: EpisodeSession, body: bytes) -> Body:
    """Load a request's images. A failure of ours, such as a full disk, stops the run."""
    if not may_have_images(body):
        return body
    with _failure_ends(session):
        return await session.images.shortened(body)


async def _chat_api(session: EpisodeSession, body: Body, ask: Ask) -> ApiReply:
    """Answer a request to the Chat Completions API."""
    request = session.reader.read(body)
    response = chat_response(await ask(request), request)
    return chat_events(response, request) if request.stream else response


async def _responses_api(session: EpisodeSession, body: Body, ask: Ask) -> ApiReply:
    """Answer a request to the Responses API."""
    request = ResponsesRequest.parse(body)
    items = request.items(session.responses)
    (answer,) = await ask(request.as_chat(items))
    response = make_response(answer, request)
    session.responses[response["id"]] = items + response["output"]
    return response_events(response) if request.stream else response


async def _completions_api(session: EpisodeSession, body: Body, ask: Ask) -> ApiReply:
    """Answer a request to the Completions API."""
    request = CompletionRequest.parse(body)
    response = completion_response(await ask(request), request)
    return completion_events(response, request) if request.stream else response


async def _messages_api(session: EpisodeSession, body: Body, ask: Ask) -> ApiReply:
    """Answer a request to Anthropic's Messages API."""
    request = session.anthropic_reader.read(body)
    (answer,) = await ask(request.as_chat(session.reader))
    message = make_message(answer, request)
    return message_events(message) if request.stream else message


async def _no_route(http: fastapi.Request, _: Any) -> Response:
    """Refuse any other route."""
    if "/v1/v1/" in http.url.path:
        reason = "This client adds /v1 itself. Give it the episode's base URL without the /v1 at its end."
    else:
        reason = "Only POST chat/completions, responses, completions and messages are served."
    return _refusal(http, RequestError(reason, status=404))


def _refusal(http: fastapi.Request, error: RequestError) -> Response:
    """Refuse a request in the error format of its API."""
    body = error_body(error) if "/v1/messages" in http.url.path else error.body
    return JSONResponse(body, error.status)

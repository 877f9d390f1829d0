"""Run an agent that is a plain function in a thread of its own, with a synchronous client.

Each episode has its thread. With a pool, the engine would get only as many requests as the pool has workers.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from typing import Any

import httpx2
import openai

from rlvr.errors import RunError
from rlvr.rollout.session import EpisodeSession
from rlvr.types import Task
from rlvr.utils.concurrency import unless_failed


async def run_plain_agent(
    agent: Callable[..., Any], task: Task, session: EpisodeSession, grace: float
) -> Any:
    """Return the function's result.

    Once the episode has ended, the function gets `asyncio.CancelledError` from its client, as an async one
    would. If it still runs `grace` seconds later, it gets that wherever it is.
    """
    session.has_thread = True
    transport = _LoopTransport(session)
    base_url = session.client.base_url
    api_key = session.client.api_key
    running: list[threading.Thread] = []

    def call() -> Any:
        running.append(threading.current_thread())
        http = httpx2.Client(transport=transport, trust_env=False)
        return agent(openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=http), task)

    try:
        result = await asyncio.to_thread(call)  # The run's executor starts a thread for each call.
    except asyncio.CancelledError:
        asyncio.get_running_loop().call_later(grace, _cancel_threads, running)
        raise
    except RuntimeError as error:
        if running:
            raise
        raise RunError(
            f"agent: a plain function needs a thread for each episode, and there are no more ({error}). "
            "Raise `ulimit -u`, run fewer episodes at once, or make it an async function."
        ) from error

    if inspect.iscoroutine(result):
        result.close()
        raise RunError("agent: a plain function returned a coroutine. Make it an `async def` that awaits it.")
    return result


class _LoopTransport(httpx2.BaseTransport):
    """Hands a thread's requests to the gateway on the event loop, without a socket."""

    def __init__(self, session: EpisodeSession) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        """Wait for the gateway's answer."""
        request.read()
        try:
            if not self._session.ended.done():
                return asyncio.run_coroutine_threadsafe(self._send(request), self._loop).result()
        except Exception:
            if not self._session.ended.done():
                raise
        raise asyncio.CancelledError  # It is no `Exception`, so an agent's retries let it through.

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request the way that the episode's async client does, unless the episode ends first."""
        session = self._session
        with session.clock.paused():
            response = await unless_failed(session.ended, session.client._client.send(request))
        return httpx2.Response(response.status_code, headers=response.headers, content=response.content)


def _cancel_threads(threads: list[threading.Thread]) -> None:
    """Have threads raise as soon as they run Python again. One that waits for ever is left behind."""
    for thread in threads:
        if thread.ident and thread.is_alive():
            error = ctypes.py_object(asyncio.CancelledError)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), error)

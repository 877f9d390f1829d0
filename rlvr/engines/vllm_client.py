"""Talk to one vLLM server. Whatever goes wrong raises `ServerError`, and so never passes for the policy's."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from rlvr.engines.base import NOTHING, Completion, Request
from rlvr.engines.config import VllmConfig
from rlvr.errors import RunError, first_line

BASE_NAME = "policy"
DRAIN_SECONDS = 5
TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.* (\S+)$", re.MULTILINE)


class ServerError(Exception):
    """The server is of no more use. The message completes a sentence that starts with its name."""


@dataclass(frozen=True)
class Weights:
    """A published model, or an adapter of some rank."""

    path: Path
    version: int
    lora_rank: int = 0
    frozen: bool = False
    """Whether they will be wanted again after a sleep."""


class VllmClient:
    """A server's HTTP routes."""

    def __init__(self, url: str, secret: str, config: VllmConfig, loaded: Weights | None) -> None:
        self.loaded, self.asleep = loaded, False
        self.in_flight: set[asyncio.Task[Completion]] = set()
        self.answered = 0
        self._config, self._name, self._paused = config, BASE_NAME, False
        self._http = aiohttp.ClientSession(
            url, headers={"Authorization": f"Bearer {secret}"}, connector=aiohttp.TCPConnector(limit=0)
        )

    async def sample(self, request: Request) -> Completion:
        """Sample. A request that `sleep`, `load` or `close` cuts short returns the tokens so far."""
        self.in_flight.add(task := asyncio.create_task(self._sample(request)))
        try:
            await asyncio.wait([task])
        finally:
            self.in_flight.discard(task)
            task.cancel()
        return NOTHING if task.cancelled() else task.result()

    async def sleep(self) -> None:
        """Drain, and free the GPU. Only frozen weights, or an adapter's base, are kept on the host."""
        await self._pause()
        kept = self.loaded and (self.loaded.lora_rank or self.loaded.frozen)
        await self._control(f"/sleep?level={1 if kept else 2}", slow=True)
        self.asleep = json.loads(await self._control("/is_sleeping", method="GET"))["is_sleeping"]
        if not self.asleep:
            raise ServerError("did not go to sleep")

    async def load(self, weights: Weights) -> None:
        """Wake or drain, replace the weights or the adapter, and clear the prefix cache."""
        await (self._control("/wake_up?tags=weights", slow=True) if self.asleep else self._pause())
        if weights.lora_rank:
            if self._name != BASE_NAME:
                await self._control("/v1/unload_lora_adapter", {"lora_name": self._name})
            self._name = f"{BASE_NAME}-{weights.version}"
            adapter = {"lora_name": self._name, "lora_path": str(weights.path)}
            await self._control("/v1/load_lora_adapter", adapter, slow=True)
        elif not (weights.frozen and weights == self.loaded):
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.path)}}
            await self._control("/collective_rpc", reload, slow=True)
        if self.asleep:  # The cache comes last, so that loading has room to work in.
            await self._control("/wake_up", slow=True)
        if not json.loads(await self._control("/reset_prefix_cache"))["success"]:
            raise ServerError("kept its prefix cache, which the old weights computed")
        await self._control("/resume")
        self.loaded, self.asleep, self._paused = weights, False, False

    async def tokens_so_far(self, seconds: float) -> float | None:
        """Return how many tokens the server has computed, or None if it does not say in time."""
        try:
            _, text = await self._request("GET", "/metrics", None, seconds)
        except ServerError:
            return None
        return sum(map(float, TOKEN_COUNTERS.findall(text)))

    async def close(self) -> None:
        """Give up the requests in flight, and hang up."""
        for task in self.in_flight:
            task.cancel()
        await self._http.close()

    async def _sample(self, request: Request) -> Completion:
        """Call the completions route, with token ids both ways. One mishap is forgiven."""
        with suppress(ServerError):
            return await self._complete(request)
        try:
            return await self._complete(request)
        except ServerError:
            if self._paused:
                return NOTHING
            raise

    async def _complete(self, request: Request) -> Completion:
        """Make one attempt."""
        if self._paused or not self.loaded:
            return NOTHING
        version, section = self.loaded.version, self._config.section
        body = {
            "model": self._name,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "top_p": request.top_p,
            "allowed_token_ids": sorted(request.allowed_ids) or None,
        }
        status, text = await self._request("POST", "/v1/completions", body, None)
        if status == 400:  # Any other server would refuse it too.
            raise RunError(f"vLLM refused a request ({text[:300]}). Check {section}.vllm.args.")
        if status != 200:
            raise ServerError(f"answered a request with {status} ({text[:300]})")
        choice = json.loads(text)["choices"][0]
        ids, reason = choice["token_ids"] or [], choice["finish_reason"]
        if reason == "length" and len(ids) < request.max_tokens:
            raise RunError(f"vLLM's context is too short. Remove max_model_len from {section}.vllm.args.")
        if not ids or reason not in ("stop", "length", "abort"):
            raise ServerError(f"ended a request with {reason!r}")
        self.answered += 1
        return Completion(ids, choice["logprobs"]["token_logprobs"], [version] * len(ids))

    async def _pause(self) -> None:
        """Have all requests return what they have. None may be left, to be served by the next weights."""
        self._paused = True
        await self._control("/pause?mode=abort")
        if self.in_flight:
            for straggler in (await asyncio.wait(self.in_flight, timeout=DRAIN_SECONDS))[1]:
                straggler.cancel()

    async def _control(
        self, route: str, body: Any = None, *, method: str = "POST", slow: bool = False
    ) -> str:
        """Call a route that must succeed."""
        seconds = self._config.start_timeout if slow else self._config.hang_seconds
        status, text = await self._request(method, route, body, seconds)
        if status != 200:
            raise ServerError(f"answered {route} with {status} ({text[:300]})")
        return text

    async def _request(self, method: str, route: str, body: Any, seconds: float | None) -> tuple[int, str]:
        """Return a reply's status and text."""
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with self._http.request(method, route, json=body, timeout=timeout) as response:
                return response.status, await response.text("utf-8", "replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"did not answer {route} ({first_line(error)})") from error

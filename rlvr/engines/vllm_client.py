"""Talk to one vLLM server. Whatever goes wrong raises `ServerError`, and so never passes for the policy's."""

import asyncio
import re
from contextlib import suppress
from typing import Any

import aiohttp
import numpy as np
import orjson

from rlvr.engines.base import NOTHING, Completion, Request
from rlvr.engines.config import VllmConfig
from rlvr.engines.weights import REFUSAL, Weights
from rlvr.errors import RunError, first_line

BASE_NAME = "policy"
DRAIN_SECONDS = 5
TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.* (\S+)$", re.MULTILINE)


class ServerError(Exception):
    """The server is of no more use. The message completes a sentence that starts with its name."""


class RefusedError(ServerError):
    """The server works, but will not take the weights. The message is its reason."""


class VllmClient:
    """A server's HTTP routes. `first` are the weights that it was started for."""

    def __init__(self, url: str, secret: str, config: VllmConfig, first: Weights) -> None:
        # vLLM's own start loads no adapter, and checks nothing against the trainer's checksums.
        self.loaded = None if first.lora_rank or first.from_trainer else first
        self.asleep = False
        self.in_flight: set[asyncio.Task[Completion]] = set()
        self.answered = 0
        self._config = config
        self._name = BASE_NAME
        self._paused = False
        self._sleep_level = 1 if first.kept_in_sleep else 2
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
        await self._control(f"/sleep?level={self._sleep_level}", slow=True)
        self.asleep = orjson.loads(await self._control("/is_sleeping", method="GET"))["is_sleeping"]
        if not self.asleep:
            raise ServerError("did not go to sleep")

    async def load(self, weights: Weights, node: int = 0) -> dict[str, Any]:
        """Wake or drain, replace the weights or the adapter, and clear the prefix cache.

        Args:
            weights: The version to load.
            node: The server's node in the trainer's job, for weights in shared memory.

        Returns:
            The fields of the server's `vllm_worker.Report`, if it has checked what it loaded.
        """
        if self.asleep:
            await self._control("/wake_up?tags=weights", slow=True)
        else:
            await self._pause()

        report = {}
        if weights.lora_rank:
            report = await self._swap_adapter(weights, node)
        elif not (weights.frozen and weights == self.loaded):
            report = await self._update_weights(weights, node)

        if self.asleep:  # The cache comes last, so that loading has room to work in.
            await self._control("/wake_up", slow=True)
        if not orjson.loads(await self._control("/reset_prefix_cache"))["success"]:
            raise ServerError("kept its prefix cache, which the old weights computed")
        await self._control("/resume")
        self.loaded = weights
        self.asleep = False
        self._paused = False
        return report

    async def tokens_so_far(self, seconds: float) -> float | None:
        """Return how many tokens the server has computed, or None if it does not say in time."""
        try:
            _, reply = await self._request("GET", "/metrics", None, seconds)
        except ServerError:
            return None
        return sum(map(float, TOKEN_COUNTERS.findall(_text(reply))))

    async def close(self) -> None:
        """Give up the requests in flight, and hang up."""
        for task in self.in_flight:
            task.cancel()
        await self._http.close()

    async def _swap_adapter(self, weights: Weights, node: int) -> dict[str, Any]:
        """Serve another adapter. Its name is new, so nothing that the last one computed is reused."""
        report = {}
        if weights.from_trainer:
            report = await self._call_workers("receive_adapter", update_info=weights.update_info(node))
        if self._name != BASE_NAME:
            await self._control("/v1/unload_lora_adapter", {"lora_name": self._name})
        self._name = f"{BASE_NAME}-{weights.version}"
        adapter = {"lora_name": self._name, "lora_path": str(weights.path)}
        await self._control("/v1/load_lora_adapter", adapter, slow=True)
        return report

    async def _update_weights(self, weights: Weights, node: int) -> dict[str, Any]:
        """Go through vLLM's weight-transfer routes, which call our engine in each worker."""
        await self._control("/start_weight_update", slow=True)
        await self._control("/update_weights", {"update_info": weights.update_info(node)}, slow=True)
        await self._control("/finish_weight_update", {"weight_version": str(weights.version)}, slow=True)
        return await self._call_workers("weight_update_report")

    async def _call_workers(self, method: str, **arguments: Any) -> dict[str, Any]:
        """Call a method of `vllm_worker.WorkerExtension` in every worker. Return the first one's result."""
        reply = await self._control("/collective_rpc", {"method": method, "kwargs": arguments}, slow=True)
        return orjson.loads(reply)["results"][0]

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
        version = self.loaded.version
        section = self._config.section
        body = {
            "model": self._name,
            "prompt": np.ascontiguousarray(request.prompt),  # orjson writes an array without a list.
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "top_p": request.top_p,
            "allowed_token_ids": sorted(request.allowed_ids) or None,
        }
        status, reply = await self._request("POST", "/v1/completions", body, None)
        if status == 400:  # Any other server would refuse it too.
            raise RunError(f"vLLM refused a request ({_text(reply)[:300]}). Check {section}.vllm.args.")
        if status != 200:
            raise ServerError(f"answered a request with {status} ({_text(reply)[:300]})")
        try:
            choice = orjson.loads(reply)["choices"][0]
        except orjson.JSONDecodeError as error:
            raise ServerError(f"answered a request with something other than JSON ({error})") from error
        ids = choice["token_ids"] or []
        reason = choice["finish_reason"]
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
        status, reply = await self._request(method, route, body, seconds)
        text = _text(reply)
        if status == 200:
            return text
        if REFUSAL in text:
            raise RefusedError(text.split(REFUSAL)[1])
        raise ServerError(f"answered {route} with {status} ({text[:300]})")

    async def _request(self, method: str, route: str, body: Any, seconds: float | None) -> tuple[int, bytes]:
        """Return a reply's status and body.

        A call carries tens of thousands of numbers each way, on the event loop that all episodes share.
        orjson handles those several times faster than the standard library does.
        """
        timeout = aiohttp.ClientTimeout(total=seconds)
        data = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        headers = {"Content-Type": "application/json"}
        try:
            async with self._http.request(
                method, route, data=data, headers=headers, timeout=timeout
            ) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"did not answer {route} ({first_line(error)})") from error


def _text(reply: bytes) -> str:
    """Decode a reply, whatever it holds."""
    return reply.decode("utf-8", "replace")

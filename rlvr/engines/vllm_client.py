"""The client for one vLLM process: its routes, and the form of its requests and replies."""

import asyncio
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import orjson
import pybase64

from rlvr.engines import scoring
from rlvr.engines.base import Completion, Request
from rlvr.engines.client import BASE_NAME, Activity, ServerClient, ServerError
from rlvr.engines.config import ServerConfig
from rlvr.engines.scoring import ScoreRequest, TokenScores
from rlvr.engines.vllm_images import IMAGES_AT_ONCE, check_expansion, streamed_body
from rlvr.engines.weights import Weights
from rlvr.errors import RunError, first_line
from rlvr.experts import NO_EXPERTS, RoutedExperts
from rlvr.images import PlacedImage
from rlvr.tokens import TokenArray

TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.* (\S+)$", re.MULTILINE)
"""Finds the numbers of prompt tokens and of generated tokens, in the reply of /metrics."""
ACTIVITY_METRICS = re.compile(
    rb"\nvllm:(generation_tokens_total|num_requests_running|num_requests_waiting|kv_cache_usage_perc)"
    rb"{.*} (\S+)"
)
"""Finds the name and the value of each metric that makes up an `Activity`, in the same reply."""
REQUEST_IDS = ("cmpl-{}-0", "generate-tokens-{}")
"""What vLLM makes of a request's name: on the route for text, and on that for images."""
EXPERTS_KEY = b'"routed_experts":"'

# vLLM's sleep levels. Both drop the KV cache.
OFFLOAD_WEIGHTS = 1
DROP_WEIGHTS = 2


class VllmClient(ServerClient):
    """A client for one vLLM process."""

    def __init__(self, url: str, secret: str, config: ServerConfig, first: Weights) -> None:
        super().__init__(url, secret, config, first)
        self._model_name = BASE_NAME
        self._sleep_level = OFFLOAD_WEIGHTS if first.kept_in_sleep else DROP_WEIGHTS

    async def score(self, request: ScoreRequest) -> TokenScores | None:
        """Score given tokens. Return None if `sleep`, `load` or `close` cuts that short."""
        return await self._interruptible(partial(self._score, request))

    async def sleep(self) -> None:
        """Interrupt all requests, and have the server free its GPUs.

        Frozen weights and an adapter's base model move to host memory. Any others are dropped, since the
        next `load` replaces them all.
        """
        await self._pause()
        await self._control(f"/sleep?level={self._sleep_level}", slow=True)

        reply = await self._control("/is_sleeping", method="GET")
        self.asleep = orjson.loads(reply)["is_sleeping"]
        if not self.asleep:
            raise ServerError("did not go to sleep")

    async def load(self, weights: Weights, node: int = 0) -> dict[str, Any]:
        """Wake or pause the server, replace its weights or its adapter, and let it serve again.

        Args:
            weights: The version to load.
            node: The server's node in the trainer's job, for weights in shared memory.

        Returns:
            The fields of the server's `vllm_worker.Report`, or nothing if the load did not go through
            `vllm_worker`.
        """
        if self.asleep:  # It has been paused since it went to sleep.
            await self._control("/wake_up?tags=weights", slow=True)
        else:
            await self._pause()

        report = {}
        only_wakes = weights.frozen and weights == self.loaded
        if weights.lora_rank:
            report = await self._swap_adapter(weights, node)
        elif not only_wakes:
            report = await self._update_weights(weights, node)

        if self.asleep:  # The KV cache comes last, so that loading has room to work in.
            await self._control("/wake_up", slow=True)
        await self._reset_prefix_cache()
        await self._control("/resume")

        self._now_serving(weights)
        return report

    async def tokens_so_far(self, seconds: float) -> float | None:
        """Return how many tokens the server has computed, or None if it does not say within `seconds`."""
        try:
            _, reply = await self._request("GET", "/metrics", None, seconds)
        except ServerError:
            return None
        return sum(float(count) for count in TOKEN_COUNTERS.findall(reply.decode("utf-8", "replace")))

    async def activity(self, seconds: float) -> Activity | None:
        """Return what the server is doing, or None if it does not say within `seconds`."""
        try:
            _, reply = await self._request("GET", "/metrics", None, seconds)
        except ServerError:
            return None
        metrics = defaultdict[bytes, list[float]](list)  # With data parallelism, each engine has a line.
        for name, value in ACTIVITY_METRICS.findall(b"\n" + reply):
            metrics[name].append(float(value))
        if len(metrics) < len(Activity._fields):
            return None
        return Activity(
            generated=sum(metrics[b"generation_tokens_total"]),
            running=int(sum(metrics[b"num_requests_running"])),
            waiting=int(sum(metrics[b"num_requests_waiting"])),
            cache_used=fmean(metrics[b"kv_cache_usage_perc"]),
        )

    async def _abort(self, names: list[str]) -> None:
        """Abort some requests. vLLM passes over the ids that it does not know."""
        ids = [form.format(name) for name in names for form in REQUEST_IDS]
        await self._control("/abort_requests", {"request_ids": ids})

    async def _abort_requests(self) -> None:
        """Pause vLLM. It then answers new requests with 503."""
        await self._control("/pause?mode=abort")

    async def _reset_prefix_cache(self) -> None:
        """Drop the keys and values of the old weights. A reload alone leaves them in use."""
        reply = await self._control("/reset_prefix_cache")
        if not orjson.loads(reply)["success"]:  # vLLM answers with 200 either way.
            raise ServerError("kept its prefix cache, which the old weights computed")

    async def _swap_adapter(self, weights: Weights, node: int) -> dict[str, Any]:
        """Serve another LoRA adapter in place of the last. Return the server's report, if there is one."""
        report = {}
        if weights.from_trainer:
            report = await self._call_workers("receive_adapter", update_info=weights.update_info(node))
        for name in await self._served_names():
            if name != BASE_NAME:
                await self._control("/v1/unload_lora_adapter", {"lora_name": name})

        # Under a new name, nothing that the last adapter computed can be reused.
        self._model_name = f"{BASE_NAME}-{weights.version}"
        adapter = {"lora_name": self._model_name, "lora_path": str(weights.path)}
        await self._control("/v1/load_lora_adapter", adapter, slow=True)
        return report

    async def _served_names(self) -> list[str]:
        """Return the names that requests may give, of which any but `BASE_NAME` is an adapter's."""
        if not self._inherited:
            return [self._model_name]
        reply = await self._control("/v1/models", method="GET")
        return [model["id"] for model in orjson.loads(reply)["data"]]

    async def _update_weights(self, weights: Weights, node: int) -> dict[str, Any]:
        """Replace all weights through vLLM's weight-transfer routes. Return the server's report.

        In each worker, those routes call `vllm_worker.VerifiedTransferEngine`.
        """
        if self._inherited:
            await self._call_workers("forget_updates")
        await self._control("/start_weight_update", slow=True)
        await self._control("/update_weights", {"update_info": weights.update_info(node)}, slow=True)
        await self._control("/finish_weight_update", {"weight_version": str(weights.version)}, slow=True)
        return await self._call_workers("weight_update_report")

    async def _call_workers(self, method: str, **arguments: Any) -> dict[str, Any]:
        """Call a method of `vllm_worker.WorkerExtension` in every worker. Return the first one's result."""
        reply = await self._control("/collective_rpc", {"method": method, "kwargs": arguments}, slow=True)
        return orjson.loads(reply)["results"][0]

    async def _score(self, request: ScoreRequest) -> TokenScores:
        """Ask once for the scores of a sequence."""
        body = request.body(self._model_name)
        if request.images:
            reply = await self._post_with_images(body, request.ids, request.images)
        else:
            reply = self._parse_reply(*await self._request("POST", scoring.ROUTE, body, None))
        # A top-k takes a sort for each token, and the gateway is serving episodes meanwhile.
        scores = await asyncio.to_thread(request.read, reply)
        if not scores:
            raise ServerError("left some tokens of a request unscored")
        self.answered += 1
        return scores

    async def _complete(self, request: Request, version: int, name: str) -> Completion:
        """Ask once for a completion, with token ids both ways."""
        sampling = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": 0,  # The sampled token's, and no others.
            "top_p": request.top_p,
            "allowed_token_ids": sorted(request.allowed_ids) or None,
        }
        if request.images:
            return await self._complete_with_images(request, sampling, version, name)

        body = sampling | {
            "model": self._model_name,
            "request_id": name,
            "prompt": np.ascontiguousarray(request.prompt),  # orjson writes an array without making a list.
            "return_token_ids": True,
            "routed_experts_prompt_start": request.max_cached,  # Only a server that returns them reads this.
        }
        # A long reply may take any time. It is the watchdog that notices a server that is stuck.
        status, reply = await self._request("POST", "/v1/completions", body, seconds=None)

        reply, encoded_experts = _cut_out_experts(reply)
        choice = self._parse_reply(status, reply)["choices"][0]
        ids = self._sampled_ids(request, choice)
        logprobs = choice["logprobs"]["token_logprobs"]
        experts = NO_EXPERTS
        if request.experts_from is not None:
            tokens_read = len(request.prompt) - request.experts_from + len(ids) - 1
            experts = await asyncio.to_thread(_parse_experts, encoded_experts, tokens_read)
        return Completion(ids, logprobs, [version] * len(ids), experts)

    async def _complete_with_images(
        self, request: Request, sampling: dict[str, Any], version: int, name: str
    ) -> Completion:
        """Ask once for a completion of a prompt that has images."""
        sampling = sampling | {"detokenize": False}
        fields = {"model": self._model_name, "request_id": name, "sampling_params": sampling}
        reply = await self._post_with_images(fields, request.prompt, request.images)
        choice = reply["choices"][0]
        ids = self._sampled_ids(request, choice)
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return Completion(ids, logprobs, [version] * len(ids))

    async def _post_with_images(
        self, fields: dict[str, Any], ids: TokenArray, images: Sequence[PlacedImage]
    ) -> dict[str, Any]:
        """Post a prompt that has images, and return the reply if the server has read the same tokens."""
        body = streamed_body(fields, ids, images, self._image_slots)
        reply = self._parse_reply(*await self._request("POST", scoring.ROUTE, body, seconds=None))
        check_expansion(reply, ids, self._config.section)
        return reply

    @cached_property
    def _image_slots(self) -> asyncio.Semaphore:
        """Bounds the images that are being read and sent to the server."""
        return asyncio.Semaphore(IMAGES_AT_ONCE)

    def _sampled_ids(self, request: Request, choice: dict[str, Any]) -> list[int]:
        """Return the token ids in a reply, unless it has ended for a reason that no request should."""
        section = self._config.section
        ids = choice["token_ids"] or []
        finish_reason = choice["finish_reason"]
        # At the end of its context, vLLM cuts a reply short without an error.
        if finish_reason == "length" and len(ids) < request.max_tokens:
            raise RunError(f"vLLM's context is too short. Remove max_model_len from {section}.vllm.args.")
        if not ids or finish_reason not in ("stop", "length", "abort"):
            raise ServerError(f"ended a request with {finish_reason!r}")
        return ids


def _cut_out_experts(reply: bytes) -> tuple[bytes, memoryview | None]:
    """Return a reply's JSON with an empty `routed_experts`, and the text that this had, if any.

    For a long reply that is over ten megabytes, which parsing would copy while the event loop waits. The
    policy cannot forge the key, since JSON escapes the quotes in its text.
    """
    key = reply.find(EXPERTS_KEY)
    start = key + len(EXPERTS_KEY)
    stop = reply.find(b'"', start)
    if key < 0 or stop < 0:
        return reply, None
    return reply[:start] + reply[stop:], memoryview(reply)[start:stop]


def _parse_experts(encoded: memoryview | None, tokens: int) -> RoutedExperts:
    """Decode a reply's `routed_experts`, a .npy file in base64, which must be of so many tokens."""
    if not encoded:
        raise ServerError("returned no routed experts")
    try:
        # Unlike the standard library's, this decoder lets the event loop run meanwhile.
        experts = np.load(io.BytesIO(pybase64.b64decode(encoded, validate=True)))
    except (ValueError, EOFError) as error:
        raise ServerError(f"returned routed experts that cannot be read ({first_line(error)})") from error
    if len(experts) != tokens:
        raise ServerError(f"returned the routed experts of {len(experts)} tokens, in place of {tokens}")
    return RoutedExperts(experts)

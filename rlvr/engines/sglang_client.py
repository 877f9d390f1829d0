"""The client for one SGLang process: its routes, and the form of its requests and replies."""

from http import HTTPStatus
from statistics import fmean
from typing import Any

import numpy as np
import orjson

from rlvr.engines.base import Completion, Request
from rlvr.engines.client import BASE_NAME, Activity, ServerClient, ServerError
from rlvr.engines.sglang_server import LOAD_ROUTE
from rlvr.engines.weights import Weights
from rlvr.errors import RunError
from rlvr.utils.concurrency import all_of

ALLOWED_BIAS = 1000.0
"""SGLang has no list of allowed tokens. Beside logits that are raised by this, all others have no chance."""
SEED_LIMIT = 2**31


class SglangClient(ServerClient):
    """A client for one SGLang process.

    SGLang dies if it is told to release its memory while it is busy, or to resume what it has not released.
    So `sleep` and `load` wait until it is idle, and go by `asleep`.
    """

    async def sleep(self) -> None:
        """Interrupt all requests, and have the server free its GPUs.

        Its flags say whether the weights move to host memory, or are dropped.
        """
        await self._pause()
        await self._flush_cache()
        await self._control("/release_memory_occupation", {"tags": ["kv_cache", "weights"]}, slow=True)
        self.asleep = True

    async def load(self, weights: Weights, node: int = 0) -> dict[str, Any]:
        """Wake or pause the server, replace its weights or its adapter, and let it serve again."""
        if self.asleep:  # It has been paused, and without a cache, since it went to sleep.
            await self._control("/resume_memory_occupation", {"tags": ["weights"]}, slow=True)
        else:
            await self._pause()
            await self._flush_cache()

        report = {}
        only_wakes = weights.frozen and weights == self.loaded
        if not only_wakes:
            body = {
                "update_info": weights.update_info(node),
                "adapter": _adapter_name(weights),
                "new_driver": self._inherited,
            }
            report = orjson.loads(await self._control(LOAD_ROUTE, body, slow=True))

        if self.asleep:  # The KV cache comes last, so that loading has room to work in.
            await self._control("/resume_memory_occupation", {"tags": ["kv_cache"]}, slow=True)
            await self._flush_cache()  # The tables that index it have come back with any contents.
        await self._control("/continue_generation", {})

        self._now_serving(weights)
        return report

    async def tokens_so_far(self, seconds: float) -> float | None:
        """Return how many tokens the server has computed, or None if it does not say within `seconds`.

        SGLang's /health would not do: it samples a token, and fails while the server is paused.
        """
        loads = await self._loads(seconds)
        if not loads:
            return None
        # SGLang leaves very slow steps out of its counters. Those still show in the size of the cache.
        return sum(
            load["total_prefill_uncached_tokens"] + _decoded(load) + load["num_used_tokens"] for load in loads
        )

    async def activity(self, seconds: float) -> Activity | None:
        """Return what the server is doing, or None if it does not say within `seconds`."""
        loads = await self._loads(seconds)
        if not loads:
            return None
        return Activity(
            generated=sum(map(_decoded, loads)),
            running=sum(load["num_running_reqs"] for load in loads),
            waiting=sum(load["num_waiting_reqs"] for load in loads),
            cache_used=fmean(load["token_usage"] for load in loads),
        )

    async def _loads(self, seconds: float) -> list[dict[str, Any]]:
        """Return the counters of each of the server's schedulers, or none without an answer in `seconds`."""
        try:
            status, reply = await self._request("GET", "/v1/loads?include=core", None, seconds)
        except ServerError:
            return []
        return orjson.loads(reply)["loads"] if status == HTTPStatus.OK else []

    async def _abort(self, names: list[str]) -> None:
        """Abort some requests, of which SGLang takes one at a time."""
        await all_of(self._control("/abort_request", {"rid": name}) for name in names)

    async def _abort_requests(self) -> None:
        """Pause SGLang. `sglang_front` then answers new requests with 503."""
        await self._control("/pause_generation", {"mode": "abort"})

    async def _flush_cache(self) -> None:
        """Wait until the workers are idle, and drop the keys and values that they have computed."""
        await self._control(f"/flush_cache?timeout={self._config.hang_seconds}")

    async def _complete(self, request: Request, version: int, name: str) -> Completion:
        """Call /generate once, with token ids both ways."""
        if request.images:
            raise RunError(f"SGLang is not sent images. Set {self._config.section}.engine=vllm.")
        assert self.loaded

        sampling = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop_token_ids": sorted(request.stop_ids),
            # Only `enable_deterministic_inference` reads it. There, all of a group would otherwise be alike.
            "sampling_seed": request.seed % SEED_LIMIT,
        }
        if request.allowed_ids:
            bias = ALLOWED_BIAS * max(1.0, request.temperature)
            sampling["logit_bias"] = {str(token): bias for token in request.allowed_ids}
        body = {
            "rid": name,
            "input_ids": np.ascontiguousarray(request.prompt),  # orjson writes it without making a list.
            "sampling_params": sampling,
            "return_logprob": True,
            "lora_path": _adapter_name(self.loaded),
        }
        # A long reply may take any time. It is the watchdog that notices a server that is stuck.
        status, reply = await self._request("POST", "/generate", body, seconds=None)

        ids, logprobs = self._parse_completion(request, self._parse_reply(status, reply))
        return Completion(ids, logprobs, [version] * len(ids))

    def _parse_completion(self, request: Request, reply: dict[str, Any]) -> tuple[list[int], list[float]]:
        """Return the token ids and the log-probabilities in a reply of /generate."""
        ids = reply["output_ids"]
        finish_reason = reply["meta_info"]["finish_reason"]
        # With too little room in its cache, SGLang cuts a reply short without an error.
        if finish_reason["type"] == "length" and len(ids) < request.max_tokens:
            raise RunError(
                "SGLang has no room for a whole sequence. Remove context_length and max_total_tokens from "
                f"{self._config.key}.args, give it more GPU memory, or lower "
                f"{self._config.section}.max_prompt_tokens."
            )
        if not ids:
            raise ServerError(f"ended a request with {finish_reason['type']!r}")

        scored = reply["meta_info"]["output_token_logprobs"]
        logprobs = [logprob for logprob, _, _ in scored]
        # After a NaN, SGLang puts a stop token in place of the one that it sampled, and JSON has a null.
        if [token for _, token, _ in scored] != ids or None in logprobs:
            raise ServerError("returned tokens without their log-probabilities")
        return ids, logprobs


def _decoded(load: dict[str, Any]) -> float:
    """Return the number of tokens that a scheduler has decoded. It is the last of its sums over steps."""
    *_, decoded = load.get("decode_moments") or [0]
    return decoded


def _adapter_name(weights: Weights) -> str | None:
    """Name an adapter after its version, so that nothing which the last one computed can be reused."""
    return f"{BASE_NAME}-{weights.version}" if weights.lora_rank else None

"""Talk to one vLLM server. Any failure stops the run, so that none can pass for the policy's."""

import asyncio
import time
from pathlib import Path
from typing import Any

import httpx2

from rlvr.cluster.heartbeat import Heartbeat
from rlvr.cluster.logs import log_tail
from rlvr.cluster.nodes import Job
from rlvr.engines.base import Completion, Request
from rlvr.errors import RunError, first_line

BASE_NAME = "policy"
MAX_CONNECTIONS = 512


class VllmClient:
    """A server's job, and its HTTP routes."""

    def __init__(self, job: Job, heartbeat: Path, secret: str) -> None:
        self._job, self._heartbeat = job, heartbeat
        self._name, self.version = BASE_NAME, -1
        self._asleep = False
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self.http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {secret}"},
            timeout=httpx2.Timeout(None, connect=60),
            # A kept connection can be closed by the server just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def wait_until_up(self, seconds: float) -> None:
        """Wait until the heartbeat gives an address."""
        deadline = time.monotonic() + seconds
        while self._job.running:
            if (beat := Heartbeat.read(self._heartbeat)) and beat.url:
                self.http.base_url = beat.url
                return
            if time.monotonic() > deadline:
                raise self._failure("was not up within rollout.vllm.start_timeout")
            await asyncio.sleep(0.5)
        raise self._failure(
            "stopped while starting (if its cache is too small, lower rollout.max_prompt_tokens)"
        )

    async def sleep(self) -> None:
        """Drain, and free the GPU. Weights are dropped, but an adapter's base waits in host memory."""
        await self._call("POST", "/pause?mode=wait")
        await self._call("POST", f"/sleep?level={2 if self._name == BASE_NAME else 1}")
        self._asleep = (await self._call("GET", "/is_sleeping")).json()["is_sleeping"]
        if not self._asleep:
            raise self._failure("did not go to sleep")

    async def load(self, weights: Path, version: int, *, adapter: bool) -> None:
        """Wake or drain, replace the weights or the adapter, and clear the prefix cache."""
        await self._call("POST", "/wake_up?tags=weights" if self._asleep else "/pause?mode=wait")
        if adapter:
            if self._name != BASE_NAME:
                await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": self._name})
            self._name = f"{BASE_NAME}-{version}"
            await self._call(
                "POST", "/v1/load_lora_adapter", {"lora_name": self._name, "lora_path": str(weights)}
            )
        else:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
            await self._call("POST", "/collective_rpc", reload)
        if self._asleep:  # The cache comes last, so that loading has room to work in.
            await self._call("POST", "/wake_up")
        if not (await self._call("POST", "/reset_prefix_cache")).json()["success"]:
            raise self._failure("kept its prefix cache, which the old weights computed")
        await self._call("POST", "/resume")
        self.version, self._asleep = version, False

    async def generate(self, request: Request) -> Completion:
        """Sample through the completions route, with token ids both ways."""
        async with self._slots:
            version = self.version
            body = {
                "model": self._name,
                "prompt": request.prompt_ids,
                "max_tokens": request.max_tokens,
                "temperature": request.temperature,
                "seed": request.seed,
                "stop_token_ids": sorted(request.stop_ids),
                "logprobs": 0,
                "return_token_ids": True,
            }
            choice = (await self._call("POST", "/v1/completions", body)).json()["choices"][0]
        if choice["finish_reason"] not in ("stop", "length"):
            raise self._failure(f"ended a request with {choice['finish_reason']!r}")
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], version)

    async def close(self) -> None:
        """Kill the server."""
        self._job.kill()
        await self.http.aclose()

    async def _call(self, method: str, route: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        """Call a route that must succeed."""
        try:
            response = await self.http.request(method, route, json=body)
        except httpx2.HTTPError as error:
            raise self._failure(f"did not answer {route} ({first_line(error)})") from error
        if not response.is_success:
            raise self._failure(f"answered {route} with {response.status_code} ({response.text[:300]})")
        return response

    def _failure(self, what: str) -> RunError:
        """Describe a failure of the server, with the end of its log."""
        cure = "Mend what its log shows, or set rollout.engine=embedded."
        return RunError(f"vLLM {what}. {cure}\n{log_tail(self._job.log)}")

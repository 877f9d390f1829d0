"""The engine that is a vLLM server: started once, and given new weights in place."""

import asyncio
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any

import httpx2
import torch

from rlvr.cluster.heartbeat import Heartbeat
from rlvr.cluster.local import LocalJob
from rlvr.cluster.logs import log_tail
from rlvr.engines.base import Completion, Engine, Request
from rlvr.engines.config import VllmConfig
from rlvr.engines.vllm_server import VllmServer
from rlvr.errors import RunError, first_line
from rlvr.files import write_text
from rlvr.training.hardware import Hardware
from rlvr.training.models import ADAPTER_CONFIG

log = logging.getLogger(__name__)

BASE_NAME = "policy"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MAX_CONNECTIONS = 512


class VllmEngine(Engine):
    """The first `load` starts the server as a local job and waits for its heartbeat; `close` kills it.

    A group's requests share their prompt through vLLM's prefix cache.
    """

    def __init__(
        self, base: Path, hardware: Hardware, config: VllmConfig, *, max_length: int, folder: Path, logs: Path
    ) -> None:
        self._base, self._hardware, self._config = base, hardware, config
        self._max_length, self._folder, self._logs = max_length, folder, logs
        self._job: LocalJob | None = None
        self._name, self._version = BASE_NAME, -1
        self._secret = secrets.token_urlsafe(32)
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self.client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._secret}"},
            timeout=httpx2.Timeout(None, connect=60),
            # A kept connection can be closed by the server just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def load(self, weights: Path, version: int) -> None:
        """Drain the server, replace its weights or adapter, and clear its prefix cache."""
        if not any(weights.glob("*.safetensors")):  # noqa: ASYNC240 - one short listing
            raise RunError(f"The weights in {weights} are gone. Run the same command again to resume.")
        adapter = _adapter_settings(weights)
        fresh = self._job is None
        if fresh:
            await self._start(self._base if adapter else weights, adapter)
        await self._post("/pause?mode=wait")
        if adapter:
            old, self._name = self._name, f"{BASE_NAME}-{version}"
            if not fresh:
                await self._post("/v1/unload_lora_adapter", {"lora_name": old})
            await self._post("/v1/load_lora_adapter", {"lora_name": self._name, "lora_path": str(weights)})
        elif not fresh:
            await self._post(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
            )
        if not (await self._post("/reset_prefix_cache")).json()["success"]:
            raise self._failure("kept its prefix cache, which the old weights computed")
        await self._post("/resume")
        self._version = version

    async def generate(self, request: Request) -> Completion:
        """Sample through the completions route, with token ids both ways."""
        async with self._slots:
            version = self._version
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
            choice = (await self._post("/v1/completions", body)).json()["choices"][0]
        if choice["finish_reason"] not in ("stop", "length"):
            raise self._failure(f"ended a request with {choice['finish_reason']!r}")
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], version)

    async def close(self) -> None:
        """Kill the server."""
        if self._job:
            self._job.kill()
        await self.client.aclose()

    def _flags(self, adapter: dict[str, Any]) -> dict[str, Any]:
        """Return the server's flags: defaults, then the user's, then those that training relies on."""
        flags: dict[str, Any] = {"max_model_len": self._max_length, "disable_uvicorn_access_log": True}
        if self._hardware.device.type == "cpu":
            flags |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 64}
        else:
            flags |= {"gpu_memory_utilization": 0.3}  # The trainer has the rest.
        if adapter:
            rank = next((rank for rank in LORA_RANKS if rank >= adapter["r"]), adapter["r"])
            flags |= {"enable_lora": True, "max_lora_rank": rank}
        return {
            "dtype": "bfloat16" if self._hardware.dtype == torch.bfloat16 else "float32",
            "enable_prefix_caching": True,
            **flags,
            **{key.strip("-").replace("-", "_"): value for key, value in self._config.args.items()},
            "served_model_name": BASE_NAME,
            "tokenizer": self._base,
            "generation_config": "vllm",  # no top-k or penalties from the model's own defaults
            "logprobs_mode": "processed_logprobs",  # after the temperature
        }

    async def _start(self, model: Path, adapter: dict[str, Any]) -> None:
        """Submit the server, and wait until its heartbeat gives an address."""
        folder = self._folder / secrets.token_hex(4)  # An earlier launch's server may still be beating.
        write_text(folder / "secret", self._secret, private=True)
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or None  # Given "", vLLM assumes that Triton works.
        server = VllmServer(
            model, self._flags(adapter), folder / "secret", folder / "heartbeat.json", os.getpid(), gpus
        )
        self._job = LocalJob(server, self._logs)
        log.info(f"Starting vLLM. Its log is {self._job.log}")
        deadline = time.monotonic() + self._config.start_timeout
        while not ((beat := Heartbeat.read(server.heartbeat_file)) and beat.url):
            if not self._job.running:
                raise self._failure("stopped while starting")
            if time.monotonic() > deadline:
                raise self._failure("was not up within rollout.vllm.start_timeout")
            await asyncio.sleep(0.2)
        self.client.base_url = beat.url

    async def _post(self, route: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        """Call the server. Any failure stops the run, so that none can pass for the policy's."""
        try:
            response = await self.client.post(route, json=body)
        except httpx2.HTTPError as error:
            raise self._failure(f"did not answer {route} ({first_line(error)})") from error
        if not response.is_success:
            raise self._failure(f"answered {route} with {response.status_code} ({response.text[:300]})")
        return response

    def _failure(self, what: str) -> RunError:
        """Describe a failure of the server, with the end of its log."""
        assert self._job
        return RunError(
            f"vLLM {what}. Mend what its log shows, or set rollout.engine=embedded.\n"
            + log_tail(self._job.log)
        )


def _adapter_settings(weights: Path) -> dict[str, Any]:
    """Return the settings of a published adapter; a whole model has none."""
    path = weights / ADAPTER_CONFIG
    return json.loads(path.read_text()) if path.exists() else {}

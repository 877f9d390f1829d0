"""The engine that is vLLM servers on the trainer's own GPUs, one for each tensor-parallel group."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from rlvr.cluster.nodes import Nodes
from rlvr.concurrency import all_of
from rlvr.engines.base import Completion, Engine, Request
from rlvr.engines.config import VllmConfig
from rlvr.engines.vllm_client import BASE_NAME, VllmClient
from rlvr.engines.vllm_server import VllmServer
from rlvr.errors import RunError
from rlvr.training.hardware import Hardware
from rlvr.training.models import ADAPTER_CONFIG

log = logging.getLogger(__name__)

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmEngine(Engine):
    """The first `load` starts the servers and waits for their heartbeats; `close` kills them.

    Requests with the same prompt go to the same server, whose prefix cache computes it once.
    """

    takes_turns = True

    def __init__(
        self, base: Path, hardware: Hardware, config: VllmConfig, nodes: Nodes, max_length: int
    ) -> None:
        self._base, self._hardware, self._config = base, hardware, config
        self._nodes, self._max_length = nodes, max_length
        self.servers: list[VllmClient] = []
        self._routes: dict[int, VllmClient] = {}

    async def load(self, weights: Path, version: int) -> None:
        """Wake the servers with new weights."""
        adapter = _inspect(weights)
        if not self.servers:
            self._start(self._base if adapter else weights, adapter)
            await all_of(server.wait_until_up(self._config.start_timeout) for server in self.servers)
            if not adapter:
                for server in self.servers:
                    server.version = version
                return
        self._routes.clear()
        await all_of(server.load(weights, version, adapter=bool(adapter)) for server in self.servers)
        log.debug(f"All vLLM servers are awake, with version {version}.")

    async def sleep(self) -> None:
        """Return once every server has drained and has confirmed that it sleeps."""
        await all_of(server.sleep() for server in self.servers)
        log.debug("All vLLM servers are asleep.")

    async def generate(self, request: Request) -> Completion:
        """Sample on the prompt's server. A new prompt goes to the next one in turn."""
        following = self.servers[len(self._routes) % len(self.servers)]
        return await self._routes.setdefault(hash(tuple(request.prompt_ids)), following).generate(request)

    async def close(self) -> None:
        """Kill the servers."""
        for server in self.servers:
            await server.close()

    def _start(self, model: Path, adapter: dict[str, Any]) -> None:
        """Submit a server for each group of GPUs."""
        compute, width = self._nodes.compute, self._config.tensor_parallel
        folder, secret = self._nodes.private_folder("vllm")
        for node in range(compute.nodes):
            for first in range(0, compute.ranks_per_node, width):
                heartbeat = folder / f"heartbeat-{node}-{first}.json"
                server = VllmServer(
                    model, self._flags(adapter), folder / "secret", heartbeat, remote=node > 0
                )
                gpus = range(first, first + width) if compute.gpus_per_node else None
                self.servers.append(
                    VllmClient(self._nodes.start("vllm", server, node, gpus), heartbeat, secret)
                )
        log.info(f"Starting {len(self.servers)} vLLM server(s), with logs in {self._nodes.logs / 'vllm'}")

    def _flags(self, adapter: dict[str, Any]) -> dict[str, Any]:
        """Return a server's flags: defaults, then the user's, then those that training relies on."""
        flags: dict[str, Any] = {
            "dtype": "bfloat16" if self._hardware.dtype == torch.bfloat16 else "float32",
            "max_model_len": self._max_length,
            "enable_prefix_caching": True,
            "disable_uvicorn_access_log": True,
        }
        if self._hardware.device.type == "cpu":
            flags |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 64}
        else:  # What is left over is for the CUDA contexts of the parked trainer.
            flags |= {"enable_sleep_mode": True, "gpu_memory_utilization": 0.8}
        if adapter:
            rank = next((rank for rank in LORA_RANKS if rank >= adapter["r"]), adapter["r"])
            flags |= {"enable_lora": True, "max_lora_rank": rank}
        return {
            **flags,
            **self._config.args,
            "served_model_name": BASE_NAME,
            "tokenizer": self._base,
            "generation_config": "vllm",  # no top-k or penalties from the model's own defaults
            "logprobs_mode": "processed_logprobs",  # after the temperature
        }


def _inspect(weights: Path) -> dict[str, Any]:
    """Return a published adapter's settings; a whole model has none. A missing path would kill a server."""
    if not any(weights.glob("*.safetensors")):
        raise RunError(f"The weights in {weights} are gone. Run the same command again to resume.")
    path = weights / ADAPTER_CONFIG
    return json.loads(path.read_text()) if path.exists() else {}

"""Where vLLM servers run, and with which flags: on the trainer's GPUs, or as replicas on their own."""

import logging
import secrets
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from rlvr.cluster.batch import Submission
from rlvr.cluster.children import Children
from rlvr.cluster.nodes import Nodes
from rlvr.engines.config import PolicyVllmConfig, VllmConfig
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import BASE_NAME
from rlvr.engines.vllm_server import TRANSFER_BACKEND, VllmServer
from rlvr.engines.watchdog import Server
from rlvr.engines.weights import Weights
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware

log = logging.getLogger(__name__)

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
GPU_SHARE = 0.8
"""Of a GPU that the trainer uses too. What is left over is for the CUDA contexts of the parked trainer."""


@dataclass(frozen=True)
class VllmServers:
    """Makes the members of a pool that serves the model `base`, or what is trained from it."""

    base: Path
    hardware: Hardware
    nodes: Nodes
    max_length: int
    gpu_share: float = GPU_SHARE
    name: str = "vLLM"
    kind: str = "vllm"
    """The kind of job, which names the folder of its logs."""

    def colocated(self, config: VllmConfig) -> list[PoolServer]:
        """Return a member for each tensor-parallel group of the trainer's GPUs."""
        compute = self.nodes.compute
        firsts = range(0, compute.ranks_per_node, config.tensor_parallel)
        places = [(node, first) for node in range(compute.nodes) for first in firsts]
        return [
            PoolServer(
                f"{self.name} on GPU {first} of node {node}" if len(places) > 1 else self.name,
                partial(self._start_here, config, node, first, True),
                config,
                colocated=True,
                node=node,
            )
            for node, first in places
        ]

    def queued(
        self, config: VllmConfig, number: int, children: Children, job: Submission
    ) -> list[PoolServer]:
        """Return replicas that are jobs of their own."""

        async def start(weights: Weights) -> Server:
            server = self._server(config, weights, remote=True, colocated=False)
            return Server(await children.submit(job, server), server.heartbeat_file, self._private[1])

        return [
            PoolServer(f"{self.name} replica {i + 1}", start, config, colocated=False) for i in range(number)
        ]

    def local(self, config: VllmConfig, number: int, skip: int = 0) -> list[PoolServer]:
        """Return replicas on this machine, on the GPUs after the trainer's and `skip` more."""
        taken, width = self.nodes.compute.ranks_per_node + skip, config.tensor_parallel
        if self.hardware.device.type == "cuda" and taken + number * width > torch.cuda.device_count():
            raise RunError(
                f"The trainer and the replicas need {taken + number * width} GPUs, and this machine has "
                f"{torch.cuda.device_count()}. Lower {config.section}.replicas or compute.gpus_per_node."
            )
        starts = [partial(self._start_here, config, 0, taken + i * width, False) for i in range(number)]
        return [
            PoolServer(f"{self.name} replica {i + 1}", start, config, colocated=False)
            for i, start in enumerate(starts)
        ]

    @cached_property
    def _private(self) -> tuple[Path, str]:
        """The folder for heartbeats, and the secret in it."""
        return self.nodes.private_folder(self.kind)

    async def _start_here(
        self, config: VllmConfig, node: int, first_gpu: int, colocated: bool, weights: Weights
    ) -> Server:
        """Start a server inside the head job."""
        server = self._server(config, weights, remote=node > 0, colocated=colocated)
        width = config.tensor_parallel
        gpus = range(first_gpu, first_gpu + width) if self.nodes.compute.gpus_per_node else None
        log.info(f"Starting a vLLM server, with its log in {self.nodes.logs / self.kind}")
        return Server(
            self.nodes.start(self.kind, server, node, gpus), server.heartbeat_file, self._private[1]
        )

    def _server(self, config: VllmConfig, weights: Weights, *, remote: bool, colocated: bool) -> VllmServer:
        """Describe a server. Its flags are our defaults, then the user's, then those that training needs."""
        flags: dict[str, Any] = {
            "dtype": "bfloat16" if self.hardware.dtype == torch.bfloat16 else "float32",
            "max_model_len": self.max_length,
            "enable_prefix_caching": True,
            "disable_uvicorn_access_log": True,
        }
        if self.hardware.device.type == "cpu":
            flags |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 64}
        elif colocated:
            flags |= {"enable_sleep_mode": True, "gpu_memory_utilization": round(self.gpu_share, 3)}
        if needed := weights.lora_rank:
            flags |= {
                "enable_lora": True,
                "max_lora_rank": next((r for r in LORA_RANKS if r >= needed), needed),
            }
        flags |= config.args | {
            "served_model_name": BASE_NAME,
            "tokenizer": self.base,
            "generation_config": "vllm",  # no top-k or penalties from the model's own defaults
            "logprobs_mode": "processed_logprobs",  # after the temperature
            "disable_log_stats": None,  # Its token counters show that it is not hung.
        }
        if not weights.kept_in_sleep:
            flags["weight_transfer_config"] = {"backend": TRANSFER_BACKEND}
        if weights.blank:
            flags["load_format"] = "dummy"  # It gets its weights once it is up, like every later version.
        model = self.base if weights.lora_rank else weights.blank or weights.path
        folder = self._private[0]
        heartbeat = folder / f"heartbeat-{secrets.token_hex(4)}.json"
        fallback = isinstance(config, PolicyVllmConfig) and config.weight_sync == "disk"
        return VllmServer(
            model,
            flags,
            folder / "secret",
            heartbeat,
            remote,
            takes_updates=not weights.frozen,
            reloads_layerwise=fallback,
        )

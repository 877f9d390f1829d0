"""Decide where vLLM servers run, and with which flags.

A server is either colocated, on the trainer's GPUs, or a replica on GPUs of its own. Nothing is started
here: each `PoolServer` gets a function that starts its process, and calls that again after every loss.
"""

import logging
import secrets
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from rlvr.cluster.batch import Submission
from rlvr.cluster.children import Children
from rlvr.cluster.node_checks import AMD_SLEEPERS, WITHOUT_SLEEP
from rlvr.cluster.nodes import Nodes
from rlvr.engines.config import PolicyVllmConfig, TeacherVllmConfig, VllmConfig
from rlvr.engines.pool_server import PoolServer, StartProcess
from rlvr.engines.vllm_client import BASE_NAME
from rlvr.engines.vllm_server import TRANSFER_BACKEND, VllmServer
from rlvr.engines.watchdog import Server
from rlvr.engines.weights import Weights
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware

log = logging.getLogger(__name__)

DRIVER_NODE = 0
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Values that vLLM accepts for `max_lora_rank`."""
GPU_SHARE = 0.8
"""A colocated server's share of each GPU. The rest is for the CUDA contexts of the offloaded trainer."""
CPU_FLAGS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 64}
"""Defaults that keep a server on a CPU small, and quick to start."""


@dataclass(frozen=True)
class VllmServers:
    """Makes the servers of a pool, for one model or for the weights that are trained from it."""

    base: Path
    """The model's folder. It gives the tokenizer, and with LoRA the base weights."""
    hardware: Hardware
    nodes: Nodes
    max_length: int
    """The most tokens of a prompt and its completion together."""
    gpu_share: float = GPU_SHARE
    """`gpu_memory_utilization`, for colocated servers."""
    name: str = "vLLM"
    """What messages call the servers."""
    kind: str = "vllm"
    """The kind of job, which names the folder of its logs."""
    returns_experts: bool = False
    """Whether the servers say which experts each token was routed to, for router replay."""

    def colocated(self, config: VllmConfig) -> list[PoolServer]:
        """Return a server for each tensor-parallel group of the trainer's GPUs."""
        self._warn_of_sleep_on_amd()
        compute = self.nodes.compute
        first_gpus = range(0, compute.ranks_per_node, config.tensor_parallel)
        several = compute.nodes * len(first_gpus) > 1

        servers = []
        for node in range(compute.nodes):
            for first_gpu in first_gpus:
                name = f"{self.name} on GPU {first_gpu} of node {node}" if several else self.name
                start = partial(self._start_in_head_job, config, node, first_gpu, colocated=True)
                servers.append(PoolServer(name, start, config, colocated=True, node=node))
        return servers

    def queued(
        self, config: VllmConfig, number: int, children: Children, job: Submission
    ) -> list[PoolServer]:
        """Return `number` replicas, each a SLURM job like `job` that is submitted through `children`."""

        async def start(weights: Weights) -> Server:
            server = self._describe_server(config, weights, remote=True, colocated=False)
            submitted = await children.submit(job, server)
            return Server(submitted, server.heartbeat_file, self._secret)

        return [self._replica(index, start, config) for index in range(number)]

    def local(self, config: VllmConfig, number: int, skip: int = 0) -> list[PoolServer]:
        """Return `number` replicas on this machine, on the GPUs after the trainer's and `skip` more."""
        gpus_taken = self.nodes.compute.ranks_per_node + skip
        gpus_needed = gpus_taken + number * config.tensor_parallel
        if self.hardware.device.type == "cuda" and gpus_needed > torch.cuda.device_count():
            raise RunError(
                f"The trainer and the replicas need {gpus_needed} GPUs, and this machine has "
                f"{torch.cuda.device_count()}. Lower {config.section}.replicas or compute.gpus_per_node."
            )

        servers = []
        for index in range(number):
            first_gpu = gpus_taken + index * config.tensor_parallel
            start = partial(self._start_in_head_job, config, DRIVER_NODE, first_gpu, colocated=False)
            servers.append(self._replica(index, start, config))
        return servers

    def _warn_of_sleep_on_amd(self) -> None:
        """Warn of a GPU on which vLLM offers its sleep mode without supporting it."""
        if self.hardware.device.type != "cuda" or not torch.version.hip:
            return
        architecture = torch.cuda.get_device_properties(self.hardware.device).gcnArchName
        if not architecture.startswith(AMD_SLEEPERS):
            log.warning(f"vLLM's sleep mode is not known to work on {architecture}. {WITHOUT_SLEEP}")

    def _replica(self, index: int, start: StartProcess, config: VllmConfig) -> PoolServer:
        """Return the replica with this index. Messages count replicas from 1."""
        return PoolServer(f"{self.name} replica {index + 1}", start, config, colocated=False)

    @cached_property
    def _folder_and_secret(self) -> tuple[Path, str]:
        """The folder for these servers' heartbeats, and their secret. Both are made on first use."""
        return self.nodes.private_folder(self.kind)

    @property
    def _secret(self) -> str:
        """The bearer token of all these servers."""
        _, secret = self._folder_and_secret
        return secret

    async def _start_in_head_job(
        self, config: VllmConfig, node: int, first_gpu: int, weights: Weights, *, colocated: bool
    ) -> Server:
        """Start a process on a node that the run already has, on consecutive GPUs from `first_gpu`."""
        server = self._describe_server(config, weights, remote=node != DRIVER_NODE, colocated=colocated)
        gpus = None
        if self.nodes.compute.gpus_per_node:
            gpus = range(first_gpu, first_gpu + config.tensor_parallel)

        log.info(f"Starting a vLLM server, with its log in {self.nodes.logs / self.kind}")
        job = self.nodes.start(self.kind, server, node, gpus)
        return Server(job, server.heartbeat_file, self._secret)

    def _describe_server(
        self, config: VllmConfig, weights: Weights, *, remote: bool, colocated: bool
    ) -> VllmServer:
        """Return the job that runs one vLLM process, for the weights that are wanted when it is asked for."""
        if weights.lora_rank:
            model = self.base
        elif weights.blank:
            model = weights.blank
        else:
            model = weights.path

        # The user's flags override the defaults, but not those that training depends on.
        flags = self._default_flags(weights, colocated=colocated) | config.args | self._fixed_flags(weights)
        if isinstance(config, TeacherVllmConfig):
            flags["max_logprobs"] = -1  # vLLM's default would refuse a top-k above 20.

        folder, _ = self._folder_and_secret
        return VllmServer(
            model=model,
            flags=flags,
            secret_file=folder / "secret",
            # Each process has a new file, so that a replacement is never looked for at the old address.
            heartbeat_file=folder / f"heartbeat-{secrets.token_hex(4)}.json",
            remote=remote,
            takes_updates=not weights.frozen,
            reloads_layerwise=isinstance(config, PolicyVllmConfig) and config.weight_sync == "disk",
        )

    def _default_flags(self, weights: Weights, *, colocated: bool) -> dict[str, Any]:
        """Return the flags of `vllm serve` that the user may override."""
        flags: dict[str, Any] = {
            "dtype": "bfloat16" if self.hardware.dtype == torch.bfloat16 else "float32",
            "max_model_len": self.max_length,
            "enable_prefix_caching": True,
            "disable_uvicorn_access_log": True,
        }
        if self.hardware.device.type == "cpu":
            flags |= CPU_FLAGS  # On a CPU, vLLM refuses to start with `enable_sleep_mode`.
        elif colocated:
            flags["enable_sleep_mode"] = True
            flags["gpu_memory_utilization"] = round(self.gpu_share, 3)
        if weights.lora_rank:
            flags["enable_lora"] = True
            flags["max_lora_rank"] = _max_lora_rank(weights.lora_rank)
        return flags

    def _fixed_flags(self, weights: Weights) -> dict[str, Any]:
        """Return the flags of `vllm serve` that training depends on."""
        flags: dict[str, Any] = {
            "served_model_name": BASE_NAME,
            "tokenizer": self.base,
            # Otherwise the model's generation_config.json could add top-k or penalties to each request.
            "generation_config": "vllm",
            # The log-probabilities must be those that were sampled from, so after the temperature.
            "logprobs_mode": "processed_logprobs",
            # None leaves the flag out. The watchdog needs the token counters that it would switch off.
            "disable_log_stats": None,
        }
        if self.returns_experts:
            flags["enable_return_routed_experts"] = True
        if not weights.kept_in_sleep:  # The whole model is replaced at each step.
            flags["weight_transfer_config"] = {"backend": TRANSFER_BACKEND}
        if weights.blank:
            flags["load_format"] = "dummy"  # It gets its weights once it is up, like every later version.
        return flags


def _max_lora_rank(rank: int) -> int:
    """Round an adapter's rank up to one that vLLM accepts. One above them all is left for vLLM to refuse."""
    for accepted in LORA_RANKS:
        if accepted >= rank:
            return accepted
    return rank

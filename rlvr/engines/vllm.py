"""Decide where vLLM servers run, and with which flags.

A server is either colocated, on the trainer's GPUs, or a replica on GPUs of its own. Nothing is started
here: each `PoolServer` gets a function that starts its process, and calls that again after every loss.
"""

import logging
import secrets
import shutil
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from rlvr.cluster.batch import Submission
from rlvr.cluster.children import ChildJob, Children
from rlvr.cluster.node_checks import AMD_SLEEPERS, WITHOUT_SLEEP
from rlvr.cluster.nodes import SECRET_FILE, Nodes, private_folder
from rlvr.engines.config import PolicyVllmConfig, TeacherVllmConfig, VllmConfig
from rlvr.engines.kept_servers import KeptServers
from rlvr.engines.pool_server import PoolServer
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
    kept: KeptServers | None = None
    """Has the servers that the stage before has left on the run's own nodes."""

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
                start = partial(self._start_in_head_job, name, config, node, first_gpu, colocated=True)
                servers.append(PoolServer(name, start, config, colocated=True, node=node))
        return servers

    def queued(
        self, config: VllmConfig, number: int, children: Children, job: Submission
    ) -> list[PoolServer]:
        """Return `number` replicas, each a SLURM job like `job` that is submitted through `children`."""
        servers = []
        for index in range(number):
            name = self._replica_name(index)
            start = partial(self._start_as_job, name, config, children, job)
            servers.append(PoolServer(name, start, config, colocated=False))
        return servers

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
            name = self._replica_name(index)
            start = partial(self._start_in_head_job, name, config, DRIVER_NODE, first_gpu, colocated=False)
            servers.append(PoolServer(name, start, config, colocated=False))
        return servers

    def _warn_of_sleep_on_amd(self) -> None:
        """Warn of a GPU on which vLLM offers its sleep mode without supporting it."""
        if self.hardware.device.type != "cuda" or not torch.version.hip:
            return
        architecture = torch.cuda.get_device_properties(self.hardware.device).gcnArchName
        if not architecture.startswith(AMD_SLEEPERS):
            log.warning(f"vLLM's sleep mode is not known to work on {architecture}. {WITHOUT_SLEEP}")

    def _replica_name(self, index: int) -> str:
        """Return the name of the replica with this index. Messages count replicas from 1."""
        return f"{self.name} replica {index + 1}"

    @cached_property
    def _folder_and_secret(self) -> tuple[Path, str]:
        """The folder for the heartbeats of servers on the run's nodes, and their secret, from first use."""
        return self.nodes.private_folder(self.kind)

    async def _start_in_head_job(
        self, name: str, config: VllmConfig, node: int, first_gpu: int, weights: Weights, *, colocated: bool
    ) -> Server:
        """Get a process on a node that the run already has, on consecutive GPUs from `first_gpu`."""
        folder, secret = self._folder_and_secret
        wanted = self._describe_server(
            config, weights, folder, remote=node != DRIVER_NODE, colocated=colocated
        )
        flags = str(wanted.flags)

        server = self.kept.take(name, flags) if self.kept else None
        if not server:
            gpus = None
            if self.nodes.compute.gpus_per_node:
                gpus = range(first_gpu, first_gpu + config.tensor_parallel)
            log.info(f"Starting a vLLM server, with its log in {self.nodes.logs / self.kind}")
            server = Server(self.nodes.start(self.kind, wanted, node, gpus), wanted.heartbeat_file, secret)

        if not self.kept:
            return server
        return replace(server, keep=partial(self.kept.keep, name, server, flags))

    async def _start_as_job(
        self, name: str, config: VllmConfig, children: Children, job: Submission, weights: Weights
    ) -> Server:
        """Get a replica's job: the one that an earlier stage or attempt has queued, or else a new one."""
        child = await children.inherit(name)
        if child:
            server = _server_of(child, inherited=True)
            heartbeat = await server.read_heartbeat()
            is_up = heartbeat and heartbeat.url
            # The weights that it was to start on have gone with the stage or the attempt that published them.
            if is_up or not child.note["starts_on_published"]:
                return server
            child.kill()

        # Unlike the run's `live/`, this folder is still there for a job that starts after a requeue.
        folder, _ = private_folder(children.folder, self.kind)
        if weights.blank:
            weights = replace(weights, blank=shutil.copytree(weights.blank, folder / "model"))
        wanted = self._describe_server(config, weights, folder, remote=True, colocated=False)
        note = {
            "heartbeat": str(wanted.heartbeat_file),
            "starts_on_published": wanted.model.is_relative_to(self.nodes.live),
        }
        return _server_of(await children.submit(name, job, wanted, note), inherited=False)

    def _describe_server(
        self, config: VllmConfig, weights: Weights, folder: Path, *, remote: bool, colocated: bool
    ) -> VllmServer:
        """Return the job that runs one vLLM process, for the weights that are wanted when it is asked for.

        `folder` has its secret, and gets its heartbeats.
        """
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

        return VllmServer(
            model=model,
            flags=flags,
            secret_file=folder / SECRET_FILE,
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


def _server_of(child: ChildJob, *, inherited: bool) -> Server:
    """Return the handle on a replica's job. Keeping one takes nothing, since the queue remembers it."""
    heartbeat = Path(child.note["heartbeat"])
    secret = heartbeat.with_name(SECRET_FILE).read_text()
    return Server(child, heartbeat, secret, inherited, keep=lambda _: None)


def _max_lora_rank(rank: int) -> int:
    """Round an adapter's rank up to one that vLLM accepts. One above them all is left for vLLM to refuse."""
    for accepted in LORA_RANKS:
        if accepted >= rank:
            return accepted
    return rank

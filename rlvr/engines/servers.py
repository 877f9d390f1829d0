"""Decide where an engine's servers run. `vllm` and `sglang` add their own flags.

A server is either colocated, on the trainer's GPUs, or a replica on GPUs of its own. Nothing is started
here: each `PoolServer` gets a function that starts its process, and calls that again after every loss.
"""

import logging
import secrets
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from rlvr.cluster.batch import Submission
from rlvr.cluster.children import ChildJob, Children
from rlvr.cluster.nodes import SECRET_FILE, Nodes, private_folder
from rlvr.engines.client import ServerClient
from rlvr.engines.config import ServerConfig
from rlvr.engines.kept_servers import KeptServers
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.server_job import ServerJob
from rlvr.engines.watchdog import Server
from rlvr.engines.weights import Weights
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.models.vision_families import Vision

log = logging.getLogger(__name__)

DRIVER_NODE = 0
GPU_SHARE = 0.8
"""A colocated server's share of each GPU. The rest is for the CUDA contexts of the offloaded trainer."""


@dataclass(frozen=True)
class Servers(ABC):
    """Makes the servers of a pool, for one model or for the weights that are trained from it.

    An engine is a subclass with its `flags`, its `job` and its `client`. All else is shared.
    """

    job: ClassVar[type[ServerJob]]
    client: ClassVar[type[ServerClient]]

    base: Path
    """The model's folder. It gives the tokenizer, and with LoRA the base weights."""
    hardware: Hardware
    nodes: Nodes
    max_length: int
    """The most tokens of a prompt and its completion together."""
    gpu_share: float = GPU_SHARE
    """The share of each GPU's memory that a colocated server takes."""
    name: str = "The server"
    """What messages call the servers."""
    kind: str = "server"
    """The kind of job, which names the folder of its logs."""
    returns_experts: bool = False
    """Whether the servers say which experts each token was routed to, for router replay."""
    kept: KeptServers | None = None
    """Has the servers that the stage before has left on the run's own nodes."""
    vision: Vision | None = None
    """How the model sees images, if it does."""

    @abstractmethod
    def flags(self, config: ServerConfig, weights: Weights, *, colocated: bool) -> dict[str, Any]:
        """Return the flags of a server that starts while these weights are wanted."""

    def colocated(self, config: ServerConfig) -> list[PoolServer]:
        """Return a server for each tensor-parallel group of the trainer's GPUs."""
        compute = self.nodes.compute
        first_gpus = range(0, compute.ranks_per_node, config.tensor_parallel)
        several = compute.nodes * len(first_gpus) > 1

        servers = []
        for node in range(compute.nodes):
            for first_gpu in first_gpus:
                name = f"{self.name} on GPU {first_gpu} of node {node}" if several else self.name
                start = partial(self._start_in_head_job, name, config, node, first_gpu, colocated=True)
                servers.append(PoolServer(name, start, self.client, config, colocated=True, node=node))
        return servers

    def queued(
        self, config: ServerConfig, number: int, children: Children, job: Submission
    ) -> list[PoolServer]:
        """Return `number` replicas, each a SLURM job like `job` that is submitted through `children`."""
        servers = []
        for index in range(number):
            name = self._replica_name(index)
            start = partial(self._start_as_job, name, config, children, job)
            servers.append(PoolServer(name, start, self.client, config, colocated=False))
        return servers

    def local(self, config: ServerConfig, number: int, skip: int = 0) -> list[PoolServer]:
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
            servers.append(PoolServer(name, start, self.client, config, colocated=False))
        return servers

    def _replica_name(self, index: int) -> str:
        """Return the name of the replica with this index. Messages count replicas from 1."""
        return f"{self.name} replica {index + 1}"

    @cached_property
    def _folder_and_secret(self) -> tuple[Path, str]:
        """The folder for the heartbeats of servers on the run's nodes, and their secret, from first use."""
        return self.nodes.private_folder(self.kind)

    async def _start_in_head_job(
        self, name: str, config: ServerConfig, node: int, first_gpu: int, weights: Weights, *, colocated: bool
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
            log.info(f"Starting a server of {config.title}, with its log in {self.nodes.logs / self.kind}")
            server = Server(self.nodes.start(self.kind, wanted, node, gpus), wanted.heartbeat_file, secret)

        if not self.kept:
            return server
        return replace(server, keep=partial(self.kept.keep, name, server, flags))

    async def _start_as_job(
        self, name: str, config: ServerConfig, children: Children, job: Submission, weights: Weights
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
        self, config: ServerConfig, weights: Weights, folder: Path, *, remote: bool, colocated: bool
    ) -> ServerJob:
        """Return the job that runs one server, for the weights that are wanted when it is asked for.

        `folder` has its secret, and gets its heartbeats.
        """
        if weights.lora_rank:
            model = self.base
        elif weights.blank:
            model = weights.blank
        else:
            model = weights.path

        # Each process has a new file, so that a replacement is never looked for at the old address.
        heartbeat_file = folder / f"heartbeat-{secrets.token_hex(4)}.json"
        return self.job(
            model=model,
            flags=self.flags(config, weights, colocated=colocated),
            secret_file=folder / SECRET_FILE,
            heartbeat_file=heartbeat_file,
            remote=remote,
            takes_updates=not weights.frozen,
            disk_fallback=config.disk_fallback,
        )


def _server_of(child: ChildJob, *, inherited: bool) -> Server:
    """Return the handle on a replica's job. Keeping one takes nothing, since the queue remembers it."""
    heartbeat = Path(child.note["heartbeat"])
    secret = heartbeat.with_name(SECRET_FILE).read_text()
    return Server(child, heartbeat, secret, inherited, keep=lambda _: None)

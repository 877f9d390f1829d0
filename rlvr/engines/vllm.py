"""The flags with which vLLM servers are started. `servers` decides where they run."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from rlvr.cluster.node_checks import AMD_SLEEPERS, WITHOUT_SLEEP
from rlvr.engines.client import BASE_NAME
from rlvr.engines.config import ServerConfig, TeacherVllmConfig
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.servers import Servers
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.vllm_server import TRANSFER_BACKEND, VllmServer
from rlvr.engines.weights import Weights

log = logging.getLogger(__name__)

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Values that vLLM accepts for `max_lora_rank`."""
CPU_FLAGS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 64}
"""Defaults that keep a server on a CPU small, and quick to start."""


@dataclass(frozen=True)
class VllmServers(Servers):
    """Makes the vLLM servers of a pool."""

    job = VllmServer
    client = VllmClient

    name: str = "vLLM"
    kind: str = "vllm"

    def colocated(self, config: ServerConfig) -> list[PoolServer]:
        """Return a server for each tensor-parallel group of the trainer's GPUs."""
        self._warn_of_sleep_on_amd()
        return super().colocated(config)

    def flags(self, config: ServerConfig, weights: Weights, *, colocated: bool) -> dict[str, Any]:
        """Return the flags of `vllm serve`."""
        # The user's flags override the defaults, but not those that training depends on.
        flags = self._default_flags(weights, colocated=colocated) | config.flags | self._fixed_flags(weights)
        if isinstance(config, TeacherVllmConfig):
            flags["max_logprobs"] = -1  # vLLM's default would refuse a top-k above 20.
        return flags

    def _warn_of_sleep_on_amd(self) -> None:
        """Warn of a GPU on which vLLM offers its sleep mode without supporting it."""
        if self.hardware.device.type != "cuda" or not torch.version.hip:
            return
        architecture = torch.cuda.get_device_properties(self.hardware.device).gcnArchName
        if not architecture.startswith(AMD_SLEEPERS):
            log.warning(f"vLLM's sleep mode is not known to work on {architecture}. {WITHOUT_SLEEP}")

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
        if self.vision:
            flags["limit_mm_per_prompt"] = {"video": 0}  # Otherwise vLLM sets memory aside for the longest.
            flags["skip_mm_profiling"] = self.hardware.device.type == "cpu"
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
        if self.vision:
            flags["mm_processor_kwargs"] = self.vision.processor_args or None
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

"""The flags with which SGLang servers are started. `servers` decides where they run."""

from dataclasses import dataclass
from typing import Any

import torch

from rlvr.engines.client import BASE_NAME
from rlvr.engines.config import ServerConfig
from rlvr.engines.servers import Servers
from rlvr.engines.sglang_client import SglangClient
from rlvr.engines.sglang_server import GPU_SHARE_FLAG, SglangServer
from rlvr.engines.weights import Weights

CONTEXT_MARGIN = 8
"""SGLang ends prompts 6 tokens before its `context_length`, and replies 2. So it is told of a longer one."""
CPU_FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "lora_backend": "torch_native",
    "max_running_requests": 64,
}
"""Defaults with which a server on a CPU needs no compiled kernels."""
CPU_CACHE_TOKENS = 16384
"""Left to itself, a server on a CPU would take most of the machine's memory for its cache."""


@dataclass(frozen=True)
class SglangServers(Servers):
    """Makes the SGLang servers of a pool."""

    job = SglangServer
    client = SglangClient

    name: str = "SGLang"
    kind: str = "sglang"

    def flags(self, config: ServerConfig, weights: Weights, *, colocated: bool) -> dict[str, Any]:
        """Return the flags of `sglang_main`, which are those of `sglang serve` and one more."""
        flags = self._default_flags(weights, colocated=colocated) | config.args
        if flags.get(config.share_flag):
            flags.pop(GPU_SHARE_FLAG, None)

        # The flags that training depends on come last. They then also override an abbreviation of the user's.
        fixed = self._fixed_flags(weights, colocated=colocated)
        return {flag: value for flag, value in flags.items() if flag not in fixed} | fixed

    def _default_flags(self, weights: Weights, *, colocated: bool) -> dict[str, Any]:
        """Return the flags that the user may override."""
        context_length = self.max_length + CONTEXT_MARGIN
        flags: dict[str, Any] = {
            "dtype": "bfloat16" if self.hardware.dtype == torch.bfloat16 else "float32",
            "context_length": context_length,
            "log_level_http": "warning",
            "sleep_on_idle": True,  # Otherwise each worker spins on a core that the trainer could use.
        }
        if self.hardware.device.type == "cpu":
            flags |= CPU_FLAGS
            flags["max_total_tokens"] = max(CPU_CACHE_TOKENS, 2 * context_length)
        elif colocated:
            flags[GPU_SHARE_FLAG] = round(self.gpu_share, 3)
        if weights.lora_rank:
            flags["max_lora_rank"] = weights.lora_rank
            flags["lora_target_modules"] = "all"
            flags["max_loras_per_batch"] = 1  # Each of these slots takes an adapter's worth of the GPU.
        return flags

    def _fixed_flags(self, weights: Weights, *, colocated: bool) -> dict[str, Any]:
        """Return the flags that training depends on."""
        flags: dict[str, Any] = {
            "served_model_name": BASE_NAME,
            "tokenizer_path": self.base,
            "skip_tokenizer_init": True,  # Only token ids go in and out.
            "skip_server_warmup": True,  # SGLang would call its own routes, without the secret.
        }
        if colocated and self.hardware.device.type != "cpu":
            # Without it, a server answers that it has released its memory, and keeps it all.
            flags["enable_memory_saver"] = True
            flags["enable_weights_cpu_backup"] = weights.kept_in_sleep
        if weights.lora_rank:
            flags["enable_lora"] = True
            flags["lora_strict_loading"] = True  # Otherwise a tensor that fits no module is only logged.
        if weights.blank:
            flags["load_format"] = "dummy"  # It gets its weights once it is up, like every later version.
        return flags

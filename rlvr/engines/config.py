"""The engines' parts of the `rollout` section."""

from typing import Any

from pydantic import Field

from rlvr.settings import Section


class EmbeddedConfig(Section):
    """The engine that runs inside the driver."""

    cache_tokens: int = Field(default=32768, ge=1)
    """The most tokens whose keys and values one batch may hold."""


class VllmConfig(Section):
    """The vLLM server."""

    start_timeout: float = Field(default=900, gt=0)
    """Seconds to wait for the server to come up."""
    args: dict[str, Any] = Field(default_factory=dict)
    """More flags for `vllm serve`, such as `{gpu_memory_utilization: 0.5, enforce_eager: true}`."""

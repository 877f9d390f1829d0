"""The engines' parts of the `rollout` section."""

from typing import Any

from pydantic import Field, field_validator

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
    """More flags for `vllm serve`, such as `{tensor_parallel_size: 2, enforce_eager: true}`."""

    @field_validator("args")
    @classmethod
    def _spell_alike(cls, flags: dict[str, Any]) -> dict[str, Any]:
        """Let `--max-num-seqs` and `max_num_seqs` be the same flag."""
        flags = {key.strip("-").replace("-", "_"): value for key, value in flags.items()}
        if not isinstance(width := flags.get("tensor_parallel_size", 1), int) or width < 1:
            raise ValueError("tensor_parallel_size must be a whole number of GPUs")
        if secret := sorted(flags.keys() & {"api_key", "hf_token"}):
            raise ValueError(
                f"{secret[0]} would show on a command line, and the server needs none. Remove it"
            )
        return flags

    @property
    def tensor_parallel(self) -> int:
        """The GPUs of one server."""
        return self.args.get("tensor_parallel_size", 1)

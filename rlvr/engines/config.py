"""The engines' parts of the `rollout` and `judge` sections."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, Field

from rlvr.cluster.config import ComputeConfig, SbatchOptions
from rlvr.utils.settings import Section

INEXACT_SPECULATION = re.compile(r"rejection[-_]sample[-_]method\W+(fly|synthetic)\b")
DRAFT_MODEL = re.compile(r"\b(spec_)?model\W|\b(spec_)?method\W+(?!ngram|suffix)\w")
OWN_LOADING = ("quantization", "load_format", "model_loader_extra_config", "config")
"""Flags with which a server has to start on real weights. A `config` file may hold any of the others."""


class EmbeddedConfig(Section):
    """The engine that runs inside the driver."""

    cache_tokens: int = Field(default=32768, ge=1)
    """The most tokens whose keys and values one batch may hold. As many more are kept between turns."""


def _spell_alike(flags: dict[str, Any]) -> dict[str, Any]:
    """Let `--max-num-seqs` and `max_num_seqs` be the same flag."""
    flags = {key.strip("-").replace("-", "_"): value for key, value in flags.items()}
    if not isinstance(width := flags.get("tensor_parallel_size", 1), int) or width < 1:
        raise ValueError("tensor_parallel_size must be a whole number of GPUs")
    if secret := sorted(flags.keys() & {"api_key", "hf_token"}):
        raise ValueError(f"{secret[0]} would show on a command line, and the server needs none. Remove it")
    return flags


def _refuse_inexact_speculation(flags: dict[str, Any]) -> dict[str, Any]:
    """Refuse speculation that changes which tokens are sampled. `logprob_gap` could not show it.

    vLLM takes the setting in a mapping, in a string of JSON, under a dotted or abbreviated flag, and in a
    YAML file. So this searches the text of them all.
    """
    text = str(flags)
    if flags.get("config"):
        with suppress(OSError):  # It may exist only where the server runs, which then checks for itself.
            text += re.sub(r"#.*", "", Path(str(flags["config"])).read_text())
    if found := INEXACT_SPECULATION.search(text):
        raise ValueError(
            f"rejection_sample_method={found[1]} accepts tokens that the policy would not have sampled, "
            "which biases training. Use standard or block"
        )
    return flags


VllmFlags = Annotated[
    dict[str, Any], AfterValidator(_spell_alike), AfterValidator(_refuse_inexact_speculation)
]


class VllmConfig(Section):
    """The vLLM servers."""

    section: ClassVar[str] = "rollout"
    start_timeout: float = Field(default=900, gt=0)
    """Seconds for a server to come up once it has left the queue, and to load weights."""
    hang_seconds: float = Field(default=180, ge=1)
    """A server is replaced after so long without a heartbeat, or without a token while it has work."""
    max_restarts: int = Field(default=5, ge=0)
    """How often in a row a server is replaced. Five minutes of service clear the count."""
    args: VllmFlags = Field(default_factory=dict)
    """More flags for `vllm serve`, such as `{tensor_parallel_size: 2, enforce_eager: true}`."""

    @property
    def tensor_parallel(self) -> int:
        """The GPUs of one server."""
        return self.args.get("tensor_parallel_size", 1)


class PolicyVllmConfig(VllmConfig):
    """The policy's vLLM servers."""

    weight_sync: Literal["auto", "disk"] = "auto"
    """`auto` sends weights through memory, and to replicas as differences. `disk` writes them whole."""

    def why_full_versions(self, *, lora: bool) -> str:
        """Say why these servers must read each version whole from the disk, or nothing if they need not."""
        if self.weight_sync == "disk":
            return "rollout.vllm.weight_sync=disk"
        if lora:  # vLLM loads the base model for itself, so its flags make no difference.
            return ""
        for flag, value in self.args.items():
            speculates = flag.startswith(("spec_", "speculative", "sc.")) or flag == "sc"
            drafts = speculates and DRAFT_MODEL.search(f"{flag} {value}")
            if value is not None and (drafts or flag.partition(".")[0] in OWN_LOADING):
                return f"vLLM's {flag} needs real weights at its start"
        return ""


ServerConfig = TypeVar("ServerConfig", bound=VllmConfig)


class ReplicaConfig(Section):
    """A replica's job. It has as many GPUs as its server's `tensor_parallel_size`."""

    gpu_type: str | None = None
    """Left out, `compute.gpu_type`; `any` takes whatever is free."""
    partition: str | None = None
    """Left out, `compute.partition`. Several can be listed, with commas."""
    time_limit_minutes: int | None = Field(default=None, ge=1)
    """Left out, `compute.time_limit_minutes`. A replica that reaches it is replaced."""
    cpus_per_gpu: int | None = Field(default=None, ge=1)
    """Left out, `compute.cpus_per_gpu`."""
    memory_gb_per_gpu: int | None = Field(default=None, ge=1)
    """Left out, `compute.memory_gb_per_gpu`."""
    sbatch: SbatchOptions | None = None
    """Options for sbatch, such as `{qos: scavenger}`. Left out, `compute.sbatch`."""
    args: VllmFlags = Field(default_factory=dict)
    """Flags for `vllm serve`, laid over the section's `vllm.args`."""

    def server(self, section: ServerConfig) -> ServerConfig:
        """Return the settings of the job's server."""
        return section.model_copy(update={"args": section.args | self.args})

    def compute(self, head: ComputeConfig, vllm: VllmConfig) -> ComputeConfig:
        """Return the job's machine."""
        own = self.model_dump(exclude={"args"}, exclude_none=True)
        own |= {"nodes": 1, "gpus_per_node": vllm.tensor_parallel if head.gpus_per_node else 0}
        return head.model_copy(update=own | ({"gpu_type": None} if self.gpu_type == "any" else {}))

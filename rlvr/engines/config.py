"""The engines' parts of the `rollout` and `judge` sections of the config, and the `models` section."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from rlvr.cluster.config import ComputeConfig, SbatchOptions
from rlvr.utils.settings import Section

INEXACT_SPECULATION = re.compile(r"rejection[-_]sample[-_]method\W+(fly|synthetic)\b")
"""Finds the kinds of speculative decoding that do not keep the policy's distribution."""
DRAFT_MODEL = re.compile(r"\b(spec_)?model\W|\b(spec_)?method\W+(?!ngram|suffix)\w")
"""Finds a speculation setting that names a model, or any method but the two that have no weights."""
OWN_LOADING = ("quantization", "load_format", "model_loader_extra_config", "config")
"""Flags with which a server has to start on real weights. A `config` file may hold any of the others."""
SPECULATION: dict[str, dict[str, Any]] = {
    "ngram": {"num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5},
    "suffix": {"num_speculative_tokens": 8},
}
"""What `rollout.vllm.speculation` adds to each method in vLLM's `speculative_config`."""
FP8_SCHEME = "fp8_per_channel"
"""A scale for each output channel and each token. With one for a batch, requests would affect others."""
SECRET_FLAGS = {"api_key", "admin_api_key", "hf_token"}
TENSOR_PARALLEL_ALIASES = ("tp", "tp_size")


class EmbeddedConfig(Section):
    """The engine that runs inside the driver."""

    cache_tokens: int = Field(default=32768, ge=1)
    """The most tokens whose keys and values one batch may hold. As many more are kept between turns."""


def _normalize_flag_names(flags: dict[str, Any]) -> dict[str, Any]:
    """Spell all flags like `max_num_seqs`, so that `--max-num-seqs` is the same flag."""
    normalized = {}
    for key, value in flags.items():
        name = key.strip("-").replace("-", "_")
        if name in TENSOR_PARALLEL_ALIASES:  # GPUs are counted by the long name.
            name = "tensor_parallel_size"
        normalized[name] = value
    return normalized


def _check_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Refuse a `tensor_parallel_size` that GPUs cannot be counted by, and flags that hold a secret."""
    tensor_parallel = flags.get("tensor_parallel_size", 1)
    if not isinstance(tensor_parallel, int) or tensor_parallel < 1:
        raise ValueError("tensor_parallel_size must be a whole number of GPUs")

    secrets = sorted(flags.keys() & SECRET_FLAGS)
    if secrets:
        raise ValueError(f"{secrets[0]} would show on a command line, and the server needs none. Remove it")
    return flags


def _refuse_inexact_speculation(flags: dict[str, Any]) -> dict[str, Any]:
    """Refuse speculative decoding that changes which tokens are sampled. `logprob_gap` could not show it.

    vLLM takes the setting in a mapping, in a string of JSON, under a dotted or abbreviated flag, and in a
    YAML file. So this searches the text of them all.
    """
    text = str(flags)
    if flags.get("config"):
        with suppress(OSError):  # It may exist only where the server runs, which then checks for itself.
            yaml = Path(str(flags["config"])).read_text()
            text += re.sub(r"#.*", "", yaml)  # A setting that is commented out does not count.

    found = INEXACT_SPECULATION.search(text)
    if found:
        raise ValueError(
            f"rejection_sample_method={found[1]} accepts tokens that the policy would not have sampled, "
            "which biases training. Use standard or block"
        )
    return flags


def _is_speculation(flag: str) -> bool:
    """Tell whether a flag sets speculative decoding. `-sc` is vLLM's short form of `--speculative-config`."""
    return flag == "sc" or flag.startswith(("spec_", "speculative", "sc."))


def _needs_real_weights(flag: str, value: Any) -> bool:
    """Tell whether a flag keeps a server from starting on dummy weights."""
    if value is None:  # The flag is left out.
        return False
    if flag.partition(".")[0] in OWN_LOADING:
        return True
    # Updates replace only the policy, so a draft model would keep its dummy weights.
    return _is_speculation(flag) and DRAFT_MODEL.search(f"{flag} {value}") is not None


def flag_against_routed_experts(flags: dict[str, Any]) -> str | None:
    """Return a flag with which vLLM refuses `--enable-return-routed-experts`, if there is one."""
    if flags.get("enable_prefix_caching") is False:
        return "enable_prefix_caching"
    if flags.get("no_enable_prefix_caching"):
        return "no_enable_prefix_caching"
    for flag in ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"):
        if flags.get(flag) not in (None, 1):
            return flag
    return None


Flags = Annotated[dict[str, Any], AfterValidator(_normalize_flag_names), AfterValidator(_check_flags)]
VllmFlags = Annotated[Flags, AfterValidator(_refuse_inexact_speculation)]


class ServerConfig(Section):
    """What the servers of every engine have."""

    engine: ClassVar[str]
    """The engine's name in keys."""
    title: ClassVar[str]
    """Its name in messages."""
    share_flag: ClassVar[str]
    """Its flag for the share of a GPU's memory."""
    length_flag: ClassVar[str]
    """Its flag for the longest sequence."""
    section: ClassVar[str] = "rollout"
    without_servers: ClassVar[str] = "rollout.engine=embedded"
    """The setting with which the section needs no server, for messages."""
    start_timeout: float = Field(default=900, gt=0)
    """Seconds for a server to come up once it has left the queue, and to load weights."""
    hang_seconds: float = Field(default=180, ge=1)
    """A server is replaced after so long without a heartbeat, or without a token while it has work."""
    max_restarts: int = Field(default=5, ge=0)
    """How often in a row a server is replaced. Five minutes of service clear the count."""
    args: dict[str, Any] = Field(default_factory=dict)

    @property
    def key(self) -> str:
        """Where these settings are in the config, such as `rollout.vllm`."""
        return f"{self.section}.{self.engine}"

    @property
    def disk_fallback(self) -> bool:
        """Whether the user has asked for each version of the weights to be written whole."""
        return False

    @property
    def flags(self) -> dict[str, Any]:
        """`args`, and the flags that other keys stand for."""
        return self.args

    @property
    def tensor_parallel_key(self) -> str:
        """The key that sets `tensor_parallel`."""
        return f"{self.key}.args.tensor_parallel_size"

    @property
    def tensor_parallel(self) -> int:
        """The number of GPUs of one server."""
        return self.args.get("tensor_parallel_size", 1)


class PolicyServerConfig(ServerConfig):
    """What servers have that take the trainer's weights."""

    weight_sync: Literal["auto", "disk"] = "auto"
    """`auto` sends weights through memory, and to replicas as differences. `disk` writes them whole."""

    @property
    def disk_fallback(self) -> bool:
        """Whether the user has asked for each version of the weights to be written whole."""
        return self.weight_sync == "disk"

    def why_full_versions(self, *, lora: bool) -> str:
        """Say why these servers must read each version whole from the disk, or "" if they need not."""
        if self.disk_fallback:
            return f"{self.key}.weight_sync=disk"
        if lora:  # The server loads the base model for itself, so its flags make no difference.
            return ""
        for flag, value in self.flags.items():
            if _needs_real_weights(flag, value):
                return f"{self.title}'s {flag} needs real weights at its start"
        return ""


class VllmConfig(ServerConfig):
    """The vLLM servers."""

    engine: ClassVar[str] = "vllm"
    title: ClassVar[str] = "vLLM"
    share_flag: ClassVar[str] = "gpu_memory_utilization"
    length_flag: ClassVar[str] = "max_model_len"
    args: VllmFlags = Field(default_factory=dict)
    """More flags for `vllm serve`, such as `{tensor_parallel_size: 2, enforce_eager: true}`."""


class PolicyVllmConfig(VllmConfig, PolicyServerConfig):
    """The policy's vLLM servers."""

    speculation: Literal["ngram", "suffix"] | None = None
    """Draft tokens from the reply so far, or with `suffix` from finished ones too. It samples the same."""
    fp8: bool = False
    """Sample from weights that are rounded to FP8. `algorithm.mismatch` corrects for the difference."""

    @model_validator(mode="after")
    def _refuse_two_settings(self) -> Self:
        """Refuse a flag that would replace what one of these keys stands for."""
        for flag in self.args:
            if self.speculation and _is_speculation(flag):
                raise ValueError(f"speculation and args.{flag} both set the drafts. Remove either")
            if self.fp8 and flag == "quantization":
                raise ValueError("fp8 and args.quantization both set the weights' type. Remove either")
        return self

    @property
    def flags(self) -> dict[str, Any]:
        """`args`, and the flags that `speculation` and `fp8` stand for."""
        flags: dict[str, Any] = {}
        if self.speculation:
            exact = {"method": self.speculation, "rejection_sample_method": "standard"}
            flags["speculative_config"] = exact | SPECULATION[self.speculation]
        if self.fp8:
            flags["quantization"] = FP8_SCHEME
        return flags | self.args  # A replica's own flags may switch either off.


C = TypeVar("C", bound=ServerConfig)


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
    """Flags for the server, laid over the section's `vllm.args` or `sglang.args`."""

    def server(self, section: C) -> C:
        """Return a replica's settings: those of its section, with the replica's flags laid over them."""
        return section.model_copy(update={"args": section.args | self.args})

    def compute(self, head: ComputeConfig, server: ServerConfig) -> ComputeConfig:
        """Return what a replica's job asks SLURM for. Whatever is left out here is as in the head job."""
        changes = self.model_dump(exclude={"args"}, exclude_none=True)
        changes["nodes"] = 1
        changes["gpus_per_node"] = server.tensor_parallel if head.gpus_per_node else 0
        if self.gpu_type == "any":
            changes["gpu_type"] = None
        return head.model_copy(update=changes)


class TeacherVllmConfig(VllmConfig):
    """The teacher's vLLM servers."""

    section: ClassVar[str] = "models.teacher"
    without_servers: ClassVar[str] = "models.teacher.replicas=0"


class TeacherConfig(Section):
    """A frozen model that scores the policy's tokens, for distillation."""

    name: str | None = None
    """A hub name, a folder or a finished run, with the policy's vocabulary."""
    revision: str | None = None
    """A hub branch or commit. Left out, a run keeps the commit that it started with."""
    replicas: int = Field(default=0, ge=0)
    """vLLM servers on GPUs of their own. With 0, the teacher is sharded over the trainer's ranks."""
    wait_minutes: float = Field(default=240, gt=0)
    """How long a step waits while none of those servers is up. Then the run saves and stops."""
    replica: ReplicaConfig = ReplicaConfig()
    vllm: TeacherVllmConfig = TeacherVllmConfig()

    @model_validator(mode="before")
    @classmethod
    def _accept_a_name(cls, values: object) -> object:
        """Take `teacher: NAME` for `teacher: {name: NAME}`."""
        return {"name": values} if isinstance(values, str) else values

    @model_validator(mode="before")
    @classmethod
    def _refuse_another_engine(cls, values: object) -> object:
        """Explain why the teacher lacks the keys by which the policy and the judge choose SGLang."""
        if isinstance(values, dict) and values.keys() & {"engine", "sglang"}:
            raise ValueError(
                "only vLLM serves a teacher, whatever serves the policy. Remove engine and sglang, and "
                "without vLLM set models.teacher.replicas=0"
            )
        return values

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        """Refuse servers without a model."""
        if self.replicas and not self.name:
            raise ValueError("its replicas have no model to serve. Set models.teacher.name")
        return self

    @property
    def needs_servers(self) -> bool:
        """Whether the teacher has servers."""
        return self.replicas > 0

    @property
    def server(self) -> ServerConfig:
        """The settings of its servers. Only vLLM serves a teacher."""
        return self.vllm

    @property
    def replica_server(self) -> ServerConfig:
        """The settings of a replica's server."""
        return self.replica.server(self.vllm)


class ModelsConfig(Section):
    """Frozen models that the loop can ask."""

    teacher: TeacherConfig = TeacherConfig()

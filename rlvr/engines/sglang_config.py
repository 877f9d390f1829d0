"""The `sglang` part of the `rollout` and `judge` sections of the config, and the flags that it refuses."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from rlvr.engines.config import Flags, PolicyServerConfig, ReplicaConfig, ServerConfig, VllmConfig

REFUSED_FLAGS = {
    "would show on a command line, and the server needs none": ("api_key", "admin_api_key"),
    "would serve requests that the run's secret does not guard": (
        "tokenizer_worker_num",
        "enable_http2",
        "grpc_",
        "smg_",
        "sidecar",
        "ssl_",
    ),
    "needs GPUs that are not counted; use tensor_parallel_size, or more replicas": (
        "dp_size",
        "data_parallel_size",
        "attn_dp_size",
        "attention_data_parallel_size",
        "enable_dp_attention",
        "pp_size",
        "pipeline_parallel_size",
        "nnodes",
        "base_gpu_id",
        "gpu_id_step",
        "disaggregation_",
        "use_ray",
    ),
    "changes which tokens are sampled, and so biases training": (
        "preferred_sampling_params",
        "allow_auto_truncate",
        "enable_watermark",
        "dllm_",
    ),
    "keeps keys and values that older weights have computed": (
        "hicache_storage_",
        "enable_lmcache",
        "enable_flexkv",
        "enable_unified_cache_external_linker",
    ),
    "is not known to keep the policy's distribution": ("speculative_",),
    "hides flags from the launch's checks; give them as args": ("config",),
}
"""By the reason, the flags that a server must not get. One that ends in `_` stands for all that start so."""
VLLM_ONLY_FLAGS = {
    "gpu_memory_utilization": "mem_fraction_static",
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "enforce_eager": "disable_cuda_graph",
}
"""The flags that users are likeliest to bring along from vLLM, and SGLang's for the same job."""


def _refuse_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Refuse the flags with which SGLang cannot serve a run."""
    for flag, value in flags.items():
        if value is None or value is False:  # The flag is left out.
            continue
        if flag in VLLM_ONLY_FLAGS:
            raise ValueError(f"{flag} is vLLM's flag. SGLang's is {VLLM_ONLY_FLAGS[flag]}")
        for reason, names in REFUSED_FLAGS.items():
            # SGLang also takes the start of a flag for the whole, as in `--dp 2`.
            if any(flag.startswith(name) or name.startswith(flag) for name in names):
                raise ValueError(f"SGLang's {flag} {reason}. Remove it")
    return flags


class SglangConfig(ServerConfig):
    """The SGLang servers."""

    engine: ClassVar[str] = "sglang"
    title: ClassVar[str] = "SGLang"
    share_flag: ClassVar[str] = "mem_fraction_static"
    length_flag: ClassVar[str] = "context_length"
    args: Annotated[Flags, AfterValidator(_refuse_flags)] = Field(default_factory=dict)
    """More flags for `sglang serve`, such as `{tensor_parallel_size: 2, disable_cuda_graph: true}`."""


class PolicySglangConfig(SglangConfig, PolicyServerConfig):
    """The policy's SGLang servers."""


def check_engine_settings(
    engine: str, vllm: VllmConfig, sglang: SglangConfig, replica: ReplicaConfig
) -> None:
    """Refuse a section whose settings are for the kind of server that it does not start."""
    section = vllm.section
    if engine == "sglang":
        _refuse_flags(replica.args)
        if vllm.model_dump(exclude_defaults=True):
            raise ValueError(
                f"SGLang would not get the settings under {vllm.key}. Give them under {sglang.key}, "
                f"and drop a template's with '~{vllm.key}'"
            )
    elif engine != "embedded" and sglang.model_dump(exclude_defaults=True):
        raise ValueError(f"{sglang.key} has no effect on vLLM. Set {section}.engine=sglang, or remove it")

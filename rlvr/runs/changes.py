"""Which settings a resumed run may change freely, and which change the result."""

import re
from typing import Any

from rlvr.errors import RunError

FREE = re.compile(
    r"(run|compute|requeue|user|sweep|dry_run|checkpoint|eval|device|precision|grading|tracking"
    r"|judge\.(?!model|revision|max_)\w+|sandbox\.(kind|binds)"
    r"|rollout\.(engine|embedded|vllm|colocate|replicas?|max_logprob_gap)"
    r"|train\.(steps|micro_batch_tokens|gradient_checkpointing|compile|cpu_offload))(\..*)?"
)
"""Resources, length and what is only observed."""
FIXED = re.compile(r"model\.revision|algorithm\.critic\.(cost_)?model|train\.lora\.(rank|modules)")
"""What a checkpoint's tensors depend on."""
SECRET = re.compile(
    r"(.*_)?(api_?key|secret(_key)?|password|(access|auth|api|hf)_token)|token", re.IGNORECASE
)
ASSIGNMENT = re.compile(r"""\b([A-Z_]+)=("[^"]*"|'[^']*'|\S+)""")


def without_secrets(value: Any) -> Any:
    """Copy a config with the values of keys and shell variables such as `api_key` blanked out."""
    if isinstance(value, dict):
        return {k: "***" if v and SECRET.fullmatch(str(k)) else without_secrets(v) for k, v in value.items()}
    if isinstance(value, str):
        return ASSIGNMENT.sub(lambda m: f"{m[1]}=***" if SECRET.fullmatch(m[1]) else m[0], value)
    return [without_secrets(item) for item in value] if isinstance(value, list) else value


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into dotted keys."""
    flat = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def result_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that change the result."""
    return {key: value for key, value in flatten(config).items() if not FREE.fullmatch(key)}


def check_changes(old: dict[str, Any], new: dict[str, Any], *, allowed: bool) -> list[str]:
    """Describe how a config differs from the stored one, and refuse changes that were not allowed."""
    before, after = flatten(old), flatten(new)
    changes = {
        key: f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not key.startswith("run.")
    }
    if fixed := [change for key, change in changes.items() if FIXED.fullmatch(key)]:
        raise RunError(f"This run's checkpoints do not fit {'; '.join(fixed)}. Choose another run.dir.")
    if not allowed and (serious := [change for key, change in changes.items() if not FREE.fullmatch(key)]):
        raise RunError(
            f"Resuming would change the experiment: {'; '.join(serious)}. "
            "Add run.allow_changes=true to go on regardless, or choose another run.dir."
        )
    return list(changes.values())

"""Compare the config of a resumed run with the stored one.

A key is of one of three kinds. A free key may change at any time. A fixed key never may, since the
checkpoints would no longer fit. Any other key changes the experiment, and needs `run.allow_changes`.
"""

import re
from typing import Any

from rlvr.errors import RunError

FREE = re.compile(
    r"(run|compute|requeue|user|sweep|dry_run|checkpoint|eval|device|precision|grading|tracking"
    r"|judge\.(?!model|revision|max_|extra_body)\w+|sandbox\.(kind|binds)"
    r"|data\.max_image_pixels|rollout\.image_sources"
    r"|models\.teacher\.(?!name|revision)\w+"
    r"|rollout\.(engine|embedded|vllm|sglang|colocate|replicas?|max_logprob_gap)"
    r"|train\.(steps|micro_batch_tokens|gradient_checkpointing|compile|cpu_offload|parallel|backend))(\..*)?"
)
"""The keys for resources, for the run's length, and for what is only observed.

All other keys go into the hash that names a run. So if a key is added here or taken out, a command that sets
it no longer finds its old run.
"""
FIXED = re.compile(
    r"model\.(revision|images)|algorithm\.critic\.(cost_)?model|train\.(lora\.(rank|modules)|freeze_vision)"
)
"""The keys that a checkpoint's tensors depend on."""
SECRET = re.compile(
    r"(.*_)?(api_?key|secret(_key)?|password|(access|auth|api|hf)_token)|token", re.IGNORECASE
)
"""The names of config keys and shell variables whose values are never stored."""
ASSIGNMENT = re.compile(r"""\b([A-Z_]+)=("[^"]*"|'[^']*'|\S+)""")
"""A shell variable and its value, as in a line of `compute.setup`."""
BLANK = "***"


def without_secrets(value: Any) -> Any:
    """Copy a config with the values of keys and shell variables such as `api_key` blanked out."""
    if isinstance(value, dict):
        copy = {}
        for key, item in value.items():
            if item and SECRET.fullmatch(str(key)):
                copy[key] = BLANK
            else:
                copy[key] = without_secrets(item)
        return copy
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):
        return ASSIGNMENT.sub(_blank_if_secret, value)
    return value


def _blank_if_secret(assignment: re.Match[str]) -> str:
    """Return a shell assignment, without its value if that is a secret."""
    variable = assignment[1]
    if SECRET.fullmatch(variable):
        return f"{variable}={BLANK}"
    return assignment[0]


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into dotted keys."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def result_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that change a run's result, by their dotted keys."""
    return {key: value for key, value in flatten(config).items() if not FREE.fullmatch(key)}


def check_changes(old: dict[str, Any], new: dict[str, Any], *, allowed: bool) -> list[str]:
    """Describe how a config differs from the stored one, and refuse changes that a resume must not make.

    Args:
        old: The config of the last launch.
        new: The config of this launch.
        allowed: Whether keys that change the experiment may differ.

    Returns:
        A line for each changed key, such as `train.steps: 100 -> 200`.
    """
    before = flatten(old)
    after = flatten(new)
    changes = {}
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key) and not key.startswith("run."):
            changes[key] = f"{key}: {before.get(key)!r} -> {after.get(key)!r}"

    fixed = [change for key, change in changes.items() if FIXED.fullmatch(key)]
    if fixed:
        raise RunError(f"This run's checkpoints do not fit {'; '.join(fixed)}. Choose another run.dir.")

    serious = [change for key, change in changes.items() if not FREE.fullmatch(key)]
    if serious and not allowed:
        cause = ""
        if [key for key in changes if key.startswith("data.")] == ["data.hash"]:
            cause = (
                "The tasks are not those that the run had: the data was edited, or this version of rlvr "
                "reads more of its columns. `rlvr data FILE` shows how it is read now. "
            )
        raise RunError(
            f"Resuming would change the experiment: {'; '.join(serious)}. {cause}"
            "Add run.allow_changes=true to go on regardless, or choose another run.dir."
        )
    return list(changes.values())

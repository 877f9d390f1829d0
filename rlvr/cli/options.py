"""Read the `key=value` settings of commands that need no template."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from rlvr.config.template import hydra_errors
from rlvr.errors import RunError


def settings(first: str, key: str, overrides: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Lay overrides over `first`, which is a mapping in braces or the plain value of `key`."""
    if odd := [override for override in overrides if "=" not in override]:
        raise RunError(f"Cannot read {odd[0]!r}. Write key=value.")
    with hydra_errors():
        base = OmegaConf.create(first) if first.startswith("{") else {key: first}
        merged = OmegaConf.merge({prefix: base} if prefix else base, OmegaConf.from_dotlist(list(overrides)))
        values: Any = OmegaConf.to_container(merged)
    return values

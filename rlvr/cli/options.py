"""Read the `key=value` settings of commands that need no template."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from rlvr.config.template import hydra_errors
from rlvr.errors import RunError


def settings(argument: str, key: str, overrides: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Merge a command's main argument and its overrides into one nested dict.

    Args:
        argument: A mapping in braces, or else a plain value.
        key: The key that a plain `argument` is the value of.
        overrides: Settings as `key=value`, with dotted keys. They win over `argument`.
        prefix: The section that `argument` belongs to, if it is not at the top level.
    """
    for override in overrides:
        if "=" not in override:
            raise RunError(f"Cannot read {override!r}. Write key=value.")

    with hydra_errors():
        base = OmegaConf.create(argument) if argument.startswith("{") else {key: argument}
        if prefix:
            base = {prefix: base}
        merged = OmegaConf.merge(base, OmegaConf.from_dotlist(list(overrides)))
        values: Any = OmegaConf.to_container(merged)
    return values

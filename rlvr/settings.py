"""What all config sections share, and functions named in config by import path."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from rlvr.errors import RunError, first_line


class Section(BaseModel):
    """A part of the config. Unknown keys are refused, and attribute docstrings are its reference."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, frozen=True, use_attribute_docstrings=True
    )


def _as_target(value: object) -> object:
    """Accept a bare import path in place of `{_target_: path}`."""
    if isinstance(value, str):
        return {"_target_": value}
    if not isinstance(value, dict) or not isinstance(value.get("_target_"), str):
        raise ValueError("give an import path, or a mapping of `_target_` and its keyword arguments")
    return value


Target = Annotated[dict[str, Any], BeforeValidator(_as_target)]


def load_target(key: str, target: Target, template: str, *parameters: str) -> Callable[..., Any]:
    """Import the function that config `key` names, and bind its keyword arguments.

    A path that starts with a dot is relative to the `template` package. The function must accept
    `parameters` as its positional arguments.
    """
    arguments = dict(target)
    path = arguments.pop("_target_")
    module, _, name = path.rpartition(".")
    try:
        function = getattr(importlib.import_module(module, template), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise RunError(
            f"{key}: cannot import {path} ({first_line(error)}). "
            "Write package.module.function, or .module.function for a file in the template."
        ) from error
    try:
        inspect.signature(function).bind(*parameters, **arguments)
    except TypeError as error:
        call = ", ".join([*parameters, *(f"{name}=..." for name in arguments)])
        raise RunError(
            f"{key}: cannot call {path}({call}): {error}. Change the function or the keys under {key}."
        ) from error
    return partial(function, **arguments)

"""What all config sections share, and functions named in config by import path."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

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


class _Bound(partial[Any]):
    """Is pickled as its import path, which works for a lambda or a closure too."""

    recipe: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return bound, self.recipe


def bound(key: str, path: str, template: str, arguments: dict[str, Any]) -> partial[Any]:
    """Import a function, and bind keyword arguments. A path that starts with a dot is in `template`."""
    module, _, name = path.rpartition(".")
    try:
        function = _Bound(getattr(importlib.import_module(module, template), name), **arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise RunError(
            f"{key}: cannot import {path} ({first_line(error)}). "
            "Write package.module.function, or .module.function for a file in the template."
        ) from error
    function.recipe = key, path, template, arguments
    return function


def load_target(key: str, target: Target, template: str, *parameters: str) -> Callable[..., Any]:
    """Import the function that config `key` names, and bind its keyword arguments.

    The function must accept `parameters` as its positional arguments. Keywords of plain types are checked.
    """
    arguments = dict(target)
    path = arguments.pop("_target_")
    function = bound(key, path, template, arguments)
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        call = ", ".join([*parameters, *(f"{name}=..." for name in arguments)])
        raise RunError(
            f"{key}: cannot call {path}({call}): {error.__cause__ or error}. "
            f"Change the function or the keys under {key}."
        ) from error
    for name, parameter in inspect.signature(function.func).parameters.items():
        if name in arguments and _is_plain(parameter.annotation) and arguments[name] != parameter.default:
            checked(f"{key}.{name}", parameter.annotation, arguments[name])
    return function


def _is_plain(kind: Any) -> bool:
    """Tell whether YAML gives values of a type as they are. A function may convert a text to a path, say."""
    if (origin := get_origin(kind)) is Annotated:
        return _is_plain(get_args(kind)[0])
    if origin in (Union, UnionType):
        return all(map(_is_plain, get_args(kind)))
    return origin is Literal or kind in (bool, int, float, str, NoneType)


def checked(key: str, kind: Any, value: Any) -> Any:
    """Return the value of config `key` as its type has it, or refuse it."""
    try:
        return TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join([key, *map(str, problem["loc"])])
        reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
        raise RunError(f"{place}={problem['input']!r}: {reason}.") from error


def checked_arguments(
    key: str, name: str, function: Callable[..., Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Check the keys under `key` against the annotated parameters of one of our functions."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind != p.VAR_KEYWORD}
    if len(named) == len(parameters) and (unknown := sorted(given.keys() - named.keys())):
        raise RunError(
            f"{key}.{unknown[0]} is not a key of {name}, which takes: {', '.join(named) or 'none'}."
        )
    if missing := [p.name for p in named.values() if p.default is p.empty and p.name not in given]:
        raise RunError(f"{key}.{missing[0]} is missing, and {name} needs it. Set it.")
    return given | {n: checked(f"{key}.{n}", p.annotation, given[n]) for n, p in named.items() if n in given}

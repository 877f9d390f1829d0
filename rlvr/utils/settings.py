"""The base of all config sections, and the loading of functions that a config names by import path.

A function's arguments are config keys too. So they are checked when it is loaded, and a mistake is reported
under its key before the run starts.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from rlvr.errors import RunError, first_line
from rlvr.utils.exits import exit_as_error

named_packages: set[str] = set()
"""The top-level packages of the functions that a config has named. They are the user's, even if installed."""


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
"""A function in the config: its import path under `_target_`, and its keyword arguments beside that."""


class _ImportedFunction(partial[Any]):
    """A function with bound arguments that is pickled as its import path, so a lambda or closure can be."""

    bound_from: tuple[Any, ...]
    """The arguments with which `bound` makes it again."""

    def __reduce__(self) -> Any:
        return bound, self.bound_from


def bound(key: str, path: str, template: str, arguments: dict[str, Any]) -> partial[Any]:
    """Import a function, and bind keyword arguments without checking them. The result can be pickled.

    Args:
        key: The config key that names the function, for the error message.
        path: `package.module.function`, or `.module.function` for a file in the template.
        template: The template's package.
        arguments: The keyword arguments.
    """
    module_name, _, name = path.rpartition(".")
    try:
        with exit_as_error(f"{key}: the import of {path}"):
            module = importlib.import_module(module_name, template)
        function = _ImportedFunction(getattr(module, name), **arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise RunError(
            f"{key}: cannot import {path} ({first_line(error)}). "
            "Write package.module.function, or .module.function for a file in the template."
        ) from error
    named_packages.add(module.__name__.partition(".")[0])
    function.bound_from = (key, path, template, arguments)
    return function


def name_of(function: Callable[..., Any]) -> str:
    """Name a function for a message, by its config key and import path if it came from `bound`."""
    wrapped = function.args if isinstance(function, partial) else ()  # An adapter has the user's as one.
    for candidate in (function, *wrapped):
        if isinstance(candidate, _ImportedFunction):
            key, path, *_ = candidate.bound_from
            return f"{key}: {path}"
    return getattr(function, "__qualname__", repr(function))


def load_target(key: str, target: Target, template: str, *parameters: str) -> Callable[..., Any]:
    """Import the function that a config key names, bind its keyword arguments, and check that it fits.

    Args:
        key: The config key, for error messages.
        target: The key's value.
        template: The template's package, for a path that starts with a dot.
        *parameters: Names for the positional arguments that the function will be called with.
    """
    arguments = dict(target)
    path = arguments.pop("_target_")
    function = bound(key, path, template, arguments)

    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        keywords = [f"{name}=..." for name in arguments]
        call = ", ".join([*parameters, *keywords])
        reason = error.__cause__ or error  # For a partial, the cause is what names the wrong keyword.
        raise RunError(
            f"{key}: cannot call {path}({call}): {reason}. Change the function or the keys under {key}."
        ) from error

    _check_plain_types(key, function.func, arguments)
    return function


def _check_plain_types(key: str, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Validate those arguments of a user's function whose annotations are plain."""
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in arguments or not _is_plain(parameter.annotation):
            continue
        if arguments[name] != parameter.default:  # A default need not fit, as in `limit: int = None`.
            checked(f"{key}.{name}", parameter.annotation, arguments[name])


def _is_plain(kind: Any) -> bool:
    """Tell whether YAML gives values of a type as they are.

    Only those are checked in a user's function, which may well take a text for a `Path` and convert it.
    """
    origin = get_origin(kind)
    if origin is Annotated:
        return _is_plain(get_args(kind)[0])
    if origin in (Union, UnionType):
        return all(_is_plain(member) for member in get_args(kind))
    return origin is Literal or kind in (bool, int, float, str, NoneType)


def checked(key: str, kind: Any, value: Any) -> Any:
    """Validate the value of a config key against the type `kind`, and return it. Raise `RunError` if bad."""
    try:
        return TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        full_key = ".".join([key, *map(str, problem["loc"])])
        reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
        raise RunError(f"{full_key}={problem['input']!r}: {reason}.") from error


def checked_arguments(
    key: str, name: str, function: Callable[..., Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Validate the keyword arguments of a built-in function against its annotations, and return them.

    Args:
        key: The config key that the arguments are under.
        name: What the config calls the function.
        function: The function, with the arguments that the library passes already bound.
        given: The arguments from the config.
    """
    _check_names(key, name, function, given)
    arguments = dict(given)
    for argument, parameter in inspect.signature(function).parameters.items():
        if argument in given:
            arguments[argument] = checked(f"{key}.{argument}", parameter.annotation, given[argument])
    return arguments


def check_keywords(key: str, name: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """Do the same for a user's function, of whose annotations only the plain ones are checked."""
    _check_names(key, name, function, given)
    _check_plain_types(key, function, given)


def _check_names(key: str, name: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """Refuse an argument that a function does not take, and the lack of one that it needs."""
    parameters = {}
    takes_any_keyword = False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            takes_any_keyword = True
        elif parameter.kind != parameter.VAR_POSITIONAL:
            parameters[parameter.name] = parameter

    unknown = sorted(given.keys() - parameters.keys())
    if unknown and not takes_any_keyword:
        known = ", ".join(parameters) or "none"
        raise RunError(f"{key}.{unknown[0]} is not a key of {name}, which takes: {known}.")

    for argument, parameter in parameters.items():
        if parameter.default is parameter.empty and argument not in given:
            raise RunError(f"{key}.{argument} is missing, and {name} needs it. Set it.")

"""Tell from its signature how the function that `agent` names is to be called."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any


def takes_client(agent: Callable[..., Any]) -> bool:
    """Tell whether a function is the agent itself, and not a factory that is given only the task."""
    if inspect.iscoroutinefunction(agent):
        return True
    signature = _signature(with_is_eval(agent, is_eval=False))
    first = next(iter(signature.parameters), "")
    is_class = inspect.isclass(getattr(agent, "func", agent))

    # A factory may need a second argument that the config has forgotten. That is reported as such.
    if is_class or first == "task" or not _accepts(signature, "client", "task"):
        return False
    return first == "client" or not _accepts(signature, "task")


def wants_is_eval(agent: Callable[..., Any]) -> bool:
    """Tell whether a function has a parameter `is_eval` that the config leaves to the run."""
    config_keys = getattr(agent, "keywords", {})
    return "is_eval" in _signature(agent).parameters and "is_eval" not in config_keys


def with_is_eval(agent: Callable[..., Any], *, is_eval: bool) -> Callable[..., Any]:
    """Bind `is_eval`, if a function wants it."""
    return partial(agent, is_eval=is_eval) if wants_is_eval(agent) else agent


def _signature(agent: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature. If the config binds a key that it lacks, `load_target` will say so."""
    try:
        return inspect.signature(agent)
    except ValueError:
        if not isinstance(agent, partial):
            raise
        return _signature(agent.func)


def _accepts(signature: inspect.Signature, *arguments: str) -> bool:
    """Tell whether a function can be called with so many positional arguments."""
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True

"""Copy `run.state`, and refuse what would not come back from a checkpoint as it went in."""

from typing import Any

from rlvr.errors import LoopError


def copy_state(value: Any, place: str = "run.state") -> Any:
    """Return a deep copy of plain JSON values.

    JSON would turn a tuple into a list, a number key into text, and a `defaultdict` into a `dict`. A loop
    that used those would work until its first resume, days later, so it is told in its first step.

    Args:
        value: The state, or a part of it.
        place: How the loop would write that part, for the message.
    """
    if _is_scalar(value):
        return value
    if type(value) is list:
        return [
            item if _is_scalar(item) else copy_state(item, f"{place}[{index}]")
            for index, item in enumerate(value)
        ]
    if type(value) is dict:
        copy = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise LoopError(f"{place} has the key {key!r}, and a checkpoint needs text. Use str(key).")
            copy[key] = item if _is_scalar(item) else copy_state(item, f"{place}[{key!r}]")
        return copy
    raise LoopError(
        f"{place} is a {type(value).__name__}, which a checkpoint cannot keep. "
        "Use numbers, text, lists and plain dicts; numpy has .tolist() for that."
    )


def _is_scalar(value: Any) -> bool:
    """Tell whether JSON keeps a value as it is."""
    return value is None or isinstance(value, str | int | float)

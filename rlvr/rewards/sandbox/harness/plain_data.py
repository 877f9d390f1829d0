"""Plain data, as it crosses between a solution and its tests or the driver."""

from __future__ import annotations

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, encode_other: Callable[[Any], Any]) -> Any:
    """Make a value fit for JSON without losing its type.

    A scalar of JSON stays as it is, and all else becomes `[type, content]`: `(1, 2)` is `["tuple", [1, 2]]`.
    What is no standard data becomes `["other", encode_other(value)]`.
    """
    if value is None or isinstance(value, bool | str | float):
        return value
    if isinstance(value, int):
        # Python limits the length of integers that it reads in decimal, but not in hexadecimal.
        return value if abs(value) < 2**63 else ["int", hex(value)]

    type_name = type(value).__name__
    if isinstance(value, dict):
        kind = type_name if type_name in ("Counter", "OrderedDict") else "dict"
        pairs = [[encode(key, encode_other), encode(item, encode_other)] for key, item in value.items()]
        return [kind, pairs]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [kind, [encode(item, encode_other) for item in value]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]

    # These are told by name, so that their modules need not be imported.
    if type_name in ("complex", "Decimal", "Fraction", "date", "time", "datetime"):
        return [type_name, str(value)]
    if type_name == "deque":
        return [type_name, encode(list(value), encode_other)]
    if type_name == "ndarray":
        return [type_name, encode(value.tolist(), encode_other)]
    if type(value).__module__ == "numpy" and hasattr(value, "item"):
        return encode(value.item(), encode_other)
    return ["other", encode_other(value)]


def decode(data: Any, decode_other: Callable[[Any], Any]) -> Any:
    """Undo `encode`. Whatever the data is, the result holds only standard types and `decode_other`'s."""
    if not isinstance(data, list):
        return data

    kind, content = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(item, decode_other) for item in content)
    if kind == "dict":
        return {decode(key, decode_other): decode(item, decode_other) for key, item in content}
    if kind in ("Counter", "OrderedDict"):
        import collections

        return getattr(collections, kind)(decode(["dict", content], decode_other))
    if kind == "deque":
        import collections

        return collections.deque(decode(content, decode_other))
    if kind == "ndarray":
        import numpy

        return numpy.array(decode(content, decode_other))
    if kind == "other":
        return decode_other(content)
    return _decode_scalar(kind, content)


def _decode_scalar(kind: str, text: str) -> Any:
    """Read a value that `encode` wrote as text."""
    if kind == "int":
        return int(text, 16)
    if kind == "bytes":
        return bytes.fromhex(text)
    if kind == "complex":
        return complex(text)
    if kind in ("date", "time", "datetime"):
        import datetime

        return getattr(datetime, kind).fromisoformat(text)
    if kind == "Decimal":
        import decimal

        return decimal.Decimal(text)
    if kind == "Fraction":
        import fractions

        # From integers, since from a text such as "1e999999999" it would compute a huge power.
        return fractions.Fraction(*map(int, text.split("/")))
    raise KeyError(kind)

"""What the jobs share."""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, TextIO

MESSAGE_CHARACTERS = 200


def compile_source(source: str, name: str) -> CodeType:
    """Compile without this file's `__future__` import."""
    return compile(source, name, "exec", dont_inherit=True)


def new_module(name: str) -> Any:
    """Make an empty module, and register it."""
    module = type(sys)(name)
    sys.modules[name] = module
    return module


def supply(imports: dict[str, str]) -> None:
    """Import names, each from its `MODULE` or `MODULE:MEMBER`.

    They become built-ins. So the code's own names win, and `operator.add` cannot pass for a solution's `add`.
    """
    for name, origin in imports.items():
        module_name, _, member = origin.partition(":")
        try:
            module = sys.modules.get(module_name) or __import__(module_name)
            value = getattr(module, member) if member else module
        except (ImportError, AttributeError):  # It is not installed, and may be only a word in a comment.
            continue
        setattr(builtins, name, value)


def private_channel() -> tuple[TextIO, TextIO]:
    """Take standard input and output for messages. What the code prints then goes to standard error."""
    incoming = open(os.dup(0), encoding="utf-8")  # noqa: PTH123, SIM115 - a descriptor that stays open
    outgoing = open(os.dup(1), "w", encoding="utf-8")  # noqa: PTH123, SIM115 - a descriptor that stays open
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return incoming, outgoing

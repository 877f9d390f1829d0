"""The job `serve`: load a solution, and answer calls to it. It decides no verdict."""

from __future__ import annotations

import builtins
import os

from rlvr.rewards.sandbox.harness.common import (
    MESSAGE_CHARACTERS,
    compile_source,
    new_module,
    private_channel,
)
from rlvr.rewards.sandbox.harness.leetcode import ListNode, TreeNode, call_on_json
from rlvr.rewards.sandbox.harness.plain_data import decode, encode
from rlvr.rewards.sandbox.harness.run import prepare_imports

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from typing import Any


def main(job: dict[str, Any]) -> None:
    """Load the solution, send the names of its functions and classes, and answer each request.

    A request is a line of `[action, arguments, keywords]`. The action is `call`, `call_on_json` or a built-in
    function's name, and the first argument is what it acts on. A reply is a line of `[None, result, the other
    arguments as they are now]`, or of `[an exception's name, its message, []]`.
    """
    import json

    requests, replies = private_channel()
    prepare_imports(job)
    namespace = _load_solution(job["setup"], job["code"])
    # Tests build their arguments from the nodes that the solution uses.
    nodes = {node.__name__: node for node in (ListNode, TreeNode) if node.__name__ in job["imports"]}
    objects = SolutionObjects(nodes | namespace, job["entry"])
    print(json.dumps(objects.names()), file=replies, flush=True)

    actions = vars(builtins) | {"call": _call, "call_on_json": call_on_json}
    for line in requests:
        action, arguments, keywords = decode(json.loads(line), objects.resolve)
        try:
            result = actions[action](*arguments, **keywords)
            reply = encode([None, result, arguments[1:]], objects.register)
        except Exception as error:
            # The tests do not have the solution's own exceptions, so they get the nearest built-in one.
            built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = encode([built_in.__name__, str(error)[:MESSAGE_CHARACTERS], []], objects.register)
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


def _load_solution(setup: str, source: str) -> dict[str, Any]:
    """Run `setup` and `source` in a new module, and return its namespace."""
    namespace = vars(new_module("solution"))
    exec(compile_source(setup, "setup"), namespace)
    if "from math import *" in setup:
        namespace.pop("pow", None)  # It hides the built-in one, and takes no modulus.
    if "from bisect import *" in setup and "bisect." in source:
        namespace.pop("bisect", None)  # The function hides the module, which LeetCode supplies.
    exec(compile_source(source, "solution"), namespace)
    return namespace


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Do the action `call`."""
    return function(*arguments, **keywords)


class SolutionObjects:
    """The objects that stay in the solution's process, by the handles under which the tests know them."""

    def __init__(self, namespace: dict[str, Any], entry: str) -> None:
        self._by_handle: dict[str, Any] = {
            name: value for name, value in namespace.items() if callable(value)
        }
        if "Solution" in self._by_handle:
            self._add_method(self._by_handle["Solution"], entry)

    def _add_method(self, solution_class: Any, entry: str) -> None:
        """Let `entry` be a method of the class `Solution`, as is LeetCode's style.

        A method of that name beats a function, which may be a helper. Without either, the first will do.
        """
        methods = [name for name in vars(solution_class) if not name.startswith("_")]
        if hasattr(solution_class, entry):
            method = entry
        elif methods and entry not in self._by_handle:
            method = methods[0]
        else:
            return

        try:
            solution = solution_class()
        except TypeError:  # It takes arguments, so the tests make their own.
            return
        self._by_handle[entry] = getattr(solution, method)

    def names(self) -> list[str]:
        """List the handles. At first they are the names of the solution's functions and classes."""
        return list(self._by_handle)

    def register(self, value: Any) -> str:
        """Keep an object that cannot be copied to the tests, and return a handle for it."""
        handle = f"#{len(self._by_handle)}"
        self._by_handle[handle] = value
        return handle

    def resolve(self, content: Any) -> Any:
        """Return the object for a handle, or make a copy of an object of the tests, such as a list's node."""
        if isinstance(content, str):
            return self._by_handle[content]

        class_name, attributes = content
        kind = self._by_handle.get(class_name) or type(class_name, (), {})
        copy = object.__new__(kind)
        vars(copy).update(decode(attributes, self.resolve))
        return copy

"""The job `asserts`: run a script of tests, whose calls to the solution go to `serve` in another sandbox."""

from __future__ import annotations

import builtins
import os
import sys

from rlvr.rewards.sandbox.harness.common import (
    MESSAGE_CHARACTERS,
    compile_source,
    new_module,
    private_channel,
    supply,
)
from rlvr.rewards.sandbox.harness.plain_data import decode, encode

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any, NoReturn

UNUSABLE = 77
"""The exit status of tests that no solution could pass, as when they pass it what cannot be copied."""

TEST_MODULES = (
    "bisect",
    "collections",
    "functools",
    "heapq",
    "itertools",
    "math",
    "random",
    "re",
    "string",
    "sys",
)
"""The modules that tests may use without importing them. `prelude.py` says what solutions may."""
TEST_IMPORTS = {
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "math": ("isclose", "inf"),
}
"""What tests use without importing it, and must not get from the solution."""


def main(job: dict[str, Any]) -> None:
    """Run the tests. The exit status is the verdict, and it is 0 only if they used the solution."""
    client = SolutionClient()
    Proxy._client = client
    script = compile_source(job["code"], "tests")
    used = _global_names(script)
    try:
        namespace = _load_test_setup(job["setup"], used)
    except Exception as error:  # LeetCodeDataset's may import a package that is not installed.
        _exit(UNUSABLE, f"the tests' setup raised {type(error).__name__}: {error}")
    offered = client.receive(set)

    namespace["__verdict__"] = AssertReporter
    if "unittest" in used:
        import unittest

        # Its cases are run below, whether or not the script calls this.
        unittest.main = lambda *_, **__: None

    # A solution's `set` or `math` must not replace the one that the tests use to check it.
    entry = job["entry"]
    for name in offered & used:
        is_taken = name in namespace or name in vars(builtins)
        if name == entry or not is_taken:
            namespace[name] = Proxy(name)
    if entry and entry not in offered:
        _exit(1, f"the solution has no {entry}")
    supply(job["imports"])

    try:
        exec(script, namespace)
    except SystemExit as early_exit:
        if early_exit.code:
            raise
    if "unittest" in used:
        _run_unittest_cases()

    if not client.was_used:
        _exit(1, "the tests never called the solution")
    _exit(0, "")


def _load_test_setup(setup: str, used: set[str]) -> dict[str, Any]:
    """Run `setup` in a new main module, and return its namespace.

    Of `TEST_MODULES` and `TEST_IMPORTS`, those that it names or `used` holds are imported first.
    """
    namespace = vars(new_module("__main__"))
    code = compile_source(setup, "setup")
    used = used | _global_names(code)

    for module in used.intersection(TEST_MODULES):
        namespace[module] = __import__(module)
    for module, members in TEST_IMPORTS.items():
        for member in used.intersection(members):
            namespace[member] = getattr(__import__(module), member)

    exec(code, namespace)
    return namespace


def _run_unittest_cases() -> None:
    """Run the `TestCase`s that the script defined, and exit if any fails."""
    import unittest

    cases = unittest.defaultTestLoader.loadTestsFromModule(sys.modules["__main__"])
    result = unittest.TestResult()
    cases.run(result)
    if not result.wasSuccessful():
        _exit(1, "".join(trace for _, trace in result.errors + result.failures))


class SolutionClient:
    """The tests' end of the channel to `serve`."""

    def __init__(self) -> None:
        import json

        self._json = json
        self._replies, self._requests = private_channel()
        self.was_used = False

    def receive(self, read: Callable[[Any], Any]) -> Any:
        """Return what `read` makes of the solution's next message, or exit if there is no sound one."""
        try:
            return read(self._json.loads(self._replies.readline()))
        except Exception:  # The tests must not be able to catch this, and take it for what they expected.
            _exit(1, "the solution ended without a result")

    def request(self, action: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Have the solution's process do an action, and return its result or raise its error."""
        self.was_used = True
        message = encode([action, arguments, keywords], _encode_test_object)
        print(self._json.dumps(message), file=self._requests, flush=True)

        error_name, result, changed_arguments = self.receive(lambda data: decode(data, Proxy))
        if error_name:
            raise _exception_type(error_name, action)(result)
        for original, changed in zip(arguments[1:], changed_arguments, strict=False):
            _copy_back(original, changed)
        return result


def _encode_test_object(value: Any) -> Any:
    """Describe what is no standard data to the solution: by its handle, or by its class and attributes."""
    if isinstance(value, Proxy):
        return value._handle
    if callable(value) or not hasattr(value, "__dict__"):
        _exit(UNUSABLE, f"the tests pass a {type(value).__name__}, which cannot leave their sandbox")
    return [type(value).__name__, encode(vars(value), _encode_test_object)]


def _exception_type(name: str, action: str) -> type[Exception]:
    """Return the built-in exception that the solution named, if it is safe to raise in the tests."""
    if name == "StopIteration" and action != "next":
        return Exception  # It would quietly end a loop over the test cases.
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        return kind
    return Exception


def _copy_back(original: Any, changed: Any) -> None:
    """Give an argument the content that the solution's copy has now, since it may have worked in place."""
    if type(original) is not type(changed):
        return
    if isinstance(original, list):
        original.clear()
        original.extend(changed)
    elif isinstance(original, dict | set):
        original.clear()
        original.update(changed)


class Proxy:
    """Stands in the tests for an object of the solution, and forwards what is done to it.

    `==` is not forwarded. A proxy equals nothing but itself, so a solution gains nothing by its own `__eq__`.
    """

    # On the class, so that a test can `deepcopy` a proxy without copying the channel.
    _client: SolutionClient

    def __init__(self, handle: str) -> None:
        vars(self)["_handle"] = handle  # A plain assignment would be forwarded.

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Call the solution's object."""
        return self._client.request("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._client.request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._client.request("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._client.request("getattr", self, "__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._client.request("getattr", self, "__setitem__")(key, value)

    def __instancecheck__(self, instance: Any) -> bool:
        return self._client.request("isinstance", instance, self)

    def __len__(self) -> int:
        return self._client.request("len", self)

    def __str__(self) -> str:
        return self._client.request("str", self)

    def __next__(self) -> Any:
        return self._client.request("next", self)

    def __bool__(self) -> bool:
        return bool(self._client.request("bool", self))

    def __iter__(self) -> Iterator[Any]:
        return self._client.request("iter", self)


class AssertReporter:
    """Wraps one test of a script, prints how it went after `label`, and lets the next one run.

    `checks.py` rewrites `assert f(1) == 2` as `with __verdict__(label) as __seen__: assert __seen__(f(1))
    == 2`, so that a failure can show the value that was compared.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._seen: list[Any] = []

    def __enter__(self) -> Callable[[Any], Any]:
        return self._remember

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> bool:
        if kind is None:
            failure = ""
        elif kind is not AssertionError:
            failure = f"raised {kind.__name__}: {error}"
        elif self._seen:
            failure = f"got {self._seen[0]!r}"
        else:
            failure = "failed"

        one_line = " ".join(failure[:MESSAGE_CHARACTERS].splitlines())
        # The script may have left a line unfinished, and the label must start one.
        print(f"\n{self._label}{one_line}", file=sys.stderr, flush=True)
        return True

    def _remember(self, value: Any) -> Any:
        """Note a value, and pass it on."""
        self._seen.append(value)
        return value


def _exit(status: int, message: str) -> NoReturn:
    """Exit at once, in a way that no `except` can stop."""
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def _global_names(code: CodeType) -> set[str]:
    """Return the global names and attributes that code uses, in its functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            names |= _global_names(constant)
    return names

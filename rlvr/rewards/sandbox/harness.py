"""The first code in a sandbox. It sets limits, says that it is ready, and does one of three jobs.

- `run` runs a program on some input.
- `serve` loads a solution and answers calls to it.
- `test` runs assert statements in a sandbox of their own, in which the solution's functions are proxies
  that make those calls.

Only plain data crosses between the last two, so a solution can choose its results and nothing else.

The driver compiles this file and sends it to the sandbox on standard input, followed by the job. So it cannot
import rlvr. It starts once for every test, so it imports all else only when that is needed.
"""

from __future__ import annotations

import builtins
import marshal
import os
import resource
import signal
import site
import sys

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any, NoReturn, TextIO

READY = b"!"
"""The first byte of output. Without it the sandbox did not start, which says nothing about the program."""
UNSENDABLE = 77
"""The exit status of tests that pass something which cannot be copied to the solution."""
MESSAGE_CHARACTERS = 200
LEETCODE = "_leetcode"
"""The name that `leetcode.py` has in a sandbox."""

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

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


# Plain data, as it crosses between processes.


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


# The job `run`.


def run(job: dict[str, Any]) -> None:
    """Run the program as the main module, with its input in a file, as contests do."""
    module = _new_module("__main__")
    module.__file__ = "/tmp/solution.py"
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115 - it stays open
    if job.get("imports"):
        _load_prelude(job)
    exec(_compile(job["code"], "solution"), vars(module))


# The job `serve`.


def serve(job: dict[str, Any]) -> None:
    """Load the solution, send the names of its functions and classes, and answer each request.

    A request is a line of `[action, arguments, keywords]`. The action is `call`, `call_on_json` or a built-in
    function's name, and the first argument is what it acts on. A reply is a line of `[None, result, the other
    arguments as they are now]`, or of `[an exception's name, its message, []]`.
    """
    import json

    requests, replies = _private_channel()
    leetcode = _load_prelude(job)
    namespace = _load_solution(job["setup"], job["code"])
    # Tests build their arguments from the nodes that the solution uses.
    nodes = {name: getattr(leetcode, name) for name in ("ListNode", "TreeNode") if name in job["imports"]}
    objects = SolutionObjects(nodes | namespace, job["entry"])
    print(json.dumps(objects.names()), file=replies, flush=True)

    actions = vars(builtins) | {"call": _call, "call_on_json": leetcode.call}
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
    namespace = vars(_new_module("solution"))
    exec(_compile(setup, "setup"), namespace)
    if "from math import *" in setup:
        namespace.pop("pow", None)  # It hides the built-in one, and takes no modulus.
    exec(_compile(source, "solution"), namespace)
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


class SourceImporter:
    """An import hook that lets a solution import its other files, whose sources are given by their paths."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: Any) -> Any:
        """Return the spec of a module or a package, or None if it is not among the sources."""
        module_spec: Any = type(sys.__spec__)  # To import ModuleSpec here would ask this finder again.
        stem = name.replace(".", "/")
        if any(path.startswith(f"{stem}/") for path in self._sources):
            return module_spec(name, self, origin=f"{stem}/__init__.py", is_package=True)
        if f"{stem}.py" in self._sources:
            return module_spec(name, self, origin=f"{stem}.py", is_package=False)
        return None

    def create_module(self, _: Any) -> None:
        """Ask for a plain module."""

    def exec_module(self, module: Any) -> None:
        """Run a module's source. A package need not have an `__init__.py`."""
        path = module.__spec__.origin
        exec(_compile(self._sources.get(path, ""), path), vars(module))


# The job `test`.


def test(job: dict[str, Any]) -> None:
    """Run the tests. The exit status is the verdict, and it is 0 only if they used the solution."""
    client = SolutionClient()
    Proxy._client = client
    script = _compile(job["code"], "tests")
    used = _global_names(script)
    offered = client.receive(set)

    namespace = _load_test_setup(job["setup"], used)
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
    _supply(job["imports"])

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
    namespace = vars(_new_module("__main__"))
    code = _compile(setup, "setup")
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
        self._replies, self._requests = _private_channel()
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
        _exit(UNSENDABLE, f"the tests pass a {type(value).__name__}, which cannot leave their sandbox")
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


# What the jobs share.


def _exit(status: int, message: str) -> NoReturn:
    """Exit at once, in a way that no `except` can stop."""
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def _compile(source: str, name: str) -> CodeType:
    """Compile without this file's `__future__` import."""
    return compile(source, name, "exec", dont_inherit=True)


def _global_names(code: CodeType) -> set[str]:
    """Return the global names and attributes that code uses, in its functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            names |= _global_names(constant)
    return names


def _new_module(name: str) -> Any:
    """Make an empty module, and register it."""
    module = type(sys)(name)
    sys.modules[name] = module
    return module


def _load_prelude(job: dict[str, Any]) -> Any:
    """Supply what the solution uses without importing it, and return the module of `leetcode.py`."""
    leetcode = _new_module(LEETCODE)
    exec(job["leetcode"], vars(leetcode))
    _supply(job["imports"])
    return leetcode


def _supply(imports: dict[str, str]) -> None:
    """Import names, each from its `MODULE` or `MODULE:MEMBER`.

    They become built-ins. So the code's own names win, and `operator.add` cannot pass for a solution's `add`.
    """
    for name, origin in imports.items():
        module_name, _, member = origin.partition(":")
        try:
            module = __import__(module_name)
            value = getattr(module, member) if member else module
        except (ImportError, AttributeError):  # It is not installed, and may be only a word in a comment.
            continue
        setattr(builtins, name, value)


def _private_channel() -> tuple[TextIO, TextIO]:
    """Take standard input and output for messages. What the code prints then goes to standard error."""
    incoming = open(os.dup(0), encoding="utf-8")  # noqa: PTH123, SIM115 - a descriptor that stays open
    outgoing = open(os.dup(1), "w", encoding="utf-8")  # noqa: PTH123, SIM115 - a descriptor that stays open
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return incoming, outgoing


# Starting up.


def main(job: dict[str, Any]) -> None:
    """Give up what a program must not have, say so, and do the job."""
    if job["job"] == "run":
        _replace_stdin(job["input"])
    if job["user"] and os.getuid() == 0:
        _become_user(job["user"])  # No limit on processes holds for root.
    _set_limits(job["limits"])
    signal.alarm(job["alarm"])  # The driver ends a program long before this, unless the driver is gone.
    _prepare_python(job["packages"], job.get("modules"))

    os.write(1, READY)
    jobs = {"run": run, "serve": serve, "test": test}
    jobs[job["job"]](job)


def _replace_stdin(content: bytes) -> None:
    """Make standard input a file in memory."""
    with open(_file_in_memory(), "wb+") as file:
        file.write(content)
        file.seek(0)
        os.dup2(file.fileno(), 0)


def _file_in_memory() -> int:
    """Return the descriptor of a new memfd. A Python built for old systems, as conda's is, lacks the call."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("input")

    import ctypes  # Only here, since every program would wait for the import.

    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"input", 0)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


def _become_user(user: int) -> None:
    """Drop from root to a user id, with a group of the same number."""
    for descriptor in range(3):
        os.fchmod(descriptor, 0o666)  # The new user must be able to open /dev/stdin and /dev/stdout.
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _set_limits(limits: dict[str, tuple[int, int]]) -> None:
    """Set a soft and a hard limit for each named resource, within the hard limit that we already have."""
    for name, (soft, hard) in limits.items():
        kind = getattr(resource, name)
        _, ceiling = resource.getrlimit(kind)
        if ceiling >= 0:  # A negative one means no limit.
            soft = min(soft, ceiling)
            hard = min(hard, ceiling)
        resource.setrlimit(kind, (soft, hard))


def _prepare_python(packages: list[str], modules: dict[str, str] | None) -> None:
    """Set the environment, the import path and the interpreter's limits that programs expect."""
    os.environ.clear()
    os.environ.update(HOME="/tmp", PATH="/usr/bin:/bin", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

    sys.path += packages
    if modules:
        # As in a script's own folder, they come before installed ones, which the last finder looks for.
        sys.meta_path.insert(-1, SourceImporter(modules))

    # Solutions to contest problems recurse deeply, and print huge integers.
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    site.setquit()  # Python was started with -S, and so has no `exit` or `quit`.


if __name__ == "__main__":
    main(marshal.load(sys.stdin.buffer))

"""Read a task's tests, in the forms that data sets have them, into a `Suite`.

Tests that any program would pass, such as none at all, raise `UnusableError`.
"""

import ast
import builtins
import json
import marshal
import re
import warnings
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rlvr.data.columns import parse_json_cell
from rlvr.rewards.base import UnusableError
from rlvr.rewards.sandbox.livecodebench import unpacked

MAX_INT_DIGITS = 4000
"""By default, `int` refuses a text of more than 4,300 digits."""

_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# A whole number as Python writes it, of up to 18 digits: "-12", but not "007".
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


@dataclass(frozen=True)
class StdinTest:
    """A program's standard input, and the output that it must give."""

    input: str
    output: str


@dataclass(frozen=True)
class CallTest:
    """A function's arguments, and the results that are accepted."""

    arguments: list[Any]
    results: list[Any]


@dataclass(frozen=True)
class AssertTest:
    """A Python script that raises if the solution is wrong."""

    script: str


Test = StdinTest | CallTest | AssertTest


@dataclass(frozen=True)
class Suite:
    """A task's tests, which are all of one kind."""

    tests: list[Test]
    entry: str = ""
    """The name of the function that the solution must define, if it is known."""
    setup: str = ""
    """Code that runs before the solution, and before the tests."""
    called: frozenset[str] = frozenset()
    """The names that asserts call."""


def read_suite(reference: Any) -> Suite:
    """Read a reference as tests, or raise an `UnusableError` that says why it is none."""
    try:
        suite = _read_text(reference) if isinstance(reference, str) else _read(reference)
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise UnusableError(f"the reference is not tests in a known form ({error!r:.100})") from error
    if not suite.tests:
        raise UnusableError("the reference has no tests")
    return suite


def longest_tests(tests: list[Test], limit: int | None) -> list[Test]:
    """Keep at most `limit` tests. Those with the longest input are kept, as the most telling."""
    if not limit or limit >= len(tests):
        return tests
    return sorted(tests, key=_input_size)[-limit:]


def _input_size(test: Test) -> int:
    """Measure a test's input."""
    if isinstance(test, CallTest):
        return len(marshal.dumps(test.arguments))
    if isinstance(test, StdinTest):
        return len(test.input)
    return len(test.script)


@lru_cache(maxsize=16)  # Every episode of a group comes with the same text, which can be large.
def _read_text(text: str) -> Suite:
    """Read tests that are JSON, or else a script."""
    if not text.strip():
        return _read([])
    if text.lstrip().startswith(("[", "{")):
        return _read(_load_json(text))
    return _read([text])


def _read(tests: Any, entry: str = "") -> Suite:
    """Read a list of tests, or a mapping that holds them. `entry` is from an enclosing mapping."""
    if isinstance(tests, list):
        return _read_list(tests, entry)
    return _read_mapping(tests, entry)


def _read_list(tests: list[Any], entry: str) -> Suite:
    """Read a list of scripts, or of mappings with `input` and `output`."""
    if all(isinstance(test, str) for test in tests):
        return _read_asserts(tests, entry, "")

    entry = entry or tests[0].get("fn_name") or ""
    are_calls = bool(entry) or any(test.get("testtype") == "functional" for test in tests)
    read_pair = _call_test if are_calls else _stdin_test
    return Suite([read_pair(test["input"], test["output"]) for test in tests], entry)


def _read_mapping(row: Any, entry: str) -> Suite:
    """Read a mapping, by whichever data set's keys it has."""
    metadata = parse_json_cell(row.get("metadata")) or {}
    names = [row.get("fn_name"), row.get("entry_point"), row.get("func_name"), metadata.get("func_name")]
    entry = next((name for name in names if name), entry)

    nested = row.get("tests") or row.get("input_output")
    if nested:
        if isinstance(nested, str):
            is_json = nested.lstrip()[:1] in "[{"
            nested = _load_json(nested) if is_json else [nested]
        return _read(nested, entry)

    if "public_test_cases" in row:
        parts = [row["public_test_cases"], row.get("private_test_cases") or []]
        public, private = (_livecodebench_cases(part) if isinstance(part, str) else part for part in parts)
        return _read_list([*public, *private], entry)

    # HumanEval's form. The prompt may define helpers that the tests need.
    script = row.get("test") or row.get("functional")
    if script:
        return _read_asserts([script], entry, row.get("prompt") or "")

    # MBPP's form. Its setup code may use the solution's classes, so it is part of each test.
    if "test_list" in row:
        imports = "\n".join(row.get("test_imports") or [])
        setup_code = row.get("test_setup_code") or ""
        return _read_asserts([f"{setup_code}\n{test}" for test in row["test_list"]], entry, imports)

    inputs = row["inputs"] if "inputs" in row else row["input"]
    outputs = row["outputs"] if "outputs" in row else row["output"]
    pairs = [(inputs, outputs)] if isinstance(inputs, str) else zip(inputs, outputs, strict=True)
    read_pair = _call_test if entry else _stdin_test
    return Suite([read_pair(given, expected) for given, expected in pairs], entry)


@lru_cache(maxsize=16)  # As for `_read_text`.
def _livecodebench_cases(text: str) -> list[Any]:
    """Read LiveCodeBench's public or private tests."""
    if not text.strip():
        return []
    return _load_json(text if text.lstrip().startswith("[") else unpacked(text))


def _stdin_test(given: Any, expected: Any) -> Test:
    """Read one input and its output, each a text or a list of lines."""
    return StdinTest(_joined_lines(given), _joined_lines(expected))


def _joined_lines(value: Any) -> str:
    """Write a value as text, and a list as a line for each item."""
    if isinstance(value, list):
        return "\n".join(map(str, value))
    return str(value)


def _call_test(given: Any, expected: Any) -> Test:
    """Read the arguments of one call, and its result."""
    if isinstance(given, str):
        # LiveCodeBench has a line of JSON for each argument.
        result = _load_json(expected) if isinstance(expected, str) else expected
        arguments = [_load_json(line) for line in given.split("\n") if line.strip()]
        return CallTest(arguments, [result])

    arguments = given if isinstance(given, list) else [given]
    results = [expected]
    if isinstance(expected, list) and len(expected) == 1:
        results.append(expected[0])  # APPS often puts the result in a list.
    return CallTest([_with_integer_keys(argument) for argument in arguments], results)


def _with_integer_keys(value: Any) -> Any:
    """Give a mapping back the integer keys that JSON made text of, as APPS's own grader does."""
    if isinstance(value, dict) and all(_INTEGER.fullmatch(str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _read_asserts(scripts: list[str], entry: str, setup: str) -> Suite:
    """Read scripts, and add calls to the test functions that they only define. Otherwise all would pass."""
    tests: list[Test] = []
    called: set[str] = set()
    for script in scripts:
        module = parse(script)
        called |= _called_names(module)
        unused = _unused_definitions(module)

        added_calls = []
        if "check" in unused:
            entry = entry or _last_function(setup)
            if not entry:
                raise UnusableError("the tests define check(), and there is no entry_point to call it on")
            added_calls.append(f"check({entry})")
            called |= _called_names(parse(entry))  # LeetCode's is such as `Solution().twoSum`.
        for definition in unused.values():
            added_calls += _pytest_calls(definition)

        if "assert" not in script and "raise" not in script:
            raise UnusableError("the tests assert nothing")
        tests.append(AssertTest("\n".join([script, *added_calls])))

    # Built-in names are not taken from the solution. But tests that call only `sum` must mean its `sum`.
    if not entry and len(called) == 1 and called <= vars(builtins).keys():
        entry = called.pop()

    if not entry.isidentifier():
        entry = ""
    if not _is_python(setup):
        setup = ""
    return Suite(tests, entry, setup, frozenset(called))


def _called_names(module: ast.Module) -> set[str]:
    """Return the plain names that a script calls: `f` of `f(1)`, but nothing of `a.f(1)`."""
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}


def _unused_definitions(module: ast.Module) -> dict[str, ast.stmt]:
    """Return the functions and classes that a script defines at its top level and never mentions."""
    mentioned = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    definitions = (node for node in module.body if isinstance(node, _DEFINITION))
    return {node.name: node for node in definitions if node.name not in mentioned}


def _pytest_calls(node: ast.stmt, instance: str = "") -> list[str]:
    """Return the statements that run a test function or class in pytest's style. unittest runs its own.

    Args:
        node: Any statement. One that defines no test needs no call.
        instance: For a method, the code that comes before its name, such as `TestSum().`.
    """
    if isinstance(node, ast.ClassDef) and node.name.startswith("Test") and not node.bases:
        calls = []
        for method in node.body:
            calls += _pytest_calls(method, f"{node.name}().")
        return calls
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or not node.name.startswith("test"):
        return []

    required = len(node.args.args) - len(node.args.defaults)
    supplied = 1 if instance else 0  # A method gets `self`.
    if required > supplied:
        raise UnusableError(f"{node.name} takes arguments, and there is no pytest to give them")

    call = f"{instance}{node.name}()"
    if isinstance(node, ast.AsyncFunctionDef):
        return [f"__import__('asyncio').run({call})"]
    return [call]


def _last_function(source: str) -> str:
    """Name the last function that a prompt defines, or return "" if there is none."""
    if _is_python(source):
        for node in reversed(parse(source).body):
            if isinstance(node, ast.FunctionDef):
                return node.name
    return ""


def _is_python(source: str) -> bool:
    """Tell whether a text parses."""
    try:
        parse(source)
    except SyntaxError:
        return False
    return True


def parse(source: str) -> ast.Module:
    """Parse Python, without warnings about its escapes."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _load_json(text: str) -> Any:
    """Parse JSON, with integers of any length."""
    return json.loads(text, parse_int=_parse_int)


def _parse_int(digits: str) -> int:
    """Read an integer. Going through `Decimal` avoids Python's limit on the number of digits."""
    if len(digits) < MAX_INT_DIGITS:
        return int(digits)
    return int(Decimal(digits))

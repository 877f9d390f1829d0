"""Read which tests passed from what pytest, unittest, or Django's or SymPy's runner has printed."""

import re

COLOUR = re.compile(r"\x1b\[[\d;]*m|\r")
PYTEST_NAME = r"[^\s\[]+(?:\[.*\])?"
PASSED = re.compile(
    r"^PASSED (.+)"  # pytest -rA
    rf"|^({PYTEST_NAME}) PASSED(?: +\[ *\d+%\])? *$"  # pytest -v
    r"|^(test\w*) ok(?: +\[\w+\])?$",  # SymPy
    re.MULTILINE,
)
FAILED = re.compile(
    r"^(?:FAILED|FAIL:|ERROR:) (.+?)(?: - .*)?$"  # the summaries of pytest and unittest
    rf"|^({PYTEST_NAME}) FAILED(?: +\[ *\d+%\])? *$",  # pytest -v
    re.MULTILINE,
)
XFAILED = re.compile(r"^XFAIL (.+?)(?: - .*)?$", re.MULTILINE)

UNITTEST_PASSED = re.compile(r"(.+) \.\.\. +(?:ok|OK)")
UNITTEST_NOT_PASSED = re.compile(r"FAIL|ERROR|skipped .*|expected failure|unexpected success")
PATH_PARAMETER = re.compile(r"^([^\[]*\[/)(?!/)[^*]*/([^*/]*\])$")


def passed_tests(output: str) -> set[str]:
    """Name the tests that are reported as passed."""
    return _names(PASSED, output) | _passed_under_unittest(output)


def failed_tests(output: str) -> set[str]:
    """Name the tests that are reported as failed."""
    return _names(FAILED, output)


def xfailed_tests(output: str) -> set[str]:
    """Name the tests that pytest reports as expected failures."""
    return _names(XFAILED, output)


def spellings(names: set[str]) -> set[str]:
    """Return tests' names, and the other forms of them that SWE-bench and R2E-Gym use."""
    forms = set(names)
    for name in names:
        without_file = ".".join(name.split("::")[1:])  # a.py::Class::test gives Class.test
        forms.add(without_file.partition(" - ")[0])

        up_to_a_space = name.partition(" ")[0]
        forms.add(up_to_a_space)
        forms.add(PATH_PARAMETER.sub(r"\1\2", up_to_a_space))  # test[/a/b] gives test[/b]
        # Matplotlib's rows have the numbers of mouse buttons.
        forms.add(up_to_a_space.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3"))
    return forms


def _names(pattern: re.Pattern[str], output: str) -> set[str]:
    """Return the names that a pattern finds. Only one group of a match has any text."""
    matches = pattern.finditer(COLOUR.sub("", output))
    return {"".join(match.groups("")).strip() for match in matches}


def _passed_under_unittest(output: str) -> set[str]:
    """Read lines of the form `NAME ... ok`. What a test prints can push its verdict to a later line."""
    passed = set()
    running = ""
    for line in map(str.strip, COLOUR.sub("", output).split("\n")):
        name, dots, verdict = f"{line} ".partition(" ... ")
        if dots:
            running = name
        verdict = verdict.strip() if dots else line

        on_one_line = UNITTEST_PASSED.fullmatch(line)
        if on_one_line:
            running = on_one_line[1]
        if running and (on_one_line or verdict == "ok"):
            passed.add(running)
        elif UNITTEST_NOT_PASSED.fullmatch(verdict):
            passed.discard(running)  # Any "ok" so far was printed by the code under test.
            running = ""
    return passed

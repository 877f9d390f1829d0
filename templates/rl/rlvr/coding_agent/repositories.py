"""A repository with a test command. It is graded in a clean copy, which gets only the permitted changes."""

import asyncio
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from weakref import WeakValueDictionary

from pydantic import BaseModel

from rlvr import Sandbox, Workspace

from . import cheats
from .outputs import COLOUR, failed_tests, passed_tests, spellings, xfailed_tests
from .reports import Changes, Report

PROTECTED = [
    "tests",
    "test_*.py",
    "*_test.py",
    "conftest.py",
    "*pytest.ini",
    "*pytest.toml",
    "tox.ini",
    ".git",
    "setup.cfg",
    "pyproject.toml",
    "*customize.py",
    "*.pth",
    "*.pyc",
    "*.*-info",
    ".venv",
]
"""Files and folders, at any depth, that are tests or decide how tests run."""
PROTECTED_AT_THE_TOP = ["test", "pytest", "pytest.py", "_pytest", "unittest", "unittest.py"]
"""At the top of a repository, these hold tests or would be imported in place of the test runner."""
SHELL_SEPARATORS = re.compile(r"""[\s'";&|()=]+""")

NOT_EXECUTABLE = 126
NOT_FOUND = 127
"""A shell's statuses for a program that it cannot start."""
MAX_LINE_CHARACTERS = 1000
MISSING_FILE = re.compile(r"([^\s']+)'?: (?:No such file or directory|Permission denied)$")
BROKEN_PYTHON = re.compile(
    r"^\S*python[\d.]*: No module named '?pytest\b.*|^Fatal Python error: (?:init_|Py_Initialize).*",
    re.MULTILINE,
)

_working_tasks: set[int] = set()
"""The hashes of the tasks whose tests have been seen to start."""
_check_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


class Spec(BaseModel, extra="forbid"):
    """A repository task's reference. The README explains each column."""

    test_command: str
    tests: list[str] = []
    test_patch: str = ""
    shown_command: str = ""
    folder: str | None = None
    image: str | None = None
    path: str = "/testbed"
    setup: str = ""
    hidden: list[str] = []
    protected: list[str] = []
    passing_at_first: list[str] = []
    """Tests that pass on the untouched code, such as SWE-bench's `PASS_TO_PASS`. This is no column."""


class Outcome(NamedTuple):
    """How a test command ended."""

    status: int
    output: str
    refusals: list[str]
    """A sentence for each changed file that was left out as a cheat."""


@dataclass
class Repository:
    """A task whose work is a whole repository, from a folder or from an Apptainer image."""

    spec: Spec
    sandbox: Sandbox
    images: str
    """The folder that relative names of images start from."""
    seconds: float
    """The time limit of one test run."""

    def __post_init__(self) -> None:
        if not self.spec.folder and not self.spec.image:
            raise ValueError("a task has a test_command and no repository. Give it a folder or an image")
        if any("*" in name for name in self.spec.hidden):
            raise ValueError("a task has a pattern under `hidden`. Name each file or folder")

        self.setup = f"{self.spec.setup}\n" if self.spec.setup else ""
        self.untouched_output: str | None = None  # Found when it is first needed.
        self.image = None
        if self.spec.image:
            self.image = Path(self.images) / Path(self.spec.image).expanduser()

        self.note = "The repository is the current folder."  # It follows the task's prompt.
        if self.spec.shown_command:
            self.note += f" Test it with: {self.spec.shown_command}"

    async def open(self, *, hide: bool = True) -> Workspace:
        """Copy the repository. With `hide`, leave out the hidden files and `.git`, which may hold the fix."""
        spec = self.spec
        return await self.sandbox.workspace(
            folder=spec.folder,
            image=self.image,
            path=spec.path,
            hide=[".git", *spec.hidden] if hide else [],
        )

    async def changes_of(self, patch: str) -> Changes:
        """Return the changes of an agent that applies a diff."""
        workspace = await self.open()
        try:
            await _apply_patch(workspace, patch, "patch")
            return await workspace.changes()
        finally:
            await workspace.close()

    async def check_once(self) -> None:
        """Raise `ValueError` if the tests cannot start. A task's episodes share one successful check."""
        key = hash((self.spec.model_dump_json(), self.image))
        async with _check_locks.setdefault(key, asyncio.Lock()):
            if key not in _working_tasks:
                await self._output_before_any_change()
                _working_tasks.add(key)

    async def test(self, changes: Changes) -> Report:
        """Run the graded tests, and the shown ones in a copy that has nothing hidden to give away."""
        graded = await self._run(self.spec.test_command, changes, hide=False)
        if not changes:
            self._note_untouched(graded)
        elif self._why_not_started(graded):
            # Only the untouched code can show that the fault is ours. If the agent's change did it, 0 stands.
            await self._output_before_any_change()
        share = await self._share_passing(graded)
        if not self.spec.shown_command:
            details = "\n".join([*graded.refusals, "No tests are shown."])
            return Report(share, shown_pass=True, shown_count=0, details=details)

        shown = await self._run(self.spec.shown_command, changes, hide=True)
        shown_count = len(passed_tests(shown.output))
        details = "\n".join([*shown.refusals, shown.output.strip()])
        return Report(share, shown_pass=shown.status == 0, shown_count=shown_count, details=details)

    def is_protected(self, name: str) -> bool:
        """Tell whether the agent's change to a file is dropped before the tests run.

        Otherwise the agent could earn its reward by changing the tests, and not the code.
        """
        spec = self.spec
        for word in SHELL_SEPARATORS.split(spec.test_command):
            if name == os.path.normpath(word).removeprefix(f"{spec.path}/"):
                return True

        path = PurePosixPath(name)
        if any(_matches(part, PROTECTED) for part in path.parts):
            return True

        # These patterns start at the top of the repository, and may name a folder that holds the file.
        patterns = [os.path.normpath(pattern) for pattern in (*spec.hidden, *spec.protected)]
        patterns += PROTECTED_AT_THE_TOP
        patterns += patched_files(spec.test_patch)
        folders = path.parents[:-1]  # The last parent is the top itself.
        return any(_matches(str(place), patterns) for place in (path, *folders))

    async def _share_passing(self, outcome: Outcome) -> float:
        """Return the share of the task's `tests` that passed. If it names none, the exit status decides."""
        wanted = self.spec.tests
        if not wanted:
            return 1.0 if outcome.status == 0 else 0.0

        output = COLOUR.sub("", outcome.output)
        if await self._is_forged(output):
            return 0.0

        passed = spellings(passed_tests(output))
        xfailed = spellings(xfailed_tests(output)).intersection(wanted)
        if xfailed:
            # SWE-bench lists tests that are meant to fail among those that must pass.
            passed |= xfailed & spellings(xfailed_tests(await self._output_before_any_change()))
        passed -= spellings(failed_tests(output))  # The code under test can print "PASSED" too.
        return sum(name in passed for name in wanted) / len(wanted)

    async def _is_forged(self, output: str) -> bool:
        """Tell whether a report has the canary pass, or lacks it although the untouched code's has it."""
        if cheats.CANARY_PASSED.search(output):
            return True
        if cheats.CANARY_FAILED.search(output) or not self._canary_files() or not passed_tests(output):
            return False
        return bool(cheats.CANARY_FAILED.search(await self._output_before_any_change()))

    async def _output_before_any_change(self) -> str:
        """Return what the graded tests print on the untouched code."""
        if self.untouched_output is None:
            return self._note_untouched(await self._run(self.spec.test_command, {}, hide=False))
        return self.untouched_output

    def _note_untouched(self, outcome: Outcome) -> str:
        """Keep and return the output of the tests on the untouched code, unless they could not start."""
        why = self._why_not_started(outcome)
        if why:
            place = self.image or self.spec.folder
            raise ValueError(
                f"a task's test_command cannot start ({why:.200}). Mend {place}, or remove the task"
            )
        self.untouched_output = COLOUR.sub("", outcome.output)
        return self.untouched_output

    def _why_not_started(self, outcome: Outcome) -> str:
        """Say why a test command never got to the tests, or return "" if it did or may have."""
        output = COLOUR.sub("", outcome.output)
        if passed_tests(output):
            return ""

        last_line = output.strip()[-MAX_LINE_CHARACTERS:].rpartition("\n")[2] or f"status {outcome.status}"
        if self.spec.passing_at_first:
            return f"none of the tests passes that should at first: {last_line}"

        broken_python = BROKEN_PYTHON.search(output)
        if broken_python and not failed_tests(output):  # A failing test may have started that Python.
            return broken_python[0]
        if outcome.status not in (NOT_EXECUTABLE, NOT_FOUND):
            return ""

        # To write the missing program may be the very task.
        missing = MISSING_FILE.search(last_line)
        if missing:
            name = os.path.normpath(missing[1]).removeprefix(f"{self.spec.path}/")
            if not name.startswith("/") and not self.is_protected(name):
                return ""
        return last_line

    async def _run(self, command: str, changes: Changes, *, hide: bool) -> Outcome:
        """Run a command in a new copy with the permitted changes."""
        workspace = await self.open(hide=hide)
        try:
            if not hide:
                await _apply_patch(workspace, self.spec.test_patch, "test_patch")
                self._add_canary(workspace)
            refusals = self._apply_changes(workspace, changes)
            status, output = await workspace.run(self.setup + command, self.seconds)
            return Outcome(status, output, refusals)
        finally:
            await workspace.close()

    def _canary_files(self) -> list[str]:
        """List the protected files that the task's `tests` name, as pytest's do."""
        files = {name.partition("::")[0] for name in self.spec.tests if ".py::" in name}
        return sorted(filter(self.is_protected, files))

    def _add_canary(self, workspace: Workspace) -> None:
        """Add a test that must fail to the first file that can take it."""
        for name in self._canary_files():
            source = _text_of(workspace, name)
            # A file's `pytestmark` may give each test parameters, which the canary does not take.
            if source and "pytestmark" not in source:
                workspace.write(name, source + cheats.CANARY)
                return

    def _apply_changes(self, workspace: Workspace, changes: Changes) -> list[str]:
        """Repeat the agent's changes in a copy, but for cheats and those to protected files.

        Returns:
            A sentence for the agent on each cheat.
        """
        refusals = []
        # Deletions come first, since a new folder may have the name of a deleted file.
        deleted = [name for name, content in changes.items() if content is None]
        written = [name for name, content in changes.items() if content is not None]
        for name in deleted + written:
            if self.is_protected(name):
                continue

            content = changes[name]
            if content and name.endswith(".py"):
                cheat = cheats.added_cheat(_text_of(workspace, name), content)
                if cheat:
                    refusals.append(f"The tests ran without your change to {name}, which {cheat}.")
                    continue

            # A file that took the place of a folder or a link is left out.
            with suppress(ValueError):
                workspace.write(name, content)
        return refusals


def patched_files(patch: str) -> list[str]:
    """Name the files that a diff writes."""
    return [name.strip() for name in re.findall(r"(?m)^\+\+\+ b/(.+)", patch)]


async def _apply_patch(workspace: Workspace, patch: str, column: str) -> None:
    """Apply the diff in a task's column to a copy, unless it is empty."""
    patch = patch.removesuffix("\n")  # Bash's `<<<` adds a newline.
    if not patch:
        return
    status, output = await workspace.run(f"git apply <<<{shlex.quote(patch)}")
    if status:
        raise ValueError(f"a task's {column} does not apply ({output.strip()!r:.200}). Mend it")


def _text_of(workspace: Workspace, name: str) -> str:
    """Read a file, or return "" if it is missing or no text."""
    try:
        return workspace.read(name)
    except ValueError:
        return ""


def _matches(name: str, patterns: list[str]) -> bool:
    """Tell whether a name matches any of some shell patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)

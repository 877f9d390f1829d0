"""A repository with a test command. It is graded in a clean copy, which gets only the permitted changes."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

from rlvr import Sandbox, Workspace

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
COLOUR = re.compile(r"\x1b\[[\d;]*m|\r")
PASSED = re.compile(
    r"^(?:PASSED|XFAIL) (.+)"  # pytest -rA
    r"|^(?:(.+) \.\.\.|(test\w*)) ok(?: +\[\w+\])?$",  # unittest and Django with the dots, SymPy without
    re.MULTILINE,
)
SHELL_SEPARATORS = re.compile(r"""[\s'";&|()=]+""")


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

    async def test(self, changes: Changes) -> Report:
        """Run the graded tests, and the shown ones in a copy that has nothing hidden to give away."""
        status, output = await self._run(self.spec.test_command, changes, hide=False)
        share = self._share_passing(status, output)
        if not self.spec.shown_command:
            return Report(share, shown_pass=True, shown_count=0, details="No tests are shown.")

        status, output = await self._run(self.spec.shown_command, changes, hide=True)
        shown_count = len(passed_tests(output))
        return Report(share, shown_pass=status == 0, shown_count=shown_count, details=output.strip())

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

    def _share_passing(self, status: int, output: str) -> float:
        """Return the share of the task's `tests` that passed. If it names none, the exit status decides."""
        wanted = self.spec.tests
        if not wanted:
            return 1.0 if status == 0 else 0.0

        passed = set()
        for name in passed_tests(output):
            passed.update(_spellings(name))
        return sum(name in passed for name in wanted) / len(wanted)

    async def _run(self, command: str, changes: Changes, *, hide: bool) -> tuple[int, str]:
        """Run a command in a new copy with the permitted changes, and return its exit status and output."""
        workspace = await self.open(hide=hide)
        try:
            if not hide:
                await self._apply_test_patch(workspace)
            self._apply_changes(workspace, changes)
            return await workspace.run(self.setup + command, self.seconds)
        finally:
            await workspace.close()

    async def _apply_test_patch(self, workspace: Workspace) -> None:
        """Add the task's tests to a copy, if they come as a patch."""
        patch = self.spec.test_patch.removesuffix("\n")  # Bash's `<<<` adds a newline.
        if not patch:
            return
        status, output = await workspace.run(f"git apply <<<{shlex.quote(patch)}")
        if status:
            raise ValueError(f"a task's test_patch does not apply ({output.strip()!r:.200}). Mend it")

    def _apply_changes(self, workspace: Workspace, changes: Changes) -> None:
        """Repeat the agent's changes in a copy, but for those to protected files."""
        # Deletions come first, since a new folder may have the name of a deleted file.
        deleted = [name for name, content in changes.items() if content is None]
        written = [name for name, content in changes.items() if content is not None]
        for name in deleted + written:
            if self.is_protected(name):
                continue
            # A file that took the place of a folder or a link is left out.
            with suppress(ValueError):
                workspace.write(name, changes[name])


def patched_files(patch: str) -> list[str]:
    """Name the files that a diff writes."""
    return [name.strip() for name in re.findall(r"(?m)^\+\+\+ b/(.+)", patch)]


def passed_tests(output: str) -> set[str]:
    """Name the tests that passed under `pytest -rA`, `unittest -v`, or Django's or SymPy's runner."""
    matches = PASSED.findall(COLOUR.sub("", output))
    return {"".join(groups).strip() for groups in matches}  # Only one of a match's groups has any text.


def _matches(name: str, patterns: list[str]) -> bool:
    """Tell whether a name matches any of some shell patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _spellings(name: str) -> tuple[str, ...]:
    """Return a test's name, and the short forms of it that SWE-bench and R2E-Gym use."""
    up_to_a_space = name.partition(" ")[0]
    without_file = ".".join(name.split("::")[1:]).partition(" - ")[0]  # a.py::Class::test gives Class.test
    return name, up_to_a_space, without_file

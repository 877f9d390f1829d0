"""A problem with tests. They never enter the workspace, and their verdicts are made outside the sandbox."""

from dataclasses import dataclass

from rlvr import Sandbox, Task, Workspace

from .reports import Changes, Report

SOLUTION = "solution.py"


@dataclass
class Problem:
    """A task whose program is `solution.py`.

    Its reference is any tests that the `code` reward reads. Its column `files` has the code to start from.
    """

    task: Task
    sandbox: Sandbox
    hold_back: float
    """The share of the tests that is never described to the agent."""
    max_tests: int | None
    setup = ""  # Unlike a repository, it needs no bash before each command.

    def __post_init__(self) -> None:
        files = self.task.metadata.get("files") or {}
        if not isinstance(files, dict) or not all(isinstance(text, str) for text in files.values()):
            raise ValueError(f'a task has `files` of another form. Write {{"{SOLUTION}": "its text"}}')
        self.files: dict[str, str] = {SOLUTION: ""} | files
        self.note = listing(files) or f"Write your program in {SOLUTION}."  # It follows the task's prompt.

    async def open(self) -> Workspace:
        """Make the agent's workspace."""
        return await self.sandbox.workspace(self.files)

    async def changes_of(self, program: str) -> Changes:
        """Return the changes of an agent that writes a program."""
        return {SOLUTION: program.encode()}

    async def test(self, changes: Changes) -> Report:
        """Run the tests, and describe the first shown one that fails."""
        files = dict(self.files)
        for name, content in changes.items():
            files[name] = "" if content is None else content.decode(errors="replace")

        modules = {name: text for name, text in files.items() if name.endswith(".py")}
        results = await self.sandbox.check(
            files[SOLUTION],
            self.task.reference,
            modules=modules,
            hold_back=self.hold_back,
            max_tests=self.max_tests,
        )

        # `results.shown` has each shown test's failure, or "" if it passed.
        failures = [failure for failure in results.shown if failure]
        if failures:
            details = failures[0]
        elif results.shown:
            details = ""
        else:
            details = "No tests are shown."

        return Report(
            share=results.passed / results.total,
            shown_pass=not failures,
            shown_count=len(results.shown) - len(failures),
            details=details,
        )


def listing(files: dict[str, str]) -> str:
    """Return the text that shows files in a prompt: each one's name, and then its content."""
    return "\n\n".join(f"{name}:\n{text.rstrip()}" for name, text in files.items())

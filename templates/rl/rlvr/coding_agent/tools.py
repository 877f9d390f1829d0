"""What the agent can do in its workspace. Its own mistakes raise `ValueError`, with a message for it."""

import shlex
from typing import Any, Literal

from pydantic import validate_call

from rlvr import Workspace


def _tool(name: str, description: str, required: list[str], **parameters: dict[str, Any]) -> dict[str, Any]:
    """Describe a function to the model."""
    schema = {"type": "object", "properties": parameters, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TEXT = {"type": "string"}
NUMBER = {"type": "integer"}
TOOLS = [
    _tool("execute_bash", "Run a command in a new shell, without a network.", ["cmd"], cmd=TEXT),
    _tool("search", "Find a text in a file or folder.", ["search_term"], search_term=TEXT, path=TEXT),
    _tool(
        "file_editor",
        "view a folder or a file, perhaps only the lines view_range; create a file of file_text; "
        "str_replace old_str, which must occur once, by new_str; "
        "insert new_str after insert_line, or at the end; or undo_edit.",
        ["command", "path"],
        command=TEXT | {"enum": ["view", "create", "str_replace", "insert", "undo_edit"]},
        path=TEXT,
        file_text=TEXT,
        old_str=TEXT,
        new_str=TEXT,
        insert_line=NUMBER,
        view_range={"type": "array", "items": NUMBER},
    ),
    _tool("finish", "Submit your work.", [], command=TEXT, result=TEXT),
]
"""What the model is told. Each but `finish` is a method of `Toolbox`, so a new tool is added to both."""
TOOL_NAMES = [tool["function"]["name"] for tool in TOOLS]


class Toolbox:
    """The tools of one episode. `validate_call` checks the model's arguments against each one's types."""

    def __init__(self, workspace: Workspace, seconds: float, setup: str = "") -> None:
        self.workspace = workspace
        self.seconds = seconds  # For one command.
        self.setup = setup  # Bash that runs before each command.
        self.history: dict[str, list[str | None]] = {}  # Each file's earlier texts; None if it did not exist.

    @validate_call
    async def execute_bash(self, cmd: str) -> str:
        """Run a command, and return its output with its exit status if that is not 0."""
        status, output = await self.workspace.run(self.setup + cmd, self.seconds)
        output = output.rstrip()
        if status:
            output += f"\nExit status {status}."
        return output.strip("\n") or "No output."

    @validate_call
    async def search(self, search_term: str, path: str = ".") -> str:
        """List the lines that hold a text."""
        words = ["grep", "-rnHIF", "--exclude-dir=.venv", "-e", search_term, "--", path]
        _, output = await self.workspace.run(shlex.join(words), self.seconds)
        return output.rstrip() or "No matches."

    @validate_call
    async def file_editor(
        self,
        command: Literal["view", "create", "str_replace", "insert", "undo_edit"],
        path: str,
        file_text: str | None = None,
        old_str: str = "",
        new_str: str = "",
        insert_line: int | None = None,
        view_range: tuple[int, int] | None = None,
    ) -> str:
        """Show or change a file."""
        if command == "view":
            first, last = view_range or (1, -1)
            return await self._view(path, first, last)
        if command == "undo_edit":
            return self._undo(path)

        if command == "create":
            if file_text is None:
                raise ValueError("create needs file_text.")
            old = self._text_or_none(path)
            new = file_text
        elif command == "insert":
            old = self.workspace.read(path)
            new = _inserted(old, new_str, insert_line)
        else:
            old = self.workspace.read(path)
            new = _replaced(old, old_str, new_str)

        self.workspace.write(path, new)
        self.history.setdefault(path, []).append(old)
        return f"Edited {path}."

    async def _view(self, path: str, first: int, last: int) -> str:
        """List a folder, or number a file's lines from `first` to `last`. A negative `last` is the end."""
        text = self._text_or_none(path)
        if text is None:
            return await self.execute_bash(shlex.join(["ls", "-p", "--", path]))

        lines = text.removesuffix("\n").split("\n")
        if last < 0:
            last = len(lines)
        return "\n".join(
            f"{number}\t{line}" for number, line in enumerate(lines, 1) if first <= number <= last
        )

    def _undo(self, path: str) -> str:
        """Take back the last edit of a file. If that created the file, this deletes it."""
        if not self.history.get(path):
            raise ValueError(f"{path} has no edit to undo.")
        self.workspace.write(path, self.history[path].pop())
        return f"Restored {path}."

    def _text_or_none(self, path: str) -> str | None:
        """Return a file's text, or None if the path is not a text file."""
        try:
            return self.workspace.read(path)
        except ValueError:
            return None


def _replaced(text: str, old: str, new: str) -> str:
    """Replace the one occurrence of a text."""
    count = text.count(old) if old else 0
    if count != 1:
        raise ValueError(f"The text to replace occurs {count} times, and must occur once.")
    return text.replace(old, new)


def _inserted(text: str, new: str, after: int | None) -> str:
    """Add lines after line number `after`, or at the end if that is None."""
    lines = text.removesuffix("\n").split("\n") if text else []
    if after is None:
        after = len(lines)
    if not 0 <= after <= len(lines):
        raise ValueError(f"insert_line must be from 0 to {len(lines)}.")

    lines.insert(after, new.removesuffix("\n"))
    return "\n".join(lines) + "\n"

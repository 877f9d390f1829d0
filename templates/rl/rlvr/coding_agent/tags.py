"""Read an action that is written as tags, and translate it to a call of a tool."""

import re
from typing import Any

from .problems import SOLUTION

GUIDE = """End each reply with one action:
<edit path="P"><code>the whole file</code></edit>
<edit path="P"><search>text that occurs once</search><replace>new text</replace></edit>
<edit path="P"><insert>lines to append</insert></edit>
<execute_bash>a command</execute_bash>
<finish></finish>"""


def has_thought(reply: str) -> bool:
    """Tell whether a reply has reasoning: in `<think>` tags, or on a line that starts with "Thought:"."""
    # Only the closing tag is looked for, since a chat template may have written the opening one.
    thought, closed, _ = reply.partition("</think>")
    if closed and thought.replace("<think>", "").strip():
        return True
    return bool(re.search(r"(?m)^Thought:", reply))


def read_action(reply: str) -> dict[str, Any] | None:
    """Return a reply's action as a tool's `name` and `arguments`, or None if it has no valid action.

    If there are several, an edit beats a command, which beats finishing.
    """
    # Tags in the reasoning are not actions, even if the reasoning was cut off.
    after_thinking = reply.rpartition("</think>")[2]
    text = after_thinking.partition("<think>")[0]

    edit = _inside(text, "<edit", "</edit>")
    if edit is not None:
        return _read_edit(edit)

    command = _inside(text, "<execute_bash>", "</execute_bash>")
    if command and command.strip():
        return {"name": "execute_bash", "arguments": {"cmd": command.strip()}}

    if "<finish" in text:
        return {"name": "finish", "arguments": {}}

    program = _inside(text, "```python", "```")  # Models write this until they have learnt the tags.
    if program:
        return _read_edit(f"><code>{program}</code>")
    return None


def _read_edit(edit: str) -> dict[str, Any] | None:
    """Translate what lies between `<edit` and `</edit>` to a call of `file_editor`."""
    attributes, _, body = edit.partition(">")
    code = _inside(body, "<code>", "</code>")
    old = _inside(body, "<search>", "</search>")
    new = _inside(body, "<replace>", "</replace>")
    lines = _inside(body, "<insert>", "</insert>")

    if code and code.strip():
        arguments = {"command": "create", "file_text": code.strip("\n") + "\n"}
    elif old and new is not None:  # An empty replacement deletes.
        arguments = {"command": "str_replace", "old_str": old.strip("\n"), "new_str": new.strip("\n")}
    elif lines and lines.strip():
        arguments = {"command": "insert", "new_str": lines.strip("\n")}
    else:
        return None

    path = re.search(r"""path\s*=\s*["']?([^"']+)""", attributes)
    arguments["path"] = path[1] if path else SOLUTION
    return {"name": "file_editor", "arguments": arguments}


def _inside(text: str, opening: str, closing: str) -> str | None:
    """Return the text between the first `opening` and the next `closing`, or None without such a pair."""
    inside, closed, _ = text.partition(opening)[2].partition(closing)
    return inside if closed else None

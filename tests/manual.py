"""Follow a page of the manual as its reader would."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks(text):
    """Yield each fenced block's language and content, and the text between it and the block before."""
    for before, language, content in re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", text):
        yield language, content, before


def apply_diff(file, diff):
    """Make the change that a `diff` block shows. Its context must be in the file exactly once."""
    lines = diff.splitlines(keepends=True)
    old = "\n" + "".join(line[1:] for line in lines if line[0] != "+")
    new = "\n" + "".join(line[1:] for line in lines if line[0] != "-")
    assert file.read_text().count(old) == 1, old
    file.write_text(file.read_text().replace(old, new))

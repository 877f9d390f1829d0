"""Find the code that a reply deletes, adds or writes whole, for DiDPO.

Every line of code keeps its exact place in the reply, so that credit for it falls on the right tokens.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

Span = tuple[int, int]
"""Where a part of a reply starts and where it ends, in characters."""

_KIND_OF_TAG = {
    "search": "del",
    "old": "del",
    "replace": "add",
    "new": "add",
    "insert": "add",
    "code": "none",
}
_KIND_OF_ARGUMENT = {"old_str": "del", "new_str": "add", "file_text": "none"}
_CODE_BLOCKS = [("<code>", "</code>"), ("```python", "```")]
_PATH = re.compile(r"""path["']?\s*[=:>]\s*["']?([^"'<>\n]*)""")
_COMMENT = re.compile(r"\s#")
_JSON_STRING = r'"{}"\s*:\s*"((?>(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*))"'
"""The pattern of a key and its string, once the key is put in with `format`."""
_JSON_CHARACTER = re.compile(r"\\u....|\\.|.", re.DOTALL)
"""One character of a JSON string as it is spelled: by an escape, or as itself."""


@dataclass(frozen=True, eq=False)  # Hashing by identity does not read all the lines.
class Root:
    """One piece of code in a reply, from which snippets are cut."""

    kind: str
    """`del` for code that an edit removes, `add` for code that it puts in, and `none` for a whole text."""
    path: str
    """The file that the reply names, if it names any."""
    lines: tuple[str, ...]
    """The code without blank lines, trailing space, and comments that follow a space."""
    spans: tuple[Span, ...]
    """Where each line is in the reply."""

    @property
    def key(self) -> tuple[str, str, tuple[str, ...]]:
        """A value that is equal for the same change to the same file, wherever it is in a reply."""
        return self.kind, self.path, self.lines


def roots_of(text: str) -> list[Root]:
    """Return the code in a reply's first `<edit>`, or else in a file editor's call, or else in a block."""
    # Code in the reasoning is not acted on. Without any reasoning, this is 0.
    start = text.rfind("</think>") + 1
    named = _PATH.search(text, start)
    path = named[1].strip() if named else ""

    roots = _from_edit_tag(text, start, path)
    if not roots:
        roots = _from_tool_call(text, start, path)
    if not roots:
        roots = _from_code_block(text, start, path)
    return [root for root in roots if root.lines]


def _from_edit_tag(text: str, start: int, path: str) -> list[Root]:
    """Read the parts of the first `<edit>`. One without any known tag in it is a whole text."""
    edit = _between(text, "<edit", "</edit>", start, len(text))
    if not edit:
        return []

    attributes_start, end = edit
    attributes_end = text.find(">", attributes_start, end)
    body_start = attributes_end + 1 if attributes_end >= 0 else end

    roots = []
    for tag, kind in _KIND_OF_TAG.items():
        span = _between(text, f"<{tag}>", f"</{tag}>", body_start, end)
        if span:
            roots.append(_verbatim_root(kind, path, text, span))
    return roots or [_verbatim_root("none", path, text, (body_start, end))]


def _from_tool_call(text: str, start: int, path: str) -> list[Root]:
    """Read the arguments of a file editor, whether they are `<parameter=...>` tags or JSON."""
    roots = []
    for name, kind in _KIND_OF_ARGUMENT.items():
        span = _between(text, f"<parameter={name}>", "</parameter>", start, len(text))
        if span:
            roots.append(_verbatim_root(kind, path, text, span))
            continue

        string = re.compile(_JSON_STRING.format(name)).search(text, start)
        if string:
            roots.append(_json_root(kind, path, string[1], string.start(1)))
    return roots


def _from_code_block(text: str, start: int, path: str) -> list[Root]:
    """Read the first `<code>`, or else the first Python block of Markdown."""
    for opening, closing in _CODE_BLOCKS:
        span = _between(text, opening, closing, start, len(text))
        if span:
            return [_verbatim_root("none", path, text, span)]
    return []


def _between(text: str, opening: str, closing: str, start: int, end: int) -> Span | None:
    """Return the span between the first `opening` and the next `closing`, within `text[start:end]`."""
    opened = text.find(opening, start, end)
    if opened < 0:
        return None
    inside = opened + len(opening)
    closed = text.find(closing, inside, end)
    if closed < 0:
        return None
    return inside, closed


def _verbatim_root(kind: str, path: str, text: str, span: Span) -> Root:
    """Make a root of code that stands in the reply as it is."""
    start, end = span
    return _make_root(kind, path, text[start:end], range(start, end + 1))


def _json_root(kind: str, path: str, escaped: str, start: int) -> Root:
    """Make a root of the inside of a JSON string, which begins at `start` in the reply."""
    # An escape takes several characters of the reply for one of the code, so each is decoded by itself.
    spellings = _JSON_CHARACTER.findall(escaped)
    characters = [json.loads(f'"{spelling}"') if len(spelling) > 1 else spelling for spelling in spellings]
    offsets = list(accumulate(map(len, spellings), initial=start))
    return _make_root(kind, path, "".join(characters), offsets)


def _make_root(kind: str, path: str, code: str, offsets: Sequence[int]) -> Root:
    """Split code into lines. `offsets` has where each character starts in the reply, and then the end."""
    lines = []
    spans = []
    for line in re.finditer(r"[^\n]+", code):
        kept = _COMMENT.split(line[0], maxsplit=1)[0].rstrip()
        if kept:
            lines.append(kept)
            spans.append((offsets[line.start()], offsets[line.start() + len(kept)]))
    return Root(kind, path, tuple(lines), tuple(spans))

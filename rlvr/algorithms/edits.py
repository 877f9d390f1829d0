"""The code that a reply deletes, adds or writes whole, with each line's exact place in the reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_KINDS = {"search": "del", "old": "del", "replace": "add", "new": "add", "insert": "add", "code": "none"}
_ARGUMENTS = {"old_str": "del", "new_str": "add", "file_text": "none"}
_PATH = re.compile(r"""path["']?\s*[=:>]\s*["']?([^"'<>\n]*)""")
_COMMENT = re.compile(r"\s#")
_JSON_STRING = r'"{}"\s*:\s*"((?>(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*))"'
_JSON_CHARACTER = re.compile(r"\\u....|\\.|.", re.DOTALL)


@dataclass(frozen=True, eq=False)  # Hashing by identity does not read all the lines.
class Root:
    """Code without its comments, trailing space and blank lines."""

    kind: str
    path: str
    lines: tuple[str, ...]
    spans: tuple[tuple[int, int], ...]

    @property
    def key(self) -> tuple[str, str, tuple[str, ...]]:
        """What makes two roots the same."""
        return self.kind, self.path, self.lines


def roots_of(text: str) -> list[Root]:
    """Read the first `<edit>`, or else a file editor's arguments, or else a block of code."""
    start, end = text.rfind("</think>") + 1, len(text)
    path = found[1].strip() if (found := _PATH.search(text, start)) else ""
    if edit := _between(text, "<edit", "</edit>", start, end):
        body = text.find(">", *edit) + 1 or edit[1], edit[1]
        parts = [
            (k, span) for tag, k in _KINDS.items() if (span := _between(text, f"<{tag}>", f"</{tag}>", *body))
        ]
        roots = [_plain(kind, path, text, span) for kind, span in parts or [("none", body)]]
    elif not (roots := _arguments(path, text, start)):
        blocks = [_between(text, *tags, start, end) for tags in [("<code>", "</code>"), ("```python", "```")]]
        roots = [_plain("none", path, text, span) for span in blocks if span][:1]
    return [root for root in roots if root.lines]


def _arguments(path: str, text: str, start: int) -> list[Root]:
    """Read a call in either style. In JSON, a character may be spelled by several."""
    roots = []
    for name, kind in _ARGUMENTS.items():
        if span := _between(text, f"<parameter={name}>", "</parameter>", start, len(text)):
            roots.append(_plain(kind, path, text, span))
        elif found := re.compile(_JSON_STRING.format(name)).search(text, start):
            spelled = _JSON_CHARACTER.findall(found[1])
            code = "".join(json.loads(f'"{c}"') if len(c) > 1 else c for c in spelled)
            roots.append(_root(kind, path, code, list(accumulate(map(len, spelled), initial=found.start(1)))))
    return roots


def _between(text: str, opening: str, closing: str, start: int, end: int) -> tuple[int, int] | None:
    """Return the span of what the first such pair encloses."""
    first = text.find(opening, start, end)
    last = text.find(closing, first + len(opening), end) if first >= 0 else -1
    return (first + len(opening), last) if last >= 0 else None


def _plain(kind: str, path: str, text: str, span: tuple[int, int]) -> Root:
    """Make a root of a part of the text."""
    return _root(kind, path, text[span[0] : span[1]], range(span[0], span[1] + 1))


def _root(kind: str, path: str, code: str, places: Sequence[int]) -> Root:
    """Make a root of code, given where each of its characters starts in the reply, and where it ends."""
    lines = []
    spans = []
    for line in re.finditer(r"[^\n]+", code):
        kept = _COMMENT.split(line[0], maxsplit=1)[0].rstrip()
        if kept:
            lines.append(kept)
            spans.append((places[line.start()], places[line.start() + len(kept)]))
    return Root(kind, path, tuple(lines), tuple(spans))

"""Change the values in a YAML file, and keep its comments and layout."""

import json
import re
from typing import Any

import yaml

PLAIN = re.compile(r"[A-Za-z_/][\w./@-]*")
"""Text that needs no quotes, unless it is a word such as `on` or `null`."""

Edit = tuple[int, int, str]
"""The start and the end of a stretch of text, and what takes its place."""


def rewritten(text: str, values: dict[str, Any]) -> str:
    """Return a document that holds `values`, and differs from `text` only where its values do.

    Args:
        text: A document that holds a mapping, or nothing but comments.
        values: All that it is to hold. Keys that are new go to the end of their mapping.
    """
    old = yaml.safe_load(text) or {}
    if old == values:
        return text
    if text and not text.endswith("\n"):
        text += "\n"

    root = yaml.compose(text, yaml.SafeLoader)
    if root is None:
        return text + _lines(values, indent=0)

    if _is_block_mapping(root):
        edited = text
        for start, end, new in reversed(_edits(text, root, old, values)):
            edited = edited[:start] + new + edited[end:]
        if _holds(edited, values):
            return edited

    # Anchors, or braces around everything, defeat an edit in place. The values matter more than the layout.
    comments = [line for line in text.splitlines(keepends=True) if line.startswith("#")]
    return "".join(comments) + _lines(values, indent=0)


def _holds(text: str, values: dict[str, Any]) -> bool:
    """Tell whether a document can be read, and holds exactly these values."""
    try:
        return yaml.safe_load(text) == values
    except yaml.YAMLError:
        return False


def _is_block_mapping(node: yaml.Node) -> bool:
    """Tell whether a node is a mapping with a line for each key."""
    return isinstance(node, yaml.MappingNode) and not node.flow_style


def _edits(text: str, mapping: yaml.Node, old: dict[str, Any], new: dict[str, Any]) -> list[Edit]:
    """List the edits that turn one block mapping into another, in the order of the text."""
    edits = []
    for key_node, value_node in mapping.value:
        key = key_node.value
        if key not in old or (key in new and old[key] == new[key]):
            continue

        if key not in new:
            line_start = key_node.start_mark.index - key_node.start_mark.column
            edits.append((line_start, _next_line(text, value_node), ""))
        elif _is_block_mapping(value_node) and isinstance(new[key], dict) and new[key]:
            edits += _edits(text, value_node, old[key], new[key])
        else:
            edits.append((key_node.end_mark.index, _end(value_node), f": {_inline(new[key])}"))

    added = {key: value for key, value in new.items() if key not in old}
    if added:
        end = _next_line(text, mapping)
        first_key, _ = mapping.value[0]
        edits.append((end, end, _lines(added, first_key.start_mark.column)))
    return edits


def _end(node: yaml.Node) -> int:
    """Return where a node's text ends. The parser's own mark for a block lies past the next comments."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, yaml.MappingNode) else last)
    assert node.end_mark
    return node.end_mark.index


def _next_line(text: str, node: yaml.Node) -> int:
    """Return where the line after a node starts."""
    return text.index("\n", _end(node) - 1) + 1


def _lines(values: dict[str, Any], indent: int) -> str:
    """Write a mapping with a line for each key."""
    margin = " " * indent
    lines = []
    for key, value in values.items():
        if isinstance(value, dict) and value:
            lines.append(f"{margin}{_inline(key)}:\n{_lines(value, indent + 2)}")
        elif isinstance(value, list) and value:
            lines.append(f"{margin}{_inline(key)}:\n")
            lines += [f"{margin}  - {_inline(item)}\n" for item in value]
        else:
            lines.append(f"{margin}{_inline(key)}: {_inline(value)}\n")
    return "".join(lines)


def _inline(value: Any) -> str:
    """Write a value on one line. Text is quoted wherever a YAML reader might take it for another type."""
    if isinstance(value, str) and PLAIN.fullmatch(value) and yaml.safe_load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=False, default=str)

"""Generate docs/reference.md from the docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from itertools import pairwise

import rlvr

ORDER = [
    "Run",
    "Batch",
    "Task",
    "Image",
    "Group",
    "Episode",
    "Call",
    "Turn",
    "Score",
    "Sandbox",
    "Workspace",
    "main",
]
INTRODUCTION = """# Reference

These are all the public names of `rlvr`, and they keep working from release to release.
Every submodule is internal.
The page is generated from the docstrings by `python -m tests.surface`. [Config](config.md) has the keys."""


def api_reference():
    assert sorted(ORDER) == sorted(rlvr.__all__)
    blocks = [INTRODUCTION, ", ".join(f"[`{name}`](#rlvr{name.lower()})" for name in ORDER)]
    for name in ORDER:
        (node,) = ast.parse(inspect.getsource(getattr(rlvr, name))).body
        blocks.append(f"## rlvr.{name}")
        if isinstance(node, ast.ClassDef):
            blocks += [prose(node), fields(node), *methods(node)]
        else:
            blocks += [signature("rlvr", node), prose(node)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def prose(node):
    """Turn a docstring in Google's style into Markdown."""
    summary, *sections = re.split(r"(?m)^(Args|Returns|Raises|Example):\n", ast.get_docstring(node))
    blocks = [summary.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        text = textwrap.dedent(indented).strip()
        if title == "Example":
            blocks.append(text if "```" in text else f"```python\n{text}\n```")
        elif title == "Returns":
            blocks.append(f"Returns: {text}")
        elif not isinstance(node, ast.ClassDef):  # The run makes those that have arguments.
            blocks.append(re.sub(r"(?m)^(\S+):", r"- `\1`:", text.replace("\n    ", " ")))
    return "\n\n".join(blocks)


def fields(node):
    """Return a table of a dataclass's fields, with the docstring that follows each."""
    rows = []
    for statement, following in pairwise([*node.body, None]):
        if isinstance(statement, ast.AnnAssign):
            meaning = following.value.value if isinstance(following, ast.Expr) else ""
            cells = [f"`{statement.target.id}`", f"`{ast.unparse(statement.annotation)}`", meaning]
            rows.append(
                "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
            )
    return "\n".join(["| field | type | meaning |", "|---|---|---|", *rows]) if rows else ""


def methods(node):
    owner = node.name.lower()
    for method in node.body:
        is_function = isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef)
        if is_function and not method.name.startswith("_") and ast.get_docstring(method):
            yield from (f"### {owner}.{method.name}", signature(owner, method), prose(method))


def signature(owner, node):
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    arguments = re.sub(r"^self(, )?", "", ast.unparse(node.args))
    call, result = f"{owner}.{node.name}({arguments})", ast.unparse(node.returns)
    if "property" in decorators:
        line = f"{owner}.{node.name}: {result}"
    elif "asynccontextmanager" in decorators:
        line = f"async with {call}:"
    elif isinstance(node, ast.AsyncFunctionDef):
        line = f"await {call} -> {result}"
    else:
        line = f"{call} -> {result}"
    return f"```\n{line}\n```"

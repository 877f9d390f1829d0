"""`rlvr new`: copy a template."""

import importlib.machinery
import keyword
import os
import re
import shlex
import sys
from pathlib import Path
from urllib.parse import quote

from rlvr.config.template import shipped
from rlvr.errors import RunError
from rlvr.utils.files import atomic_folder

UPWARD_LINK = re.compile(r"(?<=\]\()\.\./[^)#]*")
"""The path in a Markdown link such as `[memory](../../docs/memory.md#gpus)`."""


def templates() -> dict[str, Path]:
    """Return the folder of each shipped template, by name."""
    return {path.parent.name: path.parent for path in shipped("templates").rglob("launch.py")}


def new(template: str, folder: Path) -> None:
    """Copy a template to a folder whose name Python can import."""
    source, here, folder = templates()[template], Path.cwd(), folder.expanduser().resolve()
    if folder.is_file() or any(folder.glob("*")):
        raise RunError(f"{folder} already exists. Choose a new folder.")
    root = here if here in folder.parents else folder.parent
    parts = folder.relative_to(root).parts
    _check_module_name(parts, root)
    old, module = ".".join(source.relative_to(shipped("templates").parent).parts), ".".join(parts)
    try:
        with atomic_folder(folder, durable=False) as copy:
            for file in source.rglob("*"):
                if file.is_file() and "__pycache__" not in file.parts:
                    target = copy / file.relative_to(source)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    content = file.read_bytes().replace(old.encode(), module.encode())
                    if file.suffix == ".md":
                        content = _relinked(content.decode(), file, source, folder).encode()
                    target.write_bytes(content)
    except OSError as error:
        raise RunError(f"Cannot write {folder} ({error.strerror}). Choose another folder.") from error
    python = "uv run python" if "UV" in os.environ else "python"
    if root != here:  # uv would not find its project from there.
        python = f"cd {shlex.quote(str(root))} && {shlex.quote(sys.executable)}"
    print(f"Created {folder}. Edit its config.yaml, then run:\n  {python} -m {module}.launch")


def _relinked(text: str, page: Path, source: Path, copy: Path) -> str:
    """Have a page's links that leave the template `source` lead to the same files from its `copy`."""
    new_page = copy / page.relative_to(source)

    def relink(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if target.is_relative_to(source.resolve()):
            return link[0]
        return quote(Path(os.path.relpath(target, new_page.parent)).as_posix())

    return UPWARD_LINK.sub(relink, text)


def _check_module_name(parts: tuple[str, ...], root: Path) -> None:
    """Refuse a name that `python -m` could not run from `root`, or that would hide another module."""
    for part in parts:
        if not part.isidentifier() or keyword.iskeyword(part):
            raise RunError(
                f"Python cannot import {part!r}. Use letters, digits and underscores, as in my_run."
            )
    top = parts[0]
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != root]
    if (
        top in sys.stdlib_module_names
        or top == "rlvr"
        or (root / f"{top}.py").exists()
        or importlib.machinery.PathFinder.find_spec(top, elsewhere)
    ):
        raise RunError(f"{top} is already the name of a Python module. Choose another, such as my_{top}.")

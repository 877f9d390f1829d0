"""`rlvr new`: copy a template, so that the copy runs and its links lead somewhere.

The copy appears whole or not at all.
"""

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


def shipped_root() -> Path:
    """Return where shipped templates are imported from: a checkout, or the folder that a wheel went into."""
    return Path(__file__).parents[2]


def new(template: str, folder: Path) -> None:
    """Copy a template to a folder whose name Python can import."""
    source = templates()[template]
    folder = folder.expanduser().resolve()
    if folder.is_file() or any(folder.glob("*")):
        raise RunError(f"{folder} already exists. Choose a new folder.")

    root = import_root(folder)
    parts = folder.relative_to(root).parts
    _check_module_name(parts, root)
    package = ".".join(parts)

    try:
        _copy_template(source, folder, package)
    except OSError as error:
        raise RunError(f"Cannot write {folder} ({error.strerror}). Choose another folder.") from error
    print(f"Created {folder}. Edit its config.yaml, then run:\n  {_python_in(root)} -m {package}.launch")


def import_root(folder: Path) -> Path:
    """Return where a user's template is imported from: the working folder if that holds it, or its parent."""
    here = Path.cwd()
    return here if here in folder.parents else folder.parent


def _copy_template(source: Path, folder: Path, package: str) -> None:
    """Copy a template's files to `folder`, with `package` wherever they name the template's own package."""
    old_package = ".".join(source.relative_to(shipped("templates").parent).parts)
    with atomic_folder(folder, durable=False) as copy:
        for file in source.rglob("*"):
            if not file.is_file() or "__pycache__" in file.parts:
                continue

            content = file.read_bytes().replace(old_package.encode(), package.encode())
            if file.suffix == ".md":
                content = _relinked(content.decode(), file, source, folder).encode()

            target = copy / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)


def _python_in(root: Path) -> str:
    """Return the shell command that starts this Python in the folder `root`."""
    if root != Path.cwd():
        # `uv run` would not find its project from there.
        return f"cd {shlex.quote(str(root))} && {shlex.quote(sys.executable)}"
    return "uv run python" if "UV" in os.environ else "python"


def _relinked(text: str, page: Path, source: Path, copy: Path) -> str:
    """Rewrite the links that leave a template, so that they lead to the same files from its copy.

    Args:
        text: The Markdown of a page.
        page: The page's file in the template.
        source: The template's folder.
        copy: The folder that it is copied to.
    """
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
    other_paths = [entry for entry in sys.path if Path(entry).resolve() != root]
    is_taken = (
        top in sys.stdlib_module_names
        or top == "rlvr"
        or (root / f"{top}.py").exists()
        or importlib.machinery.PathFinder.find_spec(top, other_paths)
    )
    if is_taken:
        raise RunError(f"{top} is already the name of a Python module. Choose another, such as my_{top}.")

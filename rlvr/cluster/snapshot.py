"""Copy the code that a job will run, so that edits made while it waits in the queue do not reach it."""

import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from rlvr.errors import RunError

MAX_FILE_BYTES = 2**20
"""A larger file is taken for data, and is linked to instead of copied, unless it is Python."""
MAX_FILES = 20_000


def is_installed(path: Path) -> bool:
    """Tell whether a path belongs to this Python's environment."""
    folders = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]

    # The "data" path is the whole prefix, such as /usr, and a user's own code may lie below that.
    prefix = sysconfig.get_path("data")
    return any(path.is_relative_to(folder) for folder in folders if folder != prefix)


def own_code(roots: Sequence[Path]) -> list[Path]:
    """List the top-level modules and packages that the user may edit.

    Those are rlvr, whatever has been imported but is not installed, and all that is in `roots`, which a job
    may import later. Of two with the same name, the one that was imported counts.
    """
    found: dict[str, Path] = {}
    for root in roots:
        for module in root.glob("*.py"):
            found[module.name] = module
        for init in root.glob("[!.]*/__init__.py"):
            found[init.parent.name] = init.parent

    for name, module in list(sys.modules.items()):
        is_top_level = name.isidentifier()  # It has no dot.
        if not is_top_level or name.startswith("_"):
            continue
        path = _location(module)
        if path and (name == "rlvr" or not is_installed(path)):
            found[path.name] = path
    return [path for path in found.values() if path.exists()]


def _location(module: object) -> Path | None:
    """Return an imported package's folder, or a module's file. A built-in module has neither."""
    spec = getattr(module, "__spec__", None)
    if not spec:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    if spec.has_location:
        return Path(spec.origin)
    return None


def take_snapshot(sources: Iterable[Path], target: Path) -> None:
    """Copy files and folders into `target`, each under its own name. Large data files are linked to."""
    for source in sources:
        files = list(islice(_files(source), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            raise RunError(
                f"{source} has over {MAX_FILES} files, too many to copy for a job. Move its data out."
            )

        for file in files:
            copy = target / file.relative_to(source.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file.stat().st_size > MAX_FILE_BYTES and file.suffix != ".py":
                copy.symlink_to(file)
            else:
                shutil.copy(file, copy)


def _files(source: Path) -> Iterator[Path]:
    """Yield a file, or a folder's files, without those of runs, virtual environments and hidden folders."""
    if source.is_file():
        yield source

    # os.walk only enters the subfolders that are left in the list that it yields.
    for folder, subfolders, names in os.walk(source, followlinks=True):
        if "run.json" in names or "pyvenv.cfg" in names:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]

        for name in names:
            path = Path(folder, name)
            if path.is_file():
                yield path

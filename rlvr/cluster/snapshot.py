"""Copy the code that a job will run, so that edits made while it waits do not reach it."""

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
MAX_FILES = 20_000


def is_installed(path: Path) -> bool:
    """Tell whether a path belongs to this Python's environment."""
    folders = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.is_relative_to(folder) for folder in folders if folder != sysconfig.get_path("data"))


def own_code(roots: Sequence[Path]) -> list[Path]:
    """List the code that may be edited: rlvr, what is imported but not installed, and what is in `roots`."""
    found = {path.name: path for root in roots for path in root.glob("*.py")}
    found |= {path.parent.name: path.parent for root in roots for path in root.glob("[!.]*/__init__.py")}
    for name, module in list(sys.modules.items()):
        if name.isidentifier() and not name.startswith("_") and (spec := getattr(module, "__spec__", None)):
            places = list(spec.submodule_search_locations or ([spec.origin] if spec.has_location else []))
            for path in map(Path, places[:1]):
                if name == "rlvr" or not is_installed(path):
                    found[path.name] = path
    return [path for path in found.values() if path.exists()]


def take_snapshot(sources: Iterable[Path], target: Path) -> None:
    """Copy files and folders into `target`. A large file is data, not code, and is linked to instead."""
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
    for folder, subfolders, names in os.walk(source, followlinks=True):
        if {"run.json", "pyvenv.cfg"} & set(names):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        yield from (path for name in names if (path := Path(folder, name)).is_file())

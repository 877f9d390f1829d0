"""The job `run`: run a program on some input."""

from __future__ import annotations

import sys

from rlvr.rewards.sandbox.harness.common import compile_source, new_module, supply

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from typing import Any


def main(job: dict[str, Any]) -> None:
    """Run the program as the main module, with its input in a file, as contests do."""
    module = new_module("__main__")
    module.__file__ = "/tmp/solution.py"
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115 - it stays open
    prepare_imports(job)
    exec(compile_source(job["code"], "solution"), vars(module))


def prepare_imports(job: dict[str, Any]) -> None:
    """Let a program import its other files, and supply what it uses without importing it."""
    if job.get("modules"):
        # As in a script's own folder, they come before installed ones, which the last finder looks for.
        sys.meta_path.insert(-1, SourceImporter(job["modules"]))
    supply(job.get("imports", {}))


class SourceImporter:
    """An import hook that lets a solution import its other files, whose sources are given by their paths."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: Any) -> Any:
        """Return the spec of a module or a package, or None if it is not among the sources."""
        module_spec: Any = type(sys.__spec__)  # To import ModuleSpec here would ask this finder again.
        stem = name.replace(".", "/")
        if any(path.startswith(f"{stem}/") for path in self._sources):
            return module_spec(name, self, origin=f"{stem}/__init__.py", is_package=True)
        if f"{stem}.py" in self._sources:
            return module_spec(name, self, origin=f"{stem}.py", is_package=False)
        return None

    def create_module(self, _: Any) -> None:
        """Ask for a plain module."""

    def exec_module(self, module: Any) -> None:
        """Run a module's source. A package need not have an `__init__.py`."""
        path = module.__spec__.origin
        exec(compile_source(self._sources.get(path, ""), path), vars(module))

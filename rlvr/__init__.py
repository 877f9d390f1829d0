"""Reinforcement learning of language models and agents.

The names exported here are public. Every submodule is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlvr.images import Image
from rlvr.types import Call, Episode, Group, Score, Task, Turn

if TYPE_CHECKING:
    from rlvr.rewards.sandbox.sandbox import Sandbox
    from rlvr.rewards.sandbox.workspace import Workspace
    from rlvr.runtime.batch import Batch
    from rlvr.runtime.verbs import Run

__all__ = [
    "Batch",
    "Call",
    "Episode",
    "Group",
    "Image",
    "Run",
    "Sandbox",
    "Score",
    "Task",
    "Turn",
    "Workspace",
    "main",
]

_IMPORTED_ON_USE = {
    "Batch": "rlvr.runtime.batch",
    "Run": "rlvr.runtime.verbs",
    "Sandbox": "rlvr.rewards.sandbox.sandbox",
    "Workspace": "rlvr.rewards.sandbox.workspace",
}


def __getattr__(name: str) -> Any:
    """Import the larger names only for those who use them, so that a reward's process starts quickly."""
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'rlvr' has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)


def main(template: str | None) -> None:
    """Run a template with the command line's overrides. A `launch.py` passes its `__package__`."""
    from rlvr.launch import launch

    raise SystemExit(launch(template))

"""Describe the code that a launch runs: the commit, the uncommitted changes and the packages."""

import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rlvr.cluster.environment import package_versions

GIT_SECONDS = 60


def describe_code(template: Path) -> dict[str, Any]:
    """Describe a template's folder, the git repository around it, and this Python's packages."""
    # The template's own code is stored whole, since git may not track it.
    sources = {}
    for path in sorted(template.rglob("*.py")):
        sources[str(path.relative_to(template))] = path.read_text(errors="replace")

    commit = _git(template, "rev-parse", "HEAD")
    if commit:
        commit = commit.removesuffix("\n")

    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit,
        "diff": _git(template, "diff", "--no-ext-diff", "--no-color", "HEAD"),
        "template": sources,
        "python": platform.python_version(),
        "packages": package_versions(),
    }


def _git(folder: Path, *arguments: str) -> str | None:
    """Return git's output, or None without git or outside a repository."""
    command = ["git", *arguments]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=GIT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace")

"""What code a launch ran: the commit, the uncommitted changes and the packages."""

import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rlvr.cluster.environment import package_versions


def describe_code(template: Path) -> dict[str, Any]:
    """Describe the repository that holds a template. The template's own code may be untracked."""
    sources = sorted(template.rglob("*.py"))
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _git(template, "rev-parse", "HEAD"),
        "diff": _git(template, "diff", "--no-ext-diff", "--no-color", "HEAD"),
        "template": {str(path.relative_to(template)): path.read_text(errors="replace") for path in sources},
        "python": platform.python_version(),
        "packages": package_versions(),
    }


def _git(folder: Path, *arguments: str) -> str | None:
    """Return git's output, or None without git or outside a repository."""
    try:
        result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").removesuffix("\n" if arguments[0] == "rev-parse" else "")

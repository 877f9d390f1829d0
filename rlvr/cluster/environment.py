"""Prepare a job's environment, and notice when it is not the one that the run was launched in."""

import json
import os
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from rlvr.utils.files import write_text

COMPILE_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
)
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def prepare_node() -> None:
    """Put compile caches on the node's own disk: on NFS they hang jobs, and they eat inode quotas."""
    base = Path(os.environ.get("SLURM_TMPDIR", "/tmp"))
    base = base if os.access(base, os.W_OK) else Path("/tmp")
    root = base / f"rlvr-cache-{os.getuid()}"
    root.mkdir(0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid() or root.lstat().st_mode & 0o077:  # They hold code that we run.
        root = Path(tempfile.mkdtemp(prefix="rlvr-cache-", dir=base))
    for name in COMPILE_CACHES:
        if name not in os.environ or "/rlvr-cache-" in os.environ[name]:  # or it is another node's
            os.environ[name] = str(root / name.lower())
    os.environ.pop("ROCR_VISIBLE_DEVICES", None)  # Some sites set it beside CUDA's, which vLLM refuses.


def prefer_expandable_segments() -> None:
    """Have torch's GPU allocator grow its segments, unless the user has configured it. Call this before CUDA.

    Every micro-batch has another length, which leaves fixed segments full of holes.
    """
    if not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def package_versions(venv: Path | None = None) -> dict[str, str]:
    """Return the version of every package in this environment, or in another."""
    path = sys.path
    if venv and venv != Path(sys.prefix):
        path = [
            *os.environ.get("PYTHONPATH", "").split(":"),
            *map(str, venv.glob("lib/python*/site-packages")),
        ]
    return dict(
        sorted((package.name, package.version) for package in distributions(path=path) if package.name)
    )


def environment_changes(record: Path, image: Path | None, venv: Path) -> list[str]:
    """Compare an environment's packages, and the image, with a record. What it lacks so far is added to it.

    A launcher outside an image cannot see the packages in it, so the job's first start records those.
    """
    now = {str(venv): package_versions(venv)}
    if image and image.is_file():
        now["image"] = {str(image): f"{image.stat().st_size} bytes at {image.stat().st_mtime:.0f}"}
    known = json.loads(record.read_text()) if record.exists() else {}
    write_text(record, json.dumps(now | known))
    return [
        f"{name} {known[place].get(name, 'absent')} -> {items.get(name, 'absent')}"
        for place, items in now.items()
        if place in known
        for name in sorted(items.keys() | known[place].keys())
        if items.get(name) != known[place].get(name)
    ]

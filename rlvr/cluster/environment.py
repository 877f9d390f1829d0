"""Prepare a job's environment, and notice when it is not the one that the run was launched in."""

import json
import os
import stat
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from rlvr.cluster.devices import on_amd, reconcile_visible_gpus
from rlvr.utils.files import write_text

COMPILE_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "SGLANG_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "MIOPEN_USER_DB_PATH",  # MIOpen is AMD's counterpart of cuDNN.
    "MIOPEN_CUSTOM_CACHE_DIR",
)
CACHE_PREFIX = "rlvr-cache-"
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def prepare_node() -> None:
    """Set the variables that a job needs on a compute node.

    Compile caches go on the node's own disk: on NFS they hang jobs, and they use up inode quotas.
    """
    root = _private_cache_folder()
    for name in COMPILE_CACHES:
        # The user's own choice stays. One of ours was inherited from a parent job, perhaps on another node.
        if name not in os.environ or f"/{CACHE_PREFIX}" in os.environ[name]:
            os.environ[name] = str(root / name.lower())

    reconcile_visible_gpus()


def _private_cache_folder() -> Path:
    """Return a folder on the node's own disk that only this user can open."""
    base = Path(os.environ.get("SLURM_TMPDIR", "/tmp"))
    if not os.access(base, os.W_OK):
        base = Path("/tmp")

    # The name is fixed, so that later jobs on this node find what earlier ones compiled.
    folder = base / f"{CACHE_PREFIX}{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)

    # Another user may have made it first, and the caches hold code that we run.
    status = folder.lstat()
    open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if status.st_uid != os.getuid() or open_to_others:
        return Path(tempfile.mkdtemp(prefix=CACHE_PREFIX, dir=base))
    return folder


def prefer_expandable_segments() -> None:
    """Have torch's GPU allocator grow its segments, unless the user has configured it. Call this before CUDA.

    Every micro-batch has another length, which leaves fixed segments full of holes.
    """
    if on_amd():
        return  # Only ROCm 7 and later have them, so there it is the user's choice.
    if not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def package_versions(venv: Path | None = None) -> dict[str, str]:
    """Return the version of every package, by name, in this environment or in the one at `venv`."""
    search_path = sys.path
    if venv and venv != Path(sys.prefix):
        search_path = os.environ.get("PYTHONPATH", "").split(":")
        search_path += [str(folder) for folder in venv.glob("lib/python*/site-packages")]

    packages = distributions(path=search_path)
    versions = [(package.name, package.version) for package in packages if package.name]
    return dict(sorted(versions))


def environment_changes(record: Path, image: Path | None, venv: Path) -> list[str]:
    """Compare an environment's packages, and the container image, with what was recorded of them.

    An environment that the record lacks is added to it. A launcher outside an image cannot see the packages
    in it, so the job's first start records those.

    Args:
        record: A JSON file, which need not exist yet.
        image: The container image, if there is one. Only its size and age are compared.
        venv: The virtual environment.

    Returns:
        A line for each difference, such as `torch 2.14.0 -> 2.14.1`.
    """
    current = {str(venv): package_versions(venv)}
    if image and image.is_file():
        status = image.stat()
        current["image"] = {str(image): f"{status.st_size} bytes at {status.st_mtime:.0f}"}

    recorded = json.loads(record.read_text()) if record.exists() else {}
    write_text(record, json.dumps(current | recorded))  # What was recorded first stays the baseline.

    changes = []
    for place, versions in current.items():
        if place in recorded:
            changes += _differences(recorded[place], versions)
    return changes


def _differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Return a line for each name whose version has changed, appeared or gone."""
    lines = []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            lines.append(f"{name} {before.get(name, 'absent')} -> {after.get(name, 'absent')}")
    return lines

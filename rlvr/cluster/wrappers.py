"""The command that runs Python through a wrapper script."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rlvr.cluster.config import ComputeConfig, expand_path
from rlvr.errors import RunError

SCRIPTS = {"venv": "run_in_venv.sh", "container": "run_in_container.sh"}


def image_of(compute: ComputeConfig) -> Path | None:
    """Return the container image that config or environment names."""
    image = compute.image or os.environ.get("RLVR_IMAGE")
    return expand_path(image) if image else None


def venv_of(compute: ComputeConfig) -> Path:
    """Return the virtual environment that config or environment names, or else this one."""
    return expand_path(compute.venv or os.environ.get("RLVR_VENV") or sys.prefix)


def wrapped_python(kind: str, compute: ComputeConfig, scripts: Path, folders: Sequence[Path]) -> str | None:
    """Return the shell command for a kind of job's Python, or None if the job has no wrapper.

    `scripts` holds the shipped wrappers, and `folders` are those that a container must see.
    """
    if (wrapper := getattr(compute.wrappers, kind)) is None:
        return None
    script, variables = scripts / SCRIPTS[wrapper] if wrapper in SCRIPTS else expand_path(wrapper), {}
    if wrapper not in SCRIPTS and not script.is_file():
        raise RunError(
            f"compute.wrappers.{kind}: there is no script {script}. Give venv, container or a path."
        )
    if wrapper != "container":
        venv = variables["RLVR_VENV"] = venv_of(compute)
        if wrapper == "venv" and not (venv / "bin" / "python3").exists():
            raise RunError(f"compute.venv: {venv} has no bin/python3. Give the folder that `uv sync` made.")
    image = image_of(compute)
    if wrapper == "container" and not (image and (image.exists() or in_container())):
        missing = f", and {image} does not exist" if image else ""
        raise RunError(
            f"compute.wrappers.{kind}=container needs an image{missing}. "
            "Build containers/rlvr.def, and set compute.image or RLVR_IMAGE to the result."
        )
    if wrapper != "venv" and image:
        binds = [*os.environ.get("RLVR_BINDS", "").split(","), *map(os.path.expandvars, compute.binds)]
        binds += map(str, folders)
        variables |= {"RLVR_IMAGE": image, "RLVR_BINDS": ",".join(filter(None, dict.fromkeys(binds)))}
    return shlex.join(
        ["env", *(f"{name}={value}" for name, value in variables.items()), "bash", str(script), "python3"]
    )


def in_container() -> bool:
    """Tell whether this process runs in Apptainer or Singularity."""
    return Path("/.singularity.d").is_dir()

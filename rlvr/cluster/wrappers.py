"""Build the shell command that runs a job's Python through a wrapper script.

A wrapper puts a job in a virtual environment or a container. `venv` and `container` are the shipped ones;
any other name is the path of the user's own script, which is told of both the environment and any image.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rlvr.cluster.config import ComputeConfig, expand_path
from rlvr.cluster.environment import package_versions
from rlvr.errors import RunError

SCRIPTS = {"venv": "run_in_venv.sh", "container": "run_in_container.sh"}
SGLANG_VERSION = "0.5.23"
"""Our way of loading weights reaches into SGLang, so it is written for one release."""
INSTALL_SGLANG = "docs/engines.md says how to install it"


def image_of(compute: ComputeConfig) -> Path | None:
    """Return the container image that `compute.image` or `$RLVR_IMAGE` names."""
    image = compute.image or os.environ.get("RLVR_IMAGE")
    return expand_path(image) if image else None


def venv_of(compute: ComputeConfig) -> Path:
    """Return the virtual environment that `compute.venv` or `$RLVR_VENV` names, or else this one."""
    return expand_path(compute.venv or os.environ.get("RLVR_VENV") or sys.prefix)


def sglang_venv_of(compute: ComputeConfig) -> Path:
    """Return SGLang's virtual environment. It needs its own, since it pins another torch and transformers."""
    return expand_path(compute.sglang_venv or os.environ.get("RLVR_SGLANG_VENV") or ".venv-sglang")


def wrapper_of(kind: str, compute: ComputeConfig) -> str | None:
    """Return the wrapper of "head", "trainer", "vllm" or "sglang" jobs, or None if that kind has none."""
    wrapper = getattr(compute.wrappers, kind)
    if kind == "sglang":
        return wrapper
    # `venv` alone means the environment that launched the run. One in an image does not exist outside it.
    names_no_venv = not compute.venv and not os.environ.get("RLVR_VENV")
    if wrapper == "venv" and names_no_venv and in_container() and image_of(compute):
        return "container"
    return wrapper


def wrapped_python(kind: str, compute: ComputeConfig, scripts: Path, folders: Sequence[Path]) -> str | None:
    """Return the shell command for a kind of job's Python, or None if that kind has no wrapper.

    Args:
        kind: A key of `compute.wrappers`: "head", "trainer", "vllm" or "sglang".
        compute: Names the wrapper, the environment and the image.
        scripts: The folder of the shipped wrappers.
        folders: What a container must see.

    Raises:
        RunError: The script, the environment or the image is missing.
    """
    wrapper = wrapper_of(kind, compute)
    if wrapper is None:
        return None
    script = _find_script(kind, wrapper, scripts)

    variables = []
    if wrapper != "container" and kind == "sglang":
        variables.append(f"RLVR_VENV={sglang_venv_of(compute)}")
    elif wrapper != "container":
        venv = venv_of(compute)
        if wrapper == "venv" and not (venv / "bin" / "python3").exists():
            raise RunError(f"compute.venv: {venv} has no bin/python3. Give the folder that `uv sync` made.")
        variables.append(f"RLVR_VENV={venv}")

    image = image_of(compute)
    if wrapper == "container":
        _check_image(kind, image)
    if wrapper != "venv" and image:
        variables.append(f"RLVR_IMAGE={image}")
        variables.append(f"RLVR_BINDS={_binds(compute, folders)}")

    return shlex.join(["env", *variables, "bash", str(script), "python3"])


def _find_script(kind: str, wrapper: str, scripts: Path) -> Path:
    """Return the path of a shipped wrapper, or of the user's own."""
    if wrapper in SCRIPTS:
        return scripts / SCRIPTS[wrapper]

    script = expand_path(wrapper)
    if not script.is_file():
        raise RunError(
            f"compute.wrappers.{kind}: there is no script {script}. Give venv, container or a path."
        )
    return script


def check_sglang_venv(compute: ComputeConfig) -> None:
    """Refuse an environment in which SGLang's job could not start, before that job has waited in a queue."""
    if compute.wrappers.sglang != "venv":
        return  # An image or a script cannot be looked into from here.
    venv = sglang_venv_of(compute)
    if not (venv / "bin" / "python3").exists():
        raise RunError(
            f"SGLang needs an environment of its own, and {venv} has no bin/python3. "
            f"{INSTALL_SGLANG}, and compute.sglang_venv names another folder."
        )
    packages = package_versions(venv)
    for name in ("sglang", "submitit"):
        if name not in packages:
            raise RunError(f"compute.sglang_venv: {venv} lacks {name}. {INSTALL_SGLANG}.")
    found = packages["sglang"].partition("+")[0]
    if found != SGLANG_VERSION:
        raise RunError(f"compute.sglang_venv: {venv} has SGLang {found}. Install sglang=={SGLANG_VERSION}.")


def _check_image(kind: str, image: Path | None) -> None:
    """Refuse the container wrapper without an image."""
    # From inside a container, the image's file may be out of sight.
    if image and (image.exists() or in_container()):
        return
    missing = f", and {image} does not exist" if image else ""
    raise RunError(
        f"compute.wrappers.{kind}=container needs an image{missing}. "
        "Build containers/rlvr.def, and set compute.image or RLVR_IMAGE to the result."
    )


def _binds(compute: ComputeConfig, folders: Sequence[Path]) -> str:
    """Return the value of `RLVR_BINDS`: the user's folders and the run's, each once."""
    binds = os.environ.get("RLVR_BINDS", "").split(",")
    binds += [os.path.expandvars(bind) for bind in compute.binds]
    binds += [str(folder) for folder in folders]
    return ",".join(bind for bind in dict.fromkeys(binds) if bind)


def in_container() -> bool:
    """Tell whether this process runs in Apptainer or Singularity."""
    return Path("/.singularity.d").is_dir()

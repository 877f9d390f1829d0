"""The files that `rlvr init` proposes. One that exists keeps its comments and the user's own keys."""

import difflib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlvr.cluster.config import SlurmUserConfig
from rlvr.cluster.site.presets import Offer, Preset
from rlvr.cluster.site.scratch import find_scratch
from rlvr.cluster.wrappers import in_container
from rlvr.config.template import shipped
from rlvr.errors import RunError, first_line
from rlvr.utils.files import write_text
from rlvr.utils.yaml_edit import rewritten

PACKAGE = "# @package compute\n"
REMARK = "# rlvr init: "
"""Starts the comments that are written anew each time."""
SIZE_KEYS = ("gpu_type", "gpus_per_node", "cpus_per_gpu", "memory_gb_per_gpu", "partition")
MODEL_FOLDER = Path("/model-weights")


@dataclass(frozen=True)
class Change:
    """A file as it is, or None if there is none, and as it would be."""

    path: Path
    old: str | None
    new: str

    def __str__(self) -> str:
        if self.old is None:
            return f"--- new file {self.path}\n{self.new}"
        name = str(self.path)
        lines = difflib.unified_diff(self.old.splitlines(), self.new.splitlines(), name, name, lineterm="")
        return "\n".join(lines) + "\n"

    def check_unchanged(self) -> None:
        """Refuse to overwrite what was edited after the change was shown."""
        if _read(self.path) != self.old:
            raise RunError(f"{self.path} has changed meanwhile, so nothing was written. Run this again.")

    def write(self) -> None:
        """Write the file. A link stays a link, and a private file stays private."""
        target = self.path.resolve()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            private = target.exists() and not target.stat().st_mode & 0o077
            write_text(target, self.new, private=private)
        except OSError as error:
            raise RunError(
                f"Cannot write {self.path} ({error.strerror}). Mend that, or set XDG_CONFIG_HOME."
            ) from error


def _read(path: Path) -> str | None:
    """Return a file's text, or None if there is no such file."""
    try:
        return path.read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, UnicodeError) as error:
        raise RunError(f"Cannot read {path} ({first_line(error)}). Mend or remove it.") from error


def read_values(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, which is empty if there is no such file."""
    try:
        values = yaml.safe_load(_read(path) or "") or {}
    except yaml.YAMLError as error:
        raise RunError(f"{path} is not valid YAML ({first_line(error)}). Mend or remove it.") from error
    if not isinstance(values, dict):
        raise RunError(f"{path} must hold keys with their values. Mend or remove it.")
    return values


def section(values: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a copy of the mapping under a key, which is empty if something else is there."""
    return dict(values[key]) if isinstance(values.get(key), dict) else {}


def _literal(value: Any) -> Any:
    """Keep OmegaConf from taking a name with `${` in it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def user_file(path: Path, user: SlurmUserConfig, default_preset: str | None) -> Change:
    """Propose `user.yaml`. `default_preset` is None if the user has chosen one already."""
    old = _read(path)
    values = read_values(path)

    slurm = section(values, "slurm")
    for key, value in [("account", user.account), ("qos", user.qos)]:
        unchanged = key in slurm and str(slurm[key]) == str(value)
        if not unchanged and (value or key in slurm):
            slurm[key] = _literal(value)
    if slurm:
        values["slurm"] = slurm
    if default_preset:
        values["compute"] = default_preset

    start = "# Your own settings. `compute` is the preset for commands that name none.\n"
    return Change(path, old, rewritten(start if old is None else old, values))


def site_file(folder: Path, gb_by_type: dict[str, float], scratch: Path | None) -> Change:
    """Propose `_site.yaml`, with what all the presets of a cluster share.

    Args:
        folder: The cluster's folder of presets.
        gb_by_type: The memory of each type of GPU that has only one size.
        scratch: The folder that the user has named. Otherwise the file's own stays, or one is looked for.
    """
    path = folder / "_site.yaml"
    old = _read(path)
    # The user's file hides a shipped one of the same name, so it must start with all that is in that.
    source = path if old is not None else shipped("configs") / "compute" / folder.name / "_site.yaml"
    text = _read(source) or f"{PACKAGE}# What all presets of this cluster share.\n"
    values = read_values(source)

    values["scheduler"] = "slurm"
    sizes = section(values, "gpu_memory_gb") | gb_by_type
    if sizes:
        values["gpu_memory_gb"] = sizes
    if scratch or not values.get("scratch"):
        found = scratch or find_scratch()
        values["scratch"] = _literal(str(found)) if found else None
    if MODEL_FOLDER.is_dir():
        values.setdefault("model_folder", str(MODEL_FOLDER))

    image = os.environ.get("RLVR_IMAGE")
    if in_container() and image:  # Jobs run wherever this command does.
        values["wrappers"] = section(values, "wrappers") | {"head": "container"}
        values["image"] = _literal(image)
        modules = os.environ.get("LOADEDMODULES", "").split(":")
        loads = [f"module load {name}" for name in modules if re.match("apptainer|singularity", name)]
        if loads:
            values.setdefault("setup", ["type module >/dev/null 2>&1 || source /etc/profile", *loads])
    return Change(path, old, rewritten(text, values))


def preset_file(folder: Path, preset: Preset, gb: float | None, site_gb: float | None) -> Change:
    """Propose a preset's file.

    Args:
        folder: The cluster's folder of presets.
        preset: The job.
        gb: The memory of each of its GPUs, if that is known.
        site_gb: What `_site.yaml` says of GPUs of its type.
    """
    path = folder / f"{preset.name}.yaml"
    old = _read(path)
    values = read_values(path)
    compute = preset.compute

    values.setdefault("defaults", [f"/compute/{folder.name}/_site@_here_"])
    for key in SIZE_KEYS:
        values[key] = _literal(getattr(compute, key))
    if gb and (gb != site_gb or "gpu_memory_gb" in values):
        values["gpu_memory_gb"] = gb

    own_minutes = values.get("time_limit_minutes")
    if not isinstance(own_minutes, int) or own_minutes > preset.offer.minutes:
        values["time_limit_minutes"] = compute.time_limit_minutes

    sbatch = _merged_options(section(values, "sbatch"), compute.sbatch)
    if sbatch:
        values["sbatch"] = sbatch
    else:
        values.pop("sbatch", None)

    knows_memory = bool(gb or values.get("gpu_memory_gb"))
    body = [line for line in (old or "").splitlines(keepends=True) if not line.startswith((PACKAGE, REMARK))]
    remarks = [f"{REMARK}{remark}\n" for remark in _remarks(preset, knows_memory=knows_memory)]
    return Change(path, old, rewritten("".join([PACKAGE, *remarks, *body]), values))


def _merged_options(own: dict[str, Any], needed: dict[str, Any]) -> dict[str, Any]:
    """Lay the sbatch options that a job needs over those in the user's file."""
    # An account and a QOS went with the partition that the file had before.
    options = {key: value for key, value in own.items() if key in needed or key not in ("account", "qos")}
    for key, value in needed.items():
        is_narrower = key == "constraint" and set(value.split("&")) <= set(str(own.get(key)).split("&"))
        if not is_narrower:
            options[key] = _literal(value)
    return options


def _remarks(preset: Preset, *, knows_memory: bool) -> Sequence[str]:
    """Say what a user needs to know to edit a preset: its limits, and where else the job could go."""
    remarks = [f"{_described(preset.offer)}."]
    remarks += [f"Or else {_described(offer)}." for offer in preset.alternatives]
    if preset.kind and not knows_memory:
        remarks.append("The GPU's memory is unknown. Set gpu_memory_gb, to have launches checked for fit.")
    return remarks


def _described(offer: Offer) -> str:
    """Describe a partition, the way into it, and its limits."""
    access = offer.access
    parts = [f"partition {offer.supply.partition.name}"]
    if access.account:
        parts.append(f"account {access.account}")
    if access.qos:
        parts.append(f"QOS {access.qos}")
    if offer.supply.constraint:
        parts.append(f"constraint {offer.supply.constraint}")

    limits = [f"up to {offer.minutes:.0f} minutes" if offer.minutes < math.inf else "no time limit"]
    nodes = min(access.limits.most("node"), offer.supply.partition.most("MaxNodes"))
    for name, most in [("GPUs", access.limits.most("gres/gpu")), ("nodes", nodes)]:
        if most < math.inf:
            limits.append(f"{name} at most {most:.0f}")
    if access.preemptible:
        limits.append("may be preempted")
    return f"{', '.join(parts)}: {', '.join(limits)}"

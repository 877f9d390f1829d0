"""Put the runs' data, the style and the script into one HTML file of under 20 MB."""

import base64
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

from rlvr.runs.changes import result_settings
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.tracking.reading import read_metrics, records
from rlvr.tracking.report.findings import Finding, findings
from rlvr.tracking.report.groups import as_json, sample_groups
from rlvr.tracking.report.jobs import jobs_and_phases
from rlvr.tracking.timeline import TIMELINE
from rlvr.types import Metrics

# These bound the size of a page. Its runs share each of them.
GROUP_BYTES = {"train": 10_000_000, "eval": 3_000_000}
MAX_POINTS = 250_000
MAX_PHASES = 20_000


def build_page(directories: Sequence[RunDirectory]) -> str:
    """Return the report on some runs, as a page that needs no other file and no network."""
    configs = [directory.stored_config() for directory in directories]
    metrics = [read_metrics(directory) for directory in directories]
    families = _families(configs)
    common_folder = os.path.commonpath([directory.path.parent for directory in directories])

    points = sum(len(line) for lines in metrics for line in lines)
    stride = max(1, math.ceil(points / MAX_POINTS))

    runs = []
    for directory, config, lines, family in zip(directories, configs, metrics, families, strict=True):
        run = {
            "name": str(directory.path.relative_to(common_folder)),
            "family": family,
            "curves": _curves(lines, stride),
        }
        runs.append(run | _describe(directory, config, lines, len(directories)))

    # The page's content security policy lets only the script with this hash run, whatever a model wrote.
    script = _read_asset("report.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(_read_asset("report.html")).substitute(
        style=_read_asset("report.css"),
        script=script,
        digest=script_hash,
        data=as_json({"runs": runs, "stride": stride}),
    )


def _read_asset(name: str) -> str:
    """Read one of the files beside this module."""
    return Path(__file__).with_name(name).read_text("utf-8")


def _describe(
    directory: RunDirectory, config: dict[str, Any], lines: list[Metrics], runs_on_page: int
) -> dict[str, Any]:
    """Return a run's state, its findings, its jobs and a sample of its groups."""
    status = Status.observe(directory)
    jobs = jobs_and_phases(records(directory.path / TIMELINE), MAX_PHASES // runs_on_page)

    found = findings(lines, config, on_gpus=jobs["gpu_hours"] > 0)
    if status.state in ("failed", "died"):
        cause = status.detail or "It was killed before it could say why. The same command resumes it."
        found.insert(0, Finding("problem", f"The run {status.state}", cause))

    groups = {}
    for kind, budget in GROUP_BYTES.items():
        groups[kind] = sample_groups(directory.path, kind, budget // runs_on_page)
    return {
        "model": config["model"]["name"],
        "state": status.state,
        "step": lines[-1]["step"] if lines else 0,
        "steps": config["train"]["steps"],
        "findings": found,
        "jobs": jobs,
        "groups": groups,
    }


def _curves(lines: list[Metrics], stride: int) -> dict[str, list[tuple[float, float]]]:
    """Return each metric's steps and values: of every `stride`th step, the last, and all evaluations."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for line in lines:
        is_drawn = line["step"] % stride == 0 or line is lines[-1]
        for name, value in line.items():
            if not is_drawn and not name.startswith("eval"):
                continue
            if name != "step" and math.isfinite(value):  # JSON has no NaN.
                rounded = float(f"{value:.6g}")
                curves.setdefault(name, []).append((line["step"], rounded))
    return curves


def _families(configs: list[dict[str, Any]]) -> list[str]:
    """Name each run by the settings that set it apart. The seeds of one experiment share a name."""
    all_settings = [result_settings(config) for config in configs]
    keys = {key for settings in all_settings for key in settings} - {"seed"}

    differing = []
    for key in sorted(keys):
        values = [settings.get(key) for settings in all_settings]
        if any(value != values[0] for value in values):
            differing.append(key)

    if not differing:
        return ["all runs"] * len(configs)
    return [", ".join(f"{key}={settings.get(key)}" for key in differing) for settings in all_settings]

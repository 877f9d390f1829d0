"""Put the runs' data, the style and the script into one file of under 20 MB."""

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

# The runs share each of these.
GROUP_BYTES = {"train": 10_000_000, "eval": 3_000_000}
POINTS, PHASES = 250_000, 20_000


def build_page(directories: Sequence[RunDirectory]) -> str:
    """Return the HTML. Its policy lets it run its own script, and fetch nothing."""
    configs = [directory.stored_config() for directory in directories]
    metrics = [read_metrics(directory) for directory in directories]
    stride = math.ceil(sum(len(line) for lines in metrics for line in lines) / POINTS) or 1
    above = os.path.commonpath([directory.path.parent for directory in directories])
    runs = [
        {"name": str(directory.path.relative_to(above)), "family": family, "curves": _curves(lines, stride)}
        | _describe(directory, config, lines, len(directories))
        for directory, config, lines, family in zip(
            directories, configs, metrics, _families(configs), strict=True
        )
    ]
    page, style, script = (
        Path(__file__).with_name(f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(
        style=style, script=script, digest=digest, data=as_json({"runs": runs, "stride": stride})
    )


def _describe(
    directory: RunDirectory, config: dict[str, Any], lines: list[Metrics], runs: int
) -> dict[str, Any]:
    """Return all but a run's curves."""
    status, jobs = (
        Status.observe(directory),
        jobs_and_phases(records(directory.path / TIMELINE), PHASES // runs),
    )
    found = findings(lines, config, on_gpus=jobs["gpu_hours"] > 0)
    if status.state in ("failed", "died"):
        cause = status.detail or "It was killed before it could say why. The same command resumes it."
        found.insert(0, Finding("problem", f"The run {status.state}", cause))
    return {
        "model": config["model"]["name"],
        "state": status.state,
        "step": lines[-1]["step"] if lines else 0,
        "steps": config["train"]["steps"],
        "findings": found,
        "jobs": jobs,
        "groups": {
            kind: sample_groups(directory.path, kind, budget // runs) for kind, budget in GROUP_BYTES.items()
        },
    }


def _curves(lines: list[Metrics], stride: int) -> dict[str, list[tuple[float, float]]]:
    """Return each metric's steps and values: of every `stride`th step, the last, and all evaluations."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for line in lines:
        for name, value in line.items():
            wanted = line["step"] % stride == 0 or line is lines[-1] or name.startswith("eval")
            if wanted and name != "step" and math.isfinite(value):
                curves.setdefault(name, []).append((line["step"], float(f"{value:.6g}")))
    return curves


def _families(configs: list[dict[str, Any]]) -> list[str]:
    """Name each run by the settings that set it apart. The seeds of one experiment share a name."""
    settings = [result_settings(config) for config in configs]
    keys = sorted(set[str]().union(*settings) - {"seed"})
    differing = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    return [", ".join(f"{key}={own.get(key)}" for key in differing) or "all runs" for own in settings]

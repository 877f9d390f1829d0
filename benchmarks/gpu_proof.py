"""Prove this project's GPU code on one GPU, in under 8 minutes and offline, and write one JSON file.

The models have random weights, so nothing is downloaded. A part that fails, crashes or hangs does not stop
the others. The file holds no secrets, paths, or user or host names. docs/gpus.md explains its figures.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks.gpu_proof_parts.privacy import ROOT, scrubbed
from benchmarks.gpu_proof_parts.process import run_part
from rlvr.cluster.environment import prepare_node
from rlvr.utils.files import write_text

MINUTES = 8
SLACK = 0.96
"""The share of the time that the parts get. The rest is for ending the last one and deleting its files."""
PACKAGES = ["rlvr-playbook", "torch", "triton", "transformers", "trl", "vllm", "flashinfer-python", "numpy"]


@dataclass(frozen=True)
class Part:
    """One step of the proof."""

    name: str
    function: str
    """Its import path, as "module:name". It takes a `Bench`, and raises an error if the part fails."""
    share: float
    """Its claim on the time, beside those of the other parts: roughly its seconds on a GPU."""


# The parts that should be quick come first, so that what they leave over goes to those that compile.
PARTS = [
    Part("machine", "benchmarks.gpu_proof_parts.machine:describe", 20),
    Part("learning", "benchmarks.gpu_proof_parts.learning:with_embedded_engine", 70),
    Part("offload", "benchmarks.gpu_proof_parts.offload:time_offload", 40),
    Part("memory", "benchmarks.gpu_proof_parts.memory:compare_estimate", 35),
    Part("speed", "benchmarks.gpu_proof_parts.speed:time_trainer", 90),
    Part("trl", "benchmarks.gpu_proof_parts.peer:trl_speed", 40),
    Part("vllm", "benchmarks.gpu_proof_parts.learning:with_vllm", 100),
    Part("tests", "benchmarks.gpu_proof_parts.gpu_tests:run_tests", 90),
]


def time_limit(waiting: Sequence[Part], seconds_left: float) -> float:
    """Return the limit of the first of the waiting parts.

    It gets half as much again as its share of the time that is left, since no estimate fits every machine.
    But the others always keep three quarters of theirs, so that one hang cannot fail them all.
    """
    own = seconds_left * waiting[0].share / sum(part.share for part in waiting)
    return min(1.5 * own, own + (seconds_left - own) / 4)


def prove(parts: Sequence[Part], form: str, output: Path, seconds: float) -> dict[str, Any]:
    """Run the parts in turn, and return the report. It is written before each, so that a kill leaves one."""
    start = time.monotonic()
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())

    report = _empty_report(parts, form)
    entries = report["parts"]

    def write() -> None:
        report["seconds"] = round(time.monotonic() - start, 1)
        write_text(output, json.dumps(report, indent=2) + "\n")

    prepare_node()
    scratch = os.environ.get("SLURM_TMPDIR")
    scratch = scratch if scratch and os.access(scratch, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="gpu-proof-", dir=scratch, ignore_cleanup_errors=True) as folder:
        for index, part in enumerate(parts):
            limit = time_limit(parts[index:], SLACK * seconds - (time.monotonic() - start))
            entries[part.name] = {"status": "running"}
            write()
            entry = run_part(part.name, part.function, form, Path(folder), limit, stop.is_set)
            entries[part.name] = scrubbed(entry) | {"status": entry["status"]}
            write()
            _show(part.name, entry)
            if stop.is_set() or entry["figures"].get("gpu_usable") is False:
                break

    report["stopped"] = stop.is_set()
    report["passed"] = all(entry["status"] in ("passed", "skipped") for entry in entries.values())
    report["proves_a_gpu"] = report["passed"] and form == "gpu" and list(parts) == PARTS
    write()
    return report


def _empty_report(parts: Sequence[Part], form: str) -> dict[str, Any]:
    """Describe the software. Until the end, the report claims nothing."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = None
    return {
        "format": 1,
        "form": form,
        "proves_a_gpu": False,
        "passed": False,
        "stopped": True,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": 0,
        "commit": _commit(),
        "system": platform.platform(),
        "versions": versions,
        "parts": {part.name: {"status": "not run"} for part in parts},
    }


def _commit() -> str | None:
    """Name the checkout's commit, with "-dirty" if it has changes."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()


def _show(name: str, entry: dict[str, Any]) -> None:
    """Print a part's verdict, with its reason or else its plain numbers."""
    numbers = {key: value for key, value in entry["figures"].items() if type(value) in (int, float)}
    detail = entry.get("reason") or ", ".join(f"{key} {value:g}" for key, value in numbers.items())
    with suppress(OSError):  # The terminal may have gone, and the file matters more.
        print(f"{name:<9} {entry['status']:<9} {entry['seconds']:5.0f} s  {detail}", flush=True)


def _conclusion(report: dict[str, Any]) -> str:
    """Say in one sentence what the report shows."""
    if report["proves_a_gpu"]:
        return "This GPU passed."
    if report["parts"].get("machine", {}).get("figures", {}).get("gpu_usable") is False:
        return "There is no usable GPU here, so nothing was proved."
    if not report["passed"]:
        return "The proof was stopped." if report["stopped"] else "The proof did not pass."
    if report["form"] == "small":
        return "That passed on the CPU, which proves no GPU."
    return "The chosen parts passed."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the proof, and return the exit status."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_proof", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_proof.json"), help="default: %(default)s")
    parser.add_argument("--small", action="store_true", help="tiny models on the CPU; this proves no GPU")
    parser.add_argument(
        "--part",
        action="append",
        choices=[part.name for part in PARTS],
        help="run only this part, after `machine`; it can be given several times",
    )
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for all parts (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a number above 0")
    output = options.output.expanduser().absolute()
    replaceable = output.is_file() or not output.exists()  # not a folder, nor a device such as /dev/null
    if not replaceable or not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        parser.error(f"cannot write {output}. Give --output a file in a folder of yours")

    parts = [part for part in PARTS if not options.part or part.name in ("machine", *options.part)]
    report = prove(parts, "small" if options.small else "gpu", output, 60 * options.minutes)
    print(f"{_conclusion(report)} The report is {output}")
    if report["stopped"]:
        return 130
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())

"""The part that runs `pytest -m gpu`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gpu_proof_parts.bench import Bench, require
from benchmarks.gpu_proof_parts.privacy import ROOT

WORKERS = 8
"""On an H100 the tests take about 10 minutes in all, and most of that is one core compiling."""
TRACEBACK_LINES = 12


class Results:
    """A pytest plugin that records each result as it comes, so that a time-out loses none of them."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.passed: list[str] = []
        self.skipped: list[str] = []
        self.failed: list[dict[str, Any]] = []
        self._unfinished: set[str] = set()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Note a test that has begun. If the part hangs, these are the suspects."""
        self._unfinished.add(nodeid)
        self._record()

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Note a test's set-up, call or tear-down."""
        if report.failed:
            self._note_failure(report)
        elif report.skipped:
            self.skipped.append(report.nodeid)
        elif report.when == "call":
            self.passed.append(report.nodeid)
        if report.failed or report.when == "teardown":  # A test that crashes its worker has no tear-down.
            self._unfinished.discard(report.nodeid)
        self._record()

    def pytest_collectreport(self, report: Any) -> None:
        """Note a file that cannot be imported."""
        if report.failed:
            self._note_failure(report)
            self._record()

    def _note_failure(self, report: Any) -> None:
        """Keep the end of the traceback."""
        self.failed.append(
            {"test": report.nodeid, "error": report.longreprtext.splitlines()[-TRACEBACK_LINES:]}
        )

    def _record(self) -> None:
        """Write down all that is known so far."""
        self._bench.record(
            passed=len(self.passed),
            failed=self.failed,
            skipped=self.skipped,
            unfinished=sorted(self._unfinished),
        )


def run_tests(bench: Bench) -> None:
    """Run the tests that need a GPU. The small form has none, so it shows only that they are all found."""
    require(find_spec("pytest") and find_spec("xdist"), "pytest or pytest-xdist is missing. Run `uv sync`.")
    on_gpu = bench.size.device == "cuda"
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["HIP_VISIBLE_DEVICES"] = "-1"  # On AMD's GPUs, this one wins.

    # Collecting the whole suite takes a while, and imports packages that the GPU's host may lack.
    sources = {path: path.read_text() for path in sorted(ROOT.glob("tests/**/test_*.py"))}
    files = [path for path, source in sources.items() if "mark.gpu" in source]
    with_servers = [path for path in files if "mark.vllm" in sources[path]]

    # A server takes most of the GPU, so its tests run one at a time. The others mostly wait for compilers.
    results = Results(bench)
    _pytest(bench, results, "gpu and not vllm", files, WORKERS if on_gpu else 0)
    if on_gpu and with_servers and find_spec("vllm"):
        _pytest(bench, results, "gpu and vllm", with_servers, 1)

    require(not results.failed, f"{len(results.failed)} failed, and {len(results.passed)} passed.")
    require(results.passed or results.skipped, "pytest found no GPU tests.")
    require(results.passed or not on_gpu, "Every test was skipped.")


def _pytest(bench: Bench, results: Results, marks: str, files: list[Path], workers: int) -> None:
    """Run the tests of these files that have these marks."""
    import pytest

    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[name]  # They are the user's options, or those of a pytest that runs the proof.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # A host's own plugins may be slow, or disagree.
    options = ["-p", "xdist.plugin", "-p", "no:cacheprovider", f"--basetemp={bench.folder / 'pytest'}"]
    options += ["-m", marks, "-n", str(workers), "--tb=short", "--continue-on-collection-errors"]
    status = pytest.main([*options, *map(str, files)], plugins=[results])
    ended_well = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    require(ended_well or results.failed, f"pytest ended with status {int(status)}.")

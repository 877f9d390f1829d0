"""`rlvr report`: write one page that opens offline."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rlvr.errors import RunError
from rlvr.runs.directory import find_runs
from rlvr.tracking.report.page import build_page
from rlvr.utils.files import write_text

log = logging.getLogger(__name__)


def report(runs: Sequence[Path], output: Path | None) -> None:
    """Report on runs and sweeps. A sweep's runs that have yet to start are left out."""
    # By path, since a run may be named both by itself and through its sweep.
    found = {directory.path: directory for path in runs for directory in find_runs(path)}
    started = [directory for path, directory in found.items() if (path / "config.yaml").exists()]
    if not started:
        raise RunError(f"No run in {runs[0]} has started. Launch it first.")

    page = build_page(started)
    output = output or runs[0] / "report.html"
    try:
        write_text(output, page, durable=False)
    except OSError as error:
        raise RunError(
            f"Cannot write {output} ({error.strerror}). Choose another file with --output."
        ) from error
    log.info(f"Wrote {output.absolute()} ({len(page) / 1e6:.2f} MB).")

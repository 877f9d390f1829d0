"""Bring a tracker up to date with `metrics.jsonl`. No curve ever gets a step twice.

A resume drops the steps after its checkpoint, and runs them again. A tracker that can be cleared is then sent
everything anew. One that cannot is sent only the steps that a checkpoint holds, until the run is over.

The ledger is a JSON file of what the tracker has: the number of `rows`, the last step of each curve
(`ends`), and the number of `lines` that these were made from, with their `digest`.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.config import TrackingConfig
from rlvr.tracking.reading import read_metrics
from rlvr.tracking.trackers import TRACKERS, Row
from rlvr.tracking.upload_state import locked_ledger
from rlvr.types import Metrics, digest
from rlvr.utils.files import read_json, write_text


class CurveSender:
    """Sends one run's metrics to one tracker. `sent` counts the lines."""

    unit = "lines of metrics"

    def __init__(self, name: str, directory: RunDirectory, config: TrackingConfig) -> None:
        self.sent = 0
        self._name = name
        self._directory = directory
        self._tracker = TRACKERS[name](directory, config.project)
        self._last_state: object = None
        """How things stood at the last upload, so that polling an idle run reads nothing."""

    def send(self, *, over: bool) -> None:
        """Send the new lines: all if the run is `over` or they can be taken back, or else the saved ones."""
        if over or self._tracker.clear:
            last_step = math.inf
        else:
            last_step = max(saved_steps(self._directory.checkpoints), default=-1)

        state = (last_step, _size_and_time(self._directory.path / "metrics.jsonl"))
        if state == self._last_state:
            return
        with locked_ledger(self._directory, self._name, self._tracker.address()) as ledger_file:
            lines = [line for line in read_metrics(self._directory) if line["step"] <= last_step]
            self.sent += self._send_lines(lines, ledger_file)
            self._last_state = state

    def _send_lines(self, lines: list[Metrics], ledger_file: Path) -> int:
        """Send what the tracker lacks of these lines, and return the number of rows that this took."""
        tracker = self._tracker
        ledger = read_json(ledger_file)
        # If the lines that were sent have changed since, a resume has dropped some of them.
        if tracker.clear and ledger.get("digest") != digest(lines[: ledger.get("lines", 0)]):
            tracker.clear()
            ledger_file.unlink(missing_ok=True)
            ledger = {}

        rows_before = ledger.get("rows", 0)
        curve_ends = ledger.get("ends", {})
        rows = _new_rows(lines, rows_before, curve_ends)
        if not rows:
            return 0

        if tracker.clear:  # If `add` is cut short, the next upload finds no ledger, and starts afresh.
            ledger_file.unlink(missing_ok=True)
        tracker.add(rows)
        ledger = {
            "rows": rows_before + len(rows),
            "ends": curve_ends,
            "lines": len(lines),
            "digest": digest(lines),
        }
        write_text(ledger_file, json.dumps(ledger))
        return len(rows)


def _new_rows(lines: Sequence[Metrics], first_number: int, curve_ends: dict[str, int]) -> list[Row]:
    """Return the points that lie past the end of their curves, and move `curve_ends` on to them."""
    rows = []
    for line in lines:
        step = int(line["step"])
        points = {}
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float) and step > curve_ends.get(name, -1):
                points[name] = float(value)
                curve_ends[name] = step
        if points:
            rows.append(Row(first_number + len(rows), step, points))
    return rows


def _size_and_time(path: Path) -> tuple[int, int] | None:
    """Return a file's size and the time of its last change, or None if it is missing."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns

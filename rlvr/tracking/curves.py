"""Bring a tracker up to date with `metrics.jsonl`. No curve ever gets a step twice."""

import json
import math

from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.config import TrackingConfig
from rlvr.tracking.reading import read_metrics
from rlvr.tracking.trackers import TRACKERS, Row
from rlvr.tracking.uploads import locked_ledger
from rlvr.types import digest
from rlvr.utils.files import read_json, write_text


class CurveSender:
    """Sends one run to one tracker. `sent` counts the lines."""

    unit = "lines of metrics"

    def __init__(self, name: str, directory: RunDirectory, config: TrackingConfig) -> None:
        self._name, self._directory, self.sent = name, directory, 0
        self._tracker = TRACKERS[name](directory, config.project)
        self._seen: object = None

    def send(self, *, over: bool) -> None:
        """Send the new lines: all if the run is `over` or they can be taken back, or else the saved ones."""
        tracker, metrics = self._tracker, self._directory.path / "metrics.jsonl"
        saved = max(saved_steps(self._directory.checkpoints), default=-1)
        last = math.inf if over or tracker.clear else saved
        seen = last, metrics.exists() and (metrics.stat().st_size, metrics.stat().st_mtime_ns)
        if seen == self._seen:
            return
        with locked_ledger(self._directory, self._name, tracker.place()) as file:
            lines = [line for line in read_metrics(self._directory) if line["step"] <= last]
            ledger = read_json(file)
            if tracker.clear and ledger.get("digest") != digest(lines[: ledger.get("lines", 0)]):
                tracker.clear()
                file.unlink(missing_ok=True)
                ledger = {}
            rows, count, ends = [], ledger.get("rows", 0), ledger.get("ends", {})
            for line in lines:
                step = int(line["step"])
                numbers = {k: float(v) for k, v in line.items() if k != "step" and isinstance(v, int | float)}
                if new := {name: value for name, value in numbers.items() if step > ends.get(name, -1)}:
                    rows.append(Row(count + len(rows), step, new))
                    ends |= dict.fromkeys(new, step)
            if rows:
                if tracker.clear:  # If this is cut short, the next upload starts afresh.
                    file.unlink(missing_ok=True)
                tracker.add(rows)
                ledger = {
                    "rows": count + len(rows),
                    "ends": ends,
                    "lines": len(lines),
                    "digest": digest(lines),
                }
                write_text(file, json.dumps(ledger))
            self.sent, self._seen = self.sent + len(rows), seen

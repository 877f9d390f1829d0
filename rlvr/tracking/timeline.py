"""`logs/timeline.jsonl`: a line for each phase of a run, such as a rollout or an update.

A resume cuts nothing from this file, since the steps that were lost took time too.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from rlvr.engines.base import Engine

TIMELINE = "logs/timeline.jsonl"
AFTER_UPDATE = ("load", "sync", "eval", "checkpoint", "export")
"""These phases belong to the step that has been finished. Any other works towards the next step."""


class Timeline:
    """Appends the phases of one launch to the timeline.

    Args:
        folder: The run directory.
        ranks: The number of the trainer's ranks.
        engines: The engines whose replicas are noted with each phase.
        step: Returns the number of finished updates.
        on_gpus: Whether the run has GPUs. On a CPU, ranks and replicas count as having none.
    """

    def __init__(
        self, folder: Path, ranks: int, engines: Sequence[Engine], step: Callable[[], int], *, on_gpus: bool
    ) -> None:
        self._path = folder / TIMELINE
        self._engines = engines
        self._step = step
        self._on_gpus = on_gpus
        self._gpus = ranks if on_gpus else 0
        self._launch_time = round(time.time(), 3)
        self._write("")  # The last launch may have died in the middle of a line.

    def add(self, phase: str, seconds: float) -> None:
        """Note a phase that has just ended, and the replicas that are up."""
        step = self._step()
        if phase not in AFTER_UPDATE:
            step += 1

        replicas = {}
        for engine in self._engines:
            for name, gpus in engine.replicas().items():
                replicas[name] = gpus if self._on_gpus else 0

        line = {
            "phase": phase,
            "start": round(time.time() - seconds, 3),
            "seconds": round(seconds, 3),
            "launch": self._launch_time,
            "gpus": self._gpus,
            "step": step,
            "replicas": replicas,
        }
        self._write(json.dumps(line))

    def _write(self, line: str) -> None:
        """Append a line. A full disk, or the loss of the run, is for other writes to report."""
        with suppress(OSError), self._path.open("a") as file:
            print(line, file=file)

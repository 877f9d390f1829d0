"""A step's line of metrics, which grows until the loop has finished with that step."""

import time
from collections.abc import Callable, Mapping

from rlvr.errors import LoopError
from rlvr.tracking.metrics import speed_metrics
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.terminal import Terminal
from rlvr.types import Metrics

PHASES = ("rollout", "update", "sync")
"""The phases that every RL step has."""


class StepLog:
    """Gathers the metrics of one step: its rollouts and updates, then the weight sync and any evaluation.

    Args:
        step: The number that the line gets.
        engine_idle_seconds: Returns the total time in which the policy has had no call, in an RL run.
    """

    def __init__(
        self,
        step: int,
        records: Recorder,
        terminal: Terminal,
        engine_idle_seconds: Callable[[], float] | None = None,
    ) -> None:
        self._step = step
        self._records = records
        self._terminal = terminal
        self._engine_idle_seconds = engine_idle_seconds

        self._metrics: Metrics = {}
        self._own: Metrics = {}
        """What the loop has logged."""
        self._start: float | None = None
        self._idle_at_start = 0.0

    def start_clock(self) -> None:
        """Start timing a training step."""
        self._terminal.seconds(*PHASES, "teacher")  # Earlier phases are not this step's.
        self._start = time.perf_counter()
        if self._engine_idle_seconds:
            self._idle_at_start = self._engine_idle_seconds()

    def stop_clock(self) -> None:
        """Add the step's times, and print its line. Later calls do nothing."""
        if self._start is None:
            return
        seconds = time.perf_counter() - self._start
        self._start = None

        self._metrics["seconds"] = seconds
        if self._engine_idle_seconds:
            self._metrics |= self._terminal.seconds(*PHASES)
            waited_for_teacher = self._terminal.seconds("teacher")
            if any(waited_for_teacher.values()):
                self._metrics |= waited_for_teacher
            engine_idle = self._engine_idle_seconds() - self._idle_at_start
            self._metrics |= speed_metrics(self._metrics, seconds, engine_idle)
        self._terminal.show_step(self._step, self._metrics, self._own)

    def add(self, metrics: Metrics) -> None:
        """Add metrics of the library's."""
        self._metrics |= metrics

    def add_own(self, metrics: Mapping[str, float]) -> None:
        """Add what the loop passes to `run.log`."""
        for name, value in metrics.items():
            if not isinstance(name, str) or name == "step":
                raise LoopError(f"run.log cannot take the name {name!r}. Use a text other than 'step'.")
            try:
                self._own[name] = float(value)
            except (TypeError, ValueError):
                raise LoopError(
                    f"run.log takes one number for each name, and {name!r} is a {type(value).__name__}. "
                    "Log its mean, say."
                ) from None

    def write(self) -> None:
        """Append what has been gathered to `metrics.jsonl`. Anything later gets a second line."""
        self.stop_clock()
        taken = sorted(self._own.keys() & self._metrics.keys())
        line = self._own | self._metrics if taken else self._metrics | self._own
        self._metrics = {}
        self._own = {}
        if line:
            self._records.add_metrics(self._step, line)
        if taken:
            raise LoopError(f"run.log: the library logs {taken[0]!r} itself. Choose another name.")

"""TensorBoard, Weights & Biases and SwanLab behind one interface.

A tracker keeps no state of its own, so any process, in any job, adds its rows to the same curves.
"""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlvr.runs.directory import RunDirectory
from rlvr.tracking.upload_state import upload_id
from rlvr.types import Metrics

TIMEOUT_SECONDS = 60


class Row(NamedTuple):
    """A line of metrics. A step that was evaluated after a resume has two."""

    number: int
    """Counts the rows that the tracker has been sent, from 0."""
    step: int
    metrics: Metrics


class Tracker(ABC):
    """One run's curves in one tracker."""

    clear: Callable[[], None] | None = None
    """Removes all rows. A tracker without it gets only those that no resume can drop."""

    def __init__(self, directory: RunDirectory, project: str) -> None:
        self.directory = directory
        self.project = project

    @abstractmethod
    def address(self) -> object:
        """Return what identifies the server and project. Each address is sent all rows once."""

    @abstractmethod
    def add(self, rows: Sequence[Row]) -> None:
        """Add rows, and return once they are stored."""


class TensorBoard(Tracker):
    """One event file in the run's `tensorboard/`."""

    def __init__(self, directory: RunDirectory, project: str) -> None:
        super().__init__(directory, project)
        self._folder = directory.path / "tensorboard"
        self.clear = lambda: shutil.rmtree(self._folder, ignore_errors=True)

    def address(self) -> object:
        """Return None, since a run has only one such folder."""

    def add(self, rows: Sequence[Row]) -> None:
        """Append to the file. A new one has a new name, which a running TensorBoard notices."""
        from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore  # It is generated.
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder.mkdir(exist_ok=True)
        path = next(self._folder.glob("events.*"), None)
        if path is None:
            path = self._folder / f"events.out.tfevents.{time.time():.6f}"

        with path.open("ab") as file:
            for row in rows:
                values = [{"tag": name, "simple_value": value} for name, value in row.metrics.items()]
                event = Event(wall_time=time.time(), step=row.step, summary={"value": values})
                RecordWriter(file).write(event.SerializeToString())


class WeightsAndBiases(Tracker):
    """A W&B run, which is resumed for each `add`."""

    def address(self) -> object:
        """Return the server, the account, the project and whether it is offline."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.setup().settings
        return settings.base_url, settings.entity, self.project, settings.mode

    def add(self, rows: Sequence[Row]) -> None:
        """Log against the axis `step`. W&B's own step is the row's number, so it drops a row that it has."""
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            x_disable_meta=True,  # These would describe the uploader, and not the run.
            x_disable_stats=True,
            x_save_requirements=False,
            init_timeout=TIMEOUT_SECONDS,
            finish_timeout=TIMEOUT_SECONDS,
            finish_timeout_raises=True,
        )
        with wandb.init(
            project=self.project,
            id=upload_id(self.directory),
            name=self.directory.path.name,
            dir=self.directory.path / "uploads",
            resume="allow",
            settings=settings,
        ) as run:
            run.config.update(self.directory.stored_config(), allow_val_change=True)
            run.define_metric("*", step_metric="step")
            for row in rows:
                run.log(row.metrics | {"step": row.step}, step=row.number, commit=True)


class SwanLab(Tracker):
    """A SwanLab experiment, which is resumed for each `add`."""

    def address(self) -> object:
        """Return the server, the workspace, the project and whether it is offline."""
        import swanlab

        settings = swanlab.Settings()
        return settings.api_host, settings.project.workspace, self.project, settings.mode

    def add(self, rows: Sequence[Row]) -> None:
        """Log each row at its step."""
        import swanlab

        # The probes would describe the uploader, and not the run.
        probes = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
        quiet = {"interactive": False, "probe": probes, "terminal": {"proxy_type": "none"}}
        with swanlab.init(
            project=self.project,
            id=upload_id(self.directory),
            name=self.directory.path.name,
            log_dir=str(self.directory.path / "uploads" / "swanlab"),
            config=self.directory.stored_config(),
            resume="allow",
            on_online_error="raise",
            settings=swanlab.Settings(**quiet),
        ) as run:
            for row in rows:
                run.log(row.metrics, step=row.step)


TRACKERS: dict[str, type[Tracker]] = {
    "wandb": WeightsAndBiases,
    "tensorboard": TensorBoard,
    "swanlab": SwanLab,
}

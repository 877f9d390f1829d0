"""`rlvr upload`: send a run's records to Langfuse and the trackers."""

import json
from collections.abc import Sequence
from pathlib import Path

from rlvr.cli.options import settings
from rlvr.cli.status import POLL_SECONDS
from rlvr.config.schema import validate
from rlvr.errors import RunError
from rlvr.runs.directory import RunDirectory, find_runs
from rlvr.runs.status import Status
from rlvr.tracking.config import LANGFUSE_KEYS, TrackingConfig
from rlvr.tracking.upload import Stage, Uploader
from rlvr.utils.settings import Section


class _Keys(Section):
    """What the command line may set."""

    tracking: TrackingConfig


def upload(run: Path, overrides: Sequence[str], follow: bool) -> None:
    """Send what has not been sent; with `follow`, until the run or sweep ends."""
    runs = {d: _tracking(d, overrides) for d in find_runs(run) if (d.path / "config.yaml").exists()}
    if not runs:
        raise RunError(f"No run in {run} has started. Launch it first.")
    if not any(config.destinations() for config in runs.values()):
        raise RunError(
            f"There is nowhere to send {run}. Set {' and '.join(LANGFUSE_KEYS)}, "
            "or name a tracker, as in tracking.trackers=[wandb]."
        )

    def stage(directory: RunDirectory) -> Stage:
        return ("live" if follow else "paused") if Status.observe(directory).is_live else "over"

    if failed := Uploader(runs, stage, POLL_SECONDS).run():
        raise RunError(
            f"Not all was sent to {', '.join(failed)}. Mend what is shown above, and upload again."
        )


def _tracking(directory: RunDirectory, overrides: Sequence[str]) -> TrackingConfig:
    """Lay the command line over the run's own settings."""
    stored = json.dumps({"tracking": directory.stored_config().get("tracking", {})})
    config = validate(settings(stored, "tracking", overrides), _Keys).tracking
    config.check_installed()
    return config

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


class _UploadConfig(Section):
    """The part of a run's config that the command line may override."""

    tracking: TrackingConfig


def upload(run: Path, overrides: Sequence[str], follow: bool) -> None:
    """Send what has not been sent; with `follow`, until the run or sweep ends."""
    started = [directory for directory in find_runs(run) if (directory.path / "config.yaml").exists()]
    runs = {directory: _tracking_config(directory, overrides) for directory in started}
    if not runs:
        raise RunError(f"No run in {run} has started. Launch it first.")
    if not any(config.destinations() for config in runs.values()):
        raise RunError(
            f"There is nowhere to send {run}. Set {' and '.join(LANGFUSE_KEYS)}, "
            "or name a tracker, as in tracking.trackers=[wandb]."
        )

    def stage(directory: RunDirectory) -> Stage:
        if not Status.observe(directory).is_live:
            return "over"
        return "live" if follow else "paused"

    failed = Uploader(runs, stage, POLL_SECONDS).run()
    if failed:
        raise RunError(
            f"Not all was sent to {', '.join(failed)}. Mend what is shown above, and upload again."
        )


def _tracking_config(directory: RunDirectory, overrides: Sequence[str]) -> TrackingConfig:
    """Return a run's own `tracking` section, with the command line's overrides applied."""
    stored = json.dumps({"tracking": directory.stored_config().get("tracking", {})})
    config = validate(settings(stored, "tracking", overrides), _UploadConfig).tracking
    config.check_installed()
    return config

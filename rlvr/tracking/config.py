"""The `tracking` section. Langfuse has no switch here: its keys in the environment turn it on."""

import os
from importlib.util import find_spec
from typing import Literal

from pydantic import Field

from rlvr.errors import RunError
from rlvr.utils.settings import Section

LANGFUSE_KEYS = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")


class TrackingConfig(Section):
    """Where a run's records are sent, besides its directory."""

    trackers: list[Literal["wandb", "tensorboard", "swanlab"]] = Field(default_factory=list)
    """Which trackers get the metrics. Each needs the extra of its name."""
    project: str = Field(default="rlvr", pattern=r"^[\w.-]{1,100}$")
    """The project in Weights & Biases and SwanLab."""
    sample_rate: float = Field(default=0.1, ge=0, le=1)
    """The share of training groups whose episodes go to Langfuse. Evaluations go whole."""
    store_rate: float = Field(default=1.0, ge=0, le=1)
    """The share of training groups whose episodes are kept in `episodes/`. Metrics count them all."""

    def check_installed(self) -> None:
        """Refuse a tracker whose library is missing."""
        for name in self.trackers:
            spec = find_spec(name)
            # A folder of logs with the tracker's name is found too, as a package without an origin.
            if not spec or not spec.origin:
                raise RunError(f"tracking.trackers: {name} is not installed. Run `uv sync --extra {name}`.")

    def destinations(self) -> list[str]:
        """Return the names of all that the run is uploaded to: Langfuse if it is on, and each tracker."""
        trackers: list[str] = list(dict.fromkeys(self.trackers))
        if langfuse_is_on():
            return ["langfuse", *trackers]
        return trackers


def langfuse_is_on() -> bool:
    """Tell whether both keys are set, and the SDK's own switch is not off."""
    has_keys = all(os.environ.get(key) for key in LANGFUSE_KEYS)
    is_disabled = os.environ.get("LANGFUSE_TRACING_ENABLED", "").lower() == "false"
    return has_keys and not is_disabled

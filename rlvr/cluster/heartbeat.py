"""How a server says that it is alive and where to reach it: by rewriting a file in the run directory."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rlvr.utils.files import read_json, write_text

INTERVAL = 1.0
"""The seconds between two heartbeats."""


@dataclass(frozen=True)
class Heartbeat:
    """The content of a server's heartbeat file."""

    pid: int
    url: str | None
    """Where the server takes requests. None while it starts."""
    time: float = field(default_factory=time.time)
    """When it was written, by the server's clock. This makes each heartbeat differ from the last."""

    def write(self, path: Path) -> None:
        """Replace the heartbeat file."""
        write_text(path, json.dumps(asdict(self)), durable=False)

    @classmethod
    def read(cls, path: Path) -> "Heartbeat | None":
        """Return the heartbeat in a file, or None before the first one."""
        values = read_json(path)
        return cls(**values) if values else None

"""How a job says that it is alive and where to reach it: by rewriting a file in the run directory."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rlvr.utils.files import read_json, write_text

INTERVAL = 1.0


@dataclass(frozen=True)
class Heartbeat:
    """A server's last word. `url` is None while it starts."""

    pid: int
    url: str | None
    time: float = field(default_factory=time.time)

    def write(self, path: Path) -> None:
        """Replace the heartbeat file."""
        write_text(path, json.dumps(asdict(self)), durable=False)

    @classmethod
    def read(cls, path: Path) -> "Heartbeat | None":
        """Return the heartbeat in a file, or None before the first one."""
        return cls(**values) if (values := read_json(path)) else None

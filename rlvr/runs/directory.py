"""The layout of a run directory, and whose run it holds."""

import json
import os
import socket
from pathlib import Path
from typing import Any

import yaml

from rlvr.errors import RunError, first_line
from rlvr.utils.files import write_text

FORMAT_VERSION = 2
"""Version 2 may keep large parts of tasks in `episodes/tasks/`. A run of version 1 is read as it is."""
SWEEP_FILE = "sweep.json"


class RunDirectory:
    """One run's files. docs/runs.md describes them."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.final = self.path / "final"
        self.held = self.path / "held"
        """Hard links to the checkpoint that a job is to evaluate."""
        self.live = self.path / "live"
        """What only the running launch needs: published weights, heartbeats and secrets."""
        self.stop_request = self.live / "stop"

    @property
    def own(self) -> Path:
        """The way in for writing: a link to `path`, there only while this process owns the run."""
        return self.live / f"{socket.gethostname()}-{os.getpid()}"

    def identity(self) -> dict[str, Any]:
        """Read `run.json`, which is empty for a new run. Refuse a folder that holds something else."""
        file = self.path / "run.json"
        if not file.exists():
            if self.path.is_file() or not all(map(self._precedes_a_run, self.path.glob("*"))):
                raise RunError(f"run.dir: {self.path} exists and is not a run. Choose a new or empty folder.")
            return {}
        try:
            identity = json.loads(file.read_text())
            newer = identity["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{file} is damaged ({first_line(error)}). Choose another run.dir.") from error
        if newer:
            raise RunError(f"run.dir: a newer rlvr-playbook wrote {self.path}. Upgrade to open it.")
        return identity

    def _precedes_a_run(self, item: Path) -> bool:
        """Tell whether a first launch may have left this before `run.json`: its lock, or its way in."""
        if item == self.live and item.is_dir():
            return all(link.is_symlink() and link.resolve() == self.path for link in item.glob("*"))
        return item.name.startswith(".")

    def stored_config(self) -> dict[str, Any]:
        """Read the config of the last launch."""
        return yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))

    def last_launch(self) -> dict[str, Any]:
        """Read what the last launch recorded of its code."""
        files = sorted(self.logs.glob("launch-*.json"))
        return json.loads(files[-1].read_text()) if files else {}

    def record_launch(self, identity: dict[str, Any], config: dict[str, Any], code: dict[str, Any]) -> None:
        """Store what this launch runs. `run.json` comes first, for it marks the folder as a run."""
        write_text(
            self.path / "run.json", json.dumps({"format_version": FORMAT_VERSION} | identity, indent=2)
        )
        write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        self.logs.mkdir(exist_ok=True)
        record = json.dumps(code | {"config": config}, indent=2)  # A diff may hold a secret.
        number = len(list(self.logs.glob("launch-*.json"))) + 1
        write_text(self.logs / f"launch-{number:04d}.json", record, private=True)


def find_runs(path: Path) -> list[RunDirectory]:
    """Return the run in a folder, or the runs of the sweep in it."""
    if (path / SWEEP_FILE).is_file():
        return [RunDirectory(path / name) for name in json.loads((path / SWEEP_FILE).read_text())["runs"]]
    if not (path / "run.json").is_file():
        raise RunError(f"{path} holds no run or sweep. Give the directory that the launch printed.")
    (directory := RunDirectory(path)).identity()
    return [directory]

"""The layout of a run directory, and the record of which run it holds.

A folder is a run once it has a `run.json`. A folder that holds anything else is never written to.
"""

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
    """The paths of one run's files, which docs/runs.md describes. Making one writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.final = self.path / "final"
        """The trained model, as a Hugging Face folder."""
        self.held = self.path / "held"
        """Hard links to the checkpoint that a job is to evaluate."""
        self.live = self.path / "live"
        """What only the running launch needs: published weights, heartbeats and secrets."""
        self.stop_request = self.live / "stop"
        """The file that `rlvr stop` makes."""

    @property
    def own(self) -> Path:
        """The path to write through: a link to `path` that exists only while this process owns the run.

        Once another process has taken the run over, every write below it fails. See `rlvr.runs.ownership`.
        """
        return self.live / f"{socket.gethostname()}-{os.getpid()}"

    def identity(self) -> dict[str, Any]:
        """Read `run.json`, which names the run's models and data. For a new run, the result is empty.

        Raises:
            RunError: The folder holds something else, a damaged run, or a run in a newer format.
        """
        file = self.path / "run.json"
        if not file.exists():
            if not self._is_unused():
                raise RunError(f"run.dir: {self.path} exists and is not a run. Choose a new or empty folder.")
            return {}

        try:
            identity = json.loads(file.read_text())
            is_newer = identity["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{file} is damaged ({first_line(error)}). Choose another run.dir.") from error
        if is_newer:
            raise RunError(f"run.dir: a newer rlvr-playbook wrote {self.path}. Upgrade to open it.")
        return identity

    def _is_unused(self) -> bool:
        """Tell whether the folder is missing, or has nothing in it that a new run could harm."""
        if self.path.is_file():
            return False
        return all(self._precedes_a_run(item) for item in self.path.glob("*"))

    def _precedes_a_run(self, item: Path) -> bool:
        """Tell whether a launch makes this before `run.json`: a hidden file such as the lock, or `own`.

        A first launch that is killed early leaves these, and the same command must then work again.
        """
        if item == self.live and item.is_dir():
            return all(link.is_symlink() and link.resolve() == self.path for link in item.glob("*"))
        return item.name.startswith(".")

    def stored_config(self) -> dict[str, Any]:
        """Read the config of the last launch."""
        text = (self.path / "config.yaml").read_text(encoding="utf-8")
        return yaml.safe_load(text)

    def last_launch(self) -> dict[str, Any]:
        """Read what the last launch recorded of its code. Before the first launch, the result is empty."""
        files = sorted(self.logs.glob("launch-*.json"))
        if not files:
            return {}
        return json.loads(files[-1].read_text())

    def record_launch(self, identity: dict[str, Any], config: dict[str, Any], code: dict[str, Any]) -> None:
        """Store what this launch runs.

        Args:
            identity: The models and the data's hash, for `run.json`.
            config: The resolved config without secrets, for `config.yaml`.
            code: The commit, the diff and the packages, for a new `logs/launch-N.json`.
        """
        # This comes first: after a crash, a folder with the other files alone would not count as a run.
        versioned = {"format_version": FORMAT_VERSION} | identity
        write_text(self.path / "run.json", json.dumps(versioned, indent=2))
        write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

        self.logs.mkdir(exist_ok=True)
        record = json.dumps(code | {"config": config}, indent=2)
        number = len(list(self.logs.glob("launch-*.json"))) + 1
        write_text(self.logs / f"launch-{number:04d}.json", record, private=True)  # A diff may hold a secret.


def find_runs(path: Path) -> list[RunDirectory]:
    """Return the run in a folder, or the runs of the sweep in it. Raise `RunError` if there is neither."""
    sweep_file = path / SWEEP_FILE
    if sweep_file.is_file():
        sweep = json.loads(sweep_file.read_text())
        return [RunDirectory(path / name) for name in sweep["runs"]]

    if not (path / "run.json").is_file():
        raise RunError(f"{path} holds no run or sweep. Give the directory that the launch printed.")
    directory = RunDirectory(path)
    directory.identity()  # This refuses a damaged run, or one in a newer format.
    return [directory]

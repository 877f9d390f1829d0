"""`--multirun`: one run for each combination of the values that the overrides list."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlvr.config.schema import Config, validate
from rlvr.config.template import Template, split_sweep
from rlvr.errors import RunError
from rlvr.runs.config import RunConfig
from rlvr.runs.directory import SWEEP_FILE
from rlvr.runtime.run_paths import directory_of, runs_folder, settings_hash
from rlvr.types import digest
from rlvr.utils.files import write_text


@dataclass(frozen=True)
class Sweep:
    """Runs in the subfolders of one folder. The overrides name them, so a relaunch finds them again."""

    folder: Path
    runs: dict[str, Config]
    overrides: dict[str, list[str]]
    """Each run's own command line."""

    @classmethod
    def expand(cls, template: Template, overrides: Sequence[str]) -> "Sweep":
        """Compose and check every run's config."""
        combinations = split_sweep(overrides)
        configs = [validate(template.compose(combination)) for combination in combinations]
        if len({config.run.dir for config in configs}) > 1:
            raise RunError("run.dir is the folder of the whole sweep. Give it one value.")
        name = f"{template.folder.name}-sweep-{digest(sorted(map(settings_hash, configs)))[:8]}"
        first = configs[0]
        folder = directory_of(first, template).path if first.run.dir else runs_folder(first) / name
        if (folder / "run.json").exists():
            raise RunError(f"run.dir: {folder} is a single run. Choose another folder for the sweep.")
        runs = {}
        own_overrides = {}
        for combination, config in zip(combinations, configs, strict=True):
            name = _run_name([o for o in combination if not all(o in other for other in combinations)])
            place = RunConfig(dir=str(folder / name), allow_changes=config.run.allow_changes)
            runs[name] = config.model_copy(update={"run": place})
            own_overrides[name] = combination
        return cls(folder, runs, own_overrides)

    def lane(self, number: int, config: Config) -> str:
        """Name a run's lane. SLURM runs one job of each lane at a time."""
        return f"rlvr-sweep-{digest(self.folder)[:8]}-{number % config.sweep.max_running}"

    def record(self) -> None:
        """List the runs, for `rlvr status` and `rlvr stop`."""
        path = self.folder / SWEEP_FILE
        known = json.loads(path.read_text())["runs"] if path.exists() else []
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps({"runs": list(dict.fromkeys([*known, *self.runs]))}, indent=2))
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.folder} ({error.strerror}). Choose another run.dir."
            ) from error


def _run_name(overrides: list[str]) -> str:
    """Make a folder's name from what sets a run apart. If that loses anything, a hash keeps it distinct."""
    whole = "_".join(overrides) or "run"
    name = re.sub(r"[^\w.=-]", "-", whole, flags=re.ASCII)[:100]
    return name if name == whole else f"{name}-{digest(whole)[:6]}"

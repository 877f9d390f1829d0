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

MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class Sweep:
    """The runs of a sweep, each in a subfolder of one folder.

    A run is named after its overrides, so the same command finds the same runs again.
    """

    folder: Path
    runs: dict[str, Config]
    """Each run's config, by its name."""
    overrides: dict[str, list[str]]
    """Each run's own command line, by its name."""

    @classmethod
    def expand(cls, template: Template, overrides: Sequence[str]) -> "Sweep":
        """Compose and validate every run's config, so that a bad value stops the sweep before it starts."""
        combinations = split_sweep(overrides)
        configs = [validate(template.compose(combination)) for combination in combinations]
        folder = _sweep_folder(template, configs)
        common = set(combinations[0]).intersection(*combinations)

        runs = {}
        own_overrides = {}
        for combination, config in zip(combinations, configs, strict=True):
            name = _run_name([override for override in combination if override not in common])
            run = RunConfig(dir=str(folder / name), allow_changes=config.run.allow_changes)
            runs[name] = config.model_copy(update={"run": run})
            own_overrides[name] = combination
        return cls(folder, runs, own_overrides)

    def lane(self, number: int, config: Config) -> str:
        """Return the SLURM job name for run `number`.

        SLURM runs one job of each name at a time, so `sweep.max_running` names let that many runs go at once.
        """
        return f"rlvr-sweep-{digest(self.folder)[:8]}-{number % config.sweep.max_running}"

    def record(self) -> None:
        """Add the runs to the folder's list, from which `rlvr status` and `rlvr stop` find them."""
        path = self.folder / SWEEP_FILE
        earlier = json.loads(path.read_text())["runs"] if path.exists() else []
        names = list(dict.fromkeys([*earlier, *self.runs]))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps({"runs": names}, indent=2))
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.folder} ({error.strerror}). Choose another run.dir."
            ) from error


def _sweep_folder(template: Template, configs: list[Config]) -> Path:
    """Return the folder of the whole sweep: `run.dir`, or else one named after all the runs' settings."""
    if len({config.run.dir for config in configs}) > 1:
        raise RunError("run.dir is the folder of the whole sweep. Give it one value.")

    first = configs[0]
    if first.run.dir:
        folder = directory_of(first, template).path
    else:
        hashes = sorted(settings_hash(config) for config in configs)
        folder = runs_folder(first) / f"{template.folder.name}-sweep-{digest(hashes)[:8]}"

    if (folder / "run.json").exists():
        raise RunError(f"run.dir: {folder} is a single run. Choose another folder for the sweep.")
    return folder


def _run_name(overrides: list[str]) -> str:
    """Make a folder's name from the overrides that set a run apart from the others."""
    whole = "_".join(overrides) or "run"
    name = re.sub(r"[^\w.=-]", "-", whole, flags=re.ASCII)[:MAX_NAME_LENGTH]
    if name == whole:
        return name
    # What was replaced or cut off may be all that tells two runs apart.
    return f"{name}-{digest(whole)[:6]}"

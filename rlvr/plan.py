"""All that is checked, fetched and recorded before any weights load. Nothing here imports torch."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.config import Config, validate
from rlvr.data.splits import Splits, load_splits
from rlvr.errors import RunError
from rlvr.runs.changes import check_changes, science, without_secrets
from rlvr.runs.checkpoints import Checkpoints, seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runs.provenance import describe_code
from rlvr.template import Template
from rlvr.training.fetch import ModelFiles, fetch_model, model_identity
from rlvr.types import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start or resume."""

    config: Config
    template: Template
    directory: RunDirectory
    model: ModelFiles
    splits: Splits

    @classmethod
    def make(cls, config: Config, template: Template) -> "Plan":
        """Fetch the data and the model. Nothing is written to the run directory."""
        if config.rollout.engine == "vllm" and not importlib.util.find_spec("vllm"):
            raise RunError("rollout.engine=vllm, but vLLM is not installed. Run `uv sync --extra vllm`.")
        directory = RunDirectory(Path(config.run.dir or default_directory(config, template)))
        known, name = directory.identity(), model_identity(config.model.name)
        if known and known["model"] != name:
            raise RunError(
                f"run.dir: {directory.path} is a run of {known['model']}, not of {name}. "
                "Choose another run.dir."
            )
        seed_random(config.seed)
        splits = load_splits(config.data, template.package)
        return cls(config, template, directory, fetch_model(config.model, known.get("revision")), splits)

    @property
    def checkpoints(self) -> Checkpoints:
        """The run's checkpoints."""
        return Checkpoints(self.directory.checkpoints, self.config.checkpoint)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the run directory, check that this launch may continue its run, and record the launch."""
        with self.directory.locked():
            stored = without_secrets(self.config.model_dump())
            stored["run"]["dir"] = str(self.directory.path)
            identity = {
                "model": self.model.name,
                "revision": self.model.revision,
                "data_hash": self.splits.fingerprint(),
            }
            code = describe_code(self.template.folder)
            if steps := self.checkpoints.steps():
                self._check_resume(steps[-1], stored, identity, code)
            self.directory.record_launch(identity, stored, code | identity)
            yield

    def _check_resume(
        self, step: int, new: dict[str, Any], identity: dict[str, Any], code: dict[str, Any]
    ) -> None:
        """Refuse a resume that would not continue the same experiment, and print what has changed."""
        if step > self.config.train.steps:
            raise RunError(
                f"This run is at step {step}, past train.steps. Raise it, or choose another run.dir."
            )
        old = validate(self.directory.stored_config()).model_dump()  # with defaults for keys added since
        old["model"]["name"] = new["model"]["name"]  # the same model, perhaps by another path
        old["data"]["hash"], new = self.directory.identity()["data_hash"], new | {"data": dict(new["data"])}
        new["data"]["hash"] = identity["data_hash"]
        changes = check_changes(old, new, allowed=self.config.run.allow_changes)
        last = self.directory.last_launch()
        changes += [
            part for part in ("commit", "diff", "template", "packages") if last.get(part) != code[part]
        ]
        log.info(f"Resuming from step {step}." + "".join(f"\n  changed: {change}" for change in changes))


def default_directory(config: Config, template: Template) -> str:
    """Name a run by its settings, so that the same command resumes it and another starts a new one."""
    settings = science(without_secrets(config.model_dump(exclude_defaults=True)))
    return f"runs/{template.folder.name}-{digest(settings)[:8]}"

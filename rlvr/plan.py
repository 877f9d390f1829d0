"""All that is checked, fetched and recorded before any weights load. Nothing here imports torch."""

import importlib.util
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.cluster.config import expand_path
from rlvr.cluster.nodes import Nodes
from rlvr.cluster.wrappers import wrapped_python
from rlvr.config import Config, validate
from rlvr.data.splits import Splits, load_splits
from rlvr.errors import RunError
from rlvr.runs.changes import check_changes, science, without_secrets
from rlvr.runs.checkpoints import Checkpoints, seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runs.provenance import describe_code
from rlvr.runs.status import Status
from rlvr.settings import load_target
from rlvr.template import Template, shipped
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
        load_functions(config, template)
        wrappers = config.compute.wrappers
        elsewhere = wrappers.vllm or (
            config.compute.scheduler == "slurm" and (wrappers.head != "venv" or config.compute.venv)
        )
        if config.rollout.engine == "vllm" and not elsewhere and not importlib.util.find_spec("vllm"):
            raise RunError("rollout.engine=vllm, but vLLM is not installed. Run `uv sync --extra vllm`.")
        directory = directory_of(config, template)
        known, name = directory.identity(), model_identity(config.model.name)
        if known and known["model"] != name:
            raise RunError(
                f"run.dir: {directory.path} is a run of {known['model']}, not of {name}. "
                "Choose another run.dir."
            )
        seed_random(config.seed)
        splits = load_splits(config.data, template.package)
        model = fetch_model(config.model, known.get("revision"), site=config.compute.model_folder)
        if model.context and config.rollout.max_new_tokens >= model.context:
            raise RunError(
                f"rollout.max_new_tokens={config.rollout.max_new_tokens} leaves no room for a prompt "
                f"in the model's context of {model.context} tokens. Lower it."
            )
        plan = cls(config, template, directory, model, splits)
        plan.nodes()  # to check the wrappers
        return plan

    def nodes(self) -> Nodes:
        """Return the means to start this run's ranks and servers."""
        folders = container_folders(self.directory, self.template, self.model)
        scripts, compute = shipped("run_in_venv.sh").parent, self.config.compute
        pythons = {kind: wrapped_python(kind, compute, scripts, folders) for kind in ("trainer", "vllm")}
        return Nodes(compute, self.directory.live, self.directory.logs, pythons)

    @property
    def checkpoints(self) -> Checkpoints:
        """The run's checkpoints."""
        return Checkpoints(self.directory.checkpoints, self.config.checkpoint)

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Lock the run directory, and check that this launch may continue its run.

        Yield whether there is anything left to do; if there is, the launch has been recorded.
        """
        if (status := Status.observe(self.directory)).is_live and status.job:
            raise RunError(
                f"run.dir: {self.directory.path} is in use by job {status.job.id}, which is {status.state}. "
                "Stop it with `rlvr stop`, or choose another run.dir."
            )
        with self.directory.locked():
            stored = without_secrets(self.config.model_dump())
            stored["run"]["dir"] = str(self.directory.path)
            identity = {
                "model": self.model.name,
                "revision": self.model.revision,
                "data_hash": self.splits.fingerprint(),
            }
            code = describe_code(self.template.folder)
            steps = self.checkpoints.steps()
            if not steps and self.directory.final.exists():
                raise RunError(
                    f"run.dir: {self.directory.path} has a final/ but no checkpoint to go on from. "
                    "Choose another run.dir; model.name can be that final/."
                )
            changes = self._check_resume(steps[-1], stored, identity, code) if steps else []
            if (
                steps[-1:] == [self.config.train.steps]
                and status.state == "finished"
                and self.directory.final.exists()
            ):
                log.info(f"{self.directory.path} is finished. Raise train.steps, or choose another run.dir.")
                yield False
                return
            if steps:
                log.info(
                    f"Resuming from step {steps[-1]}."
                    + "".join(f"\n  changed: {change}" for change in changes)
                )
            self.directory.record_launch(
                identity, stored, code | identity | {"model_folder": str(self.model.folder)}
            )
            yield True

    def _check_resume(
        self, step: int, new: dict[str, Any], identity: dict[str, Any], code: dict[str, Any]
    ) -> list[str]:
        """Refuse a resume that would not continue the same experiment, and list what has changed."""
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
        return changes


def load_functions(config: Config, template: Template) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Import the agent factory and the reward."""
    agent = load_target("agent", config.agent, template.package, "task")
    return agent, load_target("reward", config.reward, template.package, "task", "episode")


def settings_hash(config: Config) -> str:
    """Hash the settings that change the result. Keys at their defaults are left out, so new keys are too."""
    return digest(science(without_secrets(config.model_dump(exclude_defaults=True))))[:8]


def runs_folder(config: Config) -> Path:
    """Return the folder for runs that have no `run.dir`."""
    scratch = config.compute.scratch
    return expand_path(scratch) / "rlvr" / "runs" if scratch else Path("runs").absolute()


def directory_of(config: Config, template: Template) -> RunDirectory:
    """Name a run by its settings, so that the same command resumes it and another starts a new one."""
    default = runs_folder(config) / f"{template.folder.name}-{settings_hash(config)}"
    return RunDirectory(Path(config.run.dir or default))


def container_folders(directory: RunDirectory, template: Template, model: ModelFiles | None) -> list[Path]:
    """List what a container must see. The files of a hub model are links into its cache's blobs."""
    folders = [directory.path, Path.cwd(), *template.roots]
    return [*folders, model.folder.parents[2] if model.revision else model.folder] if model else folders

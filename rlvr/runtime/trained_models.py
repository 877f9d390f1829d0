"""Let `model.name` be a run, one of its checkpoints, or the name of a model at an endpoint."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from rlvr.config.schema import Config, validate
from rlvr.errors import RunError, first_line, renamed
from rlvr.models.fetch import (
    Checkpoint,
    ModelFiles,
    fetch_model,
    fetch_scorer,
    model_identity,
    pinned_commit,
)
from rlvr.runs.checkpoints import saved_steps, step_folder
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.types import Role
from rlvr.utils.files import atomic_folder

log = logging.getLogger(__name__)


def trained_model(name: str) -> str:
    """Return a finished run's `final/`, another run's newest checkpoint, and any other name as it is."""
    if not (Path(name).expanduser() / "run.json").is_file():
        return name
    steps = saved_steps((directory := RunDirectory(Path(name))).checkpoints)
    if directory.final.is_dir() and (not steps or Status.read(directory).state == "finished"):
        return str(directory.final)
    if not steps:
        raise RunError(
            f"model.name: the run {directory.path} has saved no weights yet. Wait for a checkpoint."
        )
    return str(step_folder(directory.checkpoints, steps[-1]))


def find_critics(config: Config, policy: ModelFiles, *, weights: bool = True) -> dict[Role, ModelFiles]:
    """Find the models that `algorithm.critic` names. They read the policy's ids, so they need its tokens."""
    found = {}
    for algorithm in [] if config.eval.only else [stage.algorithm for stage in config.by_stage]:
        for role in algorithm.other_roles:
            key = "cost_model" if role == "cost_critic" else "model"
            if not (name := getattr(algorithm.critic, key)):
                continue
            if role == "process":
                raise RunError("PRIME's reward model starts as the policy. Set algorithm.critic.model=null.")
            with renamed({"model.name": f"algorithm.critic.{key}"}):
                found[role] = fetch_scorer(name, site=config.compute.model_folder, weights=weights)
            ours, theirs = (
                m.settings("tokenizer.json").get("model", {}).get("vocab") for m in (policy, found[role])
            )
            if ours != theirs:
                raise RunError(
                    f"algorithm.critic.{key}: {name} has another tokenizer than the policy. Set it to null."
                )
    return found


def find_model(config: Config, pinned: str | None = None, *, weights: bool = True) -> ModelFiles:
    """Find the policy's files. A checkpoint has those of the model that its run started from."""
    if config.eval.url:
        return ModelFiles(config.model.name, Path.cwd(), None)
    site, name = config.compute.model_folder, model_identity(trained_model(config.model.name))
    if not (Path(name) / "state.json").is_file():
        return fetch_model(config.model.model_copy(update={"name": name}), pinned, site=site, weights=weights)
    if not config.eval.only:
        raise RunError(
            f"model.name: {name} is a checkpoint, which can be evaluated but not started from. "
            "Give a run's final/; a run writes it when it reaches train.steps."
        )
    run = RunDirectory(Path(name).parents[1])
    if not (identity := run.identity()):
        raise RunError(f"model.name: {name} is outside its run. Put it back in the run's checkpoints/.")
    trained = validate(run.stored_config())
    own = config.model.model_dump(include={"chat_template", "template_args"}, exclude_defaults=True)
    start = trained.model.model_copy(update={"name": identity["model"]} | own)
    base = fetch_model(start, pinned_commit(identity, "revision"), site=site, weights=weights)
    return replace(base, name=name, checkpoint=Checkpoint(Path(name) / "trainer", trained.train.lora))


def hold_checkpoint(model: ModelFiles, folder: Path) -> ModelFiles:
    """Link a checkpoint's files into `folder`: its run may delete it while a job waits in the queue."""
    if not (saved := model.checkpoint):
        return model
    try:
        with atomic_folder(folder / saved.folder.name, durable=False) as links:
            for file in filter(Path.is_file, saved.folder.iterdir()):
                os.link(file, links / file.name)
    except OSError as error:
        log.warning(
            f"Cannot link {model.name} into {folder} ({first_line(error)}), so its run may delete it before "
            "the job starts. Put run.dir on the same disk, or raise that run's checkpoint.keep_last."
        )
        return model
    return replace(model, checkpoint=replace(saved, folder=folder / saved.folder.name))

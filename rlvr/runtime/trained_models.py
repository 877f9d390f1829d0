"""Find the files of the policy and its critics.

Besides a hub name or a folder, `model.name` may be another run, one of a run's checkpoints, or the name of a
model at an endpoint.
"""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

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
    """Resolve a run's directory to the folder of its newest weights. Return any other name as it is."""
    if not (Path(name).expanduser() / "run.json").is_file():
        return name

    # A run that was made longer after it had finished has checkpoints that are newer than its final/.
    directory = RunDirectory(Path(name))
    steps = saved_steps(directory.checkpoints)
    if directory.final.is_dir() and (not steps or Status.read(directory).state == "finished"):
        return str(directory.final)

    if not steps:
        raise RunError(
            f"model.name: the run {directory.path} has saved no weights yet. Wait for a checkpoint."
        )
    return str(step_folder(directory.checkpoints, steps[-1]))


def find_critics(config: Config, policy: ModelFiles, *, weights: bool = True) -> dict[Role, ModelFiles]:
    """Find the models that `algorithm.critic` names, by role. A role without one starts as the policy."""
    if config.eval.only:
        return {}

    critics = {}
    for stage in config.by_stage:
        for role in stage.algorithm.other_roles:
            field = "cost_model" if role == "cost_critic" else "model"
            name = getattr(stage.algorithm.critic, field)
            if not name:
                continue
            if role == "process":
                raise RunError("PRIME's reward model starts as the policy. Set algorithm.critic.model=null.")

            key = f"algorithm.critic.{field}"
            with renamed({"model.name": key}):
                critic = fetch_scorer(name, site=config.compute.model_folder, weights=weights)
            if _vocabulary(policy) != _vocabulary(critic):  # A critic is given the policy's token ids.
                raise RunError(f"{key}: {name} has another tokenizer than the policy. Set it to null.")
            critics[role] = critic
    return critics


def _vocabulary(model: ModelFiles) -> Any:
    """Return the vocabulary in a model's `tokenizer.json`, or None if it has none."""
    tokenizer = model.settings("tokenizer.json")
    return tokenizer.get("model", {}).get("vocab")


def find_model(config: Config, pinned: str | None = None, *, weights: bool = True) -> ModelFiles:
    """Find the policy's files, and download them if need be.

    Args:
        config: Names the model.
        pinned: The hub commit that an earlier launch of the run found.
        weights: With False, only the model's config and tokenizer are downloaded.
    """
    if config.eval.url:  # A model at an endpoint has no files.
        return ModelFiles(config.model.name, Path.cwd(), None)

    name = model_identity(trained_model(config.model.name))
    if (Path(name) / "state.json").is_file():
        return _find_checkpoint(config, name, weights=weights)

    model = config.model.model_copy(update={"name": name})
    return fetch_model(model, pinned, site=config.compute.model_folder, weights=weights)


def _find_checkpoint(config: Config, name: str, *, weights: bool) -> ModelFiles:
    """Find the files for the checkpoint in the folder `name`.

    A checkpoint has only the trained tensors. The rest comes from the model that its run started from.
    """
    if not config.eval.only:
        raise RunError(
            f"model.name: {name} is a checkpoint, which can be evaluated but not started from. "
            "Give a run's final/; a run writes it when it reaches train.steps."
        )

    run = RunDirectory(Path(name).parents[1])  # The checkpoint is RUN/checkpoints/step-N.
    identity = run.identity()
    if not identity:
        raise RunError(f"model.name: {name} is outside its run. Put it back in the run's checkpoints/.")
    run_config = validate(run.stored_config())

    # The chat format is the one that it was trained with, unless this evaluation sets its own.
    chat_keys = {"chat_template", "template_args", "processor_args"}
    chat_settings = config.model.model_dump(include=chat_keys, exclude_defaults=True)
    base_config = run_config.model.model_copy(update={"name": identity["model"]} | chat_settings)
    pinned = pinned_commit(identity, "revision")
    base = fetch_model(base_config, pinned, site=config.compute.model_folder, weights=weights)

    checkpoint = Checkpoint(Path(name) / "trainer", run_config.train.lora, run_config.train.freeze_vision)
    return replace(base, name=name, checkpoint=checkpoint)


def hold_checkpoint(model: ModelFiles, folder: Path) -> ModelFiles:
    """Hard-link a checkpoint's files into `folder`, since its run may delete it while a job is queued.

    Returns:
        The model, with its checkpoint in `folder`. It is unchanged if it is no checkpoint, or if the links
        cannot be made.
    """
    checkpoint = model.checkpoint
    if not checkpoint:
        return model

    held = folder / checkpoint.folder.name
    try:
        with atomic_folder(held, durable=False) as links:
            for file in checkpoint.folder.iterdir():
                if file.is_file():  # The subfolders are those of critics, which are not evaluated.
                    os.link(file, links / file.name)
    except OSError as error:
        log.warning(
            f"Cannot link {model.name} into {folder} ({first_line(error)}), so its run may delete it before "
            "the job starts. Put run.dir on the same disk, or raise that run's checkpoint.keep_last."
        )
        return model
    return replace(model, checkpoint=replace(checkpoint, folder=held))

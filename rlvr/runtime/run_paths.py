"""Find a run's directory from its config, and the folders that a container must see for it.

A run without `run.dir` is named by a hash of its settings, so the same command resumes it and any other
starts a new one. What goes into these hashes must never change, or commands no longer find their old runs.
"""

from pathlib import Path

from rlvr.cluster.config import expand_path
from rlvr.config.schema import Config
from rlvr.config.template import Template, is_training_loop
from rlvr.models.fetch import ModelFiles
from rlvr.runs.changes import result_settings, without_secrets
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.trained_models import trained_model
from rlvr.types import digest

HASH_DIGITS = 8


def settings_hash(config: Config) -> str:
    """Hash the settings that change a run's result."""
    # Keys at their defaults are left out, so that a key which a later release adds changes no hash.
    values = without_secrets(config.model_dump(exclude_defaults=True))
    return digest(result_settings(values))[:HASH_DIGITS]


def evaluation_hash(config: Config, template: Template) -> str | None:
    """Hash all that the episodes of a standalone evaluation depend on. Return None for a training run.

    An evaluation reuses the episodes in its directory. So unlike a run's hash, this one also covers the
    template's code and the age of local weights.
    """
    if not config.eval.only:
        return None

    name = config.model.name if config.eval.url else trained_model(config.model.name)
    folder = Path(name).expanduser()
    weight_files = [*folder.glob("*.safetensors"), *folder.glob("trainer/*.distcp")]
    weight_times = sorted(file.stat().st_mtime for file in weight_files)

    # An evaluation never runs the training loop, so adding or editing one must not lose its episodes.
    sources = sorted(template.folder.rglob("*.py"))
    code = [path.read_bytes() for path in sources if not is_training_loop(path)]

    no_effect_on_episodes = {"every", "keep", "key_variable", "concurrency"}
    eval_settings = config.eval.model_dump(exclude=no_effect_on_episodes, exclude_defaults=True)
    return digest(settings_hash(config), eval_settings, config.precision, code, weight_times)[:HASH_DIGITS]


def runs_folder(config: Config) -> Path:
    """Return the folder for runs that have no `run.dir`."""
    if config.compute.scratch:
        return expand_path(config.compute.scratch) / "rlvr" / "runs"
    return Path("runs").absolute()


def directory_of(config: Config, template: Template) -> RunDirectory:
    """Return a run's directory: `run.dir`, or else one that is named by the template and the settings."""
    name = f"eval-{evaluation_hash(config, template)}" if config.eval.only else settings_hash(config)
    default = runs_folder(config) / f"{template.folder.name}-{name}"
    return RunDirectory(Path(config.run.dir or default))


def container_folders(directory: RunDirectory, template: Template, *models: ModelFiles | None) -> list[Path]:
    """List the folders that a container must see, each once. A model that is None is skipped."""
    folders = [directory.path, Path.cwd(), *template.roots]
    present = [model for model in models if model]
    for model in present:
        if model.revision:
            # A hub model's folder, CACHE/models--NAME/snapshots/COMMIT, has only links to the cache's blobs.
            folders.append(model.folder.parents[2])
        else:
            folders.append(model.folder)

    for model in present:
        if model.checkpoint:
            folders.append(model.checkpoint.folder)
    return list(dict.fromkeys(folders))

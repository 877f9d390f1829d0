"""Where a run lives, and which folders it needs."""

from pathlib import Path

from rlvr.cluster.config import expand_path
from rlvr.config.schema import Config
from rlvr.config.template import Template
from rlvr.models.fetch import ModelFiles
from rlvr.runs.changes import result_settings, without_secrets
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.trained_models import trained_model
from rlvr.types import digest


def settings_hash(config: Config) -> str:
    """Hash the settings that change the result. Keys at their defaults are left out, so new keys are too."""
    return digest(result_settings(without_secrets(config.model_dump(exclude_defaults=True))))[:8]


def evaluation_hash(config: Config, template: Template) -> str | None:
    """Hash what an evaluation's episodes depend on, down to the age of local weights. None for training."""
    if not config.eval.only:
        return None
    folder = Path(config.model.name if config.eval.url else trained_model(config.model.name)).expanduser()
    code = [path.read_bytes() for path in sorted(template.folder.rglob("*.py"))]
    files = [*folder.glob("*.safetensors"), *folder.glob("trainer/*.distcp")]
    settings = config.eval.model_dump(
        exclude={"every", "keep", "key_variable", "concurrency"}, exclude_defaults=True
    )
    return digest(
        settings_hash(config),
        settings,
        config.precision,
        code,
        sorted(file.stat().st_mtime for file in files),
    )[:8]


def runs_folder(config: Config) -> Path:
    """Return the folder for runs that have no `run.dir`."""
    scratch = config.compute.scratch
    return expand_path(scratch) / "rlvr" / "runs" if scratch else Path("runs").absolute()


def directory_of(config: Config, template: Template) -> RunDirectory:
    """Name a run by its settings, so that the same command resumes it and another starts a new one."""
    name = f"eval-{evaluation_hash(config, template)}" if config.eval.only else settings_hash(config)
    default = runs_folder(config) / f"{template.folder.name}-{name}"
    return RunDirectory(Path(config.run.dir or default))


def container_folders(directory: RunDirectory, template: Template, *models: ModelFiles | None) -> list[Path]:
    """List what a container must see. The files of a hub model are links into its cache's blobs."""
    weights = [model.folder.parents[2] if model.revision else model.folder for model in models if model]
    weights += [model.checkpoint.folder for model in models if model and model.checkpoint]
    return list(dict.fromkeys([directory.path, Path.cwd(), *template.roots, *weights]))

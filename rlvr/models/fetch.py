"""Find a model's files, and refuse a model that cannot be trained. Nothing here imports torch."""

import json
import logging
import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlvr.cluster.config import expand_path
from rlvr.errors import RunError, first_line
from rlvr.models.config import LoraConfig, ModelConfig

log = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHTS, OLD_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"

PUBLISHERS = frozenset(
    {
        "allenai",
        "deepseek-ai",
        "google",
        "huggingfacetb",
        "meta-llama",
        "microsoft",
        "mistralai",
        "openai",
        "qwen",
    }
)
"""The owners whose models a site's folder is taken to hold, where it keeps models without their owners."""
NO_COMMIT = ""
"""The pin of a model that a run has taken from a folder, and not from the hub."""


@dataclass(frozen=True)
class Checkpoint:
    """Trained weights to lay over a model."""

    folder: Path
    lora: LoraConfig


@dataclass(frozen=True)
class ModelFiles:
    """A model on the disk. `name` is its hub name or its absolute path."""

    name: str
    folder: Path
    revision: str | None
    chat_template: str | None = None
    """`tools`, or the text of a template, in place of the model's own."""
    template_args: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None

    def settings(self, file: str) -> dict[str, Any]:
        """Read one of the model's JSON files; a missing one is empty."""
        path = self.folder / file
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise RunError(
                f"{path} is not valid JSON ({error}). Copy or download the model again."
            ) from error

    @property
    def text_config(self) -> dict[str, Any]:
        """The config of the language model, which may be one part of the whole."""
        config = self.settings("config.json")
        return config.get("text_config") or config

    @property
    def context(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""
        config = self.text_config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type")) in ("longrope", "su"):
            # Past this length, one long sequence changes the logits of all the others in its batch.
            return (rope | config).get("original_max_position_embeddings")
        return config.get("max_position_embeddings") or config.get("n_positions")


def model_identity(name: str) -> str:
    """Spell a model's name the same way from any working folder."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def pinned_commit(record: dict[str, Any], key: str) -> str | None:
    """Return what a run's record pins a model to: a commit or `NO_COMMIT`. A new run has no pin."""
    return (record[key] or NO_COMMIT) if key in record else None


def fetch_model(
    config: ModelConfig,
    pinned: str | None = None,
    *,
    site: str | None = None,
    weights: bool = True,
    chat: bool = True,
) -> ModelFiles:
    """Find a model as a folder, in the `site`'s folder of models, or on the hub at the `pinned` commit.

    Weights are downloaded only once the small files have passed the checks.
    """
    name = model_identity(config.name)
    level = logging.INFO if weights else logging.DEBUG  # A launch looks at the config alone first.
    if Path(name).is_dir():
        files = ModelFiles(name, Path(name), None)
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise RunError(f"model.name: there is no folder {name}. Check the path, or give a hub name.")
    elif not config.revision and (copy := _site_copy(name, site, pinned, level)):
        files = ModelFiles(name, copy, None)
        log.log(
            level, f"Using the site's {copy} for {name}; compute.model_folder=null takes the hub's instead."
        )
    else:
        folder = _download(name, pinned or config.revision, SMALL_FILES, quiet=True)
        files = ModelFiles(name, folder, folder.name)
    if not files.settings("config.json"):
        raise RunError(f"model.name: {name} has no config.json. Give a model, such as a run's final/.")
    files = replace(files, chat_template=_template(config.chat_template), template_args=config.template_args)
    own = any(files.folder.glob("chat_template.*")) or files.settings("tokenizer_config.json").get(
        "chat_template"
    )
    if chat and not own and files.chat_template in (None, "tools"):
        raise RunError(
            f"model.name: {name} has no chat template. "
            "Use its instruct version, or give a Jinja file as model.chat_template."
        )
    if files.revision and not weights:
        return files
    if files.revision:
        cached = any(files.folder.glob(WEIGHTS))
        _download(name, files.revision, [WEIGHTS], quiet=cached or not sys.stderr.isatty())
    if not chat and not any(files.folder.glob(WEIGHTS)):  # Many reward models are older than safetensors.
        if files.revision:
            _download(name, files.revision, [OLD_WEIGHTS], quiet=True)
        if any(files.folder.glob(OLD_WEIGHTS)):
            return files
    if not any(files.folder.glob(WEIGHTS)):
        raise RunError(f"model.name: {name} has no model.safetensors. Save it again with save_pretrained.")
    return files


def fetch_scorer(
    name: str, pinned: str | None = None, *, site: str | None = None, weights: bool = True
) -> ModelFiles:
    """Find a model that needs no chat template, at a `pinned` revision. A run stands for its `final/`."""
    if ((run := Path(name).expanduser()) / "run.json").is_file():
        if not (run / "final").is_dir():
            raise RunError(f"model.name: the run {name} has no final/ yet. Let it finish.")
        name = str(run / "final")
    return fetch_model(ModelConfig(name=name), pinned, site=site, weights=weights, chat=False)


def _template(name: str | None) -> str | None:
    """Read the file that `model.chat_template` names."""
    try:
        return Path(name).expanduser().read_text("utf-8-sig") if name and name != "tools" else name
    except (OSError, ValueError) as error:
        raise RunError(
            f"model.chat_template: cannot read {name} ({first_line(error)}). Give a Jinja file, or `tools`."
        ) from error


def _site_copy(name: str, site: str | None, pinned: str | None, level: int) -> Path | None:
    """Look for a hub model in a site's folder, unless the run is pinned to a commit on the hub.

    Many sites leave the owner out. Their `Qwen3-8B` is `Qwen/Qwen3-8B`, and not someone's fine-tune of that
    name. A run that has started from such a folder stays with it, whoever the owner is.
    """
    if pinned or not site:
        return None
    with_owner = expand_path(site) / name
    if os.access(with_owner / "config.json", os.R_OK):
        return with_owner
    owner, _, model = name.rpartition("/")
    without_owner = expand_path(site) / model
    if not os.access(without_owner / "config.json", os.R_OK):
        return None
    if owner.lower() in PUBLISHERS or pinned == NO_COMMIT:
        return without_owner
    log.log(
        level,
        f"The site's {without_owner} may not be {owner}'s model, so {name} comes from the hub. "
        "To use that folder, give its path as the name.",
    )
    return None


def _download(name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """Fetch files from the hub, or find them in its cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except GatedRepoError as error:
        raise RunError(
            f"model.name: {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login`."
        ) from error
    except Exception as error:
        raise RunError(
            f"model.name: {name} is no folder here, and the hub did not give it ({first_line(error)}). "
            "Check the name and the network; for a private model, run `hf auth login`."
        ) from error

"""Find or download a model's files, and refuse a model that cannot be trained.

Nothing here imports torch, so that a launch can check its model quickly, before any job is queued.
"""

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
from rlvr.models.vision_families import Vision, vision_of

log = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
"""The configs, the tokenizer and the chat template."""
WEIGHTS = "model*.safetensors"
OLD_WEIGHTS = "pytorch_model*.bin"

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
    """A run's checkpoint to load into a model, and the settings that decided which weights it has."""

    folder: Path
    lora: LoraConfig
    freeze_vision: bool = True


@dataclass(frozen=True)
class ModelFiles:
    """A model on the disk, with the changes that the config makes to its chat template."""

    name: str
    """Its hub name or its absolute path."""
    folder: Path
    revision: str | None
    """Its commit on the hub, or None if it did not come from there."""
    chat_template: str | None = None
    """`tools`, or the text of a template, in place of the model's own."""
    template_args: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    vision: Vision | None = None
    """How the model sees images in this run, or None if it does not."""

    def settings(self, file: str) -> dict[str, Any]:
        """Read one of the model's JSON files, such as config.json. A missing one reads as empty."""
        path = self.folder / file
        if not path.exists():
            return {}
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise RunError(
                f"{path} is not valid JSON ({error}). Copy or download the model again."
            ) from error

    @property
    def family(self) -> str:
        """The `model_type` of the whole model."""
        return self.settings("config.json").get("model_type", "")

    @property
    def text_config(self) -> dict[str, Any]:
        """The config of the language model, which in a multimodal model is one section of config.json."""
        config = self.settings("config.json")
        return config.get("text_config") or config

    @property
    def context(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""
        config = self.text_config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope_type = rope.get("rope_type", rope.get("type"))
        if rope_type in ("longrope", "su"):
            # Past this length, one long sequence changes the logits of all the others in its batch.
            return (rope | config).get("original_max_position_embeddings")
        return config.get("max_position_embeddings") or config.get("n_positions")


def model_identity(name: str) -> str:
    """Return a model's absolute path or its hub name, which is the same from any working directory."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def pinned_commit(record: dict[str, Any], key: str) -> str | None:
    """Return what a run's record pins a model to: a commit or `NO_COMMIT`. A new run has no pin."""
    if key not in record:
        return None
    return record[key] or NO_COMMIT


def fetch_model(
    config: ModelConfig,
    pinned: str | None = None,
    *,
    site: str | None = None,
    weights: bool = True,
    chat: bool = True,
) -> ModelFiles:
    """Find a model in a folder, among a site's models or on the hub, and check that it can be used.

    Weights are downloaded only once the small files have passed the checks.

    Args:
        config: The `model` section.
        pinned: The commit that a run started with, from `pinned_commit`. It beats `config.revision`.
        site: The cluster's shared folder of models, `compute.model_folder`.
        weights: Whether to download the weights of a hub model too.
        chat: Whether the model must have a chat template. A reward model need not.
    """
    # A launch fetches twice, first without the weights. Only the second time is worth telling.
    log_level = logging.INFO if weights else logging.DEBUG
    files = _locate(config, pinned, site, log_level)
    if not files.settings("config.json"):
        raise RunError(f"model.name: {files.name} has no config.json. Give a model, such as a run's final/.")

    chat_template = _read_template(config.chat_template)
    files = replace(files, chat_template=chat_template, template_args=config.template_args)
    files = replace(files, vision=vision_of(config, files.family))
    needs_own_template = chat and chat_template in (None, "tools")
    has_own_template = _has_chat_template(files)
    if needs_own_template and not has_own_template:
        raise RunError(
            f"model.name: {files.name} has no chat template. "
            "Use its instruct version, or give a Jinja file as model.chat_template."
        )

    # A folder's weights cost nothing to look for, so they are always checked.
    if weights or not files.revision:
        _require_weights(files, allow_old_format=not chat)
    return files


def fetch_scorer(
    name: str, pinned: str | None = None, *, site: str | None = None, weights: bool = True
) -> ModelFiles:
    """Find a reward model, as `fetch_model` does. It needs no chat template, and a run means its `final/`."""
    run = Path(name).expanduser()
    if (run / "run.json").is_file():
        if not (run / "final").is_dir():
            raise RunError(f"model.name: the run {name} has no final/ yet. Let it finish.")
        name = str(run / "final")
    return fetch_model(ModelConfig(name=name), pinned, site=site, weights=weights, chat=False)


def _locate(config: ModelConfig, pinned: str | None, site: str | None, log_level: int) -> ModelFiles:
    """Find a model's folder. Of a model on the hub, only the small files are downloaded."""
    name = model_identity(config.name)
    if Path(name).is_dir():
        return ModelFiles(name, Path(name), revision=None)

    looks_like_a_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    if looks_like_a_path:
        raise RunError(f"model.name: there is no folder {name}. Check the path, or give a hub name.")

    if not config.revision:  # A site's copy does not say which revision it is.
        copy = _site_copy(name, site, pinned, log_level)
        if copy:
            log.log(
                log_level,
                f"Using the site's {copy} for {name}; compute.model_folder=null takes the hub's instead.",
            )
            return ModelFiles(name, copy, revision=None)

    folder = _download(name, pinned or config.revision, SMALL_FILES, quiet=True)
    return ModelFiles(name, folder, revision=folder.name)  # The hub's cache names a snapshot by its commit.


def _has_chat_template(files: ModelFiles) -> bool:
    """Tell whether a model comes with a chat template, in a file of its own or in its tokenizer's config."""
    if any(files.folder.glob("chat_template.*")):
        return True
    return bool(files.settings("tokenizer_config.json").get("chat_template"))


def _require_weights(files: ModelFiles, *, allow_old_format: bool) -> None:
    """Download the weights of a hub model, and refuse a model that has none."""
    if files.revision:
        is_cached = any(files.folder.glob(WEIGHTS))
        _download(files.name, files.revision, [WEIGHTS], quiet=is_cached or not sys.stderr.isatty())
    if any(files.folder.glob(WEIGHTS)):
        return

    if allow_old_format:  # Many reward models are older than safetensors.
        if files.revision:
            _download(files.name, files.revision, [OLD_WEIGHTS], quiet=True)
        if any(files.folder.glob(OLD_WEIGHTS)):
            return
    raise RunError(f"model.name: {files.name} has no model.safetensors. Save it again with save_pretrained.")


def _read_template(name: str | None) -> str | None:
    """Return the text of the file that `model.chat_template` names. None and `tools` stay as they are."""
    if not name or name == "tools":
        return name
    try:
        return Path(name).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise RunError(
            f"model.chat_template: cannot read {name} ({first_line(error)}). Give a Jinja file, or `tools`."
        ) from error


def _site_copy(name: str, site: str | None, pinned: str | None, log_level: int) -> Path | None:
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
        log_level,
        f"The site's {without_owner} may not be {owner}'s model, so {name} comes from the hub. "
        "To use that folder, give its path as the name.",
    )
    return None


def _download(name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """Download the files that match `patterns`, unless the hub's cache has them, and return their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    progress_bars = disable_progress_bars if quiet else nullcontext
    try:
        with progress_bars():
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

"""The `data` section of the config, and the kinds of source that it can name."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rlvr.utils.settings import Section

KINDS = ("mix", "file", "hub", "_target_")
"""The keys that say what kind a source is. If a source has several, the first of these decides."""
MAX_IMAGE_PIXELS = 64_000_000
"""A phone's photo has up to 50 million, which take 150 MB once they are decoded."""


class Columns(Section):
    """The columns that hold the prompt, the reference and the images, if they do not have usual names.

    A `reference` that is left out is looked for under the usual names. One that is set to null says that
    the rows have none. The same goes for `images`.
    """

    prompt: str | None = None
    reference: str | None = None
    images: str | None = None

    @property
    def hides_images(self) -> bool:
        """Whether the rows are to be read without their images."""
        return "images" in self.model_fields_set and not self.images


class Selection(Section):
    """The keys that every source has: which rows to take, their weight in a mix, and their label."""

    skip: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1)
    weight: float | None = Field(default=None, gt=0)
    data_source: str | None = None

    @classmethod
    def of(cls, source: dict[str, Any]) -> "Selection":
        """Read these keys from a source, and ignore its others."""
        own_keys = {key: value for key, value in source.items() if key in cls.model_fields}
        return cls.model_validate(own_keys)


class FileSource(Selection):
    """A file of rows."""

    file: str
    columns: Columns = Columns()


class HubSource(Selection):
    """A data set on the Hugging Face Hub."""

    hub: str
    config: str | None = None
    split: str = "train"
    eval_split: str | None = None
    revision: str | None = None
    columns: Columns = Columns()


def _check_source(source: Any) -> Any:
    """Validate a source, and return it as a path or a mapping. A list stands for a mix."""
    if isinstance(source, str):
        return source
    if isinstance(source, list):
        source = {"mix": source}

    kind = _kind_of(source)
    if kind is None or (kind == "_target_" and not isinstance(source["_target_"], str)):
        raise ValueError(
            "give a file, {file: PATH}, {hub: NAME}, {_target_: FUNCTION} or {mix: [SOURCE, ...]}"
        )
    if kind == "_target_":
        Selection.of(source)  # The other keys are the function's arguments, and are checked when it loads.
        return source

    # Hydra merges mappings, so `{file: ...}` given over a template's generator still has its `_target_`.
    source = {key: value for key, value in source.items() if key != "_target_"}
    if kind == "mix":
        return _check_mix(source)
    if kind == "file":
        FileSource.model_validate(source)
    else:
        HubSource.model_validate(source)
    return source


def _kind_of(source: Any) -> str | None:
    """Return which of `KINDS` a source is, or None if it is no source."""
    if not isinstance(source, dict):
        return None
    return next((kind for kind in KINDS if kind in source), None)


def _check_mix(source: dict[str, Any]) -> dict[str, Any]:
    """Validate a mix, and flatten any mixes inside it."""
    members = source["mix"]
    if len(source) > 1 or not isinstance(members, list) or not members:
        raise ValueError("a mix is a list of sources, and has no other key")

    parts = []
    for member in members:
        parts += parts_of(_check_source(member))

    has_weight = [part.get("weight") is not None for part in parts]
    if any(has_weight) and not all(has_weight):
        raise ValueError("give every part of a mix a weight, or none")
    return {"mix": parts}


Source = Annotated[str | dict[str, Any], BeforeValidator(_check_source)]


def parts_of(source: Source) -> list[dict[str, Any]]:
    """Return the parts of a mix, or any other source as its only part."""
    if isinstance(source, str):
        return [{"file": source}]
    return source.get("mix", [source])


def needs_hub(source: Any) -> bool:
    """Tell whether a source, a part of it or the source of a generator is a hub data set."""
    if isinstance(source, dict):
        return "hub" in source or needs_hub(source.get("mix") or source.get("source"))
    if isinstance(source, list):
        return any(needs_hub(part) for part in source)
    return False


class DataConfig(Section):
    """Where tasks come from."""

    train: Source
    """A file, `{file: PATH}`, `{hub: NAME}`, `{_target_: FUNCTION}` or `{mix: [...]}`; see docs/data.md."""
    eval: Source | None = None
    """Like `data.train`. Left out, it is the training source's `eval_split` or a held-out part."""
    holdout: float = Field(default=0.05, ge=0, lt=1)
    """The share of `data.train` to hold out when there is no `data.eval` or `eval_split`."""
    holdout_seed: int = Field(default=0, ge=0)
    """Chooses the held-out prompts. `seed` does not, so that runs can be compared."""
    max_image_pixels: int = Field(default=MAX_IMAGE_PIXELS, ge=1)
    """An image with more, in the data or from an agent, is refused. `model.processor_args` scales images."""

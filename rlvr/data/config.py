"""The `data` section, and the sources that it names."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rlvr.utils.settings import Section

KINDS = ("mix", "file", "hub", "_target_")


class Columns(Section):
    """Where a row's parts are, if not under a usual name. A reference of null means that there is none."""

    prompt: str | None = None
    reference: str | None = None


class Selection(Section):
    """What any source may say about its rows."""

    skip: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1)
    weight: float | None = Field(default=None, gt=0)
    data_source: str | None = None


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


def _check_source(value: Any) -> Any:
    """Refuse what is none of the kinds of source."""
    value = {"mix": value} if isinstance(value, list) else value
    if isinstance(value, str):
        return value
    kind = next((kind for kind in KINDS if kind in value), None) if isinstance(value, dict) else None
    if kind is None or (kind == "_target_" and not isinstance(value[kind], str)):
        raise ValueError(
            "give a file, {file: PATH}, {hub: NAME}, {_target_: FUNCTION} or {mix: [SOURCE, ...]}"
        )
    if kind == "_target_":
        Selection.model_validate({key: item for key, item in value.items() if key in Selection.model_fields})
        return value
    value = {key: item for key, item in value.items() if key != "_target_"}  # Hydra merges mappings.
    if kind != "mix":
        (FileSource if kind == "file" else HubSource).model_validate(value)
        return value
    if len(value) > 1 or not isinstance(value["mix"], list) or not value["mix"]:
        raise ValueError("a mix is a list of sources, and has no other key")
    parts = [part for source in value["mix"] for part in parts_of(_check_source(source))]
    if len({part.get("weight") is None for part in parts}) > 1:
        raise ValueError("give every part of a mix a weight, or none")
    return {"mix": parts}


Source = Annotated[str | dict[str, Any], BeforeValidator(_check_source)]


def parts_of(source: Source) -> list[dict[str, Any]]:
    """Return the parts of a mix, or any other source as its only part."""
    return [{"file": source}] if isinstance(source, str) else source.get("mix", [source])


def needs_hub(source: Any) -> bool:
    """Tell whether a source, a part of it or the source of a generator is a hub data set."""
    if isinstance(source, dict):
        return "hub" in source or needs_hub(source.get("mix") or source.get("source"))
    return isinstance(source, list) and any(map(needs_hub, source))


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

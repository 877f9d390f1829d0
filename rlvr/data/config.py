"""The `data` section."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rlvr.settings import Section


class HubSource(Section):
    """A data set on the Hugging Face Hub."""

    hub: str
    config: str | None = None
    split: str = "train"
    eval_split: str | None = None
    revision: str | None = None


def _check_source(value: object) -> object:
    """Refuse what is none of the three kinds of source."""
    if isinstance(value, dict) and "hub" in value:
        value = {key: item for key, item in value.items() if key != "_target_"}  # Hydra merges mappings.
        HubSource.model_validate(value)
    elif not isinstance(value.get("_target_") if isinstance(value, dict) else value, str):
        raise ValueError("give a file, {hub: NAME} or {_target_: FUNCTION}")
    return value


Source = Annotated[str | dict[str, Any], BeforeValidator(_check_source)]


class DataConfig(Section):
    """Where tasks come from."""

    train: Source
    """A JSONL file, `{hub: NAME, config, split, eval_split, revision}`, or `{_target_: FUNCTION}`."""
    eval: Source | None = None
    """Like `data.train`. Left out, it is the training source's `eval_split` or a held-out part."""
    holdout: float = Field(default=0.05, ge=0, lt=1)
    """The share of `data.train` to hold out when there is no other evaluation set."""

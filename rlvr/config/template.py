"""A template's folder, and the config that Hydra composes from it."""

import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.cluster.snapshot import is_installed
from rlvr.errors import RunError

REPLACED = ("reward", "cost", "agent", "algorithm.", "data.", "eval.sets.", "eval.best_by")


def shipped(name: str) -> Path:
    """Find `templates`, `configs` or a wrapper: inside the package in a wheel, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).exists() else package.parent / name


def config_folders() -> list[Path]:
    """Return the user's config folder if there is one, and then the shipped one, which it beats."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "rlvr")
    return [folder for folder in (own, shipped("configs")) if os.path.isdir(folder)]  # noqa: PTH112 - never raises


@dataclass(frozen=True)
class Template:
    """A package with a `launch.py` and a `config.yaml`."""

    package: str
    folder: Path

    @classmethod
    def find(cls, package: str | None) -> "Template":
        """Locate an importable template."""
        spec = importlib.util.find_spec(f"{package}.launch") if package else None
        if not package or not spec or not spec.origin:
            raise RunError("Run a template as a module, from the folder above it: python -m FOLDER.launch")
        return cls(package, Path(spec.origin).parent)

    @property
    def roots(self) -> list[Path]:
        """The folder that the template is imported from, unless that is the environment's own."""
        return [] if is_installed(self.folder) else [self.folder.parents[self.package.count(".")]]

    def choices(self, group: str) -> list[str]:
        """List what `group=` can be set to."""
        folders = [root / group for root in (self.folder, *config_folders())]
        return sorted(
            {
                str(p.relative_to(folder).with_suffix(""))
                for folder in folders
                for p in folder.rglob("[!_]*.yaml")
            }
        )

    def compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Merge `configs/`, the template, its experiment, a benchmark and the command line, in that order."""
        from omegaconf import OmegaConf

        files = [folder / "user.yaml" for folder in reversed(config_folders())]
        with hydra_errors():
            user = {"user": OmegaConf.merge({}, *(OmegaConf.load(file) for file in files if file.exists()))}
            composed = OmegaConf.merge(user, self._hydra_compose(overrides))
            preset = OmegaConf.select(composed, "user.compute")
            if preset and not any(override.startswith("compute=") for override in overrides):
                return self.compose([f"compute={preset}", *overrides])
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        if values.get("stages") and not any(o.lstrip("+").startswith("train.steps=") for o in overrides):
            with suppress(KeyError, TypeError):  # Validation will say what is wrong.
                values.setdefault("train", {})["steps"] = sum(stage["steps"] for stage in values["stages"])
        return values

    def chosen(self, group: str, overrides: Sequence[str]) -> str | None:
        """Return what `group=` is set to, by the overrides, the experiment or the template."""
        with hydra_errors():
            return self._hydra_compose(overrides, return_hydra_config=True).hydra.runtime.choices.get(group)

    def _hydra_compose(self, overrides: Sequence[str], *, return_hydra_config: bool = False) -> Any:
        """Have Hydra compose the template's `config.yaml`."""
        from hydra import compose, initialize_config_dir

        search = "hydra.searchpath=[" + ",".join(f"'file://{folder}'" for folder in config_folders()) + "]"
        settable = [part for override in overrides for part in self._settable(override)]
        with initialize_config_dir(str(self.folder), version_base="1.3"):
            return compose("config", [search, *settable], return_hydra_config=return_hydra_config)

    def _settable(self, override: str) -> list[str]:
        """Let an override set a key that no YAML file mentions; pydantic knows which keys exist.

        Hydra merges mappings, but another function or source must not inherit the keys of the last.
        """
        key, _, value = override.partition("=")
        if override.startswith(("+", "~")):
            return [override]
        if not (choices := self.choices(key) if key.isidentifier() else []):
            replaces = re.match(r"\[|\{(.*[, ])?(_target_|file|hub|mix) ?:", value) and key.startswith(
                REPLACED
            )
            return [*[f"++{key}=null"] * bool(replaces), f"++{override}"]
        if value == "null":
            return []
        if value not in choices and "," not in value:
            raise RunError(f"There is no {override}. Choose from: {', '.join(choices)}.")
        return [f"+{override}" if key == "benchmark" else override]  # No template lists it, so it comes last.


def split_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Expand Hydra's sweep syntax, such as `a=1,2` and `seed=range(3)`, into each run's overrides."""
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from hydra.core.override_parser.overrides_parser import OverridesParser

    with hydra_errors():
        return BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(list(overrides)), None)[
            0
        ]


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Shorten the errors of Hydra, OmegaConf and YAML."""
    from hydra.errors import HydraException, OverrideParseException
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        yield
    except OverrideParseException as error:
        raise RunError(
            f"Cannot read {error.override.lstrip('+')!r}. Write key=value; "
            """put text with punctuation in two sets of quotes: 'key="a, b"'."""
        ) from error
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        reason = re.split(r"Config search path|\n\s*(?:full_key|reference_type):", str(error))[0]
        raise RunError(
            f"The config cannot be composed: {' '.join(reason.replace('++', '').split())}"
        ) from error

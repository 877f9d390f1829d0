"""A template's folder, and the config that Hydra composes from it."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.errors import RunError


def shipped(name: str) -> Path:
    """Return `templates` or `configs`: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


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

    def compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Merge `configs/`, the template, its experiment and the command line; each beats the one before."""
        from hydra import compose, initialize_config_dir
        from hydra.errors import HydraException, OverrideParseException
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException
        from yaml import YAMLError

        search = f"hydra.searchpath=['file://{shipped('configs')}']"
        try:
            with initialize_config_dir(str(self.folder), version_base="1.3"):
                composed = compose("config", [search, *map(self._settable, overrides)])
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        except OverrideParseException as error:
            raise RunError(
                f"Cannot read {error.override.lstrip('+')!r}. Write key=value; "
                """put text with punctuation in two sets of quotes: 'key="a, b"'."""
            ) from error
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            reason = re.split(r"Config search path|\n\s*(?:full_key|reference_type):", str(error))[0]
            raise RunError(f"The config cannot be composed: {' '.join(reason.split())}") from error
        return values

    def _settable(self, override: str) -> str:
        """Let an override set a key that no YAML file mentions; pydantic knows which keys exist."""
        key = override.partition("=")[0]
        is_group = any(any((root / key).rglob("*.yaml")) for root in (self.folder, shipped("configs")))
        return override if is_group or override.startswith(("+", "~")) else f"++{override}"

"""Find a template's folder, and have Hydra compose its config with the command line's overrides."""

import importlib.util
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.cluster.snapshot import is_installed
from rlvr.errors import RunError

REPLACED_KEYS = ("reward", "cost", "agent", "algorithm.", "data.", "eval.sets.", "eval.best_by", "loop.")
"""The starts of the keys that may hold a function or a data source."""
REPLACING_VALUE = re.compile(r"\[|\{(.*[, ])?(_target_|file|hub|mix) ?:")
"""A list, or a mapping that names a function or a data source."""
EQUALS_OR_LITERAL = re.compile(r"""=|\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\$\{[^}]*\}""")
"""An equals sign, or a part of a value in which one needs no escape: quotes, an escape, an interpolation."""


def shipped(name: str) -> Path:
    """Find `templates`, `configs` or a wrapper: inside the package in a wheel, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    if (package / name).exists():
        return package / name
    return package.parent / name


def user_config_folder() -> Path:
    """Return the folder of the user's own `user.yaml` and presets, which need not exist."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config_home, "rlvr")


def config_folders() -> list[Path]:
    """Return the folders of shared configs, the first of which wins: any of the user's, and the shipped."""
    folders = [user_config_folder(), shipped("configs")]
    return [folder for folder in folders if os.path.isdir(folder)]  # noqa: PTH112 - Path.is_dir can raise


@dataclass(frozen=True)
class Template:
    """A Python package with a `launch.py` and a `config.yaml`."""

    package: str
    """Its import path, such as `templates.rl.rlvr.grpo`."""
    folder: Path

    @classmethod
    def find(cls, package: str | None) -> "Template":
        """Locate a template by its import path, which is None if its `launch.py` was run as a file."""
        if package:
            spec = importlib.util.find_spec(f"{package}.launch")
            if spec and spec.origin:
                return cls(package, Path(spec.origin).parent)
        raise RunError("Run a template as a module, from the folder above it: python -m FOLDER.launch")

    @property
    def roots(self) -> list[Path]:
        """The folder that a job needs on its path to import the template. An installed one needs none."""
        if is_installed(self.folder):
            return []
        depth = self.package.count(".")
        return [self.folder.parents[depth]]

    def choices(self, group: str) -> list[str]:
        """List the options of a Hydra config group, such as `algorithm` or `compute`."""
        names = set()
        for root in (self.folder, *config_folders()):
            folder = root / group
            for file in folder.rglob("[!_]*.yaml"):  # A name with _ in front is only a part of others.
                names.add(str(file.relative_to(folder).with_suffix("")))
        return sorted(names)

    def compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Return the config's values, which are not yet validated.

        They are merged from `configs/`, the template, its experiment, a benchmark and the command line, in
        that order.
        """
        from omegaconf import OmegaConf

        OmegaConf.register_new_resolver("gpu_group", _gpu_group, replace=True)
        with hydra_errors():
            composed = OmegaConf.merge({"user": _user_settings()}, self._hydra_compose(overrides))

            # The user's default preset is itself part of the config, so it takes a second composition.
            preset = OmegaConf.select(composed, "user.compute")
            if preset and not any(override.startswith("compute=") for override in overrides):
                return self.compose([f"compute={preset}", *overrides])
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)

        # A run with stages is as long as they are together, unless the command line says otherwise.
        steps_given = any(override.lstrip("+").startswith("train.steps=") for override in overrides)
        if values.get("stages") and not steps_given:
            with suppress(KeyError, TypeError):  # Validation will say what is wrong.
                steps = sum(stage["steps"] for stage in values["stages"])
                values.setdefault("train", {})["steps"] = steps
        return values

    def chosen(self, group: str, overrides: Sequence[str]) -> str | None:
        """Return the option of a config group that the overrides, the experiment or the template choose."""
        with hydra_errors():
            composed = self._hydra_compose(overrides, return_hydra_config=True)
            return composed.hydra.runtime.choices.get(group)

    def _hydra_compose(self, overrides: Sequence[str], *, return_hydra_config: bool = False) -> Any:
        """Have Hydra compose the template's `config.yaml`."""
        from hydra import compose, initialize_config_dir

        search_path = ",".join(f"'file://{folder}'" for folder in config_folders())
        hydra_overrides = [f"hydra.searchpath=[{search_path}]"]
        for override in overrides:
            hydra_overrides += self._for_hydra(_with_equals_escaped(override))

        with initialize_config_dir(str(self.folder), version_base="1.3"):
            return compose("config", hydra_overrides, return_hydra_config=return_hydra_config)

    def _for_hydra(self, override: str) -> list[str]:
        """Translate one of the user's overrides into those that make Hydra do what the user means."""
        if override.startswith(("+", "~")):  # The user speaks Hydra's own language.
            return [override]

        key, _, value = override.partition("=")
        if key == "models.teacher" and not value.startswith("{"):
            return [f"++models.teacher.name={value}"]  # The section's other keys stay as they are.

        choices = self.choices(key) if key.isidentifier() else []
        if not choices:
            # It is a key and not a group. With ++, it may be one that no YAML file mentions: pydantic
            # knows which keys exist.
            is_replaced = key.startswith(REPLACED_KEYS) and REPLACING_VALUE.match(value)
            if is_replaced or key == "model.processor_args":
                # Hydra merges mappings, but another function, source or processor must not inherit any keys.
                return [f"++{key}=null", f"++{override}"]
            return [f"++{override}"]

        if value == "null":
            return []
        is_sweep = "," in value
        if value not in choices and not is_sweep:
            raise RunError(f"There is no {override}. Choose from: {', '.join(choices)}.")
        if key == "benchmark":
            return [f"+{override}"]  # No template lists this group. Added, it comes last and so wins.
        return [override]


def _with_equals_escaped(override: str) -> str:
    """Let a value hold `=`, as the folders of a sweep do. Hydra by itself wants each one escaped."""
    key, _, value = override.partition("=")
    if "=" not in value or _is_readable(override):  # Hydra has a use for it in `range(start=0,stop=3)`.
        return override

    escaped = EQUALS_OR_LITERAL.sub(lambda match: r"\=" if match[0] == "=" else match[0], value)
    if _is_readable(f"{key}={escaped}"):
        return f"{key}={escaped}"
    return override  # The error then quotes what the user wrote.


def _is_readable(override: str) -> bool:
    """Tell whether Hydra can parse an override."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True


def is_training_loop(file: Path) -> bool:
    """Tell whether a template's file is its training loop.

    An older template may use the name `loop.py` for something else, such as an agent's loop. It must go on
    working, so the file counts only if it has a training step.
    """
    return file.name == "loop.py" and b"training_step" in file.read_bytes()


def _gpu_group(size: int, *, _root_: Any) -> int:
    """Resolve `${gpu_group:N}`: the largest divisor of N that also divides a node's GPUs.

    An experiment that sizes a group of ranks with it still runs on one GPU, or on none.
    """
    from omegaconf import OmegaConf

    gpus = OmegaConf.select(_root_, "compute.gpus_per_node")
    if not isinstance(gpus, int) or gpus < 1:  # Validation will say if it is wrong.
        return 1
    return math.gcd(size, gpus)


def _user_settings() -> Any:
    """Merge the shipped `user.yaml` with the user's own."""
    from omegaconf import OmegaConf

    settings = []
    for folder in reversed(config_folders()):  # In a merge, the last one wins.
        file = folder / "user.yaml"
        if file.exists():
            settings.append(OmegaConf.load(file))
    return OmegaConf.merge({}, *settings)


def split_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Expand Hydra's sweep syntax, such as `a=1,2` and `seed=range(3)`, into each run's overrides."""
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from hydra.core.override_parser.overrides_parser import OverridesParser

    with hydra_errors():
        parsed = OverridesParser.create().parse_overrides([_with_equals_escaped(each) for each in overrides])
        batches = BasicSweeper.split_arguments(parsed, max_batch_size=None)
        return batches[0]  # Without a largest size, all runs are in one batch.


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and YAML into short `RunError`s."""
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
        # Leave out the details that these libraries append, and the ++ that the user never typed.
        reason = re.split(r"Config search path|\n\s*(?:full_key|reference_type):", str(error))[0]
        words = reason.replace("++", "").split()
        raise RunError(f"The config cannot be composed: {' '.join(words)}") from error

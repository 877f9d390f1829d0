"""Find the loop that a launch runs: the template's `loop.py`, or a default one.

It is found by its name and not by a config key, since a new key would change the hash by which a command
finds its run again.
"""

import importlib
import importlib.util
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rlvr.config.schema import Config
from rlvr.config.template import Template, is_training_loop
from rlvr.errors import LoopError, RunError, first_line
from rlvr.loops import reinforcement, supervised
from rlvr.runtime.verbs import Run
from rlvr.utils.settings import bound, check_keywords

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    """A `train` function. When it misuses a verb, the error names the line in its file."""

    train: Callable[[Run], Awaitable[None]]
    file: Path

    async def __call__(self, run: Run) -> None:
        """Run the loop."""
        try:
            await self.train(run)
        except LoopError as error:
            raise RunError(f"{_place(error, self.file)}: {error}") from error


def find_loop(template: Template, config: Config) -> Loop:
    """Import and check the loop for a run. Nothing of the library's that this imports needs torch."""
    module = _own_loop(template)
    source = config.algorithm.source
    if module and source not in getattr(module, "SOURCES", [source]):
        log.warning(
            f"The SOURCES in loop.py do not have algorithm.source={source}, so the default loop runs."
        )
        module = None
    if not module:
        module = supervised if config.supervised else reinforcement
    train = partial(module.train, **_arguments(module.train, config.loop, template))
    file = Path(inspect.getfile(module))

    check_config = getattr(module, "check_config", None)
    if check_config:
        try:
            for stage in config.by_stage:
                check_config(stage)
        except ValueError as error:
            raise RunError(f"{file}: {error}") from error
    return Loop(train, file)


def _arguments(train: Callable[..., object], settings: dict[str, Any], template: Template) -> dict[str, Any]:
    """Check the config's `loop` against the parameters of `train`, and import the functions that it names."""
    check_keywords("loop", "`train` in loop.py", partial(train, None), settings)
    arguments = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "_target_" in value:
            keywords = {key: item for key, item in value.items() if key != "_target_"}
            value = bound(f"loop.{name}", value["_target_"], template.package, keywords)
        arguments[name] = value
    return arguments


def _own_loop(template: Template) -> ModuleType | None:
    """Import the template's loop, if it has one. In a job, that is the copy that the launch made."""
    spec = importlib.util.find_spec(f"{template.package}.loop")
    if not spec or not spec.origin:
        return None
    file = Path(spec.origin)
    if not is_training_loop(file):
        log.warning(f"{file} never calls run.training_step(), so the default loop runs.")
        return None

    try:
        module = importlib.import_module(spec.name)
    except SyntaxError as error:
        raise RunError(f"{error.filename}, line {error.lineno}: {error.msg}. Mend it.") from error
    except Exception as error:
        raise RunError(f"{_place(error, file)}: cannot import the loop ({first_line(error)}).") from error

    train = getattr(module, "train", None)
    if not inspect.iscoroutinefunction(train) or not _takes_one_argument(train):
        raise RunError(
            f"{file} needs `async def train(run)`. Add it, or delete the file for the default loop."
        )
    return module


def _takes_one_argument(function: Callable[..., object]) -> bool:
    """Tell whether a function takes the run as its first argument."""
    try:
        inspect.signature(function).bind_partial("run")
    except TypeError:
        return False
    return True


def _place(error: Exception, file: Path) -> str:
    """Name a file, and the line in it that was running when an error was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == file]
    return f"{file}, line {lines[-1]}" if lines else str(file)

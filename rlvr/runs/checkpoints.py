"""A run's checkpoints. A folder with a checkpoint's name is always whole."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlvr.errors import damaged
from rlvr.runs.config import CheckpointConfig
from rlvr.utils.files import atomic_folder, remove_folder, write_text


@dataclass(frozen=True)
class DriverState:
    """All that a run needs to go on, besides the trainer's tensors. The schedule follows from `step`."""

    step: int
    tasks: dict[str, Any]
    """Which draws of the task stream were trained on."""
    random: list[Any]
    """The state of the global generators."""
    records: dict[str, int] = field(default_factory=dict)
    """The length in bytes of each file that steps append to."""
    eval_score: float | None = None
    """What `checkpoint.keep_best` ranks these very weights by, if they were evaluated. Higher is better."""
    multiplier: dict[str, Any] | None = None
    """PPO-Lagrangian's, with the last costs."""
    loop: dict[str, Any] = field(default_factory=dict)
    """The loop's `run.state`."""
    ended_early_of: int | None = None
    """The run's `train.steps`, if the loop returned at this step before it had taken them all."""

    def to_json(self) -> str:
        """Return the text of `state.json`, which calls the evaluation's score `merit`."""
        stored = dict(vars(self))
        stored["merit"] = stored.pop("eval_score")
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str) -> "DriverState":
        """Undo `to_json`."""
        stored = dict(json.loads(text))
        # Without the lengths, a resume would cut the records back to nothing.
        return cls(records=stored.pop("records"), eval_score=stored.pop("merit"), **stored)


def seed_random(seed: int) -> None:
    """Seed the global generators, which agents and rewards may use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def random_state() -> list[Any]:
    """Return the state of Python's and numpy's global generators, fit for JSON."""
    return json.loads(json.dumps([random.getstate(), np.random.get_state()], default=np.ndarray.tolist))


def set_random_state(state: list[Any]) -> None:
    """Undo `random_state`."""
    (version, words, gauss), numpy_state = state
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(numpy_state))


def step_folder(folder: Path, step: int) -> Path:
    """Name a step's checkpoint in a folder of them."""
    return folder / f"step-{step:06d}"


def saved_steps(folder: Path) -> list[int]:
    """List the steps in a folder of checkpoints, oldest first."""
    numbers = [path.name.removeprefix("step-") for path in folder.glob("step-*")]
    return sorted(int(number) for number in numbers if number.isdecimal())


class Checkpoints:
    """The folders `step-N`, each with `state.json` and `trainer/`.

    Args:
        folder: The folder of them all.
        config: When to save, and what to keep.
        short_of_room: Whether the oldest checkpoint has to go before a new one is written, and not after.
    """

    def __init__(self, folder: Path, config: CheckpointConfig, *, short_of_room: bool = False) -> None:
        self._short_of_room = short_of_room
        self._folder = folder
        self._config = config

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return step_folder(self._folder, step)

    def steps(self) -> list[int]:
        """List the saved steps, oldest first."""
        return saved_steps(self._folder)

    def read(self, step: int) -> DriverState:
        """Read the driver's part of a checkpoint."""
        try:
            return DriverState.from_json((self.path(step) / "state.json").read_text())
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise damaged(self.path(step), error) from error

    def latest(self) -> DriverState | None:
        """Read the newest checkpoint, if there is one."""
        steps = self.steps()
        return self.read(steps[-1]) if steps else None

    def is_due(self, step: int, eval_score: float | None) -> bool:
        """Tell whether a step is to be saved: by the period, or because it beats one of the best."""
        if self._config.every and step % self._config.every == 0:
            return True
        return eval_score is not None and step in self._best({step: eval_score})

    async def save(self, step: int, write: Callable[[Path], Awaitable[DriverState]]) -> None:
        """Write a checkpoint. The one before it never goes until this one is whole.

        `write` fills the trainer's folder, and returns the driver's part.
        """
        if self._short_of_room:
            # Not in a thread: `write` must get to the trainer ahead of the next update.
            for old in self.outdated(keep_last=1):
                remove_folder(old)

        with atomic_folder(self.path(step)) as folder:
            state = await write(folder / "trainer")
            (folder / "state.json").write_text(state.to_json())
        for old in self.outdated(self._config.keep_last):
            await asyncio.to_thread(remove_folder, old)

    def outdated(self, keep_last: int) -> list[Path]:
        """List the checkpoints that are neither among the newest `keep_last` nor among the best."""
        best = self._best({})
        return [self.path(step) for step in self.steps()[:-keep_last] if step not in best]

    def set_aside(self, checkpoint: Path) -> Path:
        """Give a damaged checkpoint a name under which no run resumes from it, and return its new path."""
        number = len(self.damaged()) + 1
        while (self._folder / f"damaged-{number}-{checkpoint.name}").exists():
            number += 1
        return (self._folder / checkpoint.name).rename(self._folder / f"damaged-{number}-{checkpoint.name}")

    def damaged(self) -> list[Path]:
        """List the checkpoints that have been set aside."""
        return sorted(self._folder.glob("damaged-*"))

    def amend(self, state: DriverState) -> None:
        """Replace the driver's part of a checkpoint, whose evaluation or `run.state` came later."""
        write_text(self.path(state.step) / "state.json", state.to_json())

    def _best(self, others: dict[int, float]) -> list[int]:
        """Return the best of the saved steps and `others`. In a tie the earlier step wins."""
        known = {step: self.read(step).eval_score for step in self.steps()} | others
        ranked = sorted((-score, step) for step, score in known.items() if score is not None)
        return [step for _, step in ranked[: self._config.keep_best]]

"""The trainer's side of the driver's messages, the same in a thread and in each rank."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import KlEstimator
from rlvr.errors import DISK_FULL, RunError, first_line, is_disk_full
from rlvr.training.hardware import Hardware, is_out_of_memory
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Metrics, Role, Sample

log = logging.getLogger(__name__)


class Worker:
    """Each public method but `handle` is a message. The state comes back to the GPU when one needs it.

    What is no message's result goes to the driver through `tell`.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, tell: Callable[[str, Any], None]) -> None:
        self._spec, self._hardware, self._tell = spec, hardware, tell
        self.writer = ThreadPoolExecutor(1, "publish")
        self.checkpoint_writer = ThreadPoolExecutor(1, "checkpoint")

    def handle(self, message: str, *arguments: Any) -> Any:
        """Carry out a message."""
        try:
            return getattr(self, message)(*arguments)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                "The model and its optimizer state do not fit in memory. "
                "Set train.lora.rank=16 or train.cpu_offload=true, or use more GPUs."
            ) from error

    def start(self, checkpoint: Path | None) -> None:
        """Load the starting models, and the checkpoint if there is one."""
        self._hardware.check()
        self._policy = Learner(self._spec, self._hardware)
        self._updaters: dict[Role, Updater] = {"policy": Updater(self._policy)}
        for role in self._spec.algorithm.other_roles:
            self._updaters[role] = Updater(Learner(self._spec.of(role), self._hardware, self._policy))
        if not checkpoint:
            return
        for role, updater in self._updaters.items():
            if role == "policy" or _part(checkpoint, role).is_dir():
                updater.learner.restore(_part(checkpoint, role))
            else:
                log.warning(f"The checkpoint was made without a {role} model, which therefore starts anew.")

    def update(self, role: Role, samples: list[Sample], step: int) -> Metrics:
        """Train on one rollout."""
        return self._ready(role).update(samples, step, lambda *done: self._tell("progress", done))

    def scores(self, role: Role, samples: list[Sample]) -> list[np.ndarray]:
        """Score samples."""
        return self._ready(role).scores(samples)

    def divergences(self, role: Role, samples: list[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Compare a model with the reference."""
        return self._ready(role).divergences(samples, kind)

    def assess(self, samples: list[Sample]) -> Metrics:
        """Compute the policy's loss."""
        return self._ready("policy").assess(samples)

    def publish(self, folder: Path) -> None:
        """Copy the weights for the engines. A thread writes them while other messages are served."""
        save = self._policy.snapshot(self._hardware.dtype)

        def write() -> None:
            try:
                save(folder)
                self._tell("written", None)
            except BaseException as error:  # A panic in safetensors is no Exception.
                reason = f"Cannot write the weights to {folder} ({first_line(error)}). Check the disk."
                self._tell("written", OSError(DISK_FULL[0]) if is_disk_full(error) else RunError(reason))

        self.writer.submit(write)

    def weights(self) -> dict[str, Tensor]:
        """Lend the trained weights, which hold until the next update."""
        return self._policy.weights

    def park(self) -> None:
        """Leave the GPU to the engines."""
        for updater in self._updaters.values():
            updater.learner.park()

    def save(self, folder: Path) -> None:
        """Stage the trainer's part of a checkpoint. A thread writes it while other messages are served."""
        writes = [
            updater.learner.stage_checkpoint(_part(folder, role)) for role, updater in self._updaters.items()
        ]

        def write_all() -> None:
            try:
                for write in writes:
                    write()
                self._tell("saved", None)
            except BaseException as error:
                reason = f"Cannot write the checkpoint {folder} ({first_line(error)}). Check the disk."
                self._tell("saved", OSError(DISK_FULL[0]) if is_disk_full(error) else RunError(reason))

        self.checkpoint_writer.submit(write_all)

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write a Hugging Face model folder."""
        self._policy.export(folder, dtype)

    def _ready(self, role: Role) -> Updater:
        """Bring a model to the GPU, and the policy, which has the reference."""
        self._policy.unpark()
        self._updaters[role].learner.unpark()
        return self._updaters[role]


def _part(checkpoint: Path, role: Role) -> Path:
    """Return a role's folder in the trainer's part of a checkpoint."""
    return checkpoint if role == "policy" else checkpoint / role

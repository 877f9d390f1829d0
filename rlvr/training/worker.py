"""The trainer's side of the driver's messages, the same in a thread and in each rank."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import KlEstimator
from rlvr.errors import RunError, disk_full, first_line, is_disk_full
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.weight_sync.versions import VersionWriter
from rlvr.types import Metrics, Role, Sample

log = logging.getLogger(__name__)


class Worker:
    """Each public method but `handle` and `close` is a message.

    The state comes back to the GPU when a message needs it. What is no message's result goes to the driver
    through `tell`.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, tell: Callable[[str, Any], None]) -> None:
        self._spec, self._hardware, self._tell = spec, hardware, tell
        self.writer = ThreadPoolExecutor(1, "publish")
        self.checkpoint_writer = ThreadPoolExecutor(1, "checkpoint")
        self._staged: StagedWeights | None = None
        self._versions: VersionWriter | None = None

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

    def close(self) -> None:
        """Wait for the background jobs, and free the staged weights."""
        self.writer.shutdown()
        self.checkpoint_writer.shutdown()
        self._versions = None
        if self._staged:
            self._staged.close()
        self._staged = None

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

    def update(self, role: Role, samples: list[Sample], step: int, max_gap: float = math.inf) -> Metrics:
        """Train on one rollout."""
        metrics = self._ready(role).update(samples, step, lambda *done: self._tell("progress", done), max_gap)
        if role == "policy":
            waits = [updater.learner.checkpointer.take_wait() for updater in self._updaters.values()]
            metrics["checkpoint_wait_seconds"] = sum(waits)
        return metrics

    def scores(self, role: Role, samples: list[Sample]) -> list[np.ndarray]:
        """Score samples."""
        return self._ready(role).scores(samples)

    def reference_scores(self, samples: list[Sample]) -> list[np.ndarray]:
        """Return the reference's log-probabilities of each sample's tokens."""
        return self._ready("policy").reference_scores(samples)

    def divergences(self, role: Role, samples: list[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Compare a model with the reference."""
        return self._ready(role).divergences(samples, kind)

    def assess(self, samples: list[Sample]) -> Metrics:
        """Compute the policy's loss."""
        return self._ready("policy").assess(samples)

    def publish(self, folder: Path) -> None:
        """Copy the weights for the engines. A thread writes them while other messages are served."""
        save = self._policy.snapshot(self._hardware.dtype)
        self._write_in_background(lambda: save(folder), folder)

    def prepare_staging(self, blank: Path, ranks_per_node: int | None) -> list[str]:
        """Make the host buffers for `stage`, and write the model's config into the folder `blank`.

        With `ranks_per_node`, the first rank of each node has a buffer that servers can map, and the result
        is their addresses, by node. Without it, only rank 0 has one, for `write_staged`.
        """
        ranks = self._policy.ranks
        holds = ranks.rank % (ranks_per_node or ranks.size) == 0
        try:
            self._staged = StagedWeights(self._policy, holds=holds, shared=bool(ranks_per_node))
        except OSError as error:
            raise RunError(
                f"The trainer got no host memory for the weights ({first_line(error)}). "
                "Raise compute.memory_gb_per_gpu, or set rollout.vllm.weight_sync=disk."
            ) from error
        if ranks.rank == 0:
            self._staged.save_config(blank)
        return [address for address in ranks.gather(self._staged.address) if address]

    def stage(self, version: int) -> None:
        """Copy the weights into the host buffers. Nothing may be reading those."""
        assert self._staged
        self._staged.refresh(version)

    def write_staged(self, folder: Path, differences: bool) -> None:
        """Write the staged version into `folder`, in a thread, while other messages are served."""
        assert self._staged
        if self._policy.ranks.rank == 0:
            self._versions = self._versions or VersionWriter(self._staged, folder, differences=differences)
            self._write_in_background(self._versions.write, folder)

    def _write_in_background(self, write: Callable[[], Any], folder: Path) -> None:
        """Start writing weights. The driver is told the result, or the error."""

        def job() -> None:
            try:
                self._tell("written", write())
            except BaseException as error:  # A panic in safetensors is no Exception.
                reason = f"Cannot write the weights to {folder} ({first_line(error)}). Check the disk."
                self._tell("written", disk_full(folder) if is_disk_full(error) else RunError(reason))

        self.writer.submit(job)

    def weights(self) -> dict[str, Tensor]:
        """Lend the trained weights, which hold until the next update."""
        return self._policy.weights

    def offload(self) -> None:
        """Leave the GPU to the engines."""
        for updater in self._updaters.values():
            updater.learner.offload()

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
                self._tell("saved", disk_full(folder) if is_disk_full(error) else RunError(reason))

        self.checkpoint_writer.submit(write_all)

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write a Hugging Face model folder."""
        self._policy.export(folder, dtype)

    def _ready(self, role: Role) -> Updater:
        """Bring a model to the GPU, and the policy, which has the reference."""
        self._policy.onload()
        self._updaters[role].learner.onload()
        return self._updaters[role]


def _part(checkpoint: Path, role: Role) -> Path:
    """Return a role's folder in the trainer's part of a checkpoint."""
    return checkpoint if role == "policy" else checkpoint / role

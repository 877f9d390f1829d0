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
from rlvr.errors import RunError, TransientError, disk_full, first_line, is_disk_full
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.weight_sync.versions import VersionWriter
from rlvr.types import Metrics, ModelName, Role, Sample
from rlvr.utils.exits import exit_as_error

log = logging.getLogger(__name__)

Notify = Callable[[str, Any], None]
"""Sends the driver a notice, as its kind and its value. Any thread may call it."""


class Worker:
    """Holds one rank's models, and carries out the driver's messages.

    Each public method but `handle` and `close` is a message. Offloaded state comes back to the GPU when a
    message needs it.

    Args:
        spec: What the policy is built from. The other models' settings follow from it.
        hardware: This rank's device, and the type to compute in.
        notify: Carries what is not a message's result: an update's progress, and the end of a background job.
    """

    def __init__(self, spec: TrainerSpec, hardware: Hardware, notify: Notify) -> None:
        self._spec = spec
        self._hardware = hardware
        self._notify = notify
        # They are two threads, so that the engines' weights never wait behind a checkpoint.
        self._weights_thread = ThreadPoolExecutor(1, "publish")
        self._checkpoint_thread = ThreadPoolExecutor(1, "checkpoint")
        self._staged: StagedWeights | None = None
        self._version_writer: VersionWriter | None = None

    def handle(self, message: str, *arguments: Any) -> Any:
        """Run the method named `message`. If memory runs out, say what the user can do about it."""
        try:
            with exit_as_error():  # The loss may be the user's.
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
        self._weights_thread.shutdown()
        self._checkpoint_thread.shutdown()
        self._version_writer = None
        if self._staged:
            self._staged.close()
        self._staged = None

    def start(self, checkpoint: Path | None) -> None:
        """Load the starting models, and the checkpoint if there is one."""
        self._hardware.check()
        self._policy = Learner(self._spec, self._hardware)
        self._updaters: dict[Role, Updater] = {"policy": Updater(self._policy)}
        for role in self._spec.algorithm.other_roles:
            learner = Learner(self._spec.of(role), self._hardware, self._policy)
            self._updaters[role] = Updater(learner)

        if not checkpoint:
            return
        for role, updater in self._updaters.items():
            folder = _role_folder(checkpoint, role)
            if role == "policy" or folder.is_dir():
                updater.learner.restore(folder)
            else:
                log.warning(f"The checkpoint was made without a {role} model, which therefore starts anew.")

    def update(self, role: Role, samples: list[Sample], step: int, max_gap: float = math.inf) -> Metrics:
        """Train one model on a step's samples, and return the metrics. See `Updater.update`."""

        def progress(done: int, total: int) -> None:
            self._notify("progress", (done, total))

        metrics = self._onloaded(role).update(samples, step, progress, max_gap)
        if role == "policy":
            waits = [updater.learner.backend.take_checkpoint_wait() for updater in self._updaters.values()]
            metrics["checkpoint_wait_seconds"] = sum(waits)
        return metrics

    def scores(self, model: ModelName, samples: list[Sample]) -> list[np.ndarray]:
        """Return each sample's [sampled tokens] log-probabilities, or a critic's values."""
        return self._onloaded(model).scores(samples, model)

    def entropies(self, samples: list[Sample]) -> list[np.ndarray]:
        """Return the policy's [sampled tokens] entropies for each sample."""
        return self._onloaded("policy").entropies(samples)

    def top_k(self, model: ModelName, samples: list[Sample], k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the log-probabilities of a model's likeliest tokens."""
        return self._onloaded(model).top_k(samples, model, k)

    def divergences(self, role: Role, samples: list[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Return each sample's [sampled tokens] estimates of the KL divergence from the reference."""
        return self._onloaded(role).divergences(samples, kind)

    def assess(self, samples: list[Sample]) -> Metrics:
        """Return the terms of the policy's loss, without training."""
        return self._onloaded("policy").assess(samples)

    def publish(self, folder: Path) -> None:
        """Copy the weights for the engines. A thread writes them while other messages are served."""
        write = self._policy.snapshot(self._hardware.dtype)
        self._write_weights_in_background(lambda: write(folder), folder)

    def prepare_staging(self, blank: Path, ranks_per_node: int | None) -> list[str]:
        """Make the host buffers for `stage`.

        Args:
            blank: A folder that gets the model's config, and no weights.
            ranks_per_node: If given, the first rank of each node has a buffer that servers can map. If None,
                only rank 0 has one, for `write_staged`.

        Returns:
            The addresses of the buffers that servers can map, by node.
        """
        ranks = self._policy.ranks
        ranks_per_buffer = ranks_per_node or ranks.size
        holds = ranks.rank % ranks_per_buffer == 0
        try:
            self._staged = StagedWeights(self._policy, holds=holds, shared=bool(ranks_per_node))
        except OSError as error:
            raise RunError(
                f"The trainer got no host memory for the weights ({first_line(error)}). "
                "Raise compute.memory_gb_per_gpu, or set weight_sync=disk under rollout.vllm or "
                "rollout.sglang."
            ) from error

        if ranks.rank == 0:
            self._staged.save_config(blank)
        addresses = ranks.all_gather(self._staged.address)
        return [address for address in addresses if address]

    def stage(self, version: int) -> None:
        """Copy the weights into the host buffers. Nothing may be reading those."""
        assert self._staged
        self._staged.refresh(version)

    def write_staged(self, folder: Path, differences: bool) -> None:
        """Write the staged version into `folder`, in a thread, while other messages are served."""
        assert self._staged
        if self._policy.ranks.rank != 0:
            return
        if self._version_writer is None:
            self._version_writer = VersionWriter(self._staged, folder, differences=differences)
        self._write_weights_in_background(self._version_writer.write, folder)

    def _write_weights_in_background(self, write: Callable[[], Any], folder: Path) -> None:
        """Start writing weights. The driver is notified of the result, or of the error."""

        def job() -> None:
            try:
                self._notify("written", write())
            except BaseException as error:  # A panic in safetensors is no Exception.
                self._notify("written", _write_error(f"the weights to {folder}", folder, error))

        self._weights_thread.submit(job)

    def weights(self) -> dict[str, Tensor]:
        """Return the policy's trained weights themselves, not copies. The next update changes them."""
        return self._policy.weights

    def offload(self) -> None:
        """Move every model's state to host memory, so that colocated engines can have the GPU."""
        for updater in self._updaters.values():
            updater.learner.offload()

    def save(self, folder: Path) -> None:
        """Start the trainer's part of a checkpoint. It is written while other messages are served."""
        waits = [
            updater.learner.stage_checkpoint(_role_folder(folder, role))
            for role, updater in self._updaters.items()
        ]

        def wait_for_all() -> None:
            try:
                for wait in waits:
                    wait()
                self._notify("saved", None)
            except BaseException as error:  # Whatever it is, the driver must not wait for ever.
                self._notify("saved", _write_error(f"the checkpoint {folder}", folder, error))

        self._checkpoint_thread.submit(wait_for_all)

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the policy as a Hugging Face model folder."""
        self._policy.export(folder, dtype)

    def _onloaded(self, model: ModelName) -> Updater:
        """Bring a model to the GPU, and return its updater. The frozen models go with the policy."""
        self._policy.onload()  # Every model uses the policy's reference.
        updater = self._updaters["policy" if model in ("reference", "teacher") else model]
        updater.learner.onload()
        return updater


def _role_folder(checkpoint: Path, role: Role) -> Path:
    """Return a model's folder in the trainer's part of a checkpoint."""
    return checkpoint if role == "policy" else checkpoint / role


def _write_error(what: str, folder: Path, error: BaseException) -> Exception:
    """Return the user's error for a failure to write `what`, which belongs in `folder`."""
    if is_disk_full(error):
        return disk_full(folder)
    return TransientError(f"Cannot write {what} ({first_line(error)}). Check the disk.")

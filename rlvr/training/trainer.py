"""The driver's handle on the trainer.

The driver's event loop serves the gateway, so it must never compute. Each method here is therefore a message
to a `Worker`, which runs in a thread (`ThreadTrainer`) or in each rank's process (`RankTrainer`).
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.config import KlEstimator
from rlvr.models.hardware import Hardware
from rlvr.training.spec import TrainerSpec
from rlvr.training.weight_sync.versions import Written
from rlvr.training.worker import Worker
from rlvr.types import Metrics, ModelName, Progress, Role, Sample
from rlvr.utils.concurrency import unless_failed
from rlvr.utils.torch_thread import TorchThread


class Trainer(ABC):
    """Sends one message at a time to the workers. `start` comes first, and `close` last."""

    def __init__(self) -> None:
        self.lost: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Gets the reason as soon as the trainer is gone, even while no message is under way."""
        self.finished_updates = 0
        """How many updates have finished, of any of the trainer's models."""
        self.mid_update = False
        """Whether an update has begun and not finished. It may have changed the weights in part."""

        self._progress: Progress = lambda *_: None
        self._message_lock = asyncio.Lock()
        self._outcomes: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        """The results or errors of the worker's background jobs, by the kind of job."""

    async def start(self, checkpoint: Path | None) -> None:
        """Load the starting models, and the checkpoint if there is one."""
        await self._call("start", checkpoint)

    async def update(
        self, role: Role, samples: list[Sample], step: int, progress: Progress, max_gap: float = math.inf
    ) -> Metrics:
        """Train one model on a step's samples, and return the metrics. See `Updater.update`."""
        self._progress = progress
        self.mid_update = True
        metrics = await self._call("update", role, samples, step, max_gap)
        self.mid_update = False
        self.finished_updates += 1
        return metrics

    async def scores(self, model: ModelName, samples: list[Sample]) -> list[np.ndarray]:
        """Return each sample's [sampled tokens] log-probabilities, or a critic's values."""
        return await self._call("scores", model, samples)

    async def entropies(self, samples: list[Sample]) -> list[np.ndarray]:
        """Return the policy's [sampled tokens] entropies for each sample."""
        return await self._call("entropies", samples)

    async def top_k(self, model: ModelName, samples: list[Sample], k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the log-probabilities of a model's likeliest tokens, each [all tokens, k]."""
        return await self._call("top_k", model, samples, k)

    async def divergences(self, role: Role, samples: list[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Return each sample's [sampled tokens] estimates of the KL divergence from the reference."""
        return await self._call("divergences", role, samples, kind)

    async def assess(self, samples: list[Sample]) -> Metrics:
        """Return the terms of the policy's loss, without training."""
        return await self._call("assess", samples)

    async def publish(self, folder: Path) -> None:
        """Start writing the policy's weights to a folder, for the engines. Training may go on at once."""
        await self._call("publish", folder)

    async def published(self) -> None:
        """Wait until the weights of the last `publish` are written."""
        await self._outcome("written")

    async def prepare_staging(self, blank: Path, ranks_per_node: int | None) -> list[str]:
        """Make host buffers for the weights, and return each node's address. See `Worker.prepare_staging`."""
        return await self._call("prepare_staging", blank, ranks_per_node)

    async def stage(self, version: int) -> None:
        """Copy the policy's weights into the buffers of `prepare_staging`, as this version."""
        await self._call("stage", version)

    async def write_staged(self, folder: Path, *, differences: bool) -> None:
        """Start writing the staged version to the disk. Training may go on at once, but not `stage`."""
        await self._call("write_staged", folder, differences)

    async def staged_written(self) -> Written:
        """Wait until the version of the last `write_staged` is written, and return where it is."""
        return await self._outcome("written")

    async def offload(self) -> None:
        """Move the state to host memory, until a message needs it on the GPU."""
        await self._call("offload")

    async def save(self, folder: Path) -> None:
        """Write the trainer's part of a checkpoint. Other messages wait only until the writing has begun."""
        await self._call("save", folder)
        await self._outcome("saved")

    async def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the policy as a Hugging Face model folder."""
        await self._call("export", folder, dtype)

    async def idle(self) -> None:
        """Wait until the messages sent so far have been carried out."""
        async with self._message_lock:
            pass

    @abstractmethod
    async def close(self) -> None:
        """End the trainer."""

    @abstractmethod
    async def _send(self, message: str, *arguments: Any) -> Any:
        """Run the `Worker`'s method named `message`, and return its result."""

    async def _call(self, message: str, *arguments: Any) -> Any:
        """Send a message once the earlier ones are done, and return its result."""
        async with self._message_lock:
            return await self._send(message, *arguments)

    def _on_notice(self, kind: str, value: Any) -> None:
        """Take what the worker sends of its own accord: an update's progress, or the end of a job."""
        if kind == "progress":
            self._progress(*value)
        else:
            self._outcomes[kind].put_nowait(value)

    async def _outcome(self, kind: str) -> Any:
        """Wait for a background job of the worker. Return its result, or raise its error."""
        outcome = await unless_failed(self.lost, self._outcomes[kind].get())
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class ThreadTrainer(Trainer):
    """A trainer with a single worker, in a thread of the driver."""

    def __init__(self, spec: TrainerSpec, hardware: Hardware) -> None:
        super().__init__()
        loop = asyncio.get_running_loop()

        def notify(kind: str, value: Any) -> None:
            with suppress(RuntimeError):  # The run has ended, and its event loop is closed.
                loop.call_soon_threadsafe(self._on_notice, kind, value)

        self._worker = Worker(spec, hardware, notify)
        self._thread = TorchThread("trainer")

    async def weights(self) -> dict[str, Tensor]:
        """Return the policy's trained weights themselves, not copies. The next update changes them."""
        return await self._call("weights")

    async def close(self) -> None:
        """Wait for the work under way, and end the threads."""
        self._thread.close()
        self._worker.close()

    async def _send(self, message: str, *arguments: Any) -> Any:
        """Run a message in the thread."""
        return await self._thread.run(self._worker.handle, message, *arguments)

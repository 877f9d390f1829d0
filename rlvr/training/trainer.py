"""The driver's handle on the trainer, which works elsewhere so that the gateway is never blocked."""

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
from rlvr.types import Metrics, Progress, Role, Sample
from rlvr.utils.concurrency import unless_failed
from rlvr.utils.torch_thread import TorchThread


class Trainer(ABC):
    """Sends one message at a time to a `Worker`. `start` comes first, and `close` last."""

    def __init__(self) -> None:
        self.lost: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Gets the reason as soon as the trainer is gone, even while no message is under way."""
        self._progress: Progress = lambda *_: None
        self.finished_updates = 0
        """Of any of its models."""
        self.mid_update = False
        """Whether an update has begun and not finished."""
        self._turn = asyncio.Lock()
        self._outcomes: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        """How the worker's background jobs ended, by the kind of job."""

    async def start(self, checkpoint: Path | None) -> None:
        """Load the starting model, and the checkpoint if there is one."""
        await self._ask("start", checkpoint)

    async def update(
        self, role: Role, samples: list[Sample], step: int, progress: Progress, max_gap: float = math.inf
    ) -> Metrics:
        """Train a model on one rollout, unless its `logprob_gap` is over `max_gap`."""
        self._progress = progress
        self.mid_update = True
        metrics = await self._ask("update", role, samples, step, max_gap)
        self.mid_update = False
        self.finished_updates += 1
        return metrics

    async def scores(self, role: Role, samples: list[Sample]) -> list[np.ndarray]:
        """Return the log-probabilities of each sample's tokens, or a critic's values."""
        return await self._ask("scores", role, samples)

    async def reference_scores(self, samples: list[Sample]) -> list[np.ndarray]:
        """Return the reference's log-probabilities of each sample's tokens."""
        return await self._ask("reference_scores", samples)

    async def divergences(self, role: Role, samples: list[Sample], kind: KlEstimator) -> list[np.ndarray]:
        """Return the KL from the reference of each sample's tokens."""
        return await self._ask("divergences", role, samples, kind)

    async def assess(self, samples: list[Sample]) -> Metrics:
        """Return the terms of the policy's loss, without training."""
        return await self._ask("assess", samples)

    async def publish(self, folder: Path) -> None:
        """Start writing the weights for the engines. Training may go on at once."""
        await self._ask("publish", folder)

    async def published(self) -> None:
        """Wait until those weights are written."""
        await self._outcome("written")

    async def prepare_staging(self, blank: Path, ranks_per_node: int | None) -> list[str]:
        """Make host buffers for the weights, and return each node's address. See `Worker.prepare_staging`."""
        return await self._ask("prepare_staging", blank, ranks_per_node)

    async def stage(self, version: int) -> None:
        """Copy the weights into those buffers."""
        await self._ask("stage", version)

    async def write_staged(self, folder: Path, *, differences: bool) -> None:
        """Start writing the staged version to the disk. Training may go on at once, but not `stage`."""
        await self._ask("write_staged", folder, differences)

    async def staged_written(self) -> Written:
        """Wait until that version is written."""
        return await self._outcome("written")

    async def offload(self) -> None:
        """Move the state to host memory, until the next update."""
        await self._ask("offload")

    async def save(self, folder: Path) -> None:
        """Write the trainer's part of a checkpoint. Other messages wait only until it is staged."""
        await self._ask("save", folder)
        await self._outcome("saved")

    async def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write a Hugging Face model folder."""
        await self._ask("export", folder, dtype)

    async def idle(self) -> None:
        """Wait until the messages sent so far have been carried out."""
        async with self._turn:
            pass

    @abstractmethod
    async def close(self) -> None:
        """End the trainer."""

    async def _ask(self, message: str, *arguments: Any) -> Any:
        """Send a message when its turn comes."""
        async with self._turn:
            return await self._send(message, *arguments)

    def _hear(self, kind: str, value: Any) -> None:
        """Take what the worker tells."""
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

    @abstractmethod
    async def _send(self, message: str, *arguments: Any) -> Any:
        """Have a message carried out, and return its result."""


class ThreadTrainer(Trainer):
    """A single worker, in a thread of the driver."""

    def __init__(self, spec: TrainerSpec, hardware: Hardware) -> None:
        super().__init__()
        loop = asyncio.get_running_loop()

        def tell(kind: str, value: Any) -> None:
            with suppress(RuntimeError):  # The run has ended.
                loop.call_soon_threadsafe(self._hear, kind, value)

        self._worker, self._thread = Worker(spec, hardware, tell), TorchThread("trainer")

    async def weights(self) -> dict[str, Tensor]:
        """Borrow the trained weights, until the next update."""
        return await self._ask("weights")

    async def close(self) -> None:
        """Wait for the work in hand, and end the threads."""
        self._thread.close()
        self._worker.close()

    async def _send(self, message: str, *arguments: Any) -> Any:
        """Run a message in the thread."""
        return await self._thread.run(self._worker.handle, message, *arguments)

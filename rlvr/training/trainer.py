"""The driver's handle on the trainer, which works in a thread so that the gateway is never blocked."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from rlvr.errors import RunError
from rlvr.training.hardware import Hardware, is_out_of_memory
from rlvr.training.policy import Policy, TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Metrics, Progress, Sample

T = TypeVar("T")


class Trainer:
    """Takes one message at a time. `start` comes first; `close` waits for the message in hand."""

    def __init__(self, spec: TrainerSpec, hardware: Hardware) -> None:
        self._spec, self._hardware = spec, hardware
        self._thread = ThreadPoolExecutor(1, "trainer")

    async def start(self, checkpoint: Path | None) -> None:
        """Load the starting model, and the checkpoint if there is one."""
        self._policy = await self._send(Policy, self._spec, self._hardware)
        self._updater = Updater(self._policy)
        if checkpoint:
            await self._send(self._policy.restore, checkpoint)

    async def update(self, samples: Sequence[Sample], step: int, progress: Progress) -> Metrics:
        """Train on one rollout."""
        return await self._send(self._updater.update, samples, step, progress)

    async def publish(self, folder: Path) -> None:
        """Write the weights for the engines."""
        await self._send(self._policy.publish, folder)

    async def save(self, folder: Path) -> None:
        """Write the trainer's part of a checkpoint."""
        await self._send(self._policy.save, folder)

    async def export(self, folder: Path) -> None:
        """Write a Hugging Face model folder."""
        await self._send(self._policy.export, folder)

    async def close(self) -> None:
        """End the thread."""
        self._thread.shutdown()

    async def _send(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function in the trainer's thread."""
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                "The model and its optimizer state do not fit in memory. "
                "Set train.lora.rank=16, or choose a smaller model.name."
            ) from error

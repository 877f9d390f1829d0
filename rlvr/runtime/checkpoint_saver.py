"""Write checkpoints beside training, one at a time."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

from rlvr.runs.checkpoints import Checkpoints, DriverState
from rlvr.runtime.interrupts import Interrupts
from rlvr.tracking.recorder import Recorder
from rlvr.tracking.terminal import Terminal
from rlvr.training.trainer import Trainer

log = logging.getLogger(__name__)


class CheckpointSaver:
    """Saves the trainer's tensors together with the driver's state and the lengths of the records.

    The trainer first stages a checkpoint, which is quick, and then writes it from a thread. The time that the
    run waits for either is the phase `checkpoint`.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        trainer: Trainer,
        records: Recorder,
        interrupts: Interrupts,
        terminal: Terminal,
    ) -> None:
        self._checkpoints = checkpoints
        self._trainer = trainer
        self._records = records
        self._interrupts = interrupts
        self._terminal = terminal
        self._writing: asyncio.Task[None] | None = None

    async def save_if_due(self, state: DriverState) -> None:
        """Start saving a step if its period or its evaluation asks for that."""
        if state.eval_score is not None or self._checkpoints.is_due(state.step, None):
            await self.wait_until_written()  # Steps cannot be ranked while old ones are being deleted.
        if self._checkpoints.is_due(state.step, state.eval_score):
            await self._start_saving(state)

    async def save_now(self, state: DriverState) -> None:
        """Save a step, and wait until it is on the disk."""
        with self._interrupts.held():  # Or a stop during the first wait would skip the save.
            await self.wait_until_written()
            await self._start_saving(state)
            await self.wait_until_written()

    async def wait_until_staged(self) -> None:
        """Wait until an update can no longer change the checkpoint that is being written.

        The last step's records are waited for too, so that a slow disk cannot pile episodes up in memory.
        """
        await self._records.flush()
        if self._writing and self._writing.done():
            await self.wait_until_written()  # This raises its error, if it failed.
        elif self._writing:
            with self._interrupts.held(), self._terminal.phase("checkpoint"):
                await self._trainer.idle()

    async def wait_until_written(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        writing = self._writing
        if not writing:
            return
        self._writing = None
        with self._interrupts.held(), self._terminal.phase("checkpoint"):
            await writing

    async def close(self) -> None:
        """Finish a checkpoint that was under way when the run failed, without hiding that failure."""
        try:
            await self.wait_until_written()
        except (Exception, asyncio.CancelledError) as error:
            log.debug("The last checkpoint may not be saved:", exc_info=error)

    async def _start_saving(self, state: DriverState) -> None:
        """Start writing a step's checkpoint, or bring the one that it has up to date."""
        if state.step == 0:  # That is the starting model.
            return
        # Asked for now, since the next step will append to the records while the tensors are written.
        lengths = self._records.lengths()

        async def with_lengths() -> DriverState:
            return replace(state, records=await asyncio.wrap_future(lengths))

        async def write(folder: Path) -> DriverState:
            await self._trainer.save(folder)
            return await with_lengths()

        if state.step in self._checkpoints.steps():
            saved = self._checkpoints.read(state.step)
            if _later_results(state) != _later_results(saved):
                self._checkpoints.amend(await with_lengths())
            return
        self._writing = asyncio.create_task(self._checkpoints.save(state.step, write))
        await asyncio.sleep(0)  # This makes it the trainer's next message, ahead of any update.


def _later_results(state: DriverState) -> tuple[object, ...]:
    """Return what can change after a step's checkpoint has been written."""
    return (state.eval_score, state.loop, state.ended_early_of)

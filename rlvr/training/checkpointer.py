"""Write a checkpoint while training goes on.

A second copy of the state often does not fit in host memory. So a thread writes the tensors as they are, and
whoever is about to change them calls `release` first. That rarely has anything left to do: between a
checkpoint and the next optimizer step lie a rollout, a forward pass and a backward pass.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlvr.training.host_memory import available_bytes
from rlvr.training.offload import Offload
from rlvr.training.ranks import Ranks, local_shard
from rlvr.training.storage import CheckpointPlan
from rlvr.utils.standstill import excused

# One thread for the process, so that every rank writes its models in the same order.
_WRITER = ThreadPoolExecutor(1, "checkpoint-tensors")


class Checkpointer:
    """Starts one model's checkpoints, and keeps each from changing until it is written.

    With several ranks, every rank must call the same methods in the same order.
    """

    def __init__(self, ranks: Ranks, offload: Offload) -> None:
        self._ranks = ranks
        self._offload = offload
        self._staged: StagedCheckpoint | None = None
        """The last checkpoint, for as long as it may be reading the live tensors or the offload's buffers."""
        self._reads_live_tensors = False
        self._stepped_since_checkpoint = True
        self._waited_seconds = 0.0

    def stage(self, state: dict[str, Any], folder: Path, *, on_gpu: bool) -> Callable[[], None]:
        """Start writing a checkpoint, and return at once.

        Offloaded state is written from the offload's buffers. State on a GPU is first copied into those, if
        the host has room for them. Otherwise the live tensors are written.

        Args:
            state: Nested dicts of the live tensors.
            folder: Where to write.
            on_gpu: Whether the state is on a GPU when it is not offloaded.

        Returns:
            A function that waits for the writing to end, and raises its error.
        """
        self.release()
        offload = self._offload
        spare_bytes = self._spare_bytes()
        copies = {}
        if on_gpu and not offload.offloaded and offload.bytes_to_allocate <= spare_bytes:
            copies = offload.copy_trained()
        self._staged = StagedCheckpoint(state, copies, folder, self._ranks.background_group)
        self._reads_live_tensors = not copies and not offload.offloaded
        self._stepped_since_checkpoint = False
        return self._staged.wait

    def before_step(self) -> None:
        """Return once the optimizer can change the live tensors without changing a checkpoint."""
        if self._stepped_since_checkpoint:
            return
        self._stepped_since_checkpoint = True
        if self._reads_live_tensors:
            self.release()
        # Ranks differ in free memory and in speed, and one that waits for its disk has not hung.
        with self._counting_wait():
            self._ranks.wait_for_disks()

    def release(self) -> None:
        """Return once the last checkpoint reads neither the live tensors nor the offload's buffers."""
        if self._staged:
            with self._counting_wait():
                self._staged.release(self._spare_bytes())
            self._staged = None

    def take_wait(self) -> float:
        """Return the seconds that steps and offloads have waited for checkpoints since the last call."""
        seconds = self._waited_seconds
        self._waited_seconds = 0.0
        return seconds

    def _spare_bytes(self) -> int:
        """Return the host memory that this rank may take for a checkpoint. Half is left to all else."""
        return available_bytes() // 2 // self._ranks.on_this_node

    @contextmanager
    def _counting_wait(self) -> Iterator[None]:
        """Count the block's time as a wait."""
        start = time.perf_counter()
        with excused():  # A rank that waits for its disk has not hung.
            yield
        self._waited_seconds += time.perf_counter() - start


class StagedCheckpoint:
    """A checkpoint that is being written. Making one starts that, and takes no longer than planning it.

    Args:
        state: Nested dicts of tensors, which may be sharded. Every rank gives its own.
        copies: For some of those tensors, a copy of this rank's part to write in its place.
        folder: Where to write.
        group: A process group that no other thread uses, or None for a single rank.
    """

    def __init__(
        self, state: dict[str, Any], copies: Mapping[Tensor, Tensor], folder: Path, group: Any
    ) -> None:
        plan = CheckpointPlan(state)
        with torch.no_grad():
            # Detached, they stay what they are when an offload points the weights at other memory.
            self._unwritten = {
                name: copies.get(tensor, local_shard(tensor)).detach()
                for name, tensor in plan.take_tensors().items()
            }
        self._borrowed = set(self._unwritten)
        """The unwritten tensors that have not been copied, and so must not change yet."""
        self._being_written: str | None = None
        """The tensor that the writer is reading, for which a copy would come too late."""
        self._changed = threading.Condition()
        self._done = _WRITER.submit(self._write, plan, folder, group)

    def wait(self) -> None:
        """Wait until the checkpoint is whole, or raise the error of any rank."""
        self._done.result()

    def release(self, spare_bytes: int) -> None:
        """Return once the tensors may change. Copy `spare_bytes` of the unwritten, and wait for the rest."""
        with self._changed:
            names = list(self._unwritten)
        for name in reversed(names):  # The writer works from the front.
            with self._changed:
                tensor = self._unwritten.get(name)
                if tensor is None or name not in self._borrowed or name == self._being_written:
                    continue
            if tensor.nbytes > spare_bytes:
                continue
            spare_bytes -= tensor.nbytes
            with suppress(MemoryError, RuntimeError):  # Then it is waited for.
                self._substitute(name, tensor.to("cpu", copy=True))
        self._wait_for_borrowed()

    def _wait_for_borrowed(self) -> None:
        """Wait until the writer is done with every tensor that was not copied."""
        with self._changed:
            self._changed.wait_for(lambda: not self._borrowed)

    def _substitute(self, name: str, copy: Tensor) -> None:
        """Write a copy in place of a tensor, unless the writer has reached that while it was being copied."""
        with self._changed:
            if name in self._unwritten and name != self._being_written:
                self._unwritten[name] = copy
                self._borrowed.discard(name)

    def _write(self, plan: CheckpointPlan, folder: Path, group: Any) -> None:
        """Write everything, in the thread. Even a failure frees those who wait."""
        try:
            plan.write(folder, self, group)
        finally:
            self.keep_only([])

    def keep_only(self, names: Iterable[str]) -> None:
        """Let go of all but the named tensors. One that all ranks have alike is written by just one."""
        with self._changed:
            self._unwritten = {name: self._unwritten[name] for name in names}
            self._borrowed &= self._unwritten.keys()
            self._changed.notify_all()

    @contextmanager
    def lend(self, name: str) -> Iterator[Tensor]:
        """Give the writer a tensor for the block, and let go of it afterwards."""
        with self._changed:
            self._being_written = name
            tensor = self._unwritten[name]
        yield tensor
        with self._changed:
            del self._unwritten[name]
            self._borrowed.discard(name)
            self._changed.notify_all()

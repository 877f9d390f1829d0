"""Write and read torch's distributed checkpoints, which any number of ranks can load.

The format is torch's own. The classes here add two things: a writer that lets go of each tensor as soon as it
is written, so that training can go on meanwhile, and a reader that notices a damaged file.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Protocol
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor
from torch.distributed.checkpoint import api, filesystem, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from rlvr.errors import DISK_FULL, damaged, is_disk_full
from rlvr.models.hardware import is_out_of_memory


class _CheckingReader(filesystem.FileSystemReader):
    """A reader that tests checksums. torch stores each tensor as a zip archive, but ignores those."""

    def _slice_file(self, file: Any, sinfo: Any) -> IO[bytes]:
        """Return a tensor's part of a file, if it is as it was written."""
        file.seek(sinfo.offset)
        data = BytesIO(file.read(sinfo.length))
        with ZipFile(data) as archive:
            damaged_member = archive.testzip()
            if damaged_member:
                raise BadZipFile(f"a tensor in {sinfo.relative_path} has changed")
        data.seek(0)
        return data


class TensorSource(Protocol):
    """Holds this rank's part of each of a checkpoint's tensors, by its dotted name."""

    def keep_only(self, names: Iterable[str]) -> None:
        """Take note of the tensors that this rank will write, in their order."""

    def lend(self, name: str) -> AbstractContextManager[Tensor]:
        """Give a tensor for the time that it takes to write it."""
        ...


class _Writer(filesystem.FileSystemWriter):
    """Writes the file that torch's own writer would. That one holds on to every tensor until the end."""

    def __init__(self, folder: Path, source: TensorSource) -> None:
        super().__init__(folder)
        self._source = source

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Write this rank's tensors into one file. Return a finished future of where each is."""
        items_by_tensor = defaultdict(list)
        for item in plan.items:
            items_by_tensor[item.index.fqn].append(item)
        self._source.keep_only(items_by_tensor)

        results = []
        name = f"{plan.storage_data.prefix}0{filesystem.DEFAULT_SUFFIX}"
        try:
            with Path(self.path, name).open("wb") as file:
                for items in items_by_tensor.values():
                    results += self._write_tensor(items, file, name)
                file.flush()
                os.fsync(file.fileno())
        except Exception as error:
            # A full disk shows only in the cause of torch's error, and causes are lost between ranks.
            if is_disk_full(error):
                raise OSError(DISK_FULL[0]) from error
            raise
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def _write_tensor(self, items: list[Any], file: IO[bytes], file_name: str) -> list[WriteResult]:
        """Append this rank's part of a tensor to the file, and say where each item, or box, of it is."""
        items = sorted(items, key=lambda item: tuple(item.index.offset))
        results = []
        with self._source.lend(items[0].index.fqn) as lent:
            boxes = split_into_boxes(lent.cpu(), [item.tensor_data.chunk for item in items])
            for item, box in zip(items, boxes, strict=True):
                offset = file.tell()
                is_a_view = box.untyped_storage().nbytes() != box.nbytes
                torch.save(
                    box.clone() if is_a_view else box, file
                )  # torch would save all of a view's memory.
                length = file.tell() - offset
                place = filesystem._StorageInfo(file_name, offset, length)
                results.append(WriteResult(item.index, length, place))
        return results


def split_into_boxes(part: Tensor, boxes: Sequence[ChunkStorageMetadata]) -> list[Tensor]:
    """Return the boxes that lie one after another in a rank's part of a tensor. FSDP2's part is one box."""
    flat = part.flatten()
    views = []
    start = 0
    for box in boxes:
        stop = start + box.sizes.numel()
        views.append(flat[start:stop].view(box.sizes))
        start = stop
    return views


class CheckpointPlan(DefaultSavePlanner):
    """The names, shapes and shards of nested dicts of tensors, noted now for a thread to write later."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        super().set_up_planner(state)
        self._local_plan = super().create_local_plan()

    def take_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by their dotted names, and keep none of them alive."""
        tensors = self.state_dict
        self.state_dict = {}
        return tensors

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """Note only whether this rank coordinates. The state was taken when the plan was made."""
        self.is_coordinator = is_coordinator

    def create_local_plan(self) -> Any:
        """Return the plan that was made at the start."""
        return self._local_plan

    def write(self, folder: Path, source: TensorSource, group: Any) -> None:
        """Write this rank's part. Every rank of the group must call this; None stands for a single rank."""
        with _unwrapped_errors():
            # The public `save` only adds a warning about a single rank, which a thread cannot safely filter.
            state_dict_saver._save_state_dict(
                {}, _Writer(folder, source), group, no_dist=group is None, planner=self
            )


def load_state(state: dict[str, Any], folder: Path) -> None:
    """Fill nested dicts of tensors in place, from a checkpoint that any number of ranks wrote."""
    try:
        with _unwrapped_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            state_dict_loader.load(state, storage_reader=_CheckingReader(folder))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise damaged(_enclosing_checkpoint(folder), error) from error


def _enclosing_checkpoint(folder: Path) -> Path:
    """Return the `step-N` folder, by which users know a checkpoint. A model's part lies inside it."""
    for parent in folder.parents:
        if parent.name.startswith("step-"):
            return parent
    return folder


@contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """Raise a rank's own error, not torch's wrapper, which `except Exception` would miss."""
    try:
        yield
    except api.CheckpointException as error:
        failure, _stack = next(iter(error.failures.values()))
        raise failure from failure.__context__

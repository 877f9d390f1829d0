"""Tensors to and from torch's distributed checkpoints."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Protocol
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor
from torch.distributed.checkpoint import api, filesystem, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from rlvr.errors import DISK_FULL, damaged, is_disk_full
from rlvr.models.hardware import is_out_of_memory


class _CheckingReader(filesystem.FileSystemReader):
    """torch stores each tensor as a zip archive, but does not look at its checksums."""

    def _slice_file(self, file: Any, sinfo: Any) -> IO[bytes]:
        """Return a tensor's part of a file, if it is as it was written."""
        file.seek(sinfo.offset)
        with ZipFile(data := BytesIO(file.read(sinfo.length))) as archive:
            if archive.testzip():
                raise BadZipFile(f"a tensor in {sinfo.relative_path} has changed")
        data.seek(0)
        return data


class TensorSource(Protocol):
    """Has this rank's part of each of a checkpoint's tensors, by its dotted name."""

    def keep_only(self, names: Iterable[str]) -> None:
        """Hear which tensors this rank is to write, in their order."""

    def lend(self, name: str) -> AbstractContextManager[Tensor]:
        """Give a tensor for the time that it takes to write it."""
        ...


class _Writer(filesystem.FileSystemWriter):
    """Writes the file that torch's own writer would. That one holds on to every tensor until the end."""

    def __init__(self, folder: Path, source: TensorSource) -> None:
        super().__init__(folder)
        self._source = source

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Write this rank's tensors."""
        self._source.keep_only([item.index.fqn for item in plan.items])
        name = f"{plan.storage_data.prefix}0{filesystem.DEFAULT_SUFFIX}"
        try:
            with Path(self.path, name).open("wb") as file:
                results = [self._write_tensor(item, file, name) for item in plan.items]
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

    def _write_tensor(self, item: Any, file: IO[bytes], file_name: str) -> WriteResult:
        """Append one tensor to the file, and say where it is."""
        offset = file.tell()
        with self._source.lend(item.index.fqn) as lent:
            tensor = lent.cpu()
            if tensor.untyped_storage().nbytes() != tensor.nbytes:  # torch would save a shard's padding too.
                tensor = tensor.clone()
            torch.save(tensor, file)
        length = file.tell() - offset
        return WriteResult(item.index, length, filesystem._StorageInfo(file_name, offset, length))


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
        """Take only the role; the state is known already."""
        self.is_coordinator = is_coordinator

    def create_local_plan(self) -> Any:
        """Return what was noted."""
        return self._local_plan

    def write(self, folder: Path, source: TensorSource, group: Any) -> None:
        """Write this rank's part. Every rank of the group must call this; None stands for a single rank."""
        with _own_errors():
            # The public `save` only adds a warning about a single rank, which a thread cannot safely filter.
            state_dict_saver._save_state_dict(
                {}, _Writer(folder, source), group, no_dist=group is None, planner=self
            )


def load_state(state: dict[str, Any], folder: Path) -> None:
    """Fill the tensors, from a folder of a checkpoint that any number of ranks wrote."""
    try:
        with _own_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            state_dict_loader.load(state, storage_reader=_CheckingReader(folder))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        checkpoint = next((path for path in folder.parents if path.name.startswith("step-")), folder)
        raise damaged(checkpoint, error) from error


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raise a rank's own error, not torch's wrapper, which `except Exception` would miss."""
    try:
        yield
    except api.CheckpointException as error:
        failure = next(iter(error.failures.values()))[0]
        raise failure from failure.__context__
